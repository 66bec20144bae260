"""Refine: data-parallel Adam on a fitted layer's factors, toward the teacher's output.

Every worker takes gradients on its own sequences. The worker that fitted a matrix holds its metrics, so it
also holds its optimiser. The result is kept only if it helps on sequences that it did not see.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rankfold.methods.products import linear
from rankfold.methods.refinement import WhitenedFactor, rate_at
from rankfold.models.checkpoint import Weights
from rankfold.models.structure import Group, Projection
from rankfold.workers.encoding import Fitted
from rankfold.workers.publishing import share
from rankfold.workers.sequential.solve import Truncation
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.statistics import has_gap, is_wide, output_damping
from rankfold.workers.sums import Sums
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker

_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Factored:
    group: Group
    member: Projection
    owner: int
    truncation: Truncation | None  # on the owner alone

    @property
    def names(self) -> tuple[str, str]:
        return f"{self.member.name}.left.values", f"{self.member.name}.right.values"


def _schedule(task: LayerTask, length: int) -> Iterator[list[int]]:
    """Each step's sequences."""
    per_step = max(1, min(_STEP_TOKENS // length, task.samples // 8))
    generator = np.random.default_rng([task.seed, task.index, 2])
    queue: list[int] = []
    for _ in range(task.recipe.refine_steps):
        if len(queue) < per_step:
            queue = generator.permutation(task.samples).tolist()
        yield queue[:per_step]
        del queue[:per_step]


def _optimizers(worker: Worker, task: LayerTask, matrix: Factored) -> tuple[WhitenedFactor, WhitenedFactor]:
    truncation, diagonal = matrix.truncation, None
    assert truncation is not None
    if task.recipe.output_metric != "none" and not is_wide(matrix.member, task.recipe):
        diagonal = task.statistics(worker, matrix.group).damped_output_diagonal(matrix.member)
    return (
        WhitenedFactor(truncation.left.T, truncation.output_metric, truncation.last_sigma, diagonal),
        WhitenedFactor(truncation.right, truncation.input_metric, truncation.last_sigma),
    )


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


def _descend(streams: Streams, fitted: Fitted, matrices: list[Factored], metric: Tensor | None) -> Fitted:
    """Returns this worker's own matrices after the last step."""
    worker, task, group = streams.worker, streams.task, streams.worker.group
    ranks = {matrix.member.name: task.choices[matrix.member.name].rank or 0 for matrix in matrices}
    shapes: dict[int, dict[str, tuple[int, ...]]] = {matrix.owner: {} for matrix in matrices}
    for matrix in matrices:
        member, (left, right) = matrix.member, matrix.names
        shapes[matrix.owner] |= {left: (member.m, ranks[member.name]), right: (ranks[member.name], member.n)}
    # One buffer of factors and one of gradients for each owner.
    factors, gradients = ({o: Sums(own, worker.device) for o, own in shapes.items()} for _ in range(2))
    own = [(matrix, *_optimizers(worker, task, matrix)) for matrix in matrices if matrix.owner == group.id]
    for matrix, left_factor, right_factor in own:
        factors[group.id][matrix.names[0]].copy_(left_factor.start.T)
        factors[group.id][matrix.names[1]].copy_(right_factor.start)

    blank = {name: value.clone() for part in factors.values() for name, value in part.items()}
    forms = {name: {"form": "low-rank", "rank": rank} for name, rank in ranks.items()}
    student = streams.build(fitted | Fitted(Weights(blank, forms)))
    parameters = {name: student.get_parameter(name).requires_grad_() for name in blank}
    for step, sequences in enumerate(_schedule(task, worker.shape[1])):
        for owner, part in factors.items():
            group.broadcast(part.flat, owner)
            for name, value in part.items():
                parameters[name].copy_(value).grad = None
        for output, _, pull in _errors(streams, student, metric, sequences):
            output.backward(pull.to(output.dtype))
        for owner, part in gradients.items():
            for name, total in part.items():
                total.zero_() if (gradient := parameters[name].grad) is None else total.copy_(gradient)
            group.reduce(part.flat, owner)
        rate = rate_at(step, task.recipe.refine_steps, task.recipe.refine_rate)
        for matrix, left_factor, right_factor in own:
            (left, right), values, totals = matrix.names, factors[group.id], gradients[group.id]
            values[left].copy_(left_factor.step(totals[left].T, rate).T)
            values[right].copy_(right_factor.step(totals[right], rate))

    refined = Fitted()
    for matrix, _, _ in own:
        pair = (factors[group.id][name] for name in matrix.names)
        refined |= task.encoder(worker, matrix.group).factored(matrix.member, *pair)
    return refined


def refine(worker: Worker, streams: Streams, fitted: Fitted, matrices: list[Factored]) -> Fitted:
    """The teacher must have passed the layer. Returns the better fit, which the student then has."""
    metric = _residual_metric(worker, streams.task)
    candidates = [fitted, fitted | share(worker, _descend(streams, fitted, matrices, metric))]
    held_out, errors = (
        list(range(streams.task.samples, worker.shape[0])),
        torch.zeros(2, device=worker.device),
    )
    for error, candidate in zip(errors, candidates, strict=True):
        for _, distance, pull in _errors(streams, streams.build(candidate), metric, held_out):
            error += (distance * pull).sum()
    before, after = worker.group.all_reduce(errors).tolist()
    verdict = Fitted(notes={matrix.member.name: {"refined": after < before} for matrix in matrices})
    fitted = candidates[after < before] | verdict
    streams.install(fitted)
    for batch in worker.batches:
        streams.student.forget(batch)  # the blocks' outputs that it kept are those of the earlier fit
    return fitted
