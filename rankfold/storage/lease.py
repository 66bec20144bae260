"""A lock for a store that has none: a numbered object that its holder keeps rewriting.

A newcomer watches the highest number. If it changes, its holder lives. If it stays as it is for the lease's
length, the newcomer creates the next number, which only one of several can do. No clocks are compared.
"""

import _thread
import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from rankfold.errors import StoreInUseError
from rankfold.storage.folder import Folder

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0


class Lease:
    def __init__(self, folder: Folder, create: Callable[[str, bytes], None], holder: str) -> None:
        self._folder, self._create, self._holder = folder, create, holder
        self._ending = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def _text(self, renewal: int | None) -> bytes:
        """A lease that was given up has no renewal count."""
        return json.dumps({"holder": self._holder, "renewal": renewal}).encode()

    def _outlast(self, name: str) -> None:
        first = lease = json.loads(self._folder.read(name))
        deadline = time.monotonic() + LEASE_SECONDS
        if lease["renewal"] is not None:
            log.info("waiting up to %g s to see whether %s still runs", LEASE_SECONDS, lease["holder"])
        while lease["renewal"] is not None and time.monotonic() < deadline:
            if lease != first:
                raise StoreInUseError(self._folder.location, lease["holder"])
            time.sleep(LEASE_SECONDS / 30)
            lease = json.loads(self._folder.read(name))

    def __enter__(self) -> None:
        earlier = self._folder.names("lease")
        if earlier:
            self._outlast(f"lease/{earlier[-1]}")
        self._number = int(earlier[-1]) + 1 if earlier else 0
        self._name = f"lease/{self._number:08d}"
        try:
            self._create(self._name, self._text(0))
        except FileExistsError:
            other = json.loads(self._folder.read(self._name))["holder"]
            if other != self._holder:  # else a retry has met our own first attempt
                raise StoreInUseError(self._folder.location, other) from None
        self._folder.write("holder", self._holder.encode())
        self._renewer.start()

    def _renew(self) -> None:
        for renewal in count(1):
            if self._ending.wait(LEASE_SECONDS / 6):
                return
            with suppress(OSError):  # the job's own writes report a store that stays away
                if self._folder.exists(f"lease/{self._number + 1:08d}"):
                    log.error("another run has taken over %s", self._folder.location)
                    _thread.interrupt_main()
                    return
                self._folder.write(self._name, self._text(renewal))

    def __exit__(self, *exception: object) -> None:
        self._ending.set()
        self._renewer.join()
        with suppress(OSError):
            if self._folder.exists(self._name):  # `clean` removes it
                self._folder.write(self._name, self._text(None))
