"""Groups of 2- to 8-bit integers, rounded with error feedback under the input metric, as in GPTQ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.methods.metric import Metric
from rankfold.methods.products import add_linear, linear
from rankfold.methods.round_block import round_block
from rankfold.methods.sizes import GROUP
from rankfold.methods.stacks import diagonal_of, pick
from rankfold.methods.team import ALONE, Team, gather_rows, rows_of

_CLIPS = 6  # ranges that are tried for each group, from its whole one down
# Columns whose errors reach each other one by one. The others' arrive in one product.
_BLOCK = {"cpu": 32, "cuda": 128}
# Values whose grids are chosen at once: within a CPU's cache, or a small part of a GPU's memory.
_GRID_VALUES = {"cpu": 1 << 17, "cuda": 1 << 26}


@dataclass(frozen=True)
class Rounded:
    codes: Tensor  # uint8 [m, n]
    scales: Tensor  # [m, groups]
    zeros: Tensor  # uint8 [m, groups]

    def dense(self) -> Tensor:
        """In float32, which holds every value of a 16-bit scale's grid exactly."""
        group = torch.arange(self.codes.shape[-1], device=self.codes.device) // GROUP
        return (
            self.codes.float()
            .sub_(self.zeros.index_select(-1, group))
            .mul_(self.scales.index_select(-1, group))
        )

    def split(self, heights: list[int]) -> list["Rounded"]:
        parts = (tensor.split(heights, -2) for tensor in (self.codes, self.scales, self.zeros))
        return [Rounded(*own) for own in zip(*parts, strict=True)]


def in_groups(values: Tensor) -> Tensor:
    """[..., n] as [..., groups, GROUP], with zeros at the end."""
    missing = -values.shape[-1] % GROUP
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, GROUP))


def ends(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value of each group's range, which always holds zero."""
    return groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)


def _grids(
    W: Tensor, top: Tensor, importance: Tensor, dtype: torch.dtype, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: the clipping with the least weighted rounding error."""
    groups, weights, top = in_groups(W), in_groups(importance)[..., None, :, :], top[:, None, None]
    low, high = ends(groups)
    if symmetric:  # the zero point is the middle code, which has one more below it than above
        step = torch.maximum(-low / (top + 1), high / (top - 1))
        low, high = -step * (top + 1), step * (top - 1)
    deepest = (4 / (top + 1)).clamp_max(0.6)  # the coarser the grid, the more it gains from clipping
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    trials = []
    for trial in range(_CLIPS):
        clip = 1 - deepest * trial / (_CLIPS - 1)
        scales = (clip * (high - low) / top).clamp_min(max(smallest, 1e-30)).to(dtype).float()
        zeros = ((top - (high + low) / scales) / 2).round().clamp_min(0).minimum(top)
        zeros = ((top + 1) / 2).expand_as(zeros) if symmetric else zeros
        rounded = (groups / scales).round_().clamp_(-zeros, top - zeros).mul_(scales)
        trials.append(
            torch.stack([rounded.sub_(groups).square_().mul_(weights).sum(-1), scales[..., 0], zeros[..., 0]])
        )
    errors, scales, zeros = torch.stack(trials, dim=1)
    best = errors.argmin(0, keepdim=True)
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _round_rows(W: Tensor, top: Tensor, metric: Metric, dtype: torch.dtype, symmetric: bool) -> Rounded:
    """`top` is each row's highest code."""
    assert metric.order is not None and metric.diagonal is not None
    order, block, importance = metric.order, _BLOCK[W.device.type], metric.diagonal.float()
    height = max(1, _GRID_VALUES[W.device.type] // importance.numel())
    parts = zip(W.split(height, -2), top.split(height), strict=True)
    found = (_grids(rows.float(), tops, importance, dtype, symmetric) for rows, tops in parts)
    scales, zeros = (torch.cat(own, -2) for own in zip(*found, strict=True))
    groups, steps, lowest = order // GROUP, scales.mT.contiguous(), -zeros.mT.contiguous()
    errors = pick(W.mT, -2, order).float()  # a column of W until it is rounded, then its error
    codes = torch.empty_like(errors, dtype=torch.uint8)
    for columns, square, below in reversed(list(metric.blocks())):
        pivots, own = diagonal_of(square)[..., None, :], errors[..., columns, :]
        feedback = (square / pivots).tril_(-1).float()
        aims = linear((below / pivots).float().mT, errors[..., columns.stop :, :].mT).add_(own)
        step, low = (pick(grid, -2, groups[..., columns]) for grid in (steps, lowest))
        for start in reversed(range(0, own.shape[-2], block)):
            part = slice(start, start + block)
            aim, error, own_step, own_low, shares = (
                t[..., part, :] for t in (aims, own, step, low, feedback)
            )
            round_block(aim, error, own_step, own_low, shares[..., part], top)
            add_linear(aims[..., :start, :], shares[..., :start].mT, error.mT)
        codes[..., columns, :] = aims.sub_(low).to(torch.uint8)
    codes = pick(codes, -2, order.argsort())
    return Rounded(codes.mT.contiguous(), scales.to(dtype), zeros.to(torch.uint8))


def round_groups(
    W: Tensor,
    bits: Tensor | int,
    metric: Metric,
    dtype: torch.dtype,
    team: Team = ALONE,
    symmetric: bool = False,
) -> Rounded:
    """Rounds W's columns one by one, strongest input first, each toward what offsets the errors so far.

    `metric` is factorised with its weakest channel first. Under R = LLᵀ the loss is ‖(W − Q)L‖². Column j of
    (W − Q)L involves only the columns from j on, so going from the last to the first, column j aims at
    w_j + Σ_{k>j} (w_k − q_k) L_kj / L_jj. No inverse is needed, and no row needs another, so each may have
    its own `bits`.
    """
    m = W.shape[-2]
    rows, top = rows_of(team, m), (torch.zeros(m, device=W.device) + bits).exp2().round() - 1
    own = _round_rows(W[..., rows, :], top[rows], metric, dtype, symmetric)
    return Rounded(*(gather_rows(team, part, m) for part in (own.codes, own.scales, own.zeros)))


def even_out(right: Tensor, seed: int) -> Tensor:
    """A right factor [r, n] with its latent space turned, so that all channels are about equally strong.

    The rotation is random signs and then the Hartley transform, which is orthogonal and needs no matrix.
    """
    signs = 1 - 2 * torch.randint(2, (right.shape[-2], 1), generator=torch.Generator().manual_seed(seed))
    waves = torch.fft.fft(right * signs.to(right.device), dim=-2, norm="ortho")
    return waves.real - waves.imag
