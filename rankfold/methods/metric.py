"""A second moment as a metric: damped, and factorised as LLᵀ.

L is held as column panels, each from its diagonal block down. That takes half the memory of a square, lets
workers share the factorisation, and turns every triangular solve into plain products.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rankfold.methods.products import add_linear, divide_by_lower, linear, packed_row_starts
from rankfold.methods.stacks import diagonal_of, median_of, pick
from rankfold.methods.team import ALONE, Team, gather_rows, rows_of

TINY = 1e-30
_MOST_PANELS = 32


@dataclass(frozen=True)
class Damping:
    """A ridge of `strength` times the mean diagonal, or times each channel's own entry; `least` or more."""

    strength: float
    per_channel: bool = False
    least: float = TINY
    factors: Tensor | None = None  # of the strength, [matrices, 1], where those of a stack differ

    def ridge(self, diagonal: Tensor) -> Tensor:
        strength = self.strength if self.factors is None else self.strength * self.factors
        mean = diagonal.mean(-1, keepdim=True)
        if not self.per_channel:
            return (strength * mean).clamp_min(self.least).expand_as(diagonal)
        # The median is zero when most channels are dead.
        floor = torch.maximum(median_of(diagonal), 1e-8 * mean)
        return (strength * torch.maximum(diagonal, floor)).clamp_min(self.least)

    def raised(self) -> "Damping":
        return replace(self, strength=10 * self.strength)


@dataclass(frozen=True)
class Gram:
    """A symmetric matrix, read from its lower triangle: entry (i, j) is `values[starts[i] + j] / count`."""

    values: Tensor
    starts: Tensor
    count: float
    dtype: torch.dtype

    @classmethod
    def _of(cls, values: Tensor, starts: Tensor, count: float, dtype: torch.dtype) -> "Gram":
        if values.ndim > 1:  # a stack's matrices lie end to end
            starts = starts + values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
        return cls(values, starts, count, dtype)

    @classmethod
    def packed(cls, sums: Tensor, width: int, count: float, dtype: torch.dtype) -> "Gram":
        return cls._of(sums, packed_row_starts(width, sums.device), count, dtype)

    @classmethod
    def dense(cls, matrix: Tensor) -> "Gram":
        width = matrix.shape[-1]
        return cls._of(matrix.flatten(-2), torch.arange(width, device=matrix.device) * width, 1, matrix.dtype)

    def _at(self, places: Tensor) -> Tensor:
        return self.values.take(places).to(self.dtype).div_(self.count)

    def diagonal(self) -> Tensor:
        return self._at(self.starts + torch.arange(self.starts.shape[-1], device=self.starts.device))

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        # Of an entry and its mirror image, the one below the diagonal lies later.
        places = pick(self.starts, -1, rows)[..., None] + columns[..., None, :]
        mirrored = rows[..., None] + pick(self.starts, -1, columns)[..., None, :]
        return self._at(torch.maximum(places, mirrored, out=places))


