"""A shard's input to the first layer. The worker must hold the tensors before the layers."""

from rankfold.models.checkpoint import Tensors
from rankfold.storage.store import Artifact
from rankfold.workers.worker import Worker, is_finite


def embed_windows(worker: Worker) -> None:
    for batch in worker.batches:
        if batch.extent is None:
            worker.cache.put(worker.hidden_key(0, batch.sequences), worker.model.embed(batch.tokens))


def embed_image_sample(worker: Worker, row: int, inputs: Tensors | None, key: str | None) -> None:
    """Without `inputs`, the result is read from the store."""
    if inputs is None:
        assert key is not None
        hidden = worker.store.read(key).tensors["hidden"].to(worker.device, worker.model.dtype)
    else:
        hidden = worker.model.embed_images(inputs)
        worker.require_finite([is_finite(hidden)], "the vision tower's output")
        if key:
            worker.publish(key, Artifact({"hidden": hidden}))
    worker.cache.put(worker.hidden_key(0, range(row, row + 1)), hidden)
