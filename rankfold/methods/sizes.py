"""How many bytes a matrix takes in each stored form: values, scales and indices."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

Ranks = TypeVar("Ranks", int, Tensor)

INT4_GROUP = 64
INDEX_BYTES = 4


@dataclass(frozen=True)
class Encoding:
    value_bytes: int
    rounding: str = "source"  # or "int8", "int4"
    pivot: bool = False

    def dense(self, m: int, n: int) -> int:
        if self.rounding == "int4":
            return m * self._int4_row(n)
        if self.rounding == "int8":
            return m * (n + self.value_bytes)
        return m * n * self.value_bytes

    def factored(self, m: int, n: int, rank: Ranks) -> Ranks:
        if self.rounding == "int4":
            return m * self._int4_row(rank) + rank * self._int4_row(n)
        if self.rounding == "int8":
            return (m + n) * (rank + self.value_bytes)
        if self.pivot:
            return rank * (m + n - rank) * self.value_bytes + m * INDEX_BYTES
        return rank * (m + n) * self.value_bytes

    def _int4_row(self, width: Ranks) -> Ranks:
        groups = (width + INT4_GROUP - 1) // INT4_GROUP
        return (width + 1) // 2 + groups * (self.value_bytes + 1)
