"""Symmetric 8-bit rows, and the choice of the rows that get them (IO-SVD, section 3.3)."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.methods.sizes import INDEX_BYTES


def quantize_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Q8: int8 codes, and for each row a scale in `dtype` set by its largest magnitude."""
    rows = rows.float()
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    scales = (rows.abs().amax(1) / 127).clamp_min(smallest).to(dtype)
    return (rows / scales.float()[:, None]).round().clamp(-127, 127).to(torch.int8), scales


def rounding_error(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Q8(r) − r of equation 12."""
    codes, scales = quantize_rows(rows, dtype)
    return codes * scales.float()[:, None] - rows.float()


@dataclass(frozen=True)
class Candidates:
    """The rows of one factor, or of a matrix left dense."""

    width: int
    priorities: Tensor  # the lowest is rounded first


def choose_rows(pool: Sequence[Candidates], value_bytes: int, budget: int) -> list[Tensor]:
    """For each factor, a mask of the rows to round: the shortest run by priority that meets the budget."""
    heights = torch.tensor([len(factor.priorities) for factor in pool])
    widths = torch.tensor([factor.width for factor in pool])
    order = torch.cat([factor.priorities for factor in pool]).argsort(stable=True)
    owners = torch.arange(len(pool)).repeat_interleave(heights)[order]

    def fits(count: int) -> bool:
        rounded = owners[:count].bincount(minlength=len(pool))
        mixed = (rounded > 0) & (rounded < heights)
        plain = (heights - rounded) * widths * value_bytes
        return int((plain + rounded * (widths + value_bytes) + mixed * heights * INDEX_BYTES).sum()) <= budget

    chosen = torch.zeros(len(order), dtype=torch.bool)
    chosen[order[: bisect_left(range(len(order)), True, key=fits)]] = True
    return list(chosen.split(heights.tolist()))
