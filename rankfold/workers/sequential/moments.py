"""The second moments of a group's inputs in the sequential pass.

| Name       | Sum                                                                        |
|------------|----------------------------------------------------------------------------|
| `R`        | w x_s x_sᵀ, of the student's inputs                                        |
| `R_t`      | w x_t x_tᵀ, of the teacher's, where the metric is anchored                 |
| `shift`    | w (x_t − x_s) x_sᵀ, which serves every matrix of the group                 |
| `*.error`  | w e x_sᵀ with e = W(x_t − x_s) + gap, in its place where all are wide      |
| `*.output` | w (e + W x_s) x_sᵀ, in the place of that where `reuses_output`             |

Where an MLP has lost channels, x_s has only the kept ones. In x_t − x_s the dropped ones are then the
teacher's over the correction's strength, so that the correction makes up for them in full.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rankfold.config.recipe import Recipe
from rankfold.methods.products import add_linear, linear, packed_size
from rankfold.models.structure import Group, Projection
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.statistics import has_gap, is_wide, solve_dtype
from rankfold.workers.sums import Shapes, Sums, weighted
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


def is_attention_output(group: Group) -> bool:
    return group.attention and group.closing


def is_corrected(group: Group, recipe: Recipe) -> bool:
    return recipe.correction == "all" or (recipe.correction == "output" and is_attention_output(group))


def is_anchored(group: Group, recipe: Recipe) -> bool:
    return recipe.anchor > 0 and is_attention_output(group)


def reuses_output(group: Group, recipe: Recipe, device: str) -> bool:
    """Whether the teacher's own W x_t stands in for the product in e. The solve then takes a small difference
    of large sums, which needs a strong ridge, and more digits than a GPU's bfloat16 products have."""
    alone = len(group.members) == 1 and not group.experts and is_wide(group.members[0], recipe)
    return alone and is_corrected(group, recipe) and device == "cpu" and solve_dtype(recipe) == torch.float32


def moment_shapes(
    group: Group, recipe: Recipe, columns: Tensor | None = None, output: bool = False
) -> Shapes:
    n = group.n if columns is None else columns.shape[-1]
    shapes: Shapes = {"weight": (1,), "R": (packed_size(n),)}
    if is_anchored(group, recipe):
        shapes["R_t"] = shapes["R"]
    if is_corrected(group, recipe) and all(is_wide(member, recipe) for member in group.members):
        shapes |= {f"{own.name}.{'output' if output else 'error'}": (own.m, n) for own in group.members}
    elif is_corrected(group, recipe):
        shapes["shift"] = (group.n, n)
    return shapes


def token_weights(worker: Worker, task: LayerTask) -> list[Tensor | None]:
    """[sequences, length] for each group, or None where all are 1. One worker reads each from the store.

    Sequences that judge refinement count for nothing.
    """
    if not task.recipe.token_weights and task.samples == worker.shape[0]:
        return [None] * len(task.groups)
    weights = torch.zeros(len(task.groups), *worker.shape, device=worker.device)
    for number, (own, group) in enumerate(zip(weights[:, : task.samples], task.groups, strict=True)):
        if worker.group.owns(-1 - number):  # the first workers read the bases
            own += task.statistics(worker, group).read("token_weights") if task.recipe.token_weights else 1
    return list(worker.group.all_reduce(weights))


def _difference(teacher: Tensor, student: Tensor, columns: Tensor | None, strength: float) -> Tensor:
    if columns is None:
        return teacher - student
    kept = teacher.new_zeros(teacher.shape[1]).index_fill_(0, columns, 1)
    spread = student.index_select(1, (kept.long().cumsum(0) - 1).clamp_min(0))
    return spread.mul_(-kept).addcmul_(teacher, kept + (1 - kept) / strength)


def _add_input_moments(sums: Sums, student: Tensor, weights: Tensor | None) -> Tensor:
    """Returns the weighted inputs."""
    x = weighted(student, weights)
    sums.add("weight", len(x) if weights is None else weights.sum())
    sums.add_gram("R", x)
    return x


def add_moments(
    sums: Sums,
    group: Group,
    recipe: Recipe,
    student: Tensor,
    teacher: Tensor | None,
    weights: Tensor | None,
    columns: Tensor | None,
    error_of: Callable[[Projection, Tensor], Tensor],
) -> None:
    """Of some tokens. `error_of` gives a matrix's e from x_t − x_s."""
    x = _add_input_moments(sums, student, weights)
    if teacher is not None and is_anchored(group, recipe):
        sums.add_gram("R_t", weighted(teacher, weights))
    if teacher is None or not is_corrected(group, recipe):
        return
    difference = _difference(teacher, student, columns, recipe.correction_strength)
    if "shift" in sums:
        sums.add_outer("shift", weighted(difference, weights), x)
        return
    for member in group.members:
        sums.add_outer(f"{member.name}.error", weighted(error_of(member, difference), weights), x)


def _with_gap(streams: Streams, group: Group, member: Projection, batch: Batch, error: Tensor) -> Tensor:
    if not has_gap(member, streams.task.recipe):
        return error
    teacher, student = (own.residual_before(group, batch) for own in (streams.teacher, streams.student))
    return error + (teacher - student)


def _wanted_outputs(streams: Streams, group: Group, columns: Tensor | None) -> Callable[[Batch], Tensor]:
    """Gives e + W x_s for a batch. Only the dropped channels take a product."""
    (member,), strength = group.members, streams.task.recipe.correction_strength
    if columns is not None:
        dropped = torch.ones(group.n, dtype=torch.bool).index_fill_(0, columns, False).nonzero()[:, 0]
        further = member.weight(streams.placed.tensors)[:, dropped] * (1 / strength - 1)

    def of(batch: Batch) -> Tensor:
        x, y = streams.teacher.around(group, batch)
        if columns is not None:
            add_linear(y, x.index_select(1, dropped), further)
        return _with_gap(streams, group, member, batch, y)

    return of


def measure(worker: Worker, streams: Streams, group: Group, all_weights: Tensor | None) -> Sums:
    """Over this worker's shard."""
    recipe, columns = streams.task.recipe, streams.task.columns(group, worker.device)
    reuses = reuses_output(group, recipe, worker.device.type)
    sums = Sums(moment_shapes(group, recipe, columns, reuses), worker.device)
    outputs = _wanted_outputs(streams, group, columns) if reuses else None
    compared = is_corrected(group, recipe) or is_anchored(group, recipe)

    def error_of(batch: Batch, member: Projection, difference: Tensor) -> Tensor:
        error = linear(difference, member.weight(streams.placed.tensors))
        return _with_gap(streams, group, member, batch, error)

    for batch in worker.batches:
        weights = None if all_weights is None else batch.part_of(all_weights).flatten()
        student = streams.student.input_of(group, batch)
        if outputs:
            x = _add_input_moments(sums, student, weights)
            sums.add_outer(f"{group.members[0].name}.output", weighted(outputs(batch), weights), x)
        else:
            teacher = streams.teacher.input_of(group, batch, finish_block=True) if compared else None
            add_moments(sums, group, recipe, student, teacher, weights, columns, partial(error_of, batch))
    return sums
