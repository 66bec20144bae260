"""One compression job, timed from reading the weights to the exported files, in a fresh store."""

import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

import rankfold
from benchmarks.harness import gigabytes
from rankfold.cluster import engine
from rankfold.config.recipe import METHODS
from rankfold.workers.activations import Activations

VARIANT_HELP = "METHOD[+PRECISION][+refine][@KEEP or @SIZE], such as auto+int4@0.22; by default keep 0.6"
# The integer precisions get budgets at which they must truncate as well.
EVERY_VARIANT = [*METHODS, "io-svd+remap", "auto+int8@0.4", "auto+int4@0.22", "auto+refine"]
FURTHER_KEEP = 0.5


def variant_fields(variant):
    names, _, budget = variant.partition("@")
    method, *extras = names.split("+")
    fields = {"method": method, "evaluation": None}
    fields |= {"size": budget} if budget.endswith("B") else {"keep": float(budget or 0.6)}
    for extra in extras:
        fields |= {"refine": True} if extra == "refine" else {"precision": extra}
    return fields


def _folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _device_peak(worker):
    return torch.cuda.max_memory_reserved() if worker.device.type == "cuda" else None


def _noting_device_peaks(peaks):
    """An actor's peak can only be asked for before its pool closes."""
    from rankfold.cluster.ray_pool import RayPool

    close = RayPool.close

    def ask_and_close(pool):
        try:
            peaks.extend(pool.run(_device_peak))
        finally:
            close(pool)

    return patch.object(RayPool, "close", ask_and_close)


def _timed(job):
    run, started = rankfold.run, time.perf_counter()
    (report,) = run(job)
    return report, time.perf_counter() - started


@contextmanager
def _as_if_deep(stride):
    """A few layers would all fit on the device. As in a deep model, only every `stride`-th input is kept, and
    all of those but the latest segment's go to the host."""
    park = Activations.park

    def park_and_move(cache, key):
        park(cache, key)
        _, index, sequences = key
        earlier = (key[0], index - stride, sequences)
        if index % stride == 0 and earlier in cache and cache._device.type == "cuda":
            cache._evict("cuda", ["cpu"])

    with (
        patch.object(engine, "choose_stride", lambda *_: stride),
        patch.object(Activations, "park", park_and_move),
    ):
        yield


def time_job(job, folder, further=False, one_actor=False, stride=None):
    """`one_actor` puts a lone worker, which would run in process, on a private Ray cluster."""
    folder, cluster, peaks = Path(folder), job.get("cluster", {}), []
    job = job | {"output": str(folder / "output"), "store": str(folder / "store")}
    with ExitStack() as stack:
        if stride:
            stack.enter_context(_as_if_deep(stride))
        if one_actor:
            job["cluster"] = cluster | {"workers": 1, "address": "local"}
        if on_ray := one_actor or cluster.get("workers", 1) > 1:
            stack.enter_context(_noting_device_peaks(peaks))
        report, seconds = _timed(job)
        if torch.cuda.is_available() and not on_ray:
            peaks.append(torch.cuda.max_memory_reserved())
        # Afterwards, or it would warm the job's caches.
        forecast = rankfold.plan(job)
        result = {
            "seconds": seconds,
            "stages": report.seconds,
            "layers": forecast.layers,
            "device_peak": max(filter(None, peaks), default=None),
            "store": _folder_bytes(folder / "store"),
            "statistics": _folder_bytes(folder / "store" / "artifacts" / "statistics"),
            "forecast": forecast.model_dump(),
        }
        if further:
            _, result["further_seconds"] = _timed(job | {"keep": FURTHER_KEEP, "output": f"{folder}/next"})
    return result


def run_job(bench, name, job, prepare=None, **settings):
    return bench.call(name, time_job, prepare, job=job, folder=str(bench.scratch), **settings)


def usage_cells(result):
    return {
        "Device, GB": gigabytes(result["device_peak"]),
        "Host, GB": gigabytes(result["host_peak"]),
        "Store, GB": gigabytes(result["store"]),
    }


def stage_rows(results, per_layer=False):
    return [
        {"Job": name}
        | {stage: time / (result["layers"] if per_layer else 1) for stage, time in result["stages"].items()}
        for name, result in results.items()
        if result and "stages" in result
    ]
