"""4-bit groups, rounded with error feedback under the input metric, as in GPTQ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.methods.metric import Metric
from rankfold.methods.products import linear
from rankfold.methods.round_block import round_block
from rankfold.methods.sizes import INT4_GROUP
from rankfold.methods.team import ALONE, Team, gather_rows, rows_of

_TOP = 15
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75)
# Columns whose errors reach each other one by one. The others' arrive in one product.
_BLOCK = {"cpu": 32, "cuda": 128}
# Values whose grids are chosen at once: within a CPU's cache, or a small part of a GPU's memory.
_GRID_VALUES = {"cpu": 1 << 17, "cuda": 1 << 26}


@dataclass(frozen=True)
class Int4:
    codes: Tensor  # uint8 [m, n]
    scales: Tensor  # [m, groups]
    zeros: Tensor  # uint8 [m, groups]

    def dense(self) -> Tensor:
        """In float32, which holds every value of a 16-bit scale's grid exactly."""
        group = torch.arange(self.codes.shape[1], device=self.codes.device) // INT4_GROUP
        return (
            self.codes.float()
            .sub_(self.zeros.index_select(1, group))
            .mul_(self.scales.index_select(1, group))
        )

    def split(self, heights: list[int]) -> list["Int4"]:
        parts = (tensor.split(heights) for tensor in (self.codes, self.scales, self.zeros))
        return [Int4(*own) for own in zip(*parts, strict=True)]


def _grids(W: Tensor, importance: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: the clipping with the least weighted rounding error."""
    padding = (0, -W.shape[1] % INT4_GROUP)
    groups = torch.nn.functional.pad(W, padding).unflatten(1, (-1, INT4_GROUP))
    weights = torch.nn.functional.pad(importance, padding).view(-1, INT4_GROUP)
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    trials = []
    for clip in _CLIPS:
        scales = (clip * (high - low) / _TOP).clamp_min(max(smallest, 1e-30)).to(dtype).float()
        zeros = ((_TOP - (high + low) / scales) / 2).round().clamp(0, _TOP)
        rounded = (groups / scales).round_().clamp_(-zeros, _TOP - zeros).mul_(scales)
        trials.append(
            torch.stack([rounded.sub_(groups).square_().mul_(weights).sum(2), scales[..., 0], zeros[..., 0]])
        )
    errors, scales, zeros = torch.stack(trials, dim=1)
    best = errors.argmin(0, keepdim=True)
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _round_rows(W: Tensor, metric: Metric, dtype: torch.dtype) -> Int4:
    assert metric.order is not None and metric.diagonal is not None
    order, block, importance = metric.order, _BLOCK[W.device.type], metric.diagonal.float()
    parts = W.split(max(1, _GRID_VALUES[W.device.type] // W.shape[1]))
    scales, zeros = map(
        torch.cat, zip(*(_grids(part.float(), importance, dtype) for part in parts), strict=True)
    )
    groups, steps, lowest = order // INT4_GROUP, scales.T.contiguous(), -zeros.T.contiguous()
    errors = W.T.index_select(0, order).float()  # a column of W until it is rounded, then its error
    codes = torch.empty_like(errors, dtype=torch.uint8)
    for columns, top, below in reversed(list(metric.blocks())):
        pivots, own = top.diagonal(), errors[columns]
        feedback = (top / pivots).tril_(-1).float()
        aims = linear((below / pivots).float().T, errors[columns.stop :].T).add_(own)
        grids = steps[groups[columns]], lowest[groups[columns]]
        for start in reversed(range(0, len(own), block)):
            part = slice(start, start + block)
            round_block(aims[part], own[part], grids[0][part], grids[1][part], feedback[part, part], _TOP)
            aims[:start].addmm_(feedback[part, :start].T, own[part])
        codes[order[columns]] = aims.sub_(grids[1]).to(torch.uint8)
    return Int4(codes.T.contiguous(), scales.to(dtype), zeros.to(torch.uint8))


def round_int4(W: Tensor, metric: Metric, dtype: torch.dtype, team: Team = ALONE) -> Int4:
    """Rounds W's columns one by one, strongest input first, each toward what offsets the errors so far.

    `metric` is factorised with its weakest channel first. Under R = LLᵀ the loss is ‖(W − Q)L‖². Column j of
    (W − Q)L involves only the columns from j on, so going from the last to the first, column j aims at
    w_j + Σ_{k>j} (w_k − q_k) L_kj / L_jj. No inverse is needed, and no row needs another.
    """
    own = _round_rows(W[rows_of(team, len(W))], metric, dtype)
    return Int4(*(gather_rows(team, part, len(W)) for part in (own.codes, own.scales, own.zeros)))


def even_out(right: Tensor, seed: int) -> Tensor:
    """A right factor [r, n] with its latent space turned, so that all channels are about equally strong.

    The rotation is random signs and then the Hartley transform, which is orthogonal and needs no matrix.
    """
    signs = 1 - 2 * torch.randint(2, (len(right), 1), generator=torch.Generator().manual_seed(seed))
    waves = torch.fft.fft(right * signs.to(right.device), dim=0, norm="ortho")
    return waves.real - waves.imag
