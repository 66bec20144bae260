"""Chooses where a job's workers run."""

import torch

from rankfold.cluster.in_process import InProcessPool
from rankfold.cluster.pool import MakeWorker, Pool
from rankfold.config.job import Cluster
from rankfold.planning.checks import choose_workers


def make_pool(cluster: Cluster, make_worker: MakeWorker) -> Pool:
    if cluster.address is None:
        device, workers = choose_workers(cluster, torch.cuda.device_count())
        if workers == 1:
            return InProcessPool(make_worker, device)
    from rankfold.cluster.ray_pool import RayPool

    return RayPool(cluster, make_worker)
