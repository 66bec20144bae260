"""Gradient steps on a layer's factors, toward the teacher's output.

Every worker takes gradients on its own sequences. The worker that fitted a matrix holds its metrics, so it
also holds its optimiser and hands out the new factors.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rankfold.methods.products import linear
from rankfold.methods.refinement import WhitenedFactor
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.structure import Group, Projection
from rankfold.workers.encoding import Fitted
from rankfold.workers.solve import Truncation
from rankfold.workers.statistics import has_gap, is_wide, output_damping
from rankfold.workers.streams import opened
from rankfold.workers.worker import Worker


@dataclass(frozen=True)
class _Trial:
    layer: nn.Module  # the student, with plain trainable factors
    metric: Tensor | None  # C of the residual stream, where a target has stored it


def _names(member: Projection) -> tuple[str, str]:
    return f"{member.name}.left.values", f"{member.name}.right.values"


def start_optimizer(worker: Worker, group: Group, member: Projection) -> Tensors:
    task = opened(worker).task
    truncation: Truncation = worker.take(("truncation", member.name))
    diagonal = None
    if task.recipe.output_metric != "none" and not is_wide(member, task.recipe):
        diagonal = task.statistics(worker, group).damped_output_diagonal(member)
    left = WhitenedFactor(truncation.left.T, truncation.output_metric, truncation.last_sigma, diagonal)
    right = WhitenedFactor(truncation.right, truncation.input_metric, truncation.last_sigma)
    worker.kept["optimizer", member.name] = left, right
    return dict(zip(_names(member), (left.start.T, right.start), strict=True))


def step(worker: Worker, members: list[Projection], rate: float, gradients: Tensors) -> Tensors:
    factors = {}
    for member in members:
        (left, right), names = worker.kept["optimizer", member.name], _names(member)
        factors[names[0]] = left.step(gradients[names[0]].T, rate).T
        factors[names[1]] = right.step(gradients[names[1]], rate)
    return factors


def encode(worker: Worker, group: Group, member: Projection, factors: Tensors) -> Fitted:
    left, right = (factors[name].to(worker.device) for name in _names(member))
    return opened(worker).task.encoder(group).factored(member, left, right)


def start_trial(worker: Worker, members: list[Projection], *factors: Tensors) -> None:
    layer = opened(worker)
    task, metric = layer.task, None
    for group in task.groups:
        if has_gap(group.members[0], task.recipe) and task.recipe.output_metric != "none":
            C = task.statistics(worker, group).output_gram(group.members[0])
            C.diagonal().add_(output_damping(task.recipe).ridge(C.diagonal()))
            metric = C.float()
    tensors = {name: tensor.clone() for part in factors for name, tensor in part.items()}
    forms = {member.name: {"form": "low-rank", "rank": task.shares[member.name].rank} for member in members}
    worker.kept["trial"] = _Trial(layer.build(worker, layer.fitted | Fitted(Weights(tensors, forms))), metric)


def _errors(
    worker: Worker, student: nn.Module, sequences: list[int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The student's output, its distance d from the teacher's, and Cd, on this worker's `sequences`."""
    layer, metric = opened(worker), worker.kept["trial"].metric
    for batch in worker.batches:
        if rows := [batch.sequences.index(sequence) for sequence in sequences if sequence in batch.sequences]:
            with torch.enable_grad():
                output = worker.model.run(layer.task.index, student, layer.student.hidden(batch)[rows])
            distance = output.float() - layer.teacher.hidden(batch)[rows]
            yield output, distance, distance if metric is None else linear(distance, metric)


def take_gradients(
    worker: Worker, owned: dict[int, list[Projection]], sequences: list[int], *factors: Tensors
) -> None:
    """Keeps them by the worker that will step them."""
    trial: nn.Module = worker.kept["trial"].layer
    parameters = {}
    for part in factors:
        for name, value in part.items():
            parameters[name] = trial.get_parameter(name).copy_(value).requires_grad_()
            parameters[name].grad = None
    for output, _, pull in _errors(worker, trial, sequences):
        output.backward(pull.to(output.dtype))
    for owner, members in owned.items():
        gradients = {name: parameters[name].grad for member in members for name in _names(member)}
        worker.kept["gradients", owner] = {name: g.float() for name, g in gradients.items() if g is not None}


def compare(worker: Worker, sequences: list[int], *refined: Fitted) -> list[float]:
    """The error on `sequences` before and after refinement, each with the tensors as they would be stored."""
    layer = opened(worker)
    candidate = layer.fitted
    for fitted in refined:
        candidate |= fitted
    students = (layer.build(worker, fitted) for fitted in (layer.fitted, candidate))
    return [
        sum(float((d * pull).sum()) for _, d, pull in _errors(worker, student, sequences))
        for student in students
    ]


def forget_student(worker: Worker) -> None:
    """Refined factors change the blocks' outputs that the student has kept."""
    for batch in worker.batches:
        opened(worker).student.forget(batch)
