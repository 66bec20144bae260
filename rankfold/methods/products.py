"""The large matrix products, each by the fastest kernel that the device has."""

from itertools import pairwise

import torch
from torch import Tensor

# Longer bfloat16 products lose enough digits to make a Gram matrix indefinite.
SLICE_TOKENS = 16_384
_STRIP = 128

# On AMD processors oneDNN is two to three times as fast as torch's BLAS, but only with AVX-512.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and min(x.numel(), weight.numel()) >= 4096


def _gives_logits(x: Tensor, weight: Tensor) -> bool:
    """On a slice of logits, oneDNN wins by a quarter even without AVX-512."""
    return len(weight) >= max(1 << 15, 32 * weight.shape[-1]) and x.shape[:-1].numel() >= 64


def uses_onednn(x: Tensor, weight: Tensor) -> bool:
    return (_ONEDNN or (_HAS_ONEDNN and _gives_logits(x, weight))) and _suits_onednn(x, weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b, without autograd."""
    if weight.ndim > 2:
        return torch.stack([*map(linear, x, weight)]) if uses_onednn(x[0], weight[0]) else x @ weight.mT
    if uses_onednn(x, weight):
        # Given gaps between its rows, oneDNN falls back to a kernel that is a thousand times slower.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def add_linear(total: Tensor, x: Tensor, weight: Tensor, sign: int = 1) -> None:
    """Adds ± x Wᵀ in place."""
    if weight.ndim > 2 and x.is_cpu:
        for own in zip(total, x, weight, strict=True):
            add_linear(*own, sign)
    elif weight.ndim > 2:
        total.baddbmm_(x, weight.mT, alpha=sign)
    elif uses_onednn(x, weight):
        total.add_(linear(x, weight), alpha=sign)
    else:
        total.addmm_(x, weight.T, alpha=sign)


def divide_by_lower(A: Tensor, L: Tensor, transposed: bool = False, unit: bool = False) -> Tensor:
    """AL⁻¹ or AL⁻ᵀ, for a small L. For many rows, a product with the inverse is faster."""
    if A.shape[-2] < 3 * L.shape[-1]:
        return torch.linalg.solve_triangular(
            L.mT if transposed else L, A, upper=transposed, left=False, unitriangular=unit
        )
    identity = torch.eye(L.shape[-1], dtype=L.dtype, device=L.device)
    inverse = torch.linalg.solve_triangular(L, identity, upper=False, unitriangular=unit)
    return linear(A, inverse if transposed else inverse.mT)


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """Σ_t a_t b_tᵀ in float32, for [tokens, p] and [tokens, q]. A GPU multiplies in bfloat16."""
    if len(a) > SLICE_TOKENS:
        return outer_sum(a[:SLICE_TOKENS], b[:SLICE_TOKENS]) + outer_sum(a[SLICE_TOKENS:], b[SLICE_TOKENS:])
    if a.is_cuda:
        return torch.mm(a.bfloat16().T, b.bfloat16(), out_dtype=torch.float32)
    return linear(a.float().T, b.float().T)


def add_outer(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds `outer_sum(a, b)` in place."""
    if a.is_cuda:
        total += outer_sum(a, b)
    else:
        add_linear(total, a.float().T, b.float().T)


def sums_of_squares(x: Tensor, *dims: int) -> list[Tensor]:
    """Along each of `dims`, in float32. A GPU reads x once for each, and makes no float32 copy."""
    if x.is_cuda:
        return [torch.linalg.vector_norm(x, dim=dim, dtype=torch.float32).square_() for dim in dims]
    squares = x.float().square()
    return [squares.sum(dim) for dim in dims]


def _panels(width: int) -> list[tuple[int, int]]:
    height = 512 if width > 2048 else 256
    return list(pairwise([*range(0, width, height), width]))


def packed_size(width: int) -> int:
    return sum((stop - start) * stop for start, stop in _panels(width))


def packed_row_starts(width: int, device: torch.device) -> Tensor:
    """Where each row begins in a packed triangle."""
    height = _panels(width)[0][1]
    lengths = ((torch.arange(width, device=device) // height + 1) * height).clamp_max(width)
    return lengths.cumsum(0) - lengths


def _panel_views(packed: Tensor, width: int) -> list[tuple[int, int, Tensor]]:
    panels = _panels(width)
    parts = packed.split([(stop - start) * stop for start, stop in panels], -1)
    return [
        (start, stop, part.unflatten(-1, (-1, stop)))
        for (start, stop), part in zip(panels, parts, strict=True)
    ]


def _by_columns(x: Tensor) -> Tensor:
    """As oneDNN reads it. It is copied once, and not for every panel."""
    return x.mT.contiguous().mT if _ONEDNN and _suits_onednn(x, x) else x


def add_gram(packed: Tensor, x: Tensor) -> None:
    """Adds Σ_t x_t x_tᵀ to a packed triangle: row panels, end to end, each cut at its diagonal block."""
    x = _by_columns(x.float()) if x.is_cpu else x.bfloat16()
    for start, stop, panel in _panel_views(packed, x.shape[1]):
        if x.is_cuda or _ONEDNN or stop <= _STRIP:
            add_outer(panel, x[:, start:stop], x[:, :stop])
            continue
        # Strips leave out more of the upper triangle, and the BLAS is faster with the long side first.
        for first in range(start, stop, _STRIP):
            last, above = min(first + _STRIP, stop), first - start
            strip = x[:, :last].T @ x[:, first:last]
            panel[above : last - start, :last] += strip.T
            panel[:above, first:last] += strip[start:first]


def symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """aᵀb where that is known to be symmetric, from its lower triangle, at the operands' own precision."""
    a, b = _by_columns(a), _by_columns(b)
    width = a.shape[-1]
    product = a.new_empty(*a.shape[:-2], width, width)
    for start, stop in _panels(width):
        product[..., start:stop, :stop] = linear(a[..., start:stop].mT, b[..., :stop].mT)
        product[..., :start, start:stop] = product[..., start:stop, :start].mT
    return product


def unpack_gram(packed: Tensor, width: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """The symmetric matrix of a packed triangle."""
    gram = packed.new_empty(*packed.shape[:-1], width, width, dtype=dtype)
    for start, stop, panel in _panel_views(packed, width):
        gram[..., start:stop, :stop] = panel
        gram[..., :start, start:stop] = panel[..., :start].mT
    return gram
