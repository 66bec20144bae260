"""A lock on S3, which has none: a numbered object that its holder keeps rewriting, and deletes at the end.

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

from rankfold.storage.folder import Folder, InUse

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_UNKNOWN = "another run"
# A killed run leaves a lease on its store and on each output. One wait is enough for them all.
_dead_holders: set[str] = set()


def _parse(lease: bytes) -> tuple[str, bool]:
    """The holder, and whether it gave the lease up, which earlier releases mark with a null renewal."""
    try:
        fields = json.loads(lease)
        return str(fields["holder"]), fields["renewal"] is None
    except (ValueError, KeyError, TypeError):
        return _UNKNOWN, False


class Lease:
    def __init__(
        self, folder: Folder, create: Callable[[str, bytes], None], holder: str, in_use: InUse, prefix: str
    ) -> None:
        self._folder, self._create, self._holder, self._in_use = folder, create, holder, in_use
        self._prefix, self._place = prefix, f"{prefix}lease"
        self._ending = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def _text(self, renewal: int) -> bytes:
        return json.dumps({"holder": self._holder, "renewal": renewal}).encode()

    def _names(self) -> list[str]:
        return [f"{self._place}/{name}" for name in self._folder.names(self._place) if name.isdecimal()]

    def _holder_of(self, name: str) -> str:
        try:
            return _parse(self._folder.read(name))[0]
        except FileNotFoundError:
            return _UNKNOWN

    def _wait_until_expired(self, name: str) -> None:
        """Raises FileNotFoundError if the lease is deleted meanwhile."""
        first = self._folder.read(name)
        holder, given_up = _parse(first)
        if given_up or holder in _dead_holders:
            return
        log.info("waiting up to %g s to see whether %s still runs", LEASE_SECONDS, holder)
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 30)
            if (lease := self._folder.read(name)) != first:
                raise self._in_use(self._folder.location, _parse(lease)[0])
        if holder != _UNKNOWN:
            _dead_holders.add(holder)

    def _expired(self) -> list[str]:
        """The earlier leases, once it is known that none is held."""
        while names := self._names():
            with suppress(FileNotFoundError):
                self._wait_until_expired(names[-1])
                return names
            time.sleep(LEASE_SECONDS / 30)
        return []

    def __enter__(self) -> None:
        earlier = self._expired()
        number = int(earlier[-1].rpartition("/")[2]) + 1 if earlier else 0
        self._name = f"{self._place}/{number:08d}"
        try:
            self._create(self._name, self._text(0))
        except FileExistsError:
            if (other := self._holder_of(self._name)) != self._holder:  # else a retry met our first attempt
                raise self._in_use(self._folder.location, other) from None
        # Numbers start again once all are deleted, so a rival may have taken another one than ours.
        if rivals := sorted(set(self._names()) - {*earlier, self._name}):
            self._folder.remove(self._name)
            raise self._in_use(self._folder.location, self._holder_of(rivals[-1]))
        for name in earlier:
            self._folder.remove(name)
        self._folder.write(f"{self._prefix}holder", self._holder.encode())
        self._renewer.start()

    def _is_lost(self, names: list[str]) -> bool:
        return names[-1] != self._name or self._holder_of(self._name) not in (self._holder, _UNKNOWN)

    def _renew(self) -> None:
        for renewal in count(1):
            if self._ending.wait(LEASE_SECONDS / 6):
                return
            with suppress(OSError):  # the job's own writes report a server that stays away
                if (names := self._names()) and self._is_lost(names):
                    log.error("another run has taken over %s", self._folder.location)
                    _thread.interrupt_main()
                    return
                self._folder.write(self._name, self._text(renewal))

    def __exit__(self, *exception: object) -> None:
        self._ending.set()
        self._renewer.join()
        with suppress(OSError):
            if self._holder_of(self._name) in (self._holder, _UNKNOWN):
                self._folder.remove(self._name)
