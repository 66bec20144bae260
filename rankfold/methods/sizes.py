"""How many bytes a matrix takes in each stored form: values, scales and indices."""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 64  # columns that share a scale and a zero point
INDEX_BYTES = 4
_SHAPE_BYTES = 16  # of compressed-tensors' `weight_shape`
_WIDTHS = {"int4": (4,), "auto": (8, 7, 6, 5, 4, 3, 2)}


@dataclass(frozen=True)
class Encoding:
    """`bits` is one of `widths`, or 0 for the form without groups: int8 rows, or else the source's floats."""

    value_bytes: int
    rounding: str = "source"  # or "int8", "int4", "auto"
    pivot: bool = False
    stock: bool = False  # compressed-tensors' layout: no factors, and zero points as narrow as the codes
    symmetric: bool = False  # without zero points, as that layout's embedding and experts are

    @property
    def widths(self) -> tuple[int, ...]:
        """The bit widths of the grouped integers that a matrix may be rounded to."""
        return _WIDTHS.get(self.rounding, ())

    def dense(self, m: int, n: int, bits: int = 0) -> int:
        if bits and self.stock:
            zero_points = 0 if self.symmetric else -(-m * bits // 32) * 4
            return m * n * bits // 8 + n // GROUP * (m * self.value_bytes + zero_points) + _SHAPE_BYTES
        if bits:
            return m * self._grouped_row(n, bits)
        if self.rounding == "int8":
            return m * (n + self.value_bytes)
        return m * n * self.value_bytes

    def factored[Ranks: (int, Tensor)](self, m: int, n: int, rank: Ranks, bits: int = 0) -> Ranks:
        if bits:
            return m * self._grouped_row(rank, bits) + rank * self._grouped_row(n, bits)
        if self.rounding == "int8":
            return (m + n) * (rank + self.value_bytes)
        if self.pivot:
            return rank * (m + n - rank) * self.value_bytes + m * INDEX_BYTES
        return rank * (m + n) * self.value_bytes

    def rank_within(self, m: int, n: int, room: float) -> int:
        """The highest that fits, where 4 bits stand for a choice of widths. min(m, n) if the whole fits."""
        bits = 4 * bool(self.widths)
        # Below 3 bits a weight, truncating costs less than rounding further.
        if self.stock or self.dense(m, n, 3 if self.rounding == "auto" else bits) <= room:
            return min(m, n)
        return int((self.factored(m, n, torch.arange(1, min(m, n)), bits) <= room).sum())

    def _grouped_row[Ranks: (int, Tensor)](self, width: Ranks, bits: int) -> Ranks:
        return (width * bits + 7) // 8 + (width + GROUP - 1) // GROUP * (self.value_bytes + 1)
