"""A place for files, on a disk or on S3. A file appears whole or not at all, and then survives a crash."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from errno import EAGAIN, EBUSY, ECONNRESET, EIO, ESTALE, ETIMEDOUT
from pathlib import Path
from typing import Any, TypeVar

log = logging.getLogger(__name__)
Result = TypeVar("Result")

TEMPORARY = ".rankfold-"
RETRY_SECONDS = (0.2, 1, 4, 15)
_TRANSIENT = {EAGAIN, EBUSY, ECONNRESET, EIO, ESTALE, ETIMEDOUT}


def retrying(action: Callable[[], Result]) -> Result:
    """Repeats an action that is safe to repeat, a few times, while its failure may pass."""
    for pause in RETRY_SECONDS:
        try:
            return action()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
            log.warning("%s; trying again in %g s", error, pause)
            time.sleep(pause)
    return action()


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
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def move_in(self, file: Path, name: str) -> None:
        """Takes over a file that was written in `workspace`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file or a whole subfolder, if it is there."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """S3 has no empty folders."""

    @abstractmethod
    def size(self) -> int: ...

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
    def exclusive(self, holder: str) -> AbstractContextManager[None]:
        """Keeps out every other holder. One that dies does not keep its hold."""
