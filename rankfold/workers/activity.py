"""Signs that a worker is making progress, for another thread to read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from rankfold.workers.collectives import Collectives
from rankfold.workers.fast_linear import FastLinear


@dataclass(frozen=True)
class Pulse:
    operations: int  # of torch and of the group, begun so far
    megabytes: int  # read from files and written to them
    computing: bool  # inside an operation on a CPU, which may take many minutes but does end


class Activity(FastLinear):
    """Extends the mode that every step runs under, as a second mode would slow each operation again."""

    def __init__(self, group: Collectives) -> None:
        super().__init__()
        self._group, self._operations, self._inside = group, 0, False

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
        megabytes = (files.read_chars + files.write_chars) >> 20 if files else 0
        computing = self._inside and group.device.type == "cpu" and not group.waiting
        return Pulse(self._operations + group.meetings, megabytes, computing)
