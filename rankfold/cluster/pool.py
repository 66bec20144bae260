"""A numbered group of workers, each of which runs the steps given to it in order.

A step is a function whose first argument is the worker. Steps and their results are small messages: tensors
move between the workers by collectives. Only generation passes one step's handle to the next, where it
arrives as the value.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankfold.workers.host import Host
from rankfold.workers.rendezvous import FileRendezvous
from rankfold.workers.worker import Worker

Handle = Any
Step = Callable[..., Any]
MakeWorker = Callable[[str], Worker]  # on a device


class Pool(ABC):
    device: str
    # Of each worker, while the group runs.
    nodes: list[str]
    hosts: list[Host]

    @property
    def size(self) -> int:
        return len(self.nodes)

    @abstractmethod
    def start(self) -> None:
        """Starts a new group, which may be smaller than the last if the cluster has shrunk."""

    @abstractmethod
    def stop(self) -> None:
        """Ends every worker, whatever it is doing."""

    def close(self) -> None:
        self.stop()

    @abstractmethod
    def call(self, worker: int, step: Step, *args: Any) -> Handle: ...

    @abstractmethod
    def supply(self, value: Any) -> Callable[[], Any]:
        """A function by which a worker gets `value`, when it wants it."""

    @abstractmethod
    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        """Raises the first failure at once: its peers may be waiting in a collective, and never end."""

    def run_each(self, step: Step, arguments: Mapping[int, Iterable[Any]]) -> list[Any]:
        """Runs `step` on the workers that have `arguments`."""
        return self.fetch([self.call(worker, step, *args) for worker, args in arguments.items()])

    def run(self, step: Step, *args: Any) -> list[Any]:
        return self.run_each(step, dict.fromkeys(range(self.size), args))

    def _join(self, addresses: Sequence[str], folder: str | None) -> None:
        """Connects the new workers. They meet in `folder` if they all run on this machine."""
        if self.size > 1:
            if folder:
                rendezvous = FileRendezvous(str(Path(folder, uuid.uuid4().hex)))
            else:
                (rendezvous,) = self.run_each(Worker.serve_rendezvous, {0: addresses[:1]})
            self.run_each(
                Worker.join, {i: (rendezvous, i, self.nodes, own) for i, own in enumerate(addresses)}
            )
        self.hosts = self.run(Worker.host)
