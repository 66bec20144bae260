"""Small integers packed into bytes: the layout on disk, and the one that torch's int4 kernels read."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# The kernels' layouts mix entries only within runs of this many rows.
TILE_ROWS = 64


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Packs small integers along the last axis, the first of each byte in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    padded = pad(values.to(torch.uint8), (0, -values.shape[-1] % len(shifts)))
    return (padded.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(parts, dim=-1).flatten(-2)


def has_int4_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def to_kernel_layout(codes: Tensor) -> Tensor:
    """From one 4-bit code per entry, [rows, columns]."""
    if codes.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
    return torch._convert_weight_to_int4pack(pairs, 4 if codes.shape[1] % 128 else 8)


def _nibbles(packed: Tensor) -> Tensor:
    return unpack_bits(packed.flatten().view(torch.uint8), 4)


def _untile(nibbles: Tensor, rows: int, columns: int) -> Tensor:
    # The layout is undocumented and differs by device. Packing each entry's own index, one hexadecimal digit
    # at a time, shows where it goes.
    index = torch.arange(rows * columns, dtype=torch.int32, device=nibbles.device)
    source = torch.zeros_like(index)
    for shift in range(0, 28, 4):
        if 1 << shift < rows * columns:
            source |= _nibbles(to_kernel_layout((index >> shift & 15).view(rows, columns))).int() << shift
    place = torch.empty_like(index).scatter_(0, source.long(), index)
    tiles = nibbles.view(-1, rows * columns)
    return tiles.gather(1, place.long().expand_as(tiles)).view(-1, columns)


def from_kernel_layout(packed: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `to_kernel_layout`."""
    nibbles, tail = _nibbles(packed), rows % TILE_ROWS
    whole = (rows - tail) * columns
    parts = [_untile(nibbles[:whole], TILE_ROWS, columns)] if whole else []
    return torch.cat([*parts, _untile(nibbles[whole:], tail, columns)]) if tail else parts[0]
