"""Writing and checksums, which run behind the computation."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any


class Background:
    """Runs one task at a time, so at most one task's tensors wait in memory."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self._deferred: list[Callable[[], Any]] = []
        self._results: list[Any] = []

    def submit(self, task: Callable[..., None], *args: Any) -> None:
        self.flush()
        self._running = self._thread.submit(task, *args)

    def defer(self, task: Callable[..., Any], *args: Any) -> None:
        """For a task to call: leaves the rest of its work until `catch_up` or `flush`."""
        self._deferred.append(partial(task, *args))

    def _run_deferred(self, earlier: Future[None] | None) -> None:
        if earlier is not None:
            earlier.result()
        while self._deferred:
            self._results.append(self._deferred.pop()())

    def catch_up(self) -> None:
        """Starts the deferred work."""
        self._running = self._thread.submit(self._run_deferred, self._running)

    def flush(self) -> None:
        """Waits for all work, and raises what it raised."""
        running, self._running = self._running, None
        self._run_deferred(running)

    def results(self) -> list[Any]:
        """What deferred work has returned since the last call."""
        self.flush()
        results, self._results = self._results, []
        return results

    def close(self) -> None:
        self._thread.shutdown()
