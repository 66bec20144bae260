"""Signs that a worker is making progress, for another thread to read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from rankfold.workers.collectives import Collectives
from rankfold.workers.fast_linear import FastLinear

_BUSY_BYTES = 1 << 18  # between two pulses; an idle Ray worker logs a few hundred


@dataclass(frozen=True)
class Pulse:
    operations: int  # of torch, of the group and on files, so far
    computing: bool  # inside an operation on a CPU, which may take many minutes but does end


class Activity(FastLinear):
    """Extends the mode that every step runs under, as a second mode would slow each operation again."""

    def __init__(self, group: Collectives) -> None:
        super().__init__()
        self._group, self._operations, self._inside = group, 0, False
        self._file_bytes, self._busy_pulses = 0, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._operations, self._inside = self._operations + 1, True
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            self._inside = False

    @contextmanager
    def as_one_operation(self) -> Iterator[None]:
        """Leaves the mode, for code that runs no model and whose many small operations it would slow."""
        self._operations, self._inside = self._operations + 1, True
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()
            self._inside = False

    def pulse(self) -> Pulse:
        files, group = psutil.Process().io_counters() if psutil.LINUX else None, self._group
        before, self._file_bytes = self._file_bytes, files.read_chars + files.write_chars if files else 0
        self._busy_pulses += self._file_bytes - before > _BUSY_BYTES
        computing = self._inside and group.device.type == "cpu" and not group.waiting
        return Pulse(self._operations + group.meetings + self._busy_pulses, computing)
