"""Small integers packed into bytes: the layout on disk, and the one that torch's int4 kernels read."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# The kernels' layouts mix entries only within runs of this many rows.
TILE_ROWS = 64


def _words(values: Tensor, size: int) -> Tensor:
    """Each run of `size` bytes along the last axis, as the low bytes of a new int64."""
    runs = pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))
    words = values.new_zeros(*runs.shape[:-1], 8)
    words[..., :size] = runs
    return words.flatten(-2).view(torch.int64)


def _lanes(bits: int, width: int) -> int:
    """A mask of the low `bits` bits of every `2 * width` bits of a word."""
    return sum((1 << bits) - 1 << start for start in range(0, 64, 2 * width))


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Integers of 1 to 8 bits as a little-endian bit stream along the last axis, in whole bytes."""
    if bits == 8:
        return values.to(torch.uint8)
    # Eight values lie in one word, and close ranks in pairs, in fours, and then all together.
    words = _words(values.to(torch.uint8), 8)
    for count in (1, 2, 4):
        mask = _lanes(count * bits, count * 8)
        upper = (words >> count * 8).bitwise_and_(mask).bitwise_left_shift_(count * bits)
        words.bitwise_and_(mask).bitwise_or_(upper)
    stream = words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    return stream[..., : -(-values.shape[-1] * bits // 8)].contiguous()


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bits`, as uint8. Zeros follow where the last byte had room for more values."""
    if bits == 8:
        return packed
    words = _words(packed, bits)
    for count in (4, 2, 1):
        mask = _lanes(count * bits, count * 8)
        upper = (words >> count * bits).bitwise_and_(mask).bitwise_left_shift_(count * 8)
        words.bitwise_and_(mask).bitwise_or_(upper)
    return words.view(torch.uint8)[..., : packed.shape[-1] * 8 // bits]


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
