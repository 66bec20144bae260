"""What the allocation gave one matrix."""

from dataclasses import dataclass, replace

from torch import Tensor

from rankfold.methods.stacks import pick
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.structure import Projection


@dataclass(frozen=True, eq=False)
class Choice:
    rank: int | None  # None leaves it dense
    size: int
    bits: int = 0  # of grouped integers; 0 for the encoding's own form
    # Where an MLP has lost channels: the rows that its first matrices keep, and the columns of its last.
    # Each expert of a bank has its own.
    rows: Tensor | None = None
    columns: Tensor | None = None
    chunks: int = 1  # runs of rows, such as a fused gate and up
    interleaved: bool = False  # gate and up take turns

    def shape(self, member: Projection) -> tuple[int, int]:
        m = member.m if self.rows is None else self.rows.shape[-1]
        return m, member.n if self.columns is None else self.columns.shape[-1]

    def kept_rows(self, values: Tensor) -> Tensor:
        if self.rows is None:
            return values
        return pick(values, self.rows.ndim - 1 - values.ndim, self.rows.to(values.device))

    def of(self, experts: slice) -> "Choice":
        rows, columns = (None if own is None else own[experts] for own in (self.rows, self.columns))
        return replace(self, rows=rows, columns=columns)

    @property
    def narrowing(self) -> Spec:
        """What the matrix's spec says of its shape."""
        if self.rows is not None:
            return {"outputs": self.rows.shape[-1]} | ({"chunks": self.chunks} if self.chunks > 1 else {})
        return {} if self.columns is None else {"inputs": self.columns.shape[-1]}
