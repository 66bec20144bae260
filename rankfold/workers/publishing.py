"""Fitted weights on their way between the workers, into the store and output, and back."""

from functools import reduce
from operator import or_

import torch

from rankfold.storage.store import Artifact
from rankfold.workers import shards
from rankfold.workers.encoding import Fitted
from rankfold.workers.finite import require_finite
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def _moved(artifact: Artifact, device: torch.device | str) -> Fitted:
    return Fitted.of(Artifact({name: t.to(device) for name, t in artifact.tensors.items()}, artifact.facts))


def share(worker: Worker, own: Fitted) -> Fitted:
    """What all workers have fitted, joined."""
    return reduce(or_, map(Fitted.of, worker.group.exchange(own.artifact())))


def load_fitted(worker: Worker, key: str) -> Fitted:
    return _moved(worker.store.read(key), worker.device)


def read_fitted(worker: Worker, index: int, key: str) -> Fitted:
    """For all workers, of which one reads the store."""
    return share(worker, load_fitted(worker, key) if worker.group.owns(index) else Fitted())


def publish_layer(worker: Worker, task: LayerTask, key: str, fitted: Fitted) -> None:
    """Stores a fitted layer while the next is computed. Its shard of the output is deferred."""
    require_finite(fitted.weights.tensors, f"the fit of layer {task.index}")
    checkpoint = worker.reader.checkpoints[task.checkpoint]

    def store() -> None:
        on_host = _moved(fitted.artifact(), "cpu")
        worker.store.write(key, on_host.artifact())
        if task.staging and shards.can_write(checkpoint, task.staging):
            place = checkpoint, task.staging, task.encoding.stock
            worker.background.defer(shards.write_layer, *place, task.index, on_host)

    worker.background.submit(store)
