"""A folder on a local or shared disk. Files are published by a rename, and the system holds the lock."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rankfold.storage.folder import FULL, TEMPORARY, Folder, InUse, retrying, unless_full

_CHUNK_BYTES = 1 << 20


def _sync(path: Path | str, folder: int | None = None) -> None:
    descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming_full_disk(folder: Path | str) -> Iterator[None]:
    """A failed write names no file, and a job may use several disks."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL and error.filename is None:
            error.filename = str(folder)
        raise


class DiskFolder(Folder):
    def __init__(self, location: str) -> None:
        self.path = Path(location).expanduser().resolve()
        self.location = str(self.path)

    def names(self, subfolder: str = "") -> list[str]:
        path = self.path / subfolder
        return (
            retrying(lambda: sorted(entry.name for entry in path.iterdir())) if self.exists(subfolder) else []
        )

    def exists(self, name: str) -> bool:
        return retrying((self.path / name).exists)

    def is_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def read(self, name: str) -> bytes:
        return retrying((self.path / name).read_bytes)

    def chunks(self, name: str) -> Iterator[bytes]:
        with (self.path / name).open("rb") as file:
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    def stamp(self, name: str) -> str:
        status = retrying((self.path / name).stat)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def write(self, name: str, content: bytes) -> None:
        draft = (self.path / name).with_name(TEMPORARY + uuid.uuid4().hex)

        def attempt() -> None:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            self.move_in(draft, name)

        try:
            with naming_full_disk(self.path):
                retrying(attempt)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            raise

    def move_in(self, file: Path, name: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        _sync(file)
        file.replace(self.path / name)
        _sync((self.path / name).parent)

    def remove(self, name: str) -> None:
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def remove_if_empty(self, subfolder: str = "") -> None:
        with suppress(OSError):
            (self.path / subfolder).rmdir()

    def size(self, name: str = "") -> int:
        top = self.path / name
        return sum(path.stat().st_size for path in (top, *top.rglob("*")) if path.is_file())

    @contextmanager
    def zarr_store(self, subfolder: str) -> Iterator[Any]:
        path = self.path / subfolder
        fresh = not path.exists()
        with naming_full_disk(self.path):
            yield path
            for _, _, files, folder in os.fwalk(path) if fresh and path.exists() else ():
                for name in files:
                    _sync(name, folder)
                os.fsync(folder)

    @contextmanager
    def workspace(self, scratch: str | None) -> Iterator[Path]:
        # It lies inside the folder, so that a file is moved in by a rename. Its name is new each time, so
        # that a worker that outlives its run cannot write into the next one's.
        path = self.path / f"{TEMPORARY}staging-{uuid.uuid4().hex[:12]}"
        path.mkdir(parents=True)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)  # the next writer removes what is left

    @contextmanager
    def on_disk(self, scratch: str | None) -> Iterator[Path]:
        yield self.path

    @contextmanager
    def exclusive(self, holder: str, in_use: InUse, prefix: str = "") -> Iterator[None]:
        lock = FileLock(self.path / f"{prefix}lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise in_use(self.location, self.holder(prefix) or "another run") from None
        try:
            with unless_full():
                self.write(f"{prefix}holder", holder.encode())
            yield
        finally:
            lock.release()
