"""How much faster N workers are than one, measured without N cores; then a projection to H100s.

The real job runs on N Ray actors of one thread, joined by gloo. Its critical path is the sum, over the
intervals between collectives, of the busiest worker's processor time, plus all of the coordinator's. That is
set against the processor time of the job on one worker, in process. A small job runs first, to leave the
start-up out.

The model has an eighth of Qwen3-32B's widths and vocabulary, and so few tokens that decomposing and solving
take at least a quarter of one worker's time, as they do on a GPU. It needs no network.
"""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import rankfold
from benchmarks import projection
from benchmarks.jobs import variant_fields
from benchmarks.synthetic import Synthetic
from rankfold.config.job import Cluster

# name: shape, job, layers, tokens in each of the sequences
CASES = {
    "auto": ("qwen3-32b-eighth", "auto", 16, 128),
    "auto, int4": ("qwen3-32b-eighth", "auto+int4@0.22", 16, 128),
    "io-svd": ("qwen3-32b-eighth", "io-svd", 16, 128),
    "experts": ("experts-eighth", "auto", 16, 384),
    "ftc": ("qwen3-32b-eighth", "ftc", 8, 128),
    "refine": ("qwen3-32b-eighth", "auto+refine", 8, 32),
}
SEQUENCES = {"refine": 64}
REFINE_STEPS = 8


def add_options(parser):
    parser.add_argument("--workers", nargs="+", type=int, default=[8], help="besides one")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--layers", type=int, help="default: 16, or 8 for ftc and refine")


def _alone(job):
    from rankfold.workers.experts import fit as banks
    from rankfold.workers.stages import fit

    solving = []

    def timed(solve, *args):
        started = time.process_time()
        result = solve(*args)
        solving.append(time.process_time() - started)
        return result

    started = time.process_time()
    with (
        patch.object(fit, "_solve_group", partial(timed, fit._solve_group)),
        patch.object(banks, "_solve", partial(timed, banks._solve)),
    ):
        (report,) = rankfold.run(job)
    seconds, stages = time.process_time() - started, report.seconds
    # Stages are timed by the clock.
    independent = stages.get("decompose", 0) + stages["fit"] * (not solving)
    return {"seconds": seconds, "solving": sum(solving) / seconds + independent / sum(stages.values())}


def measure(job, warm_up, workers, folder):
    """On one core, as processes that run side by side slow each other's processor time too."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    cluster = {"workers": workers, "device": "cpu", "timeout": 600}
    place = {"store": str(Path(folder, "store")), "cluster": cluster}
    job, warm_up = (
        own | place | {"output": str(Path(folder, name))} for name, own in (("a", job), ("b", warm_up))
    )
    if workers == 1:
        rankfold.run(warm_up)
        return _alone(job)
    from benchmarks.meter import MeteredPool

    pool = MeteredPool(Cluster(**cluster), place["store"])
    try:
        for own in (warm_up, job):
            with pool.serving() as found:
                rankfold.run(own)
    finally:
        pool.end()
    return found | {"seconds": sum(found["path"].values())}


def _make(*subjects):
    for subject in subjects:
        subject.make()


def run(bench, options):
    rows, stages, speedups = [], [], {}
    for name, (shape, variant, layers, length) in CASES.items():
        model = Synthetic(
            bench.work, shape, options.layers or layers, SEQUENCES.get(name, options.samples), length
        )
        small = replace(model, layers=1, samples=8, length=16, text_tokens=model.tokens)
        fields = variant_fields(variant) | {"options": {"refine_steps": REFINE_STEPS}}
        jobs = {"job": model.job | fields, "warm_up": small.job | fields, "folder": str(bench.scratch)}
        results = {
            count: bench.call(
                f"{name} on {count}", measure, partial(_make, model, small), workers=count, **jobs
            )
            for count in (1, *options.workers)
        }
        if one := results[1]:
            speedups[name] = {
                str(count): one["seconds"] / own["seconds"] for count, own in results.items() if own
            }
            row = {"Job": name, "Layers": model.layers, "Tokens": f"{model.samples} × {length}"}
            row |= {"One worker, seconds": one["seconds"], "Decomposing and solving": f"{one['solving']:.0%}"}
            rows.append(
                row | {f"{count} workers, ×": value for count, value in list(speedups[name].items())[1:]}
            )
        stages += [
            {"Job": f"{name} on {n}"} | own["path"] | {"all workers": own["workers"]}
            for n, own in results.items()
            if own and n > 1
        ]
    bench.table("One worker's time over the critical path", rows)
    bench.table("Seconds on the critical path", stages)
    bench.headlines |= {"speedup": speedups.get("auto", {}), "speedups": speedups}
    projection.show(bench)
