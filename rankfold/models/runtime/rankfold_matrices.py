"""The ways one matrix is stored. Calling any of them on x gives x Wᵀ."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from . import rankfold_bytes, rankfold_kernel
from .rankfold_kernel import GROUP as GROUP
from .rankfold_kernel import TILE_ROWS, has_int4_kernel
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
            # Not yet `persistent=False`: accelerate's offloading fails on such a buffer that is None.
            self.register_buffer(name, None)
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
            self._buffers.update(dict.fromkeys(self.replaced))
            for name, tensor in new.items():
                self.register_buffer(name, tensor, persistent=False)

    def _restore(self) -> None:
        if self.ready is not None:
            for name, tensor in (self.stored() | dict.fromkeys(self.derived)).items():
                self.register_buffer(name, tensor)

    def _moved(self, fn: Callable[[Tensor], Tensor], recurse: bool, grid: Tensor | None) -> Self:
        """`_apply`, for a kernel's layout, which holds only for the device and the type of its `grid`."""
        if grid is not None and ((target := fn(grid.new_empty(0))).device, target.dtype) != (
            grid.device,
            grid.dtype,
        ):
            self._restore()
        super()._apply(fn, recurse)
        if self.prepared:
            self.prepare()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.ready is not None:
            destination.update({prefix + name: tensor for name, tensor in self.stored().items()})

    def _load_from_state_dict(self, *args: Any) -> None:
        self._restore()
        super()._load_from_state_dict(*args)
        if self.prepared:
            self.prepare()


def kernel_for(ready: Tensor) -> Any:
    """The module that laid these codes out."""
    return rankfold_bytes if ready.dtype == torch.int8 else rankfold_kernel


class SlicedProduct(torch.autograd.Function):
    """x Wᵀ, decoding a run of W's rows at a time. Plain autograd would keep them all for the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: "IntegerMatrix") -> Tensor:
        ctx.matrix, y = matrix, None
        for rows, run in matrix.decoded_runs():
            part = multiply(x, run)
            y = part.new_empty(*x.shape[:-1], matrix.rows) if y is None else y
            y[..., rows] = part
        return x.new_empty(*x.shape[:-1], 0) if y is None else y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(*gradient.shape[:-1], ctx.matrix.columns, dtype=torch.float32)
        for rows, run in ctx.matrix.decoded_runs():
            total += gradient[..., rows] @ run.to(gradient.dtype)
        return total, None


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
        if self.ready is None:
            return self.scales
        return kernel_for(self.ready).scales_in(self.grid, self.zeros.shape[1])[: self.rows]

    def _places(self) -> Tensor | None:
        return None if self.ready is None else kernel_for(self.ready).code_places(self.grid)

    def _codes(self, rows: slice | Tensor, places: Tensor | None) -> Tensor:
        if self.ready is None:
            return unpack_bits(self.codes[rows], self.bits)[:, : self.columns]
        return kernel_for(self.ready).codes_in(self.ready, places, self.bits, rows)[:, : self.columns]

    def _laid_out(self, kernel: Any, runs: Iterable[Tensor]) -> Tensor:
        parts = [
            kernel.to_kernel_layout(unpack_bits(run, self.bits)[:, : self.columns], self.bits) for run in runs
        ]
        return torch.cat(parts, kernel.ROW_AXES["ready"])

    def _repacked(self) -> dict[str, Tensor]:
        if self.scales.dtype != torch.bfloat16 or not self.rows or not has_int4_kernel(self.codes.device):
            return {}
        tall = self.codes.is_cpu and self.rows >= rankfold_bytes.LEAST_ROWS
        kernel = rankfold_bytes if tall and self.bits > 4 else rankfold_kernel
        return {
            "ready": self._laid_out(kernel, self.codes.split(self.run_rows)),
            "grid": kernel.kernel_grid(self.scales, self.zeros, self.bits),
        }

    def stored(self) -> dict[str, Tensor]:
        assert self.ready is not None
        places = self._places()
        codes = [pack_bits(self._codes(rows, places), self.bits) for rows in self.runs()]
        if not torch.equal(self._laid_out(kernel_for(self.ready), codes), self.ready):
            raise RuntimeError(
                f"cannot read back the int4 layout of torch {torch.__version__} on {self.ready.device}"
            )
        return {
            "codes": torch.cat(codes),
            "scales": self._scales().clone(memory_format=torch.contiguous_format),
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._moved(fn, recurse, self._buffers["grid"])

    def row_tensors(self) -> dict[str, int]:
        if self.ready is None:
            return {"codes": 0, "scales": 0, "zeros": 0}
        return {} if self.rows % TILE_ROWS else kernel_for(self.ready).ROW_AXES | {"zeros": 0}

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

    def decoded_runs(self) -> Iterator[tuple[slice, Tensor]]:
        places = self._places()
        return ((rows, self.decode(rows, places)) for rows in self.runs())

    def dense(self) -> Tensor:
        weights = self._scales().new_empty(self.rows, self.columns)
        for rows, run in self.decoded_runs():
            weights[rows] = run
        return weights

    def _suits_kernel(self, x: Tensor) -> bool:
        # vLLM compiles one graph for all lengths, from its longest.
        few = torch.compiler.is_compiling() or 0 < x.numel() <= _INT4_KERNEL_TOKENS * self.columns
        return self.ready is not None and few and x.dtype == torch.bfloat16 and not _needs_gradient(x)

    def _decoded_product(self, x: Tensor) -> Tensor:
        return SlicedProduct.apply(x, self) if _needs_gradient(x) else super().forward(x)

    def forward(self, x: Tensor) -> Tensor:
        if (tiles := self.ready) is None or not self._suits_kernel(x):
            return self._decoded_product(x)
        y = kernel_for(tiles).kernel_product(x.reshape(-1, self.columns), tiles, self.grid, self.bits)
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
