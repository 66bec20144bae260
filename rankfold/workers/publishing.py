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


def _write(worker: Worker, task: LayerTask, key: str, fitted: Fitted) -> shards.Written | None:
    fitted, checkpoint = _moved(fitted.artifact(), "cpu"), worker.reader.checkpoints[task.checkpoint]
    worker.store.write(key, fitted.artifact())
    if task.staging and shards.can_write(checkpoint, task.staging):
        return shards.write_layer(checkpoint, task.staging, task.index, fitted)
    return None


def publish_layer(worker: Worker, task: LayerTask, key: str, fitted: Fitted) -> None:
    """Stores a fitted layer, and writes its shard of the output, while the next layer is computed."""
    require_finite(fitted.weights.tensors, f"the fit of layer {task.index}")
    worker.background.submit(_write, worker, task, key, fitted)
