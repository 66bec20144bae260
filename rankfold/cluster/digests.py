"""Digests of a checkpoint's content."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from rankfold.cluster.engine import Engine
from rankfold.models.checkpoint import Checkpoint
from rankfold.storage.hashing import artifact_key, file_digest, tensor_digest
from rankfold.storage.store import Artifact, Store
from rankfold.workers.stages.digest import digest_files
from rankfold.workers.worker import Worker

_WORTH_WORKERS = 1 << 30  # bytes; fewer take under a second


def _digest_key(path: Path) -> str:
    """A file is read again only when it may have changed: no write leaves its change time as it was."""
    status = path.stat()
    identity = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return artifact_key("digest", file=identity)


def content_digest(store: Store, path: Path, known: str | None = None) -> str:
    """`known` is what the file's writer found."""
    facts = store.cached(
        _digest_key(path), lambda: Artifact(facts={"digest": known or file_digest(path)})
    ).facts
    return facts["digest"]


def start_digests(engine: Engine, store: Store, checkpoint: Checkpoint) -> Callable[[], object]:
    """Deals the files without a stored digest to the workers that see them. Returns a function that waits."""
    files = [(key, path) for path in checkpoint.files if not store.has(key := _digest_key(path))]
    if sum(path.stat().st_size for _, path in files) < _WORTH_WORKERS:
        return lambda: None
    workers = engine.feeder.open(checkpoint)
    engine.pool.run_each(digest_files, {w: [dict(files[at :: len(workers)])] for at, w in enumerate(workers)})
    return lambda: engine.pool.run(Worker.flush)


def model_key(store: Store, checkpoint: Checkpoint) -> str:
    blueprint = checkpoint.blueprint
    code = {name: content.hex() for name, content in blueprint.code.items()}
    weights = [content_digest(store, path) for path in checkpoint.files]
    config = blueprint.config | ({"quantization_config": q} if (q := blueprint.quantisation) else {})
    return artifact_key("model", config=config, code=code, forms=blueprint.forms, weights=weights)


@lru_cache(4)
def ends_key(checkpoint: Checkpoint) -> str:
    """Of all but the layers' weights."""
    names = sorted(checkpoint.outer_names())
    digests = [tensor_digest(tensor) for name in names for tensor in checkpoint.read([name]).values()]
    return artifact_key("ends", config=checkpoint.blueprint.config, names=names, digests=digests)
