"""A place for files, on a disk or on S3. A file appears whole or not at all, and then survives a crash."""

import logging
import os
import socket
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from errno import EAGAIN, EBUSY, ECONNRESET, EDQUOT, EIO, ENOSPC, ESTALE, ETIMEDOUT
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

BUDGET_FOLDERS = ("keep-", "size-")  # how the outputs of a list of budgets begin
TEMPORARY = ".rankfold-"
RETRY_SECONDS = (0.2, 1, 4, 15)
_TRANSIENT = {EAGAIN, EBUSY, ECONNRESET, EIO, ESTALE, ETIMEDOUT}
FULL = {ENOSPC, EDQUOT}

# Makes the error for a lock that is taken, from the folder's location and the lock's holder.
InUse = Callable[[str, str], Exception]


def retrying[Result](action: Callable[[], Result]) -> Result:
    """Repeats an action that is safe to repeat, a few times, while it fails with a transient error."""
    for pause in RETRY_SECONDS:
        try:
            return action()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
            log.warning("%s; trying again in %g s", error, pause)
            time.sleep(pause)
    return action()


@contextmanager
def unless_full() -> Iterator[None]:
    """For a write that can be left out when there is no room for it."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL:
            raise


def new_holder() -> str:
    """Names one run in the locks that it takes."""
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    return f"process {os.getpid()} on {socket.gethostname()} (run {uuid.uuid4().hex[:8]}, since {started})"


class Folder(ABC):
    location: str

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]: ...

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]:
        """Reads a file of any size."""

    @abstractmethod
    def stamp(self, name: str) -> str:
        """A value that every write to the file changes, found without reading it."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def move_in(self, file: Path, name: str) -> None:
        """Takes over a file that was written in `workspace`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file or a whole subfolder, if it is there."""

    def remove_if_empty(self, subfolder: str = "") -> None:  # noqa: B027
        """S3 has no empty folders."""

    @abstractmethod
    def size(self, name: str = "") -> int:
        """The bytes of a file or a subfolder, and 0 if it is not there."""

    @abstractmethod
    def zarr_store(self, subfolder: str) -> AbstractContextManager[Any]:
        """Something that Zarr opens. What is written to it is durable when the context ends."""

    @abstractmethod
    def workspace(self, scratch: str | None) -> AbstractContextManager[Path]:
        """An empty local folder, removed afterwards."""

    @abstractmethod
    def on_disk(self, scratch: str | None) -> AbstractContextManager[Path]:
        """This folder's files, at a local path."""

    @abstractmethod
    def exclusive(self, holder: str, in_use: InUse, prefix: str = "") -> AbstractContextManager[None]:
        """Keeps out every other holder, until this one ends or dies.

        It may leave the files `holder` and `lock` behind. Their names start with `prefix`.
        """

    def holder(self, prefix: str = "") -> str | None:
        """Who took the lock last."""
        try:
            return self.read(f"{prefix}holder").decode(errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return None
