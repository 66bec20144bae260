"""What the allocation gave one matrix."""

from dataclasses import dataclass

from torch import Tensor

from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.structure import Projection


@dataclass(frozen=True, eq=False)
class Choice:
    rank: int | None  # None leaves it dense
    size: int
    bits: int = 0  # of grouped integers; 0 for the encoding's own form
    # Where an MLP has lost channels: the rows that its first matrices keep, and the columns of its last.
    rows: Tensor | None = None
    columns: Tensor | None = None
    chunks: int = 1  # runs of rows, such as a fused gate and up

    def shape(self, member: Projection) -> tuple[int, int]:
        m = member.m if self.rows is None else len(self.rows)
        return m, member.n if self.columns is None else len(self.columns)

    def kept_rows(self, values: Tensor) -> Tensor:
        return values if self.rows is None else values.index_select(0, self.rows.to(values.device))

    @property
    def narrowing(self) -> Spec:
        """What the matrix's spec says of its shape."""
        if self.rows is not None:
            return {"outputs": len(self.rows)} | ({"chunks": self.chunks} if self.chunks > 1 else {})
        return {} if self.columns is None else {"inputs": len(self.columns)}
