"""Decoding speed and memory of real checkpoints in bfloat16, each against the first.

It counts processor time, so run it with OMP_NUM_THREADS=1.
"""

from argparse import Namespace

import torch

import rankfold
from benchmarks.harness import gigabytes
from benchmarks.inference import generate

PROMPT_TOKENS, NEW_TOKENS, REPEATS = 8, 9, 2


def add_options(parser):
    parser.add_argument("models", nargs="+", help="the dense one first")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])


def measure(path, batches):
    model = rankfold.load(path, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    options = Namespace(device=model.device, cpu_time=True, prompt=PROMPT_TOKENS, new=NEW_TOKENS)
    seconds = [min(generate(model, options, batch)[1] for _ in range(REPEATS)) for batch in batches]
    return {
        "rates": [batch * (NEW_TOKENS - 1) / own for batch, own in zip(batches, seconds, strict=True)],
        "bytes": sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
    }


def run(bench, options):
    results = [bench.call(path, measure, path=path, batches=options.batches) for path in options.models]
    rows = [
        {"Model": path, "Memory, GB": gigabytes(result["bytes"])}
        | {
            f"Batch {batch}, tokens/s": f"{rate:.1f} ({rate / first:.2f}×)"
            for batch, rate, first in zip(options.batches, result["rates"], results[0]["rates"], strict=True)
        }
        for path, result in zip(options.models, results, strict=True)
        if result and results[0]
    ]
    bench.table(f"Decoding {NEW_TOKENS - 1} tokens", rows)
