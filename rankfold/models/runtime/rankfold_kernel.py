"""Codes of 2 to 8 bits, widened for torch's int4 kernels. No weight is rounded again.

The kernels compute (nibble − 8) · scale + offset, with a scale and an offset for each group of columns. Up
to 4 bits, a code is one nibble. A wider one is 16 · high + low, so its matrix is laid out as [high | low] and
meets the input twice.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .rankfold_packing import unpack_bits

GROUP = 64  # columns that share a scale and a zero
TILE_ROWS = 64  # the kernels' layouts mix entries only within runs of this many rows
ROW_AXES = {"ready": 0, "grid": 1}


def has_int4_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _centre(bits: int) -> int:
    """The value whose nibbles are all 8, which the kernel reads as zero."""
    return 0x8 if bits <= 4 else 0x88


def _shift(bits: int) -> int:
    """Added to every code to centre it. That keeps the offsets small, and so their rounding errors."""
    return 0 if bits == 8 else _centre(bits) - 2 ** (bits - 1)


def _tiled(nibbles: Tensor) -> Tensor:
    if nibbles.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), 1)
    pairs = (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(torch.uint8)
    return torch._convert_weight_to_int4pack(pairs, 4 if nibbles.shape[1] % 128 else 8)


def to_kernel_layout(codes: Tensor, bits: int) -> Tensor:
    """From uint8 codes, [rows, columns], which are padded to whole tiles and groups."""
    codes = pad(codes, (0, -codes.shape[1] % GROUP, 0, -len(codes) % TILE_ROWS)) + _shift(bits)
    return _tiled(codes if bits <= 4 else torch.cat([codes >> 4, codes & 15], 1))


def kernel_grid(scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """The scale and the offset of each group of nibbles, [groups, padded rows, 2]."""
    offsets = (_centre(bits) - _shift(bits) - zeros.to(scales.dtype)) * scales
    grid = torch.stack([scales.T, offsets.T], -1)
    if bits > 4:
        grid = torch.cat([torch.stack([16 * scales.T, torch.zeros_like(scales.T)], -1), grid])
    return pad(grid, (0, 0, 0, -len(scales) % TILE_ROWS)).contiguous()


def scales_in(grid: Tensor, groups: int) -> Tensor:
    return grid[-groups:, :, 0].T


def kernel_product(x: Tensor, tiles: Tensor, grid: Tensor, bits: int) -> Tensor:
    """[tokens, columns] to [tokens, padded rows]."""
    if x.shape[1] % GROUP:
        x = pad(x, (0, -x.shape[1] % GROUP))
    kernel = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    return kernel(x.contiguous() if bits <= 4 else torch.cat([x, x], 1), tiles, GROUP, grid.contiguous())


def _bytes(tiles: Tensor, places: Tensor) -> Tensor:
    return tiles.flatten().view(torch.uint8).view(-1, places.numel() // 2)


def code_places(grid: Tensor) -> Tensor:
    """Where each nibble of a matrix with this grid lies in its tile, [tile rows, nibbles of a row]."""
    # The layout is undocumented and differs by device. Packing each entry's own index, one hexadecimal digit
    # at a time, shows where it goes.
    index = torch.arange(TILE_ROWS * len(grid) * GROUP, dtype=torch.int32, device=grid.device)
    source = torch.zeros_like(index)
    for shift in range(0, (len(index) - 1).bit_length(), 4):
        digits = _tiled((index >> shift & 15).view(TILE_ROWS, -1))
        source |= unpack_bits(_bytes(digits, index), 4)[0].int() << shift
    return torch.empty_like(index).scatter_(0, source.long(), index).view(TILE_ROWS, -1)


def _codes(nibbles: Tensor, bits: int) -> Tensor:
    if bits > 4:
        high, low = nibbles.chunk(2, 1)
        nibbles = torch.add(low, high, alpha=16)
    return nibbles - _shift(bits)


def codes_in(tiles: Tensor, places: Tensor, bits: int, rows: slice | Tensor) -> Tensor:
    """Undoes `to_kernel_layout` for some rows, by number or in a run that starts where a tile does."""
    stored = _bytes(tiles, places)
    if isinstance(rows, Tensor):
        wanted = places[rows % TILE_ROWS]
        pairs = stored[rows[:, None] // TILE_ROWS, wanted >> 1]
        return _codes(torch.where((wanted & 1).bool(), pairs >> 4, pairs & 15), bits)
    nibbles = unpack_bits(stored[rows.start // TILE_ROWS : -(-rows.stop // TILE_ROWS)], 4)
    ordered = nibbles.gather(1, places.flatten().long().expand_as(nibbles))
    return _codes(ordered.view(-1, places.shape[1])[: rows.stop - rows.start], bits)
