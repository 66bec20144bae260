"""Chooses where a job's workers run."""

from collections.abc import Callable

import torch

from rankfold.cluster.in_process import InProcessPool
from rankfold.cluster.pool import Pool, StateFactory
from rankfold.errors import InputError
from rankfold.job import Cluster


def choose_workers(cluster: Cluster, gpus: int) -> tuple[str, int]:
    """The device and the number of workers, given how many GPUs there are."""
    device = ("cuda" if gpus else "cpu") if cluster.device == "auto" else cluster.device
    workers = cluster.workers or (max(gpus, 1) if device == "cuda" else 1)
    if device == "cuda" and workers > gpus and cluster.address is None:
        raise InputError(
            f"cluster: {workers} workers need a GPU each, and this machine has {gpus}; "
            "lower `cluster.workers`, or set `cluster.device: cpu`"
        )
    return device, workers


def start_pool(cluster: Cluster, make_state: StateFactory, object_bytes: Callable[[int], int]) -> Pool:
    """`object_bytes` bounds what is under way between a given number of workers at one time."""
    if cluster.address is None:
        device, workers = choose_workers(cluster, torch.cuda.device_count())
        if workers == 1:
            return InProcessPool(make_state, device)
    from rankfold.cluster.ray_pool import RayPool

    return RayPool(cluster, make_state, object_bytes)
