"""Truncation under two metrics, from matrices of the narrow side alone.

IO-SVD takes the SVD of C^½ W R^½ (its equations 5 to 8). Let A be W if it is tall and Wᵀ if it is wide, so
that A's columns are the narrow side. Call that side's metric N (R or C) and the other side's F. With
N = LLᵀ and Lᵀ(AᵀFA)L = VΣ²Vᵀ, put P = LV and Q = L⁻ᵀV. Then Σ is the paper's spectrum, and
Â = (A P_r) Q_rᵀ its truncation. AᵀFA is as small as N, so F itself is never formed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rankfold.methods.products import symmetric_product

_TINY = 1e-30
_NARROWEST_PANEL = 192


@dataclass(frozen=True)
class Damping:
    """A ridge of `strength` times the mean diagonal, or times each channel's own entry."""

    strength: float
    per_channel: bool = False

    def ridge(self, diagonal: Tensor) -> Tensor:
        if not self.per_channel:
            return (self.strength * diagonal.mean()).clamp_min(_TINY).expand_as(diagonal)
        # The median is zero when most channels are dead.
        floor = torch.maximum(diagonal.median(), 1e-8 * diagonal.mean())
        return (self.strength * torch.maximum(diagonal, floor)).clamp_min(_TINY)

    def raised(self) -> "Damping":
        return replace(self, strength=10 * self.strength)


@dataclass(frozen=True)
class Metric:
    """A damped metric as its Cholesky factor, LLᵀ. Without one it is the identity."""

    L: Tensor | None = None
    damping: float | None = None

    @classmethod
    def of(cls, make_gram: Callable[[], Tensor], damping: Damping) -> "Metric":
        """Raises the damping tenfold until the factorisation succeeds. Each try overwrites a fresh Gram
        matrix, which must be finite: at width 25,600 a copy would take 5 GB."""
        while True:
            L = make_gram().T
            L.diagonal().add_(damping.ridge(L.diagonal()))
            if not torch.linalg.cholesky_ex(L, out=(L, L.new_empty((), dtype=torch.int32))).info:
                return cls(L, damping.strength)
            if damping.strength > 1e3:
                raise FloatingPointError("a Gram matrix cannot be factorised at any damping")
            del L
            damping = damping.raised()

    def whiten(self, A: Tensor) -> Tensor:
        """AL, whose Frobenius norm is that of A's rows under the metric."""
        if self.L is None:
            return A
        # In panels, to leave out most of L's zeros.
        product, step = torch.empty_like(A), max(_NARROWEST_PANEL, len(self.L) // 8)
        for start in range(0, len(self.L), step):
            product[:, start : start + step] = A[:, start:] @ self.L[start:, start : start + step]
        return product

    def unwhiten(self, A: Tensor) -> Tensor:
        """AL⁻¹."""
        return A if self.L is None else torch.linalg.solve_triangular(self.L, A, upper=False, left=False)

    def whiten_gradient(self, A: Tensor) -> Tensor:
        """AL⁻ᵀ, the adjoint of `unwhiten`."""
        return A if self.L is None else torch.linalg.solve_triangular(self.L.T, A, upper=True, left=False)

    def colour(self, V: Tensor) -> Tensor:
        """LV."""
        return V if self.L is None else self.L @ V


def far_moment(A: Tensor, moment: Tensor, ridge: Tensor) -> Tensor:
    """Aᵀ(F + Diag(ridge))A, from the measured AᵀFA."""
    return symmetric_product(A * ridge[:, None], A).add_(moment)


def spectrum(near: Metric, far: Tensor) -> tuple[Tensor, Tensor]:
    """Σ in falling order, and V."""
    squares, V = torch.linalg.eigh(near.whiten(near.whiten(far).T))
    return squares.flip(0).clamp_min(0).sqrt(), V.flip(1)


def singular_values(near: Metric, far: Tensor) -> Tensor:
    """Σ alone, which takes a CPU less than half the time."""
    return torch.linalg.eigvalsh(near.whiten(near.whiten(far).T)).flip(0).clamp_min(0).sqrt()


def component_scores(near: Metric, V: Tensor, cross: Tensor) -> Tensor:
    """|g_i σ_i| of IO-SVD's equation 10, as |p_iᵀ (AᵀG) q_i|, where G is oriented as A is."""
    P, Qt = near.colour(V), near.unwhiten(V.T)
    return ((P.T @ cross) * Qt).sum(1).abs()


def truncate(
    W: Tensor, wide: bool, near: Metric, sigma: Tensor, V: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    """Ŵ as left [m, rank] and right [rank, n], each carrying Σ^½."""
    root = sigma[:rank].clamp_min(1e-7 * sigma[0] + _TINY).sqrt()
    far_side = (W.T if wide else W) @ (near.colour(V[:, :rank]) / root)
    near_side = near.unwhiten((V[:, :rank] * root).T)
    return (near_side.T, far_side.T) if wide else (far_side, near_side)
