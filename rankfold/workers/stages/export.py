"""Export: the shards that no worker wrote while it fitted."""

from pathlib import Path

from rankfold.models.checkpoint import Checkpoint
from rankfold.storage.store import Store
from rankfold.workers import shards
from rankfold.workers.encoding import Fitted
from rankfold.workers.shards import Written
from rankfold.workers.worker import Worker

# A shard of tensors outside the layers by its number; or a layer by its index, with the key of any fit.
ShardTask = int | tuple[int, str | None]


def written_so_far(worker: Worker) -> list[Written]:
    return worker.background.results()


def can_write(worker: Worker, checkpoint: str, staging: Path) -> bool:
    return shards.can_write(worker.reader.checkpoints[checkpoint], staging)


def write_shard(store: Store, checkpoint: Checkpoint, staging: Path, task: ShardTask) -> Written:
    if isinstance(task, int):
        return shards.write_outer(checkpoint, staging, task)
    index, key = task
    return shards.write_layer(checkpoint, staging, index, Fitted.of(store.read(key)) if key else Fitted())


def export_shard(worker: Worker, checkpoint: str, staging: Path, task: ShardTask) -> Written:
    return write_shard(worker.store, worker.reader.checkpoints[checkpoint], staging, task)
