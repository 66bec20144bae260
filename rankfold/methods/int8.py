"""Symmetric 8-bit rows, and the choice of the rows that get them (IO-SVD, section 3.3)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rankfold.methods.sizes import INDEX_BYTES


def quantize_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Q8: int8 codes, and for each row a scale in `dtype` set by its largest magnitude."""
    rows = rows.float()
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    peaks = rows.abs().amax(-1)
    scales = (peaks / 127).clamp_min(smallest).to(dtype)
    # A subnormal float16 scale can round down by a third, which would clip the row's largest values.
    scales = scales.where(peaks <= 127.5 * scales.float(), scales + smallest)
    return (rows / scales.float()[..., None]).round().clamp(-127, 127).to(torch.int8), scales


def rounding_error(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Q8(r) − r of equation 12."""
    codes, scales = quantize_rows(rows, dtype)
    return codes * scales.float()[..., None] - rows.float()


@dataclass(frozen=True)
class Candidates:
    """The rows of one factor, or of a matrix left dense."""

    width: int
    priorities: Tensor  # the lowest is rounded first
    count: int = 1  # of such factors, which each round as many rows


def choose_rows(pool: Sequence[Candidates], value_bytes: int, budget: int) -> list[Tensor]:
    """For each factor, a mask of the rows to round: the shortest run by priority that meets the budget."""
    heights = torch.tensor([len(factor.priorities) for factor in pool])
    widths = torch.tensor([factor.width for factor in pool])
    counts = torch.tensor([factor.count for factor in pool])
    order = torch.cat([factor.priorities for factor in pool]).argsort(stable=True)
    places = order.argsort()
    saved = (counts * (widths * (value_bytes - 1) - value_bytes)).repeat_interleave(heights)[order]
    # A factor needs an index from its first rounded row until its last, so the size does not only fall.
    for own, count in zip(places.split(heights.tolist()), counts, strict=True):
        saved[own.min()] -= count * len(own) * INDEX_BYTES
        saved[own.max()] += count * len(own) * INDEX_BYTES
    sizes = (counts * heights * widths).sum() * value_bytes - torch.cat([saved.new_zeros(1), saved.cumsum(0)])
    chosen = places < (sizes.cummin(0).values > budget).sum()
    return list(chosen.split(heights.tolist()))
