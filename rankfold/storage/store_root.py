"""A store's folder as a whole: its label, its lock, the running job's status, and freeing it.

Nothing here needs torch, so `status` and `clean` answer at once.
"""

import json
import os
import socket
import time
import uuid
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import Any

from rankfold.errors import InputError
from rankfold.storage.folder import TEMPORARY
from rankfold.storage.locations import open_folder

FORMAT_VERSION = 2
LABEL = "rankfold-store.json"
_STATUS = "status.json"
_OURS = ("artifacts", _STATUS, "holder", "lease", "lock", LABEL)


class StoreRoot:
    def __init__(self, location: str) -> None:
        self.folder = open_folder(location)

    def _version(self) -> int:
        return json.loads(self.folder.read(LABEL))["format_version"]

    def check(self) -> bool:
        """Whether the store exists. Refuses a folder that is neither empty nor a store that we can read."""
        try:
            names = [name for name in self.folder.names() if not name.startswith(TEMPORARY)]
        except OSError as error:
            raise InputError(f"store: cannot use {self.folder.location}: {error}") from None
        if names and LABEL not in names:
            raise InputError(f"store: {self.folder.location} holds other files; name a new or empty folder")
        if names and (version := self._version()) > FORMAT_VERSION:
            raise InputError(f"store: {self.folder.location} has format {version}; upgrade rankfold")
        return bool(names)

    def create(self) -> None:
        """Also relabels an earlier format, which an earlier release could misread once we add to it."""
        try:
            if not self.check() or self._version() < FORMAT_VERSION:
                self.folder.write(LABEL, json.dumps({"format_version": FORMAT_VERSION}).encode())
        except OSError as error:
            raise InputError(f"store: cannot write to {self.folder.location}: {error}") from None

    def exclusive(self) -> AbstractContextManager[None]:
        """One coordinator per store at a time."""
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        holder = (
            f"process {os.getpid()} on {socket.gethostname()} (run {uuid.uuid4().hex[:8]}, since {started})"
        )
        return self.folder.exclusive(holder)

    def holder(self) -> str | None:
        """Differs for every run, so it also tells whether two processes see the same store."""
        return self.folder.read("holder").decode() if self.folder.exists("holder") else None

    def write_status(self, status: dict[str, Any]) -> None:
        with suppress(OSError):  # no job should fail over its status
            self.folder.write(_STATUS, json.dumps(status | {"updated": time.time()}).encode())

    def read_status(self) -> dict[str, Any] | None:
        return json.loads(self.folder.read(_STATUS)) if self.check() and self.folder.exists(_STATUS) else None

    def clean(self) -> int:
        """Removes what rankfold put here, and nothing else. Returns the bytes freed."""
        if not self.check():
            return 0
        before = self.folder.size()
        with self.exclusive():
            names = self.folder.names()
            drafts = [name for name in names if name.startswith(TEMPORARY)]
            # With the label left, the store stays usable beside a user's files.
            shared = any(name not in _OURS for name in set(names) - set(drafts))
            for name in [*drafts, *_OURS[: -1 if shared else None]]:
                self.folder.remove(name)
        freed = before - self.folder.size()
        self.folder.remove_if_empty()
        return max(freed, 0)
