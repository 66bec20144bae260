"""Refine: data-parallel Adam on a fitted layer's factors, toward the teacher's output.

Every worker takes gradients on its own sequences, and steps the components that it holds: its share of every
matrix where all solved together, or else the whole of those that it solved. The result is kept only if it
helps on sequences that it did not see.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rankfold.methods.metric import Metric
from rankfold.methods.products import linear
from rankfold.methods.refinement import WhitenedFactor, rate_at
from rankfold.methods.team import ALONE, rows_of
from rankfold.models.checkpoint import Weights
from rankfold.models.structure import Group, Projection
from rankfold.workers.encoding import Fitted
from rankfold.workers.publishing import share
from rankfold.workers.sequential.solve import Solution
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.statistics import has_gap, is_wide, output_damping
from rankfold.workers.sums import Shapes, Sums
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker

_STEP_TOKENS = 8192


def _names(member: Projection) -> tuple[str, str]:
    return f"{member.name}.left.values", f"{member.name}.right.values"


def step_sequences(samples: int, length: int) -> int:
    return max(1, min(_STEP_TOKENS // length, samples // 8))


def _schedule(task: LayerTask, length: int) -> Iterator[list[int]]:
    """Each step takes one sequence from each stretch of them, so that the workers have equal work."""
    per_step = step_sequences(task.samples, length)
    generator = np.random.default_rng([task.seed, task.index, 2])

    def shuffled(stretch: NDArray[np.int64]) -> Iterator[int]:
        while True:
            yield from generator.permutation(stretch).tolist()

    stretches = map(shuffled, np.array_split(np.arange(task.samples), per_step))
    return islice(map(list, zip(*stretches, strict=True)), task.recipe.refine_steps)


def _optimizers(
    worker: Worker, task: LayerTask, group: Group, solution: Solution
) -> tuple[slice, WhitenedFactor, WhitenedFactor]:
    """This worker's components of a matrix, and what steps them in each factor."""
    member, statistics, diagonal = solution.member, task.statistics(worker, group), None
    assert (
        isinstance(solution.left, Tensor)
        and isinstance(solution.right, Tensor)
        and solution.last_sigma is not None
    )
    wide, sigma = is_wide(member, task.recipe), float(solution.last_sigma)
    if task.recipe.output_metric != "none" and not wide:
        diagonal = task.choices[member.name].kept_rows(statistics.damped_output_diagonal(member))
    own = rows_of(worker.group if task.recipe.keeps_basis else ALONE, len(solution.right))
    left = WhitenedFactor(
        solution.left.T[own], statistics.near(member) if wide else Metric(), sigma, diagonal
    )
    return own, left, WhitenedFactor(solution.right[own], solution.metric, sigma)


def _residual_metric(worker: Worker, task: LayerTask) -> Tensor | None:
    """C of the residual stream at the layer's output, where a target has stored it."""
    groups = [group for group in task.groups if has_gap(group.members[0], task.recipe)]
    if not groups or task.recipe.output_metric == "none":
        return None
    C = task.statistics(worker, groups[-1]).output_gram(groups[-1].members[0])
    C.diagonal().add_(output_damping(task.recipe).ridge(C.diagonal()))
    return C.float()


def _errors(
    streams: Streams, student: nn.Module, metric: Tensor | None, sequences: list[int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The student's output, its distance d from the teacher's, and Cd, on this worker's `sequences`."""
    for batch in streams.worker.batches:
        if rows := [batch.sequences.index(sequence) for sequence in sequences if sequence in batch.sequences]:
            with torch.enable_grad():
                output = streams.worker.model.run(
                    streams.task.index, student, streams.student.hidden(batch)[rows]
                )
            distance = output.float() - streams.teacher.hidden(batch)[rows]
            yield output, distance, distance if metric is None else linear(distance, metric)


def _descend(
    streams: Streams, groups: dict[Projection, Group], solved: list[Solution], metric: Tensor | None
) -> Sums:
    """Every factor of the matrices in `groups`, after the last step."""
    worker, task, shapes = streams.worker, streams.task, Shapes()
    ranks = {member: task.choices[member.name].rank or 0 for member in groups}
    for member, rank in ranks.items():
        m, n = task.choices[member.name].shape(member)
        shapes |= dict(zip(_names(member), [(m, rank), (rank, n)], strict=True))
    factors, gradients = Sums(shapes, worker.device), Sums(shapes, worker.device)
    held = [
        (_names(s.member), *_optimizers(worker, task, groups[s.member], s))
        for s in solved
        if s.member in groups
    ]

    def gather(values: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each worker adds its own components to zeros."""
        factors.flat.zero_()
        for ((left, right), own, _, _), (left_values, right_values) in zip(held, values, strict=True):
            factors[left].T[own], factors[right][own] = left_values, right_values
        worker.group.all_reduce(factors.flat)

    gather((left.start, right.start) for _, _, left, right in held)
    forms = {
        member.name: {"form": "low-rank", "rank": rank} | task.choices[member.name].narrowing
        for member, rank in ranks.items()
    }
    student = streams.build(Fitted(Weights({name: value.clone() for name, value in factors.items()}, forms)))
    parameters = {name: student.get_parameter(name).requires_grad_() for name in factors}
    for step, sequences in enumerate(_schedule(task, worker.shape[1])):
        for name, parameter in parameters.items():
            parameter.copy_(factors[name]).grad = None
        for output, _, pull in _errors(streams, student, metric, sequences):
            output.backward(pull.to(output.dtype))
        for name, total in gradients.items():
            total.zero_() if (gradient := parameters[name].grad) is None else total.copy_(gradient)
        worker.group.all_reduce(gradients.flat)
        rate = rate_at(step, task.recipe.refine_steps, task.recipe.refine_rate)
        gather(
            (left.step(gradients[names[0]].T[own], rate), right.step(gradients[names[1]][own], rate))
            for names, own, left, right in held
        )
    return factors


def refine(worker: Worker, streams: Streams, fitted: Fitted, solved: list[Solution]) -> Fitted:
    """The teacher must have passed the layer. Returns the better fit, which the student then has."""
    task, forms = streams.task, fitted.weights.forms
    groups = {
        member: group
        for group in task.groups
        for member in group.members
        if forms.get(member.name, {}).get("form") in ("low-rank", "pivot") and not member.experts
    }
    if not groups:
        return fitted
    metric, own = _residual_metric(worker, task), Fitted()
    factors = _descend(streams, groups, solved, metric)
    for number, (member, group) in enumerate(groups.items()):
        if worker.group.owns(number):
            own |= task.encoder(worker, group).factored(member, *map(factors.__getitem__, _names(member)))
    candidates = [Fitted(), share(worker, own)]
    held_out, errors = (
        list(range(streams.task.samples, worker.shape[0])),
        torch.zeros(2, device=worker.device),
    )
    for error, candidate in zip(errors, candidates, strict=True):
        for _, distance, pull in _errors(streams, streams.build(candidate), metric, held_out):
            error += (distance * pull).sum()
    before, after = worker.group.all_reduce(errors).tolist()
    streams.install(candidates[after < before])
    verdict = Fitted(notes={member.name: {"refined": after < before} for member in groups})
    for batch in worker.batches:
        streams.student.forget(batch)  # the blocks' outputs that it kept are those of the earlier fit
    return fitted | candidates[after < before] | verdict
