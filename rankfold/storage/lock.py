"""One coordinator per store."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from filelock import FileLock, Timeout

from rankfold.errors import InputError
from rankfold.storage.folder import Folder


@contextmanager
def exclusive(folder: Folder) -> Iterator[None]:
    """The operating system holds the lock, so a dead coordinator does not keep it."""
    lock = FileLock(folder.path / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        holder = folder.read("holder").decode() if folder.exists("holder") else "another run"
        raise InputError(f"store: {folder.location} is in use by {holder}; wait for it, or stop it") from None
    try:
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        folder.write("holder", f"process {os.getpid()} on {socket.gethostname()}, since {started}".encode())
        yield
    finally:
        lock.release()
