"""Weights that are stored as codes and scales, which stand in a checkpoint as the floats that they mean.

The arithmetic is here, and tested against each format's library, because transformers' own refuses or
misplaces a last block that is not whole, and because a few rows at a time keep the memory bounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from rankfold.models.runtime.rankfold_packing import unpack_bits
from rankfold.models.tensor_files import DTYPES, Header

_VALUES_AT_ONCE = 4 << 20
# The magnitudes of E2M1, by its three low bits. The fourth is the sign.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _signed(words: Tensor, bits: int, count: int) -> Tensor:
    """Each row of int32 is a little-endian bit stream of integers, plus 2^(bits − 1)."""
    stream = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return unpack_bits(stream, bits)[:, :count].float() - (1 << bits - 1)


@dataclass(frozen=True, kw_only=True)
class Quantised(Header):
    """W[i, j] = (code[i, j] − zero) × scale, with the zero and the scale of the block that holds (i, j).

    The header's own fields describe W. Any leading axes, such as experts, have matrices of their own.
    """

    keys: dict[str, str]  # of the stored tensors, by role: codes, scales, and perhaps zeros and groups
    stored: dict[str, Header]  # by key
    matrices: tuple[int, ...]  # the shape of the codes, once they are unpacked
    block: tuple[int, int]
    bits: int | None = None  # of packed codes: integers in int32, or E2M1 in bytes
    transposed: bool = False  # whether W is the transpose of what is stored
    first_row: int = 0

    def _codes(self, codes: Tensor) -> Tensor:
        if self.bits is None:
            return codes.float()
        if codes.dtype == torch.int32:
            return _signed(codes, self.bits, self.matrices[-1])
        values = torch.tensor([*_FP4, *(-value for value in _FP4)], device=codes.device)
        return values[unpack_bits(codes, 4).int()]

    def _grids(self, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Scales and zeros, as [..., rows of blocks, columns of blocks]."""
        scales, zeros, leading = parts["scales"], parts.get("zeros"), self.matrices[:-2]
        shape = (*scales.shape, *[1] * (len(self.matrices) - scales.ndim))
        if zeros is not None and self.bits and zeros.dtype == torch.int32:
            zeros = _signed(zeros.T, self.bits, shape[0]).T

        def spread(grid: Tensor) -> Tensor:
            return grid.reshape(shape).expand(*leading, -1, -1)

        return spread(scales), None if zeros is None else spread(zeros.float())

    def _decode(self, stored: dict[str, Tensor]) -> Tensor:
        """On the device of `stored`, some rows at a time."""
        parts = {role: stored[key] for role, key in self.keys.items()}
        *leading, height, width = self.matrices
        codes, (scales, zeros) = parts["codes"].reshape(*leading, height, -1), self._grids(parts)
        whole = torch.empty(self.shape, dtype=DTYPES[self.dtype], device=codes.device)
        result = whole.mT if self.transposed else whole
        columns = parts.get("groups", torch.arange(width, device=codes.device) // self.block[1])
        step, count = max(1, _VALUES_AT_ONCE // width), result.shape[-2]
        for index, start in product(product(*map(range, leading)), range(0, count, step)):
            first, last = self.first_row + start, self.first_row + min(start + step, count)
            rows = torch.arange(first, last, device=codes.device) // self.block[0]
            W, scale = self._codes(codes[index][first:last]), scales[index][rows]
            if zeros is not None:
                W -= zeros[index][rows].index_select(1, columns)
            # A scale of one byte is an exponent alone.
            scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
            result[index][start : start + step] = W.mul_(scale.index_select(1, columns))
        return whole

    def parts(self, key: str) -> dict[str, Header]:
        return self.stored

    def made_from(self, key: str, stored: dict[str, Tensor]) -> Tensor:
        return self._decode(stored)

    def read(self) -> Tensor:
        return self._decode({key: header.read() for key, header in self.stored.items()})

    def pieces(self) -> Iterator[Tensor]:
        yield self.read().flatten().view(torch.uint8)

    def rows(self, rows: range) -> Header:
        """All codes are still read, but only these rows become floats."""
        shape, nbytes = (len(rows), self.shape[1]), self.nbytes // self.shape[0] * len(rows)
        return replace(self, shape=shape, nbytes=nbytes, first_row=rows.start)
