"""The ways one matrix is stored. Calling any of them on x gives x Wᵀ."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

INT4_GROUP = 64
# Above this, converting the matrix once is faster than the int8 kernel.
_INT8_KERNEL_TOKENS = 32


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Packs small integers along the last axis, the first of each byte in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    padded = pad(values.to(torch.uint8), (0, -values.shape[-1] % len(shifts)))
    return (padded.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(parts, dim=-1).flatten(-2)


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class Matrix(nn.Module):
    def dense(self) -> Tensor:
        raise NotImplementedError

    def prepare(self) -> None:
        """Switches from the layout on disk to the one that runs fastest, once the tensors are loaded."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.dense())


class FloatMatrix(Matrix):
    def __init__(self, rows: int, columns: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.empty(rows, columns, dtype=dtype))

    def dense(self) -> Tensor:
        return self.values


class Int8Matrix(Matrix):
    """One scale for each index of `axis`: 0 for output channels, 1 for input channels."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.codes = nn.Buffer(torch.empty(rows, columns, dtype=torch.int8))
        self.scales = nn.Buffer(torch.empty((rows, columns)[axis], dtype=dtype))

    def dense(self) -> Tensor:
        return self.codes.to(self.scales.dtype).mul_(self.scales.unsqueeze(1 - self.axis))

    def prepare(self) -> None:
        self.codes = self.codes.clone()  # the kernel needs aligned memory, which a mapped file is not

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.codes.shape
        suits = x.dtype == torch.bfloat16 and columns % 32 == 0 and x.device.type in ("cpu", "cuda")
        if not suits or x.numel() > _INT8_KERNEL_TOKENS * columns or _needs_gradient(x):
            return super().forward(x)
        flat = x.reshape(-1, columns)
        flat, scales = (flat * self.scales, x.new_ones(rows)) if self.axis else (flat.clone(), self.scales)
        return torch._weight_int8pack_mm(flat.contiguous(), self.codes, scales).view(*x.shape[:-1], rows)


class MixedMatrix(Matrix):
    """`count` indices of `axis` in int8 and the others as they were. `order` undoes the split."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, axis: int, count: int) -> None:
        super().__init__()
        self.axis, self.count = axis, count
        self.rounded = Int8Matrix(*((rows, count) if axis else (count, columns)), dtype, axis)
        self.exact = FloatMatrix(*((rows, columns - count) if axis else (rows - count, columns)), dtype)
        self.order = nn.Buffer(torch.empty((rows, columns)[axis], dtype=torch.int32))

    def dense(self) -> Tensor:
        return torch.cat([self.rounded.dense(), self.exact.dense()], self.axis).index_select(
            self.axis, self.order
        )

    def forward(self, x: Tensor) -> Tensor:
        order = self.order.long().expand(*x.shape[:-1], -1)
        if self.axis:
            x = torch.empty_like(x).scatter_(-1, order, x)
            return self.rounded(x[..., : self.count]) + self.exact(x[..., self.count :])
        return torch.cat([self.rounded(x), self.exact(x)], -1).gather(-1, order)


class RepackedMatrix(Matrix):
    """`prepare` replaces one stored buffer by `ready`, which is never saved."""

    replaced: str
    ready: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ready", None, persistent=False)

    def stored(self) -> Tensor:
        """The replaced buffer, from `ready`."""
        raise NotImplementedError

    def _restore(self) -> bool:
        prepared = self.ready is not None
        if prepared:
            setattr(self, self.replaced, self.stored())
            self.ready = None
        return prepared

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        prepared = self._restore()
        super()._apply(fn, recurse)
        if prepared or not self.get_buffer(self.replaced).is_meta:
            self.prepare()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.ready is not None:
            destination[prefix + self.replaced] = self.stored()

    def _load_from_state_dict(self, *args: Any) -> None:
        prepared = self._restore()
        super()._load_from_state_dict(*args)
        if prepared:
            self.prepare()


