"""FTC's shared Tucker form of the Q/K/V tensor (its sections 3.3 and 3.4, appendices B and E).

The tensor is held as [slices, head width, model width], already whitened and balanced. Slice j is
U2 · core[j] · U1ᵀ, with orthonormal U1 [model width, R1] and U2 [head width, R2].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rankfold.methods.products import linear
from rankfold.methods.team import ALONE, Team, agreed, by_rows, gather_rows, rows_of

_R1_SHARES = (0.02, 0.05, 0.08, 0.12, 0.16, 0.21, 0.27, 0.34, 0.42, 0.52, 0.66, 0.85)
_R2_SHARES = (5 / 8, 3 / 4, 7 / 8, 1)
_ROTATION_ROUNDS = 16


@dataclass(frozen=True)
class Shape:
    R1: int
    R2: int
    K: int  # core entries that are kept


@dataclass(frozen=True)
class TuckerBudget:
    """What the factors, the core's values and its mask may take together."""

    size: int
    value_bytes: int
    core: str  # "sparse", "2:4" or "dense"

    def cardinality(self, tensor: torch.Size, R1: int, R2: int) -> int:
        """K(R), the most core entries that fit; 0 if these ranks cannot be afforded."""
        slices, head, width = tensor
        entries = slices * R2 * R1
        mask = 0 if self.core == "dense" else math.ceil(entries / 8)
        room = (self.size - mask) // self.value_bytes - width * R1 - head * R2
        needed = {"sparse": 1, "2:4": entries // 2, "dense": entries}[self.core]
        if room < needed:
            return 0
        return min(room, entries) if self.core == "sparse" else needed

    def candidates(self, tensor: torch.Size) -> list[Shape]:
        slices, head, width = tensor
        shapes = []
        for R2 in sorted({math.ceil(share * head) for share in _R2_SHARES}):
            step = 4 if self.core == "2:4" else 1
            most = min(width, slices * R2)
            if self.core == "sparse":
                grid = sorted({min(most, math.ceil(share * width)) for share in _R1_SHARES})
            else:
                # At a fixed density only the largest affordable R1 uses the budget.
                grid = [R1 for R1 in range(step, most + 1, step) if self.cardinality(tensor, R1, R2)][-1:]
            shapes += [Shape(R1, R2, self.cardinality(tensor, R1, R2)) for R1 in grid]
        return [shape for shape in shapes if shape.K]


@dataclass(frozen=True)
class Tucker:
    U1: Tensor
    U2: Tensor
    core: Tensor  # [slices, R2, R1], zero outside the support
    support: Tensor

    def dense(self) -> Tensor:
        return self.U2 @ linear(self.core, self.U1)


def hosvd(tensor: Tensor) -> Tucker:
    """The full mode-wise singular bases. Every candidate's core is a corner of this one (equation 22)."""
    rows, heads = tensor.flatten(0, 1).double(), tensor.transpose(0, 1).flatten(1).double()
    U1 = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1).to(tensor.dtype)
    U2 = torch.linalg.eigh(heads @ heads.T).eigenvectors.flip(1).to(tensor.dtype)
    core = U2.T @ linear(tensor, U1.T)
    return Tucker(U1, U2, core, torch.ones_like(core, dtype=torch.bool))


def corner(full: Tucker, shape: Shape) -> Tucker:
    core = full.core[:, : shape.R2, : shape.R1].contiguous()
    U1, U2 = full.U1[:, : shape.R1].contiguous(), full.U2[:, : shape.R2].contiguous()
    return Tucker(U1, U2, core, torch.ones_like(core, dtype=torch.bool))


def _two_of_four(magnitudes: Tensor) -> Tensor:
    groups = magnitudes.unflatten(-1, (-1, 4))
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, groups.topk(2).indices, True).flatten(-2)


def errors(full: Tucker, shape: Shape, pattern: str) -> tuple[Tensor, Tensor]:
    """E_sub and D_sp of equations 23 and 24."""
    squares = full.core[:, : shape.R2, : shape.R1].square()
    total, inside = full.core.square().sum(dtype=torch.float64), squares.sum(dtype=torch.float64)
    kept = (
        squares * _two_of_four(squares)
        if pattern == "2:4"
        else squares.flatten().topk(shape.K, sorted=False)[0]
    )
    return total - inside, inside - kept.sum(dtype=torch.float64)


