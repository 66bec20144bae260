"""Ways to write a low-rank product, Ŵ = left · right, with left [m, r] and right [r, n]."""

import torch
from torch import Tensor

from rankfold.methods.products import divide_by_lower, linear, symmetric_product
from rankfold.methods.stacks import median_of, pick
from rankfold.methods.team import ALONE, Team, by_rows


def largest_row(right: Tensor) -> Tensor:
    """Its norm, as [1, 1]."""
    return right.norm(dim=-1, keepdim=True).amax(-2, keepdim=True)


def balance(left: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives each component the same norm in both factors."""
    left_norms, right_norms = left.norm(dim=-2, keepdim=True), right.norm(dim=-1)[..., None, :]
    alive = (left_norms > 0) & (right_norms > 0)
    shift = (left_norms / right_norms).sqrt().where(alive, 1)
    left, right = left / shift * alive, right * (shift * alive).mT
    if dtype == torch.float16:
        # The latent is then at most half the input's norm, so it does not overflow first.
        excess = (2 * largest_row(right)).clamp_min(1)
        left, right = left * excess, right / excess
    return left, right


def product_norm(left: Tensor, right: Tensor) -> Tensor:
    """‖left · right‖, without forming the product."""
    return (symmetric_product(left, left) * symmetric_product(right.mT, right.mT)).sum((-2, -1)).sqrt()


def _row_norms(left: Tensor) -> Tensor:
    norms = left.norm(dim=-1)
    return norms.clamp_min(1e-3 * median_of(norms) + 1e-30)[..., None]


def choose_rows(left: Tensor) -> tuple[Tensor, Tensor]:
    """Pivoted LU of the row-normalised left factor: L and U in one matrix, and the order of its rows.

    That picks rows which keep the pivot form's mix well conditioned. It would pick the same ones from
    an orthonormal basis, as multiplying by a triangular matrix changes only U.
    """
    # A dead component is no failure.
    lower_upper, swaps, _ = torch.linalg.lu_factor_ex(left / _row_norms(left))
    orders = []
    for own in swaps.view(-1, swaps.shape[-1]).tolist():
        orders.append(rows := list(range(left.shape[-2])))
        for position, swap in enumerate(own):
            rows[position], rows[swap - 1] = rows[swap - 1], rows[position]
    return lower_upper.contiguous(), torch.tensor(orders, device=left.device).view(left.shape[:-1])


def pivot(
    left: Tensor, right: Tensor, choice: tuple[Tensor, Tensor] | None = None, team: Team = ALONE
) -> tuple[Tensor, Tensor, Tensor]:
    """The product as r of its own rows, and the mix of them that gives the other m − r.

    Returns rows [r, n], mix [m − r, r], and `order`, with Ŵ = cat(rows, mix · rows)[order]. A team must be
    given one `choice`, from `choose_rows`.
    """
    (lower, permutation), rank = choice or choose_rows(left), right.shape[-2]
    top, below = lower[..., :rank, :], lower[..., rank:, :]
    norms = pick(_row_norms(left), -2, permutation)

    def mix(own: Tensor, own_norms: Tensor) -> Tensor:
        return divide_by_lower(own, top, unit=True).mul_(own_norms).div_(norms[..., :rank, :].mT)

    rows = by_rows(team, lambda own: linear(own, right.mT), pick(left, -2, permutation[..., :rank]))
    return rows, by_rows(team, mix, below, norms[..., rank:, :]), permutation.argsort()
