"""Small integers packed into bytes, as they lie on disk."""

import torch
from torch import Tensor
from torch.nn.functional import pad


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
