"""Digests of a checkpoint's content."""

from functools import lru_cache

from rankfold.models.checkpoint import Checkpoint
from rankfold.storage.hashing import artifact_key, tensor_digest


@lru_cache(4)
def ends_key(checkpoint: Checkpoint) -> str:
    """Of all but the layers' weights."""
    names = sorted(checkpoint.outer_names())
    digests = [tensor_digest(tensor) for name in names for tensor in checkpoint.read([name]).values()]
    return artifact_key("ends", config=checkpoint.blueprint.config, names=names, digests=digests)