def _panel_width(width: int, device: str, shared: bool = False) -> int:
    # A GPU needs large products, and a team meets twice for each panel.
    narrowest = 512 if device != "cpu" else 256 if shared else 128
    return max(narrowest, -(-width // (128 * _MOST_PANELS)) * 128)


def factor_size(width: int, device: str) -> int:
    """The values in a metric's panels."""
    step = _panel_width(width, device)
    return sum((width - start) * min(step, width - start) for start in range(0, width, step))


def factor_flops(width: int, device: str) -> int:
    """Of `_cholesky`: a third of the cube, and more where there are few panels."""
    step = _panel_width(width, device)
    panels = ((start, min(step, width - start)) for start in range(0, width, step))
    return sum((width - start) * own * (2 * start + own) + own**3 // 3 for start, own in panels)


def _cholesky(gram: Gram, diagonal: Tensor, order: Tensor, team: Team) -> list[Tensor]:
    """Left-looking, with each panel's rows shared out. A failure leaves NaNs, which reach the last panel."""
    width, panels = order.shape[-1], list[Tensor]()
    step = _panel_width(width, order.device.type, team.size > 1)
    for start in range(0, width, step):
        height, columns = width - start, order[..., start : start + step]
        own = rows_of(team, height)
        part = gram.block(order[..., start:][..., own], columns)
        diagonal_of(part[..., own]).copy_(pick(diagonal, -1, columns)[..., own])
        for earlier in panels:
            below = earlier[..., -height:, :]
            add_linear(part, below[..., own, :], below[..., :step, :], -1)
        factor, failed = torch.linalg.cholesky_ex(gather_rows(team, part, height)[..., :step, :])
        factor = factor.where(failed[..., None, None] == 0, torch.nan)
        part = divide_by_lower(part, factor, transposed=True).contiguous()
        top = factor[..., own, :]
        part[..., : top.shape[-2], :] = top
        panels.append(gather_rows(team, part, height))
    return panels


@dataclass(frozen=True)
class Metric:
    """Without panels it is the identity. Its methods take matrices whose rows are as wide as the metric."""

    panels: tuple[Tensor, ...] = ()
    damping: float | None = None
    diagonal: Tensor | None = None  # damped
    order: Tensor | None = None  # of the channels in L, where that is not their own

    @classmethod
    def of(cls, gram: Gram, damping: Damping, team: Team = ALONE, weakest_first: bool = False) -> "Metric":
        """Raises the damping tenfold until the factorisation succeeds. `gram` must be finite."""
        diagonal = gram.diagonal()
        order = (
            diagonal.argsort(stable=True)
            if weakest_first
            else torch.arange(diagonal.shape[-1], device=diagonal.device)
        )
        while damping.strength < 1e5:
            damped = diagonal + damping.ridge(diagonal)
            panels = _cholesky(gram, damped, order, team)
            if panels[-1].isfinite().all():
                return cls(tuple(panels), damping.strength, damped, order if weakest_first else None)
            del panels
            damping = damping.raised()
        raise FloatingPointError("a Gram matrix cannot be factorised at any damping")

    def in_float32(self) -> "Metric":
        return replace(self, panels=tuple(panel.float() for panel in self.panels))

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each panel's columns, its diagonal block, and the rows below that."""
        start = 0
        for panel in self.panels:
            width = panel.shape[-1]
            yield slice(start, start + width), panel[..., :width, :], panel[..., width:, :]
            start += width

    def _ordered(self, A: Tensor) -> Tensor:
        """A copy."""
        return (
            A.clone(memory_format=torch.contiguous_format) if self.order is None else pick(A, -1, self.order)
        )

    def _unordered(self, A: Tensor) -> Tensor:
        return A if self.order is None else pick(A, -1, self.order.argsort())

    def whiten(self, A: Tensor) -> Tensor:
        """AL, whose Frobenius norm is that of A's rows under the metric."""
        A = self._ordered(A)
        for (columns, _, _), panel in zip(self.blocks(), self.panels, strict=True):
            A[..., columns] = linear(A[..., columns.start :], panel.mT)
        return A

    def colour(self, A: Tensor) -> Tensor:
        """ALᵀ, the adjoint of `whiten`."""
        product = torch.zeros_like(A, memory_format=torch.contiguous_format) if self.panels else A
        for (columns, _, _), panel in zip(self.blocks(), self.panels, strict=True):
            add_linear(product[..., columns.start :], A[..., columns], panel)
        return self._unordered(product)

    def unwhiten(self, A: Tensor) -> Tensor:
        """AL⁻¹."""
        A = A.clone(memory_format=torch.contiguous_format)
        for columns, top, below in reversed(list(self.blocks())):
            add_linear(A[..., columns], A[..., columns.stop :], below.mT, -1)
            A[..., columns] = divide_by_lower(A[..., columns], top)
        return self._unordered(A)

    def whiten_gradient(self, A: Tensor) -> Tensor:
        """AL⁻ᵀ, the adjoint of `unwhiten`."""
        A = self._ordered(A)
        for columns, top, below in self.blocks():
            A[..., columns] = divide_by_lower(A[..., columns], top, transposed=True)
            add_linear(A[..., columns.stop :], A[..., columns], below, -1)
        return A

    def multiply(self, A: Tensor) -> Tensor:
        """A (LLᵀ)."""
        return self.colour(self.whiten(A))

    def solve(self, A: Tensor) -> Tensor:
        """A (LLᵀ)⁻¹."""
        return self.unwhiten(self.whiten_gradient(A))
