"""Writing and checksums, which run behind the computation."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Background:
    """Runs one task at a time, so at most one task's tensors wait in memory."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[Any] | None = None
        self._results: list[Any] = []

    def submit(self, task: Callable[..., Any], *args: Any) -> None:
        self.flush()
        self._running = self._thread.submit(task, *args)

    def flush(self) -> None:
        """Waits for the task under way, and raises what it raised."""
        running, self._running = self._running, None
        if running is not None and (result := running.result()) is not None:
            self._results.append(result)

    def results(self) -> list[Any]:
        """What tasks have returned since the last call."""
        self.flush()
        results, self._results = self._results, []
        return results

    def close(self) -> None:
        self._thread.shutdown()