class Int4Matrix(RepackedMatrix):
    """(code − zero) · scale, in groups of 64 along the input."""

    replaced = "codes"
    codes: Tensor | None

    def __init__(self, rows: int, columns: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns
        groups = -(-columns // INT4_GROUP)
        self.codes = nn.Buffer(torch.empty(rows, -(-columns // 2), dtype=torch.uint8))
        self.scales = nn.Buffer(torch.empty(rows, groups, dtype=dtype))
        self.zeros = nn.Buffer(torch.empty(rows, groups, dtype=torch.uint8))

    def prepare(self) -> None:
        if self.codes is None or self.scales.dtype != torch.bfloat16:
            return
        if self.columns % INT4_GROUP or self.rows % 16:
            return
        if self.codes.is_cpu:
            self.ready = torch._convert_weight_to_int4pack_for_cpu(unpack_bits(self.codes, 4).int(), 1)
        elif self.codes.is_cuda and torch.cuda.get_device_capability(self.codes.device) >= (8, 0):
            swapped = self.codes << 4 | self.codes >> 4
            self.ready = torch._convert_weight_to_int4pack(swapped, 4 if self.columns % 128 else 8)
        else:
            return
        self.codes = None

    def _kernel(self, x: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        """x times ((code − 8) · scale + offset)ᵀ."""
        assert self.ready is not None
        multiply = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
        return multiply(x.contiguous(), self.ready, INT4_GROUP, torch.stack([scales.T, offsets.T], -1))

    def stored(self) -> Tensor:
        if self.codes is not None:
            return self.codes
        # The kernel's layout differs by device and is not documented, but its product with I is the codes.
        identity = torch.eye(self.columns, dtype=torch.bfloat16, device=self.scales.device)
        ones = torch.ones_like(self.scales)
        return pack_bits(self._kernel(identity, ones, 8 * ones).T, 4)

    def dense(self) -> Tensor:
        codes = unpack_bits(self.stored(), 4)
        groups = pad(codes, (0, -codes.shape[1] % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))
        values = groups.to(self.scales.dtype).sub_(self.zeros[..., None]).mul_(self.scales[..., None])
        return values.flatten(1)[:, : self.columns]

    def forward(self, x: Tensor) -> Tensor:
        if self.ready is None or x.dtype != torch.bfloat16 or _needs_gradient(x):
            return super().forward(x)
        offsets = (8 - self.zeros.to(x.dtype)) * self.scales
        return self._kernel(x.reshape(-1, self.columns), self.scales, offsets).view(*x.shape[:-1], self.rows)


class SparseMatrix(RepackedMatrix):
    """`count` values and one mask bit per entry on disk; a dense matrix in memory."""

    replaced = "values"
    values: Tensor | None

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, count: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns
        self.values = nn.Buffer(torch.empty(count, dtype=dtype))
        self.mask = nn.Buffer(torch.empty(-(-rows * columns // 8), dtype=torch.uint8))

    def _support(self) -> Tensor:
        return unpack_bits(self.mask, 1)[: self.rows * self.columns].view(self.rows, self.columns).bool()

    def prepare(self) -> None:
        self.ready, self.values = self.dense(), None

    def stored(self) -> Tensor:
        return self.dense()[self._support()]

    def dense(self) -> Tensor:
        if self.values is None:
            assert self.ready is not None
            return self.ready
        return self.values.new_zeros(self.rows, self.columns).masked_scatter_(self._support(), self.values)


def build_matrix(spec: dict[str, Any], rows: int, columns: int, dtype: torch.dtype) -> Matrix:
    options = dict(spec)
    kinds: dict[str, type[Matrix]] = {
        "float": FloatMatrix,
        "int8": Int8Matrix,
        "mixed": MixedMatrix,
        "int4": Int4Matrix,
        "sparse": SparseMatrix,
    }
    return kinds[options.pop("type")](rows, columns, dtype, **options)
