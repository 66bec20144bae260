"""Fits Q, K and V as one sparse Tucker tensor: steps 6 to 16 of FTC's Algorithm 1.

All workers take part, and share its large products by rows.
"""

from collections import deque

import torch
from torch import Tensor

from rankfold.config.recipe import Recipe
from rankfold.methods import factors, tucker
from rankfold.methods.metric import Metric
from rankfold.methods.team import agreed
from rankfold.models.structure import Group
from rankfold.workers.encoding import Encoder, Fitted
from rankfold.workers.sequential.exact import guarded
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.statistics import Statistics
from rankfold.workers.task import LayerTask


def _copies(group: Group, recipe: Recipe) -> Tensor:
    """How often each head stands in the tensor: once, unless K and V are repeated for every query head."""
    assert group.heads is not None
    copies = torch.ones(sum(member.m for member in group.members) // group.heads.width, dtype=torch.long)
    if recipe.repeat_kv and len(copies) == group.heads.queries + 2 * group.heads.kv:
        copies[group.heads.queries :] = group.heads.queries // group.heads.kv
    return copies


def tucker_shapes(group: Group, recipe: Recipe, size: int, value_bytes: int) -> list[tucker.Shape]:
    """The ranks that fit in `size` bytes."""
    assert group.heads is not None
    scales = sum(member.m for member in group.members) * value_bytes * (recipe.balance == "curvature")
    # Each projection's mask ends on a whole byte.
    budget = tucker.TuckerBudget(size - scales - len(group.members), value_bytes, recipe.core)
    return budget.candidates(torch.Size([int(_copies(group, recipe).sum()), group.heads.width, group.n]))


def is_tucker(task: LayerTask, group: Group) -> bool:
    """Whether the group is fitted as one tensor: the method says so, and its bytes allow it."""
    choices = [task.choices[member.name] for member in group.members]
    if task.recipe.qkv != "tucker" or group.heads is None or all(choice.rank is None for choice in choices):
        return False
    size = sum(choice.size for choice in choices)
    return bool(tucker_shapes(group, task.recipe, size, task.encoding.value_bytes))


def solve_tucker(targets: Targets, statistics: Statistics, encoder: Encoder) -> Fitted:
    group = targets.group
    assert group.heads is not None
    task, recipe, team = targets.task, targets.recipe, targets.team
    target = torch.cat([targets.target(member) for member in group.members]).view(
        -1, group.heads.width, group.n
    )
    size = sum(task.choices[member.name].size for member in group.members)
    shapes = tucker_shapes(group, recipe, size, task.encoding.value_bytes)
    copies = _copies(group, recipe).to(target.device)
    first_copies = copies.cumsum(0) - copies

    row_weights = torch.ones_like(target[..., :1])
    if recipe.balance == "curvature":
        diagonal = torch.cat([statistics.damped_output_diagonal(member) for member in group.members])
        # The stored scales undo these, so round them first.
        row_weights = 1 / (diagonal.median() / diagonal).sqrt().clamp(1e-3, 1e3).to(task.dtype).to(
            target.dtype
        ).view_as(row_weights)

    def under(metric: Metric) -> tuple[tuple[Tensor, Tensor, tucker.Tucker, Tensor], Tensor]:
        whitened = metric.whiten((target * row_weights).flatten(0, 1)).view_as(target)
        norms = whitened.norm(dim=(1, 2), keepdim=True).clamp_min(1e-30)
        norms = norms if recipe.balance == "slices" else norms.max().expand_as(norms)
        tensor = (whitened / norms).float().repeat_interleave(copies, 0)
        full = tucker.hosvd(tensor)
        # A retry of the guard keeps the ranks of the first attempt.
        shapes[:] = [tucker.choose_shape(full, shapes, recipe.core, recipe.sparsity_discount, team)]
        fit = tucker.corner(full, shapes[0])
        if recipe.core == "2:4":
            fit = tucker.align_to_two_of_four(fit, recipe.rotation_gain)
        (fit,) = deque(
            tucker.stages(tensor, fit, shapes[0].K, recipe.core, recipe.prune_rate, recipe.refits, team), 1
        )
        core, right = (
            fit.core[first_copies].to(target.dtype) * norms,
            metric.unwhiten(fit.U1.T.to(target.dtype)),
        )
        left = (fit.U2.to(target.dtype) @ core / row_weights).flatten(0, 1)
        return (core, right, fit, fit.support[first_copies]), agreed(team, factors.product_norm(left, right))

    (core, right, fit, support), metric, retries = guarded(
        targets, under, target, recipe.input_metric and recipe.qkv_whitening
    )
    core, right = factors.balance(core.flatten(0, 1), right, task.dtype)

    fitted = Fitted()
    shape, start = shapes[0], 0
    for member in group.members:
        heads = slice(start, start := start + member.m // group.heads.width)
        rows = slice(heads.start * shape.R2, heads.stop * shape.R2)
        holder = member is group.members[0]
        spec = {"form": "tucker", "rank": shape.R1, "head_rank": shape.R2, "head_width": group.heads.width}
        spec |= {"holds_factors": holder, "scaled": recipe.balance == "curvature"}
        parts = {"core": encoder.float_part(core[rows])}
        if recipe.core != "dense":
            parts = {"core": encoder.sparse_part(core[rows], support[heads].flatten(0, 1))}
        if holder:
            parts |= {"right": encoder.float_part(right), "head": encoder.float_part(fit.U2)}
        scales = {"scales": (1 / row_weights[heads]).flatten().to(task.dtype)} if spec["scaled"] else {}
        fitted |= encoder.form(member, spec, parts, **scales).noting(member.name, damping=metric.damping)
    return fitted.noting(group.members[0].name, guard_retries=retries)
