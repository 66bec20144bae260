"""Streamed scoring against the same model resident. The target is at least 0.85 times its speed.

Both sides score the same random windows on one device, with the same dtype, micro-batch and matmul kernels.
The streamed time includes reading every weight; the resident time does not.
"""

import statistics
import time

import torch
from torch.nn.functional import cross_entropy

import rankfold
from rankfold.config.job import Cluster
from rankfold.data.sequences import Sequences
from rankfold.inference.model_handle import ModelHandle, start_engine
from rankfold.inference.scoring import score
from rankfold.planning.memory import Workload, choose_limits
from rankfold.workers.fast_linear import FastLinear


@torch.no_grad()
def resident_perplexity(model, windows, rows):
    total = 0.0
    with FastLinear():
        for batch in windows.to(model.device, torch.long).split(rows):
            for logits, tokens in zip(model(batch, use_cache=False).logits, batch, strict=True):
                total += cross_entropy(logits[:-1].float(), tokens[1:], reduction="sum").double()
    return float((total / windows[:, 1:].numel()).exp())


def add_options(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="auto")


def measure(source, samples, length, repeats, device):
    handle = ModelHandle(source)
    checkpoint, structure, seeded = handle.checkpoint, handle.structure, torch.Generator().manual_seed(0)
    windows = torch.randint(structure.vocabulary, (samples, length), generator=seeded).int()
    with start_engine(Cluster(workers=1, device=device)) as engine:
        device, dtype = engine.pool.device, engine.compute_dtype(checkpoint.dtype, gradients=False)
        workload = Workload(checkpoint, structure, length, dtype.itemsize)
        rows = choose_limits(workload, engine.pool.hosts[0], None, 1).micro_batch_tokens // length
        model = rankfold.load(source, dtype=dtype).to(device)
        sides = {
            "streamed": lambda part: (
                score(engine, checkpoint, structure, {"": Sequences(part)})[""].perplexity
            ),
            "resident": lambda part: resident_perplexity(model, part, rows),
        }
        for side in sides.values():
            side(windows[:rows])
        times, values = {name: [] for name in sides}, {}
        # In turns, so that a change in the machine's load falls on both.
        for _ in range(repeats):
            for name, side in sides.items():
                started = time.perf_counter()
                values[name] = side(windows)
                times[name].append(time.perf_counter() - started)

    seconds = {name: statistics.median(taken) for name, taken in times.items()}
    return {"dtype": str(dtype), "perplexity": values, "seconds": seconds}


def run(bench, options):
    settings = {name: getattr(options, name) for name in ("samples", "length", "repeats", "device")}
    if result := bench.call("both sides", measure, source=options.model, **settings):
        times, scores = result["seconds"], result["perplexity"]
        rows = [
            {"Model": side, "Seconds": time, "Speed, ×": times["resident"] / time, "Perplexity": scores[side]}
            for side, time in times.items()
        ]
        bench.table(f"{options.model}, {options.samples} × {options.length} tokens, {result['dtype']}", rows)
