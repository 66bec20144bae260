"""Tells the workers which weights to read next, and streams them to those that cannot see the checkpoint."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rankfold.cluster.pool import Pool, Step
from rankfold.models.checkpoint import Checkpoint, Part, read_ahead
from rankfold.workers.collectives import node_peers
from rankfold.workers.weights import ByteLayout, Request, Supply
from rankfold.workers.worker import Worker

log = logging.getLogger(__name__)

# What each worker reads for one step. The step takes it from `worker.reader`.
Round = dict[int, Request]


def in_rounds(tasks: Sequence[Any], workers: Sequence[int]) -> list[dict[int, Any]]:
    """Deals tasks out, one to a worker in each round."""
    return [dict(zip(workers, tasks[at:], strict=False)) for at in range(0, len(tasks), len(workers))]


class Feeder:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._opened: dict[str, tuple[Checkpoint, list[bool]]] = {}

    def open(self, checkpoint: Checkpoint) -> list[int]:
        """Makes it known to the workers. Returns those that see its files."""
        if checkpoint.id not in self._opened:
            sees = self._pool.run(Worker.open, checkpoint)
            self._opened[checkpoint.id] = checkpoint, sees
            if blind := sees.count(False):
                log.info(
                    "%d of %d workers cannot see %s, so it is streamed to them",
                    blind,
                    len(sees),
                    checkpoint.source.folder,
                )
        return [worker for worker, sees in enumerate(self._opened[checkpoint.id][1]) if sees]

    def _supplied(self, requests: Round) -> list[tuple[int, Request, Supply | None]]:
        supplies: dict[Request, Supply] = {}
        calls = []
        for worker, request in requests.items():
            checkpoint, sees = self._opened[request.part.checkpoint]
            if not (sees[worker] or request in supplies):
                supplies[request] = self._pool.supply(ByteLayout(checkpoint, request).read_own())
            calls.append((worker, request, None if sees[worker] else supplies[request]))
        return calls

    def feed(self, rounds: Iterable[Round]) -> Iterator[None]:
        """Yields once for each round, when the workers have been asked for it and for the next."""
        behind = False
        for calls in read_ahead(self._supplied, rounds):
            for worker, request, supply in calls:
                self._pool.call(worker, Worker.prefetch, request, supply)  # a failure shows at the step
            if behind:
                yield
            behind = True
        if behind:
            yield

    def _for_all(self, part: Part) -> Round:
        peers = [node_peers(self._pool.nodes, worker) for worker in range(self._pool.size)]
        return {worker: Request(part, own.index(worker), len(own)) for worker, own in enumerate(peers)}

    def request(self, part: Part, worker: int | None = None) -> None:
        """For the next step of one worker, or of all."""
        list(self.feed([self._for_all(part) if worker is None else {worker: Request(part)}]))

    def walk(self, parts: Sequence[Part]) -> Iterator[int]:
        """Yields each part's place in turn, for one step that all workers run."""
        return (number for number, _ in enumerate(self.feed(map(self._for_all, parts))))

    def spread(
        self, step: Step, tasks: dict[int, tuple[Any, ...]], part: Callable[[int], Part]
    ) -> Iterator[int]:
        """Runs `step` for each of `tasks` on one worker, which reads its `part`. Yields them when done."""
        rounds = in_rounds(list(tasks), range(self._pool.size))
        reads = ({worker: Request(part(number)) for worker, number in own.items()} for own in rounds)
        for _, own in zip(self.feed(reads), rounds, strict=True):
            self._pool.run_each(step, {worker: tasks[number] for worker, number in own.items()})
            yield from own.values()
