"""What `auto` moves between processes, and what more workers do not shorten; then a projection to many GPUs.

The job runs on Ray, on two layers with an eighth of Qwen3-32B's widths. Weights and sums grow with the square
of the width, and not with the tokens, so the projection multiplies the counted bytes by 64.
"""

import statistics
import time
from collections import defaultdict
from unittest.mock import patch

import torch

import rankfold
from benchmarks import projection
from benchmarks.jobs import variant_fields
from benchmarks.meter import COORDINATOR, MeteredPool
from benchmarks.synthetic import SHAPES, Synthetic
from rankfold.cluster.start import start_pool
from rankfold.config.job import Cluster

SHAPE, FULL_SHAPE, LAYERS = "qwen3-32b-eighth", "qwen3-32b", 2
WEIGHTS, STATISTICS, MOMENTS, FITTED, OUTER = KINDS = (
    "layer weights",
    "partial statistics",
    "partial moments",
    "fitted weights",
    "tokens, embedding and head (once a pass)",
)
_MADE_BY = {"worker.take": STATISTICS, "moments.measure": MOMENTS, "solve.solve": FITTED}
_ADD_UP, _ADD_SLICE = "worker.add_up", "worker.add_up_slice"
_ONCE_A_PASS = ("worker.begin", "worker.load_outer", "sweep.start_gradients")
_PROBE_BYTES = 128 << 20


def add_options(parser):
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4], help="at least 2 each")
    projection.add_options(parser)


def meter_job(job):
    from rankfold.cluster import ray_pool

    steps, start = [], ray_pool.RayPool
    with patch.object(ray_pool, "RayPool", lambda *args: MeteredPool(start(*args), steps)):
        (report,) = rankfold.run(job)
    return {"steps": steps, "stages": report.seconds, "planned": rankfold.plan(job).network}


def _stateless(device):
    return lambda step, *args: step(*args)


def time_object_store():
    """A tensor goes from the coordinator to a worker, and from one worker to another, which reads it all."""
    pool = start_pool(Cluster(workers=2, device="cpu"), _stateless, lambda workers: 8 * _PROBE_BYTES)
    tensor, times = torch.ones(_PROBE_BYTES // 4), defaultdict(list)
    routes = {
        "coordinator to worker": lambda: pool.share(tensor),
        "worker to worker": lambda: pool.call(0, torch.ones, len(tensor)),
        "empty step": lambda: torch.ones(1),
    }
    try:
        for _ in range(9):
            for name, send in routes.items():
                started = time.perf_counter()
                pool.fetch([pool.call(1, torch.sum, send())])
                times[name].append(time.perf_counter() - started)
    finally:
        pool.close()
    return {"seconds": {name: statistics.median(taken) for name, taken in times.items()}}


def _kinds(steps):
    """Of the values that steps made, by their numbers. A total is of the kind of its parts."""
    kinds = {}
    for step in steps:
        if step["step"] in _MADE_BY:
            kinds[step["number"]] = _MADE_BY[step["step"]]
        elif step["step"] in (_ADD_UP, _ADD_SLICE):
            kinds[step["number"]] = kinds[step["received"][-1][0]]
    return kinds


def moved_bytes(steps):
    """A value counts once for each other process that reads it."""
    kinds, arrivals = _kinds(steps), {}
    for step in steps:
        for value, origin, size in step["received"]:
            # Of a part in its own node's memory, a worker reads only its slice.
            size /= len(step["received"]) - 2 if step["step"] == _ADD_SLICE else 1
            if origin != step["rank"]:
                sent = OUTER if step["step"] in _ONCE_A_PASS else WEIGHTS
                arrivals[value, step["rank"]] = (sent if origin == COORDINATOR else kinds[value], size)
    return {kind: sum(size for found, size in arrivals.values() if found == kind) for kind in KINDS}


def layer_bytes(steps, factor):
    """One copy of each thing that a layer's steps exchange, with `factor` times the bytes."""
    kinds, sizes = _kinds(steps), defaultdict(dict)
    for step in steps:
        adds = step["step"] in (_ADD_UP, _ADD_SLICE)
        for value, origin, size in step["received"][-1 if adds else 0 :]:
            if adds or step["step"] == "streams.install":
                sizes[kinds[value]][value] = factor * size
            elif origin == COORDINATOR and step["step"] == "sweep.forward":
                sizes[WEIGHTS][value] = factor * size
    return projection.LayerBytes(
        weights=max(sizes[WEIGHTS].values()),
        statistics=sum(sizes[STATISTICS].values()) / LAYERS,
        largest_statistics=max(sizes[STATISTICS].values()),
        moments=sum(sizes[MOMENTS].values()) / LAYERS,
        fitted=sum(sizes[FITTED].values()) / LAYERS,
    )


def step_seconds(steps):
    """Of the sequential pass. A group's slices and matrices go side by side, so the slowest counts."""
    solves, adding = defaultdict(list), defaultdict(list)
    for step in steps:
        if step["step"] == "solve.solve":
            solves[step["received"][-1][0]].append(step["seconds"])
        elif step["step"] == _ADD_SLICE:
            adding[step["received"][-1][0]].append(step["seconds"])
    return {
        "All steps": sum(step["seconds"] for step in steps),
        "All solves": sum(map(sum, solves.values())),
        "Serial: solves": sum(map(max, solves.values())),
        "Serial: adding moments": sum(map(max, adding.values())),
    }


def _show_jobs(bench, subject, results):
    moved, serial = [], []
    for workers, result in results.items():
        counted, stages = moved_bytes(result["steps"]), result["stages"]
        megabytes = {kind: size / 1e6 / (1 if kind == OUTER else LAYERS) for kind, size in counted.items()}
        whole = {"Whole job": sum(counted.values()) / 1e6, "`plan` said": result["planned"] / 1e6}
        moved.append({"Workers": workers} | megabytes | whole)
        seconds = step_seconds(result["steps"]) | {
            "Serial: allocate and export": stages["allocate"] + stages["export"]
        }
        serial.append({"Workers": workers} | {name: time / LAYERS for name, time in seconds.items()})
    setting = f"{LAYERS} layers of {SHAPE}, {subject.samples} × {subject.length} tokens"
    bench.table(f"MB between processes, for one layer; {setting}", moved)
    bench.table("Processor seconds for one layer", serial)


def run(bench, options):
    subject = Synthetic(bench.work, SHAPE, LAYERS, 8, 64)
    job, results = subject.job | variant_fields("auto") | {"output": str(bench.scratch / "output")}, {}
    for workers in options.workers:
        spread = job | {"cluster": {"workers": workers}}
        if result := bench.call(f"{workers} workers", meter_job, subject.make, job=spread):
            results[workers] = result
    _show_jobs(bench, subject, results)
    if probe := bench.call("object store", time_object_store):
        rows = [
            {"Route": name, "ms": 1e3 * time, "GB/s": None if "empty" in name else _PROBE_BYTES / time / 1e9}
            for name, time in probe["seconds"].items()
        ]
        bench.table(f"Ray's object store, with {_PROBE_BYTES >> 20} MiB", rows)
    if results:
        factor = (SHAPES[FULL_SHAPE].width / SHAPES[SHAPE].width) ** 2
        sizes = layer_bytes(next(iter(results.values()))["steps"], factor)
        projection.show(bench, SHAPES[FULL_SHAPE], sizes, options)
