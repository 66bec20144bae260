"""Ways to write a low-rank product, Ŵ = left · right, with left [m, r] and right [r, n]."""

import torch
from torch import Tensor

from rankfold.methods.products import linear, lower_inverse, symmetric_product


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


def pivot(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The product as r of its own rows, and the mix of them that gives the other m − r.

    Returns rows [r, n], mix [m − r, r], and `order`, with Ŵ = cat(rows, mix · rows)[order]. Pivoted LU of the
    row-normalised left factor picks rows that keep the mix well conditioned. They are the rows that it would
    pick from an orthonormal basis, as multiplying by a triangular matrix changes only U.
    """
    m, rank = left.shape
    norms = left.norm(dim=1, keepdim=True)
    norms = norms.clamp_min(1e-3 * norms.median() + 1e-30)
    lower_upper, swaps, _ = torch.linalg.lu_factor_ex(left / norms)  # a dead component is no failure
    rows = list(range(m))
    for position, swap in enumerate(swaps.tolist()):
        rows[position], rows[swap - 1] = rows[swap - 1], rows[position]
    permutation = torch.tensor(rows, device=left.device)
    chosen, others = permutation[:rank], permutation[rank:]
    mix = linear(lower_upper[rank:], lower_inverse(lower_upper[:rank], unit=True).T)
    return linear(left[chosen], right.T), mix.mul_(norms[others]).div_(norms[chosen].T), permutation.argsort()