def choose_shape(
    full: Tucker, candidates: list[Shape], pattern: str, beta: float, team: Team = ALONE
) -> Shape:
    """The candidate with the least E_sub + β D_sp (proposition 3.1)."""
    scores = full.core.new_zeros(len(candidates), dtype=torch.float64)
    own = rows_of(team, len(candidates))
    for place, shape in enumerate(candidates[own], own.start):
        subspace, sparsity = errors(full, shape, pattern)
        scores[place] = subspace + beta * sparsity
    return candidates[int(gather_rows(team, scores[own], len(candidates)).argmin())]


def _procrustes(Z: Tensor, team: Team = ALONE) -> Tensor:
    """The orthonormal U that maximises ⟨U, Z⟩, as Z (ZᵀZ)^-½: `eigh` is several times faster than an SVD."""
    exact = Z.double()
    gram = by_rows(team, lambda own: own @ exact, exact.T)
    # Rows of the root must come from one decomposition, or the weak directions blow up its rounding.
    squares, V = (agreed(team, part) for part in torch.linalg.eigh(gram))
    squares = squares.clamp_min(1e-15 * squares[-1] + 1e-300)
    root = by_rows(team, lambda own: (own * squares.rsqrt()) @ V.T, V)
    return by_rows(team, lambda own: (own @ root).to(Z.dtype), exact)


def refit(tensor: Tensor, fit: Tucker, team: Team = ALONE) -> Tucker:
    """A Procrustes step on each factor, then the projection onto the same support (appendix B.2)."""
    rows, fitted = tensor.flatten(0, 1), (fit.U2 @ fit.core).flatten(0, 1)
    U1 = _procrustes(by_rows(team, lambda own: linear(fitted.T, own).T, rows.T), team)
    reduced = by_rows(team, lambda own: linear(own, U1.T), rows).unflatten(0, tensor.shape[:2])
    U2 = _procrustes((reduced @ fit.core.mT).sum(0))
    return Tucker(U1, U2, (U2.T @ reduced) * fit.support, fit.support)


def prune(fit: Tucker, count: int, pattern: str) -> Tucker:
    """Keeps the `count` largest entries of the support. Under 2:4 the best two of every four are safe."""
    magnitudes = fit.core.abs().where(fit.support, -1)
    if pattern == "2:4":
        magnitudes = magnitudes.masked_fill(_two_of_four(magnitudes), math.inf)
    kept = magnitudes.flatten().topk(count, sorted=False).indices
    support = torch.zeros_like(fit.support).flatten().index_fill_(0, kept, True).view_as(fit.support)
    return replace(fit, core=fit.core * support, support=support)


def stages(
    tensor: Tensor, fit: Tucker, K: int, pattern: str, alpha: float, refits: int, team: Team = ALONE
) -> Iterator[Tucker]:
    """The fit after each round of gradual pruning, ending with K entries (appendix B.2)."""
    # Singular vectors have arbitrary signs, so a team starts from one worker's.
    fit = replace(fit, **{name: agreed(team, getattr(fit, name)) for name in ("U1", "U2", "core")})
    count = fit.core.numel()
    while True:
        count = max(count - math.ceil(alpha * count), K)
        fit = prune(fit, count, pattern)
        for _ in range(refits):
            fit = refit(tensor, fit, team)
        yield fit
        if count == K:
            return


def _retained(core: Tensor) -> float:
    """η of equation 8: the share of the core's energy that the 2:4 pattern keeps."""
    squares = core.square()
    return float((squares * _two_of_four(squares)).sum() / squares.sum())


def align_to_two_of_four(fit: Tucker, tau: float) -> Tucker:
    """Rotates the core so that 2:4 keeps more of it, if that gains more than τ (appendix B.4)."""
    # Neighbours in singular order are equally strong. Start with two strong and two weak in each group.
    interleaved = torch.arange(fit.U1.shape[1], device=fit.U1.device).view(2, -1, 2).transpose(0, 1).flatten()
    core = fit.core[..., interleaved]
    Q1 = torch.eye(len(interleaved), dtype=core.dtype, device=core.device)[:, interleaved]
    Q2 = torch.eye(core.shape[1], dtype=core.dtype, device=core.device)
    for _ in range(_ROTATION_ROUNDS):
        support = _two_of_four(core.abs())
        turned = refit(fit.core, Tucker(Q1, Q2, core * support, support))
        Q1, Q2 = turned.U1, turned.U2
        core = Q2.T @ linear(fit.core, Q1.T)
    if _retained(core) - _retained(fit.core) > tau:
        return Tucker(fit.U1 @ Q1, fit.U2 @ Q2, core, fit.support)
    return fit
