"""One worker in the coordinator's own process. A handle is the value itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankfold.cluster.pool import Handle, MakeWorker, Pool, Step
from rankfold.errors import RankfoldError, WorkerLostError
from rankfold.workers.worker import Worker


class InProcessPool(Pool):
    def __init__(self, make_worker: MakeWorker, device: str) -> None:
        self.device, self.nodes, self.hosts = device, ["here"], []
        self._make_worker = make_worker
        self._worker: Worker | None = None

    def start(self) -> None:
        self._worker = self._make_worker(self.device)
        try:
            self.run(lambda worker: torch.ones(1, device=worker.device).item())
        except WorkerLostError as error:  # some CUDA errors last as long as the process
            raise RankfoldError(
                f"{error}. This process cannot use it again. The same command resumes the job, and with "
                "`cluster.address: local` a failed worker is replaced"
            ) from None
        # As before any work: pages that an earlier worker touched are not lost to this one.
        self.hosts = self.hosts or self.run(Worker.host)

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def call(self, worker: int, step: Step, *args: Any) -> Handle:
        assert self._worker is not None
        return self._worker(step, *args)

    def supply(self, value: Any) -> Callable[[], Any]:
        return lambda: value

    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)
