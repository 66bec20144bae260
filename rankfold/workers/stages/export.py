"""Export: the shards that no worker wrote while it fitted."""

from dataclasses import dataclass
from pathlib import Path

import torch

from rankfold.models.checkpoint import Checkpoint, Weights
from rankfold.models.runtime.rankfold_matrices import integer_spec
from rankfold.models.tables import Table, packed_table
from rankfold.models.writing import ShardWriter
from rankfold.storage.store import Store
from rankfold.workers import shards
from rankfold.workers.encoding import Fitted
from rankfold.workers.shards import Written
from rankfold.workers.worker import Worker


@dataclass(frozen=True)
class RoundedTable:
    table: Table
    bits: int
    keys: tuple[str, ...]  # of its slices

    def read(self, store: Store) -> Weights:
        slices = [store.read(key).tensors for key in self.keys]
        tensors = {name: torch.cat([own.pop(name) for own in slices]) for name in list(slices[0])}
        return packed_table(self.table, integer_spec(self.bits), tensors)


# A shard outside the layers by its number, with all rounded tables; or a layer, with the key of any fit.
ShardTask = tuple[int, list[RoundedTable] | str | None]


def written_so_far(worker: Worker) -> list[Written]:
    return worker.background.results()


def can_write(worker: Worker, checkpoint: str, staging: Path) -> bool:
    return shards.can_write(worker.reader.checkpoints[checkpoint], staging)


def write_shard(store: Store, checkpoint: Checkpoint, staging: Path, stock: bool, task: ShardTask) -> Written:
    number, given = task
    if not isinstance(given, list):
        return shards.write_layer(
            checkpoint, staging, stock, number, Fitted.of(store.read(given)) if given else Fitted()
        )
    names, packed = ShardWriter(staging, checkpoint).outer_names(number), Weights({}, {})
    for rounded in given:
        if f"{rounded.table.name}.weight" in names:
            packed |= rounded.read(store)
    return shards.write_outer(checkpoint, staging, stock, number, packed)


def export_shard(worker: Worker, checkpoint: str, staging: Path, stock: bool, task: ShardTask) -> Written:
    return write_shard(worker.store, worker.reader.checkpoints[checkpoint], staging, stock, task)
