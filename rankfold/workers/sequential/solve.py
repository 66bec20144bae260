"""Fits the matrices of one group in the sequential pass.

`auto` keeps the basis that the dense model's decomposition found, and fits the other factor by least squares.
That takes only Cholesky factorisations and products, which all workers share by rows. The papers' methods
truncate each matrix exactly, on the worker that owns it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rankfold.methods.factors import choose_rows, largest_row, pivot
from rankfold.methods.least_squares import fit_left
from rankfold.methods.metric import Gram, Metric
from rankfold.methods.products import linear
from rankfold.methods.rounding import Rounded, even_out, round_groups
from rankfold.methods.team import Team, by_rows
from rankfold.models.checkpoint import Weights
from rankfold.models.structure import Projection
from rankfold.workers.encoding import Encoder, Fitted, integer_part
from rankfold.workers.sequential import exact
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.statistics import Statistics, input_damping, is_wide


@dataclass
class Solution:
    """One matrix, as `left` times `right`, each carrying Σ^½; or as `right` alone if it stays dense."""

    member: Projection
    right: Tensor | Rounded
    left: Tensor | Rounded | None = None
    last_sigma: Tensor | None = None
    metric: Metric = field(default_factory=Metric)  # of the input
    notes: dict[str, Any] = field(default_factory=dict)
    pivoted: tuple[Tensor, Tensor, Tensor] | None = None  # where the team has made its pivot form


def _inner(targets: Targets, member: Projection) -> Tensor:
    """W* if the matrix is wide. If it is tall, the smaller T of W* = W·T, for which the fit is the same."""
    return targets.target(member) if is_wide(member, targets.recipe) else targets.input_map


def _fit_left(targets: Targets, member: Projection, inner: Tensor, right: Tensor) -> tuple[Tensor, Gram]:
    left, latent = fit_left(inner, right, targets.metric, targets.team)
    return left if is_wide(member, targets.recipe) else targets.source_times(member, left), latent


def _seed(targets: Targets, member: Projection) -> int:
    return hash((targets.task.seed, targets.task.index, targets.task.layout.projections.index(member)))


def _in_basis(targets: Targets, member: Projection, inner: Tensor, basis: Tensor, rounding: bool) -> Solution:
    basis = even_out(basis, _seed(targets, member)) if rounding else basis
    right = by_rows(targets.team, lambda rows: linear(rows.to(inner.dtype), inner.mT), basis)
    notes = {"damping": targets.metric.damping}
    if rounding:  # the left factor waits for the rounded right one
        return Solution(member, right, notes=notes)
    left, latent = _fit_left(targets, member, inner, right)
    return Solution(member, right, left, latent.diagonal()[..., -1], targets.metric, notes)


def _exactly(
    targets: Targets, statistics: Statistics, member: Projection, inner: Tensor, rounding: bool
) -> Solution:
    target = inner if is_wide(member, targets.recipe) else targets.target(member)
    rank = targets.task.choices[member.name].rank or 0
    (left, right, last_sigma), metric, retries = exact.truncate(targets, statistics, member, target, rank)
    right = even_out(right, _seed(targets, member)) if rounding else right
    return Solution(
        member, right, left, last_sigma, metric, {"damping": metric.damping, "guard_retries": retries}
    )


def _round(targets: Targets, solutions: list[Solution], inners: dict[Projection, Tensor]) -> None:
    """Whole matrices and right factors share their input, so they are rounded as one. Each left factor is
    then fitted to its rounded right one, and rounded under the second moment of their latent."""
    dtype, team, parts = targets.task.dtype, targets.team, []
    for solution in solutions:
        assert isinstance(solution.right, Tensor)
        # The latent is then at most half the input's norm, which keeps float16 in range.
        scale = 0.5 / largest_row(solution.right).clamp_min(1e-30) if solution.member in inners else None
        parts.append(solution.right if scale is None else solution.right * scale)
    heights, bits = (
        [part.shape[-2] for part in parts],
        [targets.task.choices[s.member.name].bits for s in solutions],
    )
    by_row = torch.cat(
        [part.new_full((part.shape[-2],), own) for part, own in zip(parts, bits, strict=True)]
    ).float()
    joined = torch.cat(parts, -2) if len(parts) > 1 else parts[0]
    symmetric = targets.task.encoding.stock and bool(targets.group.experts)
    rounded = round_groups(joined, by_row, targets.metric, dtype, team, symmetric)
    del parts, joined
    for solution, right, own in zip(solutions, rounded.split(heights), bits, strict=True):
        solution.right = right
        if (inner := inners.pop(solution.member, None)) is not None:
            left, latent = _fit_left(targets, solution.member, inner, right.dense().to(targets.dtype))
            metric = Metric.of(latent, input_damping(targets.recipe), team, weakest_first=True)
            solution.left = round_groups(left, own, metric, dtype, team)


def solve(
    targets: Targets, statistics: Statistics, bases: dict[Projection, Tensor], members: list[Projection]
) -> list[Solution]:
    choices, solutions, inners = targets.task.choices, [], {}
    for member in members:
        rounding = bool(choices[member.name].bits)
        if choices[member.name].rank is None:
            solutions.append(Solution(member, targets.target(member)))
            continue
        inner = _inner(targets, member)
        if member in bases:
            solutions.append(_in_basis(targets, member, inner, bases[member], rounding))
        else:
            solutions.append(_exactly(targets, statistics, member, inner, rounding))
        if rounding:
            inners[member] = inner
    if rounded := [solution for solution in solutions if choices[solution.member.name].bits]:
        _round(targets, rounded, inners)
    return solutions


def share_pivoting(team: Team, solutions: list[Solution], owners: dict[Projection, int]) -> None:
    """The owners choose their matrices' rows side by side, and all workers share the products."""
    lefts = {one.member: one.left for one in solutions if isinstance(one.left, Tensor)}
    choices = {
        member: choose_rows(left)
        if owners[member] == team.id
        else (left.new_empty(left.shape), left.new_empty(len(left), dtype=torch.long))
        for member, left in lefts.items()
    }
    for one in (one for one in solutions if one.member in lefts):
        for tensor in (choice := choices.pop(one.member)):
            team.broadcast(tensor, owners[one.member])
        assert isinstance(one.right, Tensor)
        one.pivoted = pivot(lefts[one.member], one.right, choice, team)


def encode(encoder: Encoder, targets: Targets, solution: Solution) -> Fitted:
    member, left, right = solution.member, solution.left, solution.right
    bits = targets.task.choices[member.name].bits
    if isinstance(right, Rounded) and isinstance(left, Rounded):
        fitted = encoder.low_rank(
            member, integer_part(left, bits), integer_part(right, bits), right.codes.shape[-2]
        )
    elif isinstance(right, Rounded):
        fitted = encoder.form(member, {"form": "dense"}, {"matrix": integer_part(right, bits)})
    elif solution.pivoted:
        fitted = encoder.pivoted(member, *solution.pivoted)
    elif isinstance(left, Tensor):
        fitted = encoder.factored(member, left, right)
    else:
        fitted = encoder.dense(member, right, changed=targets.differs(member))
    notes = (
        {member.name: solution.notes | {"first_damping": targets.damping.strength}} if solution.notes else {}
    )
    return fitted | Fitted(Weights(targets.narrowed_bias(member), {}), notes)
