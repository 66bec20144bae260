"""A numbered set of workers, each of which runs the steps given to it in order.

A step's result is a handle. Passed to another step it arrives as the value, straight from the worker that
made it; only `fetch` brings a value to the coordinator.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Handle = Any
Step = Callable[..., Any]
# Builds a worker's state on a device. The state is called with a step and the step's arguments.
StateFactory = Callable[[str], Callable[..., Any]]


class Pool(ABC):
    device: str
    nodes: list[str]  # of each worker

    def __init__(self) -> None:
        self._unchecked: list[Handle] = []

    @property
    def size(self) -> int:
        return len(self.nodes)

    @abstractmethod
    def call(self, rank: int, step: Step, *args: Any) -> Handle: ...

    @abstractmethod
    def share(self, value: Any) -> Handle:
        """A value for many steps, which crosses the network once per node."""

    @abstractmethod
    def fetch(self, handles: Sequence[Handle]) -> list[Any]: ...

    @abstractmethod
    def first_done(self, handles: Sequence[Handle]) -> int: ...

    def recover(self) -> None:
        """Makes the pool usable after a failed step."""
        self._unchecked.clear()

    @abstractmethod
    def close(self) -> None: ...

    def call_all(self, step: Step, *args: Any) -> list[Handle]:
        return [self.call(rank, step, *args) for rank in range(self.size)]

    def send(self, rank: int, step: Step, *args: Any) -> None:
        """Runs a step that returns nothing. Its failure shows at the next `settle`."""
        self._unchecked.append(self.call(rank % self.size, step, *args))

    def send_all(self, step: Step, *args: Any) -> None:
        self._unchecked += self.call_all(step, *args)

    def settle(self) -> None:
        unchecked, self._unchecked = self._unchecked, []
        self.fetch(unchecked)

    def _ranks_by_node(self) -> list[list[int]]:
        return [
            [rank for rank, own in enumerate(self.nodes) if own == node] for node in dict.fromkeys(self.nodes)
        ]

    def reduce(self, combine: Step, parts: Sequence[Handle], owner: int) -> Handle:
        """Combines one part from each worker at `owner`, within each node first, always in the same order."""
        if len(nodes := self._ranks_by_node()) > 1:
            parts = [
                self.call(ranks[owner % len(ranks)], combine, *(parts[rank] for rank in ranks))
                for ranks in nodes
            ]
        return self.call(owner % self.size, combine, *parts)

    def reduce_in_slices(self, combine: Step, combine_slice: Step, parts: Sequence[Handle]) -> list[Handle]:
        """As `reduce`, for when all wait for the result: each of a node's workers combines one slice, so none
        reads more than one part's bytes. `combine_slice` first takes its slice's number, and their count."""
        nodes, slices = self._ranks_by_node(), []
        count = max(map(len, nodes))
        for number in range(count):
            adders = [ranks[number % len(ranks)] for ranks in nodes]
            sums = [
                self.call(adder, combine_slice, number, count, *(parts[rank] for rank in ranks))
                for adder, ranks in zip(adders, nodes, strict=True)
            ]
            slices.append(
                self.call(adders[number % len(nodes)], combine, *sums) if len(nodes) > 1 else sums[0]
            )
        return slices

    def map(self, step: Step, tasks: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Gives each task to whichever worker is free, and yields the results as they come."""
        running: dict[int, Handle] = {}

        def finish_one() -> Any:
            rank = list(running)[self.first_done(list(running.values()))]
            return self.fetch([running.pop(rank)])[0]

        for task in tasks:
            rank = next(rank for rank in range(self.size) if rank not in running)
            running[rank] = self.call(rank, step, *task)
            if len(running) == self.size:
                yield finish_one()
        while running:
            yield finish_one()
