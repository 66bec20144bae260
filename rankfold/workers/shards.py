"""Writes one shard of an output, and takes its checksum. Any process that sees the files can."""

import os
from dataclasses import dataclass
from pathlib import Path

from rankfold.models.checkpoint import Checkpoint, Weights
from rankfold.models.pack_quantized import packed_weights
from rankfold.models.writing import Shard, ShardWriter
from rankfold.storage.hashing import file_digest
from rankfold.workers.encoding import Fitted


@dataclass(frozen=True)
class Written:
    shard: Shard
    digest: str
    layer: int | None  # None for tensors outside the layers
    fitted: Fitted  # its forms and notes, without the tensors


def can_write(checkpoint: Checkpoint, staging: Path) -> bool:
    """A staging folder's name is new, so to find it is to share the coordinator's disk."""
    return os.access(staging, os.W_OK) and checkpoint.is_visible()


def _written(staging: Path, shard: Shard, layer: int | None, fitted: Fitted) -> Written:
    with (staging / shard.file).open("rb") as file:
        os.fsync(file)
    described = Fitted(Weights({}, fitted.weights.forms), fitted.notes)
    return Written(shard, file_digest(staging / shard.file), layer, described)


def write_outer(checkpoint: Checkpoint, staging: Path, stock: bool, number: int, tables: Weights) -> Written:
    stored = Weights(packed_weights(tables), {}) if stock else tables
    shard = ShardWriter(staging, checkpoint, hub_names=stock).write_outer(number, stored)
    return _written(staging, shard, None, Fitted(tables))


def write_layer(checkpoint: Checkpoint, staging: Path, stock: bool, index: int, fitted: Fitted) -> Written:
    """`stock` asks for the compressed-tensors layout."""
    replaced = {*fitted.weights.tensors, *fitted.weights.forms}  # a bank has the name of its stock weight
    weights = checkpoint.load(checkpoint.layer(index, without=replaced)) | fitted.weights
    tensors = packed_weights(weights) if stock else weights.tensors
    shard = ShardWriter(staging, checkpoint, hub_names=stock).write_layer(index, tensors)
    return _written(staging, shard, index, fitted)
