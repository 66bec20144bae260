"""Ways to write a low-rank product, Ŵ = left · right, with left [m, r] and right [r, n]."""

import torch
from torch import Tensor

from rankfold.methods.products import divide_by_lower, linear, symmetric_product
from rankfold.methods.team import ALONE, Team, by_rows


def balance(left: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives each component the same norm in both factors."""
    left_norms, right_norms = left.norm(dim=0), right.norm(dim=1)
    alive = (left_norms > 0) & (right_norms > 0)
    shift = (left_norms / right_norms).sqrt().where(alive, 1)
    left, right = left / shift * alive, right * (shift * alive)[:, None]
    if dtype == torch.float16:
        # The latent is then at most half the input's norm, so it does not overflow first.
        excess = (2 * right.norm(dim=1).max()).clamp_min(1)
        left, right = left * excess, right / excess
    return left, right


def product_norm(left: Tensor, right: Tensor) -> Tensor:
    """‖left · right‖, without forming the product."""
    return (symmetric_product(left, left) * symmetric_product(right.T, right.T)).sum().sqrt()


def _row_norms(left: Tensor) -> Tensor:
    norms = left.norm(dim=1, keepdim=True)
    return norms.clamp_min(1e-3 * norms.median() + 1e-30)


def choose_rows(left: Tensor) -> tuple[Tensor, Tensor]:
    """Pivoted LU of the row-normalised left factor: L and U in one matrix, and the order of its rows.

    That picks rows which keep the pivot form's mix well conditioned. It would pick the same ones from
    an orthonormal basis, as multiplying by a triangular matrix changes only U.
    """
    lower_upper, swaps, _ = torch.linalg.lu_factor_ex(
        left / _row_norms(left)
    )  # a dead component is no failure
    rows = list(range(len(left)))
    for position, swap in enumerate(swaps.tolist()):
        rows[position], rows[swap - 1] = rows[swap - 1], rows[position]
    return lower_upper.contiguous(), torch.tensor(rows, device=left.device)


def pivot(
    left: Tensor, right: Tensor, choice: tuple[Tensor, Tensor] | None = None, team: Team = ALONE
) -> tuple[Tensor, Tensor, Tensor]:
    """The product as r of its own rows, and the mix of them that gives the other m − r.

    Returns rows [r, n], mix [m − r, r], and `order`, with Ŵ = cat(rows, mix · rows)[order]. A team must be
    given one `choice`, from `choose_rows`.
    """
    (lower, permutation), rank, norms = choice or choose_rows(left), len(right), _row_norms(left)
    chosen, others = permutation[:rank], permutation[rank:]

    def mix(own: Tensor, own_norms: Tensor) -> Tensor:
        return divide_by_lower(own, lower[:rank], unit=True).mul_(own_norms).div_(norms[chosen].T)

    rows = by_rows(team, lambda own: linear(own, right.T), left[chosen])
    return rows, by_rows(team, mix, lower[rank:], norms[others]), permutation.argsort()
