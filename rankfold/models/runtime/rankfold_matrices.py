"""The ways one matrix is stored. Calling any of them on x gives x Wᵀ."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from .rankfold_kernel import GROUP as GROUP
from .rankfold_kernel import (
    TILE_ROWS,
    codes_in,
    has_int4_kernel,
    kernel_grid,
    kernel_product,
    nibble_places,
    to_kernel_layout,
)
from .rankfold_packing import pack_bits, unpack_bits

Spec = dict[str, Any]

# Above these, converting the matrix once is faster than the kernel.
_INT8_KERNEL_TOKENS = 32
_INT4_KERNEL_TOKENS = 512
# Entries that are unpacked at once, by device type. Each needs several bytes meanwhile.
_RUN_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 25}
# The int8 kernel on a CPU crashes on rows that do not start at a multiple of this many bytes.
_INT8_ALIGNMENT = 32


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    if x.ndim <= 2 or x.is_contiguous():
        return linear(x, weight)
    # Given a strided batch, as a slice of latents is, torch may copy the weight once for every sequence.
    return linear(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


def multiply_by_head(x: Tensor, weight: Tensor) -> Tensor:
    """[..., heads, columns] to [..., rows]: each head's input meets only that head's rows."""
    return torch.einsum("...hc,hrc->...hr", x, weight.unflatten(0, (x.shape[-2], -1))).flatten(-2)


def own_heads(y: Tensor) -> Tensor:
    """[..., heads, rows] to [..., rows]: of each head's outputs, those that belong to that head."""
    return y.unflatten(-1, (y.shape[-2], -1)).diagonal(dim1=-3, dim2=-2).mT.flatten(-2)


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class Matrix(nn.Module):
    bits: int | None = None  # of an integer matrix's codes

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns

    def dense(self) -> Tensor:
        raise NotImplementedError

    def prepare(self) -> None:
        """Switches from the layout on disk to the one that runs fastest, once the tensors are loaded."""

    def row_tensors(self) -> dict[str, int]:
        """The tensors to join, each along this axis, to put matrices of this kind one above the other.

        Empty where that cannot be done.
        """
        return {}

    def blank(self, rows: int) -> "Matrix":
        """A matrix of this kind, to be given its `row_tensors`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return multiply(x, self.dense())

    def by_head(self, x: Tensor) -> Tensor:
        return multiply_by_head(x, self.dense())


class FloatMatrix(Matrix):
    def __init__(self, rows: int, columns: int, dtype: torch.dtype) -> None:
        super().__init__(rows, columns)
        self.values = nn.Parameter(torch.empty(rows, columns, dtype=dtype))

    def dense(self) -> Tensor:
        return self.values

    def row_tensors(self) -> dict[str, int]:
        return {"values": 0}

    def blank(self, rows: int) -> Matrix:
        return FloatMatrix(rows, self.columns, self.values.dtype)


class Int8Matrix(Matrix):
    """One scale for each index of `axis`: 0 for output channels, 1 for input channels."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, axis: int) -> None:
        super().__init__(rows, columns)
        self.axis = axis
        self.codes: Tensor = nn.Buffer(torch.empty(rows, columns, dtype=torch.int8))
        self.scales = nn.Buffer(torch.empty((rows, columns)[axis], dtype=dtype))

    def dense(self) -> Tensor:
        return self.codes.to(self.scales.dtype).mul_(self.scales.unsqueeze(1 - self.axis))

    def _aligned(self) -> bool:
        return self.codes.is_contiguous() and self.codes.data_ptr() % _INT8_ALIGNMENT == 0

    def prepare(self) -> None:
        if not self._aligned():  # as in a mapped file
            self.codes = self.codes.clone(memory_format=torch.contiguous_format)

    def row_tensors(self) -> dict[str, int]:
        return {} if self.axis else {"codes": 0, "scales": 0}

    def blank(self, rows: int) -> Matrix:
        return Int8Matrix(rows, self.columns, self.scales.dtype, self.axis)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.prepare()

    def _suits_kernel(self, x: Tensor) -> bool:
        return (
            x.dtype == self.scales.dtype == torch.bfloat16
            and x.device.type in ("cpu", "cuda")
            and self.columns % _INT8_ALIGNMENT == 0
            and 0 < x.numel() <= _INT8_KERNEL_TOKENS * self.columns
            and not _needs_gradient(x)
            and (torch.compiler.is_compiling() or self._aligned())  # offloaded codes are never prepared
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self._suits_kernel(x):
            return super().forward(x)
        flat = x.reshape(-1, self.columns)
        # Either way the input is a new tensor, and so aligned.
        flat, scales = (
            (flat * self.scales, x.new_ones(self.rows)) if self.axis else (flat.clone(), self.scales)
        )
        return torch._weight_int8pack_mm(flat.contiguous(), self.codes, scales).view(*x.shape[:-1], self.rows)


class MixedMatrix(Matrix):
    """`count` indices of `axis` in int8 and the others as they were. `order` undoes the split."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, axis: int, count: int) -> None:
        super().__init__(rows, columns)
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
    """`prepare` replaces some stored buffers by `derived` ones, which are never saved."""

    replaced: tuple[str, ...]
    derived: tuple[str, ...] = ("ready",)
    ready: Tensor | None

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__(rows, columns)
        for name in self.derived:
            self.register_buffer(name, None, persistent=False)
        self.prepared = False

    def stored(self) -> dict[str, Tensor]:
        """The replaced buffers, from the derived ones."""
        raise NotImplementedError

    def _repacked(self) -> dict[str, Tensor]:
        """The derived buffers; none where the stored ones are to stay."""
        raise NotImplementedError

    def prepare(self) -> None:
        self.prepared = True
        if self.ready is None and not any(b.is_meta for b in self.buffers()) and (new := self._repacked()):
            self._buffers.update(new | dict.fromkeys(self.replaced))

    def _restore(self) -> None:
        if self.ready is not None:
            self._buffers.update(self.stored() | dict.fromkeys(self.derived))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.ready is not None:
            destination.update({prefix + name: tensor for name, tensor in self.stored().items()})

    def _load_from_state_dict(self, *args: Any) -> None:
        self._restore()
        super()._load_from_state_dict(*args)
        if self.prepared:
            self.prepare()


class IntegerMatrix(RepackedMatrix):
    """(code − zero) · scale, with codes of 2 to 8 bits, in groups of 64 along the input."""

    replaced = ("codes", "scales")
    derived: tuple[str, ...] = ("ready", "grid")
    bits: int
    grid: Tensor

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, bits: int = 4) -> None:
        super().__init__(rows, columns)
        self.bits, groups = bits, -(-columns // GROUP)
        self.codes: Tensor = nn.Buffer(torch.empty(rows, -(-columns * bits // 8), dtype=torch.uint8))
        self.scales: Tensor = nn.Buffer(torch.empty(rows, groups, dtype=dtype))
        self.zeros: Tensor = nn.Buffer(torch.empty(rows, groups, dtype=torch.uint8))

    def randomize(self) -> Self:
        """For trials: weights that keep an input's size."""
        middle = 2 ** (self.bits - 1)
        self.codes.random_(256)
        self.zeros.random_(middle - 1, middle + 1)
        self.scales.uniform_(1, 2).mul_(self.columns**-0.5 / middle)
        return self

    @property
    def run_rows(self) -> int:
        entries = _RUN_ENTRIES.get(self.zeros.device.type, _RUN_ENTRIES["cuda"])
        return max(1, entries // (TILE_ROWS * self.columns)) * TILE_ROWS

    def runs(self) -> list[slice]:
        step = self.run_rows
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def _scales(self) -> Tensor:
        return self.scales if self.ready is None else self.grid[-self.zeros.shape[1] :, : self.rows, 0].T

    def _places(self) -> Tensor | None:
        return None if self.ready is None else nibble_places(self.grid)

    def _codes(self, rows: slice | Tensor, places: Tensor | None) -> Tensor:
        if self.ready is None or places is None:
            return unpack_bits(self.codes[rows], self.bits)[:, : self.columns]
        return codes_in(self.ready, places, self.bits, rows)[:, : self.columns]

    def _repacked(self) -> dict[str, Tensor]:
        if self.scales.dtype != torch.bfloat16 or not self.rows or not has_int4_kernel(self.codes.device):
            return {}
        tiles = [to_kernel_layout(self._codes(rows, None), self.bits) for rows in self.runs()]
        return {"ready": torch.cat(tiles), "grid": kernel_grid(self.scales, self.zeros, self.bits)}

    def stored(self) -> dict[str, Tensor]:
        assert self.ready is not None
        places = self._places()
        codes = [pack_bits(self._codes(rows, places), self.bits) for rows in self.runs()]
        tiles = [to_kernel_layout(unpack_bits(run, self.bits)[:, : self.columns], self.bits) for run in codes]
        if not torch.equal(torch.cat(tiles), self.ready):
            raise RuntimeError(
                f"cannot read back the int4 layout of torch {torch.__version__} on {self.ready.device}"
            )
        return {
            "codes": torch.cat(codes),
            "scales": self._scales().clone(memory_format=torch.contiguous_format),
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        scales = self._scales()
        target = fn(scales.new_empty(0))
        if (target.device, target.dtype) != (scales.device, scales.dtype):
            self._restore()  # the kernel's layout holds for one device and one type
        super()._apply(fn, recurse)
        if self.prepared:
            self.prepare()
        return self

    def row_tensors(self) -> dict[str, int]:
        if self.ready is None:
            return {"codes": 0, "scales": 0, "zeros": 0}
        return {} if self.rows % TILE_ROWS else {"ready": 0, "grid": 1, "zeros": 0}

    def blank(self, rows: int) -> Matrix:
        return IntegerMatrix(rows, self.columns, self._scales().dtype, self.bits)

    def decode(self, rows: slice | Tensor, places: Tensor | None = None) -> Tensor:
        """The weights of some rows: by number, or one of `runs`."""
        codes, scales = self._codes(rows, self._places() if places is None else places), self._scales()[rows]
        groups = pad(codes, (0, -self.columns % GROUP)).unflatten(1, (-1, GROUP)).to(scales.dtype)
        # Unlike indexing, `index_select` refuses a negative token id.
        zeros = self.zeros[rows] if isinstance(rows, slice) else self.zeros.index_select(0, rows)
        groups.sub_(zeros[..., None].to(scales.dtype)).mul_(scales[..., None])
        return groups.flatten(1)[:, : self.columns]

    def dense(self) -> Tensor:
        weights, places = self._scales().new_empty(self.rows, self.columns), self._places()
        for rows in self.runs():
            weights[rows] = self.decode(rows, places)
        return weights

    def _suits_kernel(self, x: Tensor) -> bool:
        few = 0 < x.numel() <= _INT4_KERNEL_TOKENS * self.columns
        return self.ready is not None and few and x.dtype == torch.bfloat16 and not _needs_gradient(x)

    def _decoded_product(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def forward(self, x: Tensor) -> Tensor:
        if (tiles := self.ready) is None or not self._suits_kernel(x):
            return self._decoded_product(x)
        y = kernel_product(x.reshape(-1, self.columns), tiles, self.grid, self.bits)
        if self.rows % TILE_ROWS:
            y = y[:, : self.rows].contiguous()
        return y.view(*x.shape[:-1], self.rows)

    def by_head(self, x: Tensor) -> Tensor:
        return own_heads(self(x)) if self._suits_kernel(x) else super().by_head(x)


class SparseMatrix(RepackedMatrix):
    """`count` values and one mask bit per entry on disk; a dense matrix in memory."""

    replaced = ("values",)
    values: Tensor | None

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, count: int) -> None:
        super().__init__(rows, columns)
        self.count = count
        self.values = nn.Buffer(torch.empty(count, dtype=dtype))
        self.mask = nn.Buffer(torch.empty(-(-rows * columns // 8), dtype=torch.uint8))

    def _support(self) -> Tensor:
        return unpack_bits(self.mask, 1)[: self.rows * self.columns].view(self.rows, self.columns).bool()

    def _repacked(self) -> dict[str, Tensor]:
        return {"ready": self.dense()}

    def stored(self) -> dict[str, Tensor]:
        dense = self.dense()
        return {"values": dense.new_empty(self.count) if dense.is_meta else dense[self._support()]}

    def dense(self) -> Tensor:
        if self.values is None:
            assert self.ready is not None
            return self.ready
        return self.values.new_zeros(self.rows, self.columns).masked_scatter_(self._support(), self.values)


def integer_spec(bits: int) -> Spec:
    """Four bits keep the spec that format 1 knows."""
    return {"type": "int4"} if bits == 4 else {"type": "int", "bits": bits}


def integer_bits(spec: Spec) -> int | None:
    """The inverse of `integer_spec`; None for a matrix of another type."""
    return spec.get("bits", 4) if spec.get("type") in ("int", "int4") else None


def build_matrix(spec: Spec, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
    options = dict(spec)
    kinds: dict[str, Callable[..., Matrix]] = {
        "float": FloatMatrix,
        "int8": Int8Matrix,
        "mixed": MixedMatrix,
        "int4": IntegerMatrix,
        "int": IntegerMatrix,
        "sparse": SparseMatrix,
    }
    return kinds[options.pop("type")](rows, columns, dtype, **options)
