"""One worker in the coordinator's own process. A handle is the value itself."""

from collections.abc import Sequence
from typing import Any

from rankfold.cluster.pool import Handle, Pool, StateFactory, Step


class InProcessPool(Pool):
    def __init__(self, make_state: StateFactory, device: str) -> None:
        super().__init__()
        self.device, self.nodes = device, ["here"]
        self._state = make_state(device)

    def call(self, rank: int, step: Step, *args: Any) -> Handle:
        return self._state(step, *args)

    def share(self, value: Any) -> Handle:
        return value

    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)

    def first_done(self, handles: Sequence[Handle]) -> int:
        return 0

    def close(self) -> None:
        del self._state
