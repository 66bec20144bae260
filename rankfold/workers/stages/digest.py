"""Checksums of the source's files, taken while the coordinator reads the data."""

from pathlib import Path

from rankfold.storage.hashing import file_digest
from rankfold.storage.store import Artifact, Store
from rankfold.workers.worker import Worker


def _store_digests(store: Store, files: dict[str, Path]) -> None:
    for key, path in files.items():
        store.write(key, Artifact(facts={"digest": file_digest(path)}))


def digest_files(worker: Worker, files: dict[str, Path]) -> None:
    """`files` are by the keys that their digests are stored under."""
    worker.background.submit(_store_digests, worker.store, files)
