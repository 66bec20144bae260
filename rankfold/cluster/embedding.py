"""The start of every pass: each sequence's input to the first layer."""

from contextlib import nullcontext
from itertools import zip_longest

from rankfold.cluster.digests import ends_key
from rankfold.cluster.pool import Pool
from rankfold.data.sequences import Sequences
from rankfold.models.checkpoint import Checkpoint
from rankfold.reporting.progress import Progress
from rankfold.storage.hashing import artifact_key
from rankfold.storage.store import Store
from rankfold.workers import embedding
from rankfold.workers.worker import Worker


def embed(
    pool: Pool,
    store: Store | None,
    checkpoint: Checkpoint,
    sequences: Sequences,
    shards: list[range],
    progress: Progress,
) -> None:
    """With a store, each image passes through the vision tower once for all passes and budgets."""
    keys: dict[int, str] = {}
    if store and sequences.image_samples:
        ends = ends_key(checkpoint)
        keys = {
            row: artifact_key("scene", ends=ends, inputs=s.digest)
            for row, s in sequences.image_samples.items()
        }
    unseen = {row for row in sequences.image_samples if not (store and store.has(keys[row]))}
    pool.send_all(
        Worker.load_outer, pool.share(checkpoint.load(checkpoint.stem(with_tower=bool(unseen))).tensors)
    )
    pool.send_all(embedding.embed_windows)
    with progress.bar("images", len(unseen)) if unseen else nullcontext(lambda unit: None) as advance:
        for turn in zip_longest(
            *([row for row in shard if row in sequences.image_samples] for shard in shards)
        ):
            inputs = {row: sequences.image_samples[row].inputs() for row in turn if row in unseen}
            pool.settle()
            for rank, row in enumerate(turn):
                if row is not None:
                    pool.send(rank, embedding.embed_image_sample, row, inputs.get(row), keys.get(row))
            for row in inputs:
                advance(f"row {row}")
    pool.send_all(Worker.load_outer, {})
