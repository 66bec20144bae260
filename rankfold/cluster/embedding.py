"""The start of every pass: each sequence's input to the first layer."""

from contextlib import nullcontext
from itertools import zip_longest

from rankfold.cluster.digests import ends_key
from rankfold.cluster.engine import Engine
from rankfold.cluster.pool import Handle
from rankfold.data.sequences import Sequences
from rankfold.models.checkpoint import Checkpoint
from rankfold.storage.hashing import artifact_key
from rankfold.workers.stages.embed import drop_outer, embed_images, embed_windows
from rankfold.workers.worker import OWN


def embed(engine: Engine, checkpoint: Checkpoint, sequences: Sequences, side: str = OWN) -> None:
    """With a store, each image passes through the vision tower once for all passes and budgets."""
    pool, store, samples = engine.pool, engine.store, sequences.image_samples
    keys: dict[int, str] = {}
    if store and samples:
        ends = ends_key(checkpoint)
        keys = {row: artifact_key("scene", ends=ends, inputs=one.digest) for row, one in samples.items()}
    unseen = {row for row in samples if not (store and store.has(keys[row]))}
    engine.feeder.request(checkpoint.stem(with_tower=bool(unseen)))
    pool.run(embed_windows, side)
    shards = ([row for row in own.shard if row in samples] for own in engine.resources(len(sequences)))
    with engine.progress.bar("images", len(unseen)) if unseen else nullcontext(lambda unit: None) as advance:
        running: list[Handle] = []
        for turn in zip_longest(*shards):
            # The next images are prepared while the workers are busy with these.
            inputs = {row: samples[row].inputs() for row in turn if row in unseen}
            pool.fetch(running)
            running = [
                pool.call(worker, embed_images, side, row, inputs.get(row), keys.get(row))
                for worker, row in enumerate(turn)
                if row is not None
            ]
            for row in inputs:
                advance(f"row {row}")
        pool.fetch(running)
    pool.run(drop_outer, side)
