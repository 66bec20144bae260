"""Truncation under two metrics, from matrices of the narrow side alone.

IO-SVD takes the SVD of C^½ W R^½ (its equations 5 to 8). Let A be W if it is tall and Wᵀ if it is wide, so
that A's columns are the narrow side. Call that side's metric N (R or C) and the other side's F. With
N = LLᵀ and Lᵀ(AᵀFA)L = VΣ²Vᵀ, put P = LV and Q = L⁻ᵀV. Then Σ is the paper's spectrum, and
Â = (A P_r) Q_rᵀ its truncation. AᵀFA is as small as N, so F itself is never formed.
"""

import torch
from torch import Tensor

from rankfold.methods.metric import TINY, Metric
from rankfold.methods.products import symmetric_product


def far_moment(A: Tensor, moment: Tensor, ridge: Tensor) -> Tensor:
    """Aᵀ(F + Diag(ridge))A, from the measured AᵀFA."""
    return symmetric_product(A * ridge[..., None], A).add_(moment)


def spectrum(near: Metric, far: Tensor) -> tuple[Tensor, Tensor]:
    """Σ in falling order, and V."""
    # In float32, `eigh` would lose the small values beside the few huge ones that real models have.
    squares, V = torch.linalg.eigh(near.whiten(near.whiten(far).mT).double())
    return squares.flip(-1).clamp_min(0).sqrt(), V.flip(-1).to(far.dtype)


def component_scores(near: Metric, V: Tensor, cross: Tensor) -> Tensor:
    """|g_i σ_i| of IO-SVD's equation 10, as |p_iᵀ (AᵀG) q_i|, where G is oriented as A is."""
    return ((near.colour(V.mT) @ cross) * near.unwhiten(V.mT)).sum(-1).abs()


def _roots(sigma: Tensor, like: Tensor) -> Tensor:
    return sigma.clamp_min(1e-7 * sigma[..., :1] + TINY).sqrt().to(like.dtype)[..., None]


def truncate(
    W: Tensor, wide: bool, near: Metric, sigma: Tensor, V: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    """Ŵ as left [m, rank] and right [rank, n], each carrying Σ^½."""
    root, Vt = _roots(sigma[..., :rank], V), V[..., :rank].mT
    far_side = (W.mT if wide else W) @ (near.colour(Vt) / root).mT
    near_side = near.unwhiten(Vt * root)
    return (near_side.mT, far_side.mT) if wide else (far_side, near_side)


def right_basis(wide: bool, near: Metric, sigma: Tensor, V: Tensor) -> Tensor:
    """B, whose first rows give `truncate`'s right factor at any rank: as BW if W is wide, or else as they
    are."""
    return near.colour(V.mT) / _roots(sigma, V) if wide else near.unwhiten(V.mT * _roots(sigma, V))
