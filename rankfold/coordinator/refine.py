"""Refine: data-parallel Adam on a fitted layer, kept only if it helps on sequences that it did not see."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankfold.cluster.pool import Pool
from rankfold.methods.refinement import rate_at
from rankfold.models.structure import Group, Projection
from rankfold.workers import refine, streams
from rankfold.workers.encoding import Fitted
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker

_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Solved:
    group: Group
    member: Projection
    rank: int  # of the worker that holds its metrics


def _schedule(task: LayerTask, length: int) -> Iterator[list[int]]:
    per_step = max(1, min(_STEP_TOKENS // length, task.samples // 8))
    generator = np.random.default_rng([task.seed, task.index, 2])
    queue: list[int] = []
    for _ in range(task.recipe.refine_steps):
        if len(queue) < per_step:
            queue = generator.permutation(task.samples).tolist()
        yield queue[:per_step]
        del queue[:per_step]


def refine_layer(pool: Pool, task: LayerTask, solved: list[Solved], guard_windows: int, length: int) -> None:
    held_out = list(range(task.samples, task.samples + guard_windows))
    members = [matrix.member for matrix in solved]
    factors = [
        pool.call(matrix.rank, refine.start_optimizer, matrix.group, matrix.member) for matrix in solved
    ]
    pool.send_all(refine.start_trial, members, *factors)
    # A call takes as long as a small matrix's step, so each worker's matrices share one.
    ranks = [matrix.rank for matrix in solved]
    owned = {rank: [matrix.member for matrix in solved if matrix.rank == rank] for rank in ranks}
    for step, sequences in enumerate(_schedule(task, length)):
        pool.settle()
        pool.send_all(refine.take_gradients, owned, sequences, *factors)
        rate = rate_at(step, task.recipe.refine_steps, task.recipe.refine_rate)
        parts = {rank: pool.call_all(Worker.take, ("gradients", rank)) for rank in owned}
        totals = {rank: pool.reduce(Worker.add_up, part, rank) for rank, part in parts.items()}
        factors = [pool.call(rank, refine.step, owned[rank], rate, totals[rank]) for rank in owned]
    stepped = dict(zip(owned, factors, strict=True))
    refined = [pool.call(m.rank, refine.encode, m.group, m.member, stepped[m.rank]) for m in solved]
    before, after = np.sum(pool.fetch(pool.call_all(refine.compare, held_out, *refined)), axis=0)
    better = bool(after < before)
    verdict = Fitted(notes={member.name: {"refined": better} for member in members})
    pool.send_all(streams.install, *(refined if better else ()), verdict)
    pool.send_all(refine.forget_student)
