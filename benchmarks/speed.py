"""Time of whole jobs, as a multiple of one plain float32 transformers forward pass over the same tokens.

    python benchmarks/speed.py --calibration valid.txt [--methods auto io-svd] [--workers 2] [--layers 10]

A job is timed from reading the weights to the exported files, at keep 0.6, in a fresh store.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rankfold


def forward_seconds(folder, samples, length):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    batches = torch.randint(model.config.vocab_size, (samples, length), device=device).split(4)
    with torch.no_grad():
        model(batches[0], use_cache=False).logits[0, 0, 0].item()
        started = time.perf_counter()
        for batch in batches:
            model(batch, use_cache=False).logits[0, 0, 0].item()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, help="keep only the model's first layers")
    parser.add_argument("--methods", nargs="+", default=["svd-llm", "io-svd", "ftc", "auto"])
    parser.add_argument("--workers", nargs="+", type=int, default=[1])
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), args.model
        if args.layers:
            model = str(folder / "model")
            AutoModelForCausalLM.from_pretrained(args.model, num_hidden_layers=args.layers).save_pretrained(
                model
            )
            AutoTokenizer.from_pretrained(args.model).save_pretrained(model)
        baseline = forward_seconds(model, args.samples, args.length)
        print(json.dumps({"forward": round(baseline, 1)}), flush=True)
        for method in args.methods:
            for workers in args.workers:
                job = {
                    "model": model,
                    "output": str(folder / f"{method}-{workers}"),
                    "keep": 0.6,
                    "method": method,
                    "calibration": {"data": args.calibration, "samples": args.samples, "length": args.length},
                    "evaluation": None,
                    "cluster": {"workers": workers},
                }
                planned = sum(rankfold.plan(job).seconds.values())
                started = time.perf_counter()
                (report,) = rankfold.run(job)
                seconds = time.perf_counter() - started
                row = {
                    "method": method,
                    "workers": workers,
                    "seconds": round(seconds, 1),
                    "planned": round(planned),
                }
                print(
                    json.dumps(row | {"forwards": round(seconds / baseline, 2), "stages": report.seconds}),
                    flush=True,
                )


if __name__ == "__main__":
    main()
