"""The start of a pass: the shard's input to the first layer."""

from rankfold.models.checkpoint import Tensors
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.worker import Worker


def embed_windows(worker: Worker, side: str) -> None:
    """Leaves the stem loaded, for the rows with images."""
    model = worker.models[side]
    model.load_outer(worker.reader.take())
    for batch in worker.batches:
        if batch.extent is None:
            worker.cache.put(batch.key(0, side), model.embed(batch.tokens))


def embed_images(worker: Worker, side: str, row: int, inputs: Tensors | None, key: str | None) -> None:
    """Without `inputs`, the result is read from the store."""
    model = worker.models[side]
    if inputs is None:
        assert key is not None
        hidden = worker.store.read(key).tensors["hidden"].to(worker.device, model.dtype)
    else:
        hidden = model.embed_images(inputs)
        require_all([is_finite(hidden)], "the vision tower's output")
        if key:
            worker.publish({key: {"hidden": hidden}})
    batch = next(batch for batch in worker.batches if row in batch.sequences)
    worker.cache.put(batch.key(0, side), hidden)


def drop_outer(worker: Worker, side: str) -> None:
    worker.models[side].load_outer({})
