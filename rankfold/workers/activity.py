"""Signs that a worker is making progress, for another thread to read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from rankfold.workers.fast_linear import FastLinear


@dataclass(frozen=True)
class Pulse:
    operations: int  # of torch, begun so far
    megabytes: int  # read from files and written to them
    computing: bool  # inside an operation on a CPU, which may take many minutes but does end


class Activity(FastLinear):
    """Extends the mode that every step runs under, as a second mode would slow each operation again."""

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self._on_cpu, self._operations = on_cpu, 0
        self._current: Callable[..., Any] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._operations, self._current = self._operations + 1, func
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            self._current = None

    def pulse(self) -> Pulse:
        current = self._current
        waiting = current is None or str(getattr(current, "__module__", "")).startswith("torch.distributed")
        files = psutil.Process().io_counters() if psutil.LINUX else None
        megabytes = (files.read_chars + files.write_chars) >> 20 if files else 0
        return Pulse(self._operations, megabytes, self._on_cpu and not waiting)
