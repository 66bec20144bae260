"""Chooses where a job's workers run."""

from collections.abc import Callable

import torch

from rankfold.cluster.in_process import InProcessPool
from rankfold.cluster.pool import Pool, StateFactory
from rankfold.config.job import Cluster
from rankfold.planning.checks import choose_workers


def start_pool(cluster: Cluster, make_state: StateFactory, object_bytes: Callable[[int], int]) -> Pool:
    """`object_bytes` bounds what is under way between a given number of workers at one time."""
    if cluster.address is None:
        device, workers = choose_workers(cluster, torch.cuda.device_count())
        if workers == 1:
            return InProcessPool(make_state, device)
    from rankfold.cluster.ray_pool import RayPool

    return RayPool(cluster, make_state, object_bytes)
