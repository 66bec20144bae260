"""A store's folder as a whole: its label, its lock, the running job's status, and freeing it.

Nothing here needs torch, so `status` and `clean` answer at once.
"""

import json
import logging
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from rankfold.errors import InputError, StoreInUseError
from rankfold.storage.folder import TEMPORARY, new_holder, unless_full
from rankfold.storage.locations import open_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
LABEL = "rankfold-store.json"
_STATUS = "status.json"
_OURS = ("artifacts", _STATUS, "holder", "lease", "lock", LABEL)


class StoreRoot:
    def __init__(self, location: str) -> None:
        self.folder = open_folder(location)

    def _read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is damaged."""
        with suppress(ValueError):
            if isinstance(fields := json.loads(self.folder.read(name)), dict):
                return fields
        return {}

    def _version(self) -> int:
        """0 if the label is damaged."""
        version = self._read_json(LABEL).get("format_version")
        return version if isinstance(version, int) else 0

    def check(self) -> bool:
        """Whether the store exists. Refuses a folder that is neither empty nor a store that we can read."""
        try:
            names = [name for name in self.folder.names() if not name.startswith(TEMPORARY)]
        except OSError as error:
            raise InputError(f"store: cannot use {self.folder.location}: {error}") from None
        if not names:
            return False
        if LABEL not in names:
            raise InputError(f"store: {self.folder.location} holds other files; name a new or empty folder")
        version = self._version()
        if version > FORMAT_VERSION:
            raise InputError(f"store: {self.folder.location} has format {version}; upgrade rankfold")
        # Artifacts carry their own checksums, so a store with nothing but our files needs only a new label.
        if not version and (others := sorted(set(names) - set(_OURS))):
            raise InputError(
                f"store: {self.folder.location}/{LABEL} is damaged, and the folder holds other files, such "
                f"as {others[0]}; move those away, or name a new folder"
            )
        return True

    def create(self) -> None:
        """Also relabels an earlier format, which an earlier release could misread once we add to it."""
        try:
            version = self._version() if self.check() else None
            if version == 0:
                log.warning("%s/%s is damaged, and is written again", self.folder.location, LABEL)
            if version != FORMAT_VERSION:
                self.folder.write(LABEL, json.dumps({"format_version": FORMAT_VERSION}).encode())
        except OSError as error:
            raise InputError(f"store: cannot write to {self.folder.location}: {error}") from None

    def exclusive(self, holder: str | None = None) -> AbstractContextManager[None]:
        """One coordinator per store at a time."""
        return self.folder.exclusive(holder or new_holder(), StoreInUseError)

    def holder(self) -> str | None:
        """Differs for every run, so it also tells whether two processes see the same store."""
        return self.folder.holder()

    def write_status(self, status: dict[str, Any]) -> None:
        with suppress(OSError):  # no job should fail over its status
            self.folder.write(_STATUS, json.dumps(status | {"updated": time.time()}).encode())

    def read_status(self) -> dict[str, Any] | None:
        if not self.check() or not self.folder.exists(_STATUS):
            return None
        return self._read_json(_STATUS)

    def clean(self) -> int:
        """Removes what rankfold put here, and nothing else. Returns the bytes freed."""
        if not self.check():
            return 0
        before = self.folder.size()
        with ExitStack() as held:
            with unless_full():  # a lock that cannot be created for lack of room is held by nobody
                held.enter_context(self.exclusive())
            names = self.folder.names()
            drafts = [name for name in names if name.startswith(TEMPORARY)]
            # With the label left, the store stays usable beside a user's files.
            shared = any(name not in _OURS for name in set(names) - set(drafts))
            for name in [*drafts, *_OURS[: -1 if shared else None]]:
                self.folder.remove(name)
        freed = before - self.folder.size()
        self.folder.remove_if_empty()
        return max(freed, 0)
