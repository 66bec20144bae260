"""Time of whole jobs, as a multiple of one plain float32 transformers forward pass over the same tokens.

A job is timed from reading the weights to the exported files. Use --fresh to measure a finished case and the
forward pass in the same sitting again.
"""

import os
import time
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.jobs import FURTHER_KEEP, VARIANT_HELP, run_job, stage_rows, usage_cells, variant_fields

# On a CPU, with the default model and protocol.
MOST_FORWARDS = {
    "svd-llm": 3,
    "io-svd": 5.8,
    "ftc": 8,
    "auto": 6,
    "svd+int4@0.285": 1.75,
    "auto@107MB": 6.5,
}
MOST_FOR_TWO_WORKERS = 1.25


def add_options(parser):
    add = parser.add_argument
    add("--calibration", required=True, help="a text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--layers", type=int, help="keep only the model's first layers")
    add("--jobs", nargs="+", default=list(MOST_FORWARDS), help=VARIANT_HELP)
    add("--workers", nargs="*", type=int, default=[2], help="numbers of Ray workers for the jobs of --ray")
    add("--ray", nargs="*", default=["auto"], help="the jobs that also run on Ray")
    add("--further", nargs="*", default=["io-svd"], help=f"the jobs that go on to keep {FURTHER_KEEP}")
    add("--few", nargs="*", type=int, default=[3], help="numbers of windows on which auto also runs")
    add("--samples", type=int, default=32)
    add("--length", type=int, default=512)


@torch.no_grad()
def time_forward(model, samples, length):
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    batches = torch.randint(model.config.vocab_size, (samples, length), device=device).split(4)
    model(batches[0], use_cache=False).logits[0, 0, 0].item()
    started = time.perf_counter()
    for batch in batches:
        model(batch, use_cache=False).logits[0, 0, 0].item()
    return {"seconds": time.perf_counter() - started}


def _shorten(source, layers, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if layers and not (folder / "tokenizer_config.json").exists():
        AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=layers).save_pretrained(folder)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def _row(variant, workers, result, forward, alone):
    seconds, further = result["seconds"], result.get("further_seconds")
    return {
        "Job": variant,
        "Workers": workers,
        "Seconds": seconds,
        "A layer": seconds / result["layers"],
        "`plan` said": sum(result["forecast"]["seconds"].values()),
        "Forward passes": forward and seconds / forward["seconds"],
        "CPU target": MOST_FORWARDS.get(variant),
        f"× one worker (two: ≤ {MOST_FOR_TWO_WORKERS})": alone and seconds / alone["seconds"],
        "A further keep, seconds": further,
    } | usage_cells(result)


def run(bench, options):
    shortened = bench.work / "models" / f"{options.model.replace('/', '_')}-{options.layers}-layers"
    model = str(shortened) if options.layers else options.model
    prepare = partial(_shorten, options.model, options.layers, shortened)
    sizes = {"samples": options.samples, "length": options.length}
    with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="0"):  # as without rankfold
        forward, rows = bench.call("forward", time_forward, prepare, model=model, **sizes), []
    for variant in options.jobs:
        job = variant_fields(variant) | {"model": model, "calibration": {"data": options.calibration} | sizes}
        further = variant in options.further
        alone = run_job(bench, variant, job | {"cluster": {"workers": 1}}, prepare, further=further)
        rows += [_row(variant, 1, alone, forward, None)] if alone else []
        for workers in options.workers if variant in options.ray else ():
            spread = job | {"cluster": {"workers": workers}}
            result = run_job(bench, f"{variant}, {workers} workers", spread, prepare)
            rows += [_row(variant, workers, result, forward, alone)] if result else []
    for count in options.few:
        name, calibration = (
            f"auto, {count} windows",
            {"data": options.calibration} | sizes | {"samples": count},
        )
        job = variant_fields("auto") | {"model": model, "calibration": calibration, "cluster": {"workers": 1}}
        result = run_job(bench, name, job, prepare)
        rows += [_row(name, 1, result, forward, None)] if result else []
    layers = f", first {options.layers} layers" if options.layers else ""
    took = f"; one forward pass took {forward['seconds']:.1f} s" if forward else ""
    bench.table(f"{options.model}{layers}, {options.samples} × {options.length} tokens{took}", rows)
    bench.table("Seconds in each stage", stage_rows(bench.cases))
    bench.table("Seconds in each stage, for one layer", stage_rows(bench.cases, per_layer=True))
