"""One worker in the coordinator's own process. A handle is the value itself."""

from collections.abc import Callable, Sequence
from typing import Any

from rankfold.cluster.pool import Handle, MakeWorker, Pool, Step
from rankfold.workers.worker import Worker


class InProcessPool(Pool):
    def __init__(self, make_worker: MakeWorker, device: str) -> None:
        self.device, self.nodes, self.hosts = device, ["here"], []
        self._make_worker = make_worker
        self._worker: Worker | None = None

    def start(self) -> None:
        self._worker = self._make_worker(self.device)
        # As before any work: pages that an earlier worker touched are not lost to this one.
        self.hosts = self.hosts or self.run(Worker.host)

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def call(self, worker: int, step: Step, *args: Any) -> Handle:
        assert self._worker is not None
        return self._worker(step, *args)

    def share(self, value: Any) -> Callable[[], Any]:
        return lambda: value

    def wait(self, handle: Handle) -> None:
        pass

    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)
