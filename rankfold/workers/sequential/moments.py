"""The second moments of a group's inputs in the sequential pass.

| Name      | Sum                                                                        |
|-----------|----------------------------------------------------------------------------|
| `R`       | w x_s x_sᵀ, of the student's inputs                                        |
| `R_t`     | w x_t x_tᵀ, of the teacher's, where the metric is anchored                 |
| `shift`   | w (x_t − x_s) x_sᵀ, which serves every matrix of the group                 |
| `*.error` | w e x_sᵀ with e = W(x_t − x_s) + gap, in its place where all are wide      |

Where an MLP has lost channels, x_s has only the kept ones. In x_t − x_s the dropped ones are then the
teacher's over the correction's strength, so that the correction makes up for them in full.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rankfold.config.recipe import Recipe
from rankfold.methods.products import linear, packed_size
from rankfold.models.structure import Group, Projection
from rankfold.workers.sequential.streams import Streams
from rankfold.workers.statistics import has_gap, is_wide
from rankfold.workers.sums import Shapes, Sums, weighted
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


def is_attention_output(group: Group) -> bool:
    return group.attention and group.closing


def is_corrected(group: Group, recipe: Recipe) -> bool:
    return recipe.correction == "all" or (recipe.correction == "output" and is_attention_output(group))


def is_anchored(group: Group, recipe: Recipe) -> bool:
    return recipe.anchor > 0 and is_attention_output(group)


def moment_shapes(group: Group, recipe: Recipe, columns: Tensor | None = None) -> Shapes:
    n = group.n if columns is None else columns.shape[-1]
    shapes: Shapes = {"weight": (1,), "R": (packed_size(n),)}
    if is_anchored(group, recipe):
        shapes["R_t"] = shapes["R"]
    if is_corrected(group, recipe) and all(is_wide(member, recipe) for member in group.members):
        shapes |= {f"{member.name}.error": (member.m, n) for member in group.members}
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
    x = weighted(student, weights)
    sums.add("weight", len(x) if weights is None else weights.sum())
    sums.add_gram("R", x)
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


def measure(worker: Worker, streams: Streams, group: Group, all_weights: Tensor | None) -> Sums:
    """Over this worker's shard."""
    recipe, columns = streams.task.recipe, streams.task.columns(group, worker.device)
    sums = Sums(moment_shapes(group, recipe, columns), worker.device)
    compared = is_corrected(group, recipe) or is_anchored(group, recipe)

    def error_of(batch: Batch, member: Projection, difference: Tensor) -> Tensor:
        error = linear(difference, member.weight(streams.placed.tensors))
        if not has_gap(member, recipe):
            return error
        teacher, student = (own.residual_before(group, batch) for own in (streams.teacher, streams.student))
        return error + (teacher - student)

    for batch in worker.batches:
        weights = None if all_weights is None else batch.part_of(all_weights).flatten()
        student = streams.student.input_of(group, batch)
        teacher = streams.teacher.input_of(group, batch, finish_block=True) if compared else None
        add_moments(sums, group, recipe, student, teacher, weights, columns, partial(error_of, batch))
    return sums
