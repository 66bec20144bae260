"""Codes of 5 to 8 bits, widened for torch's int8 kernel on a CPU. The functions mirror `rankfold_kernel`.

That kernel has one scale for each row, so it is called once for each group of columns. On a tall matrix that
still beats unpacking two nibbles for each weight.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .rankfold_kernel import GROUP, TILE_ROWS

ROW_AXES = {"ready": 1, "grid": 2}
# With fewer rows, starting a call costs more than the call saves.
LEAST_ROWS = 1024


def to_kernel_layout(codes: Tensor, bits: int) -> Tensor:
    """From uint8 codes to centred int8 ones, [groups, padded rows, columns of a group]."""
    codes = pad(codes, (0, -codes.shape[1] % GROUP, 0, -len(codes) % TILE_ROWS)) - 2 ** (bits - 1)
    return codes.view(torch.int8).unflatten(1, (-1, GROUP)).transpose(0, 1).contiguous()


def kernel_grid(scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """Each group's scales and offsets, [groups, 2, padded rows]."""
    offsets = (2 ** (bits - 1) - zeros.to(scales.dtype)) * scales
    return pad(torch.stack([scales.T, offsets.T], 1), (0, -len(scales) % TILE_ROWS)).contiguous()


def scales_in(grid: Tensor, groups: int) -> Tensor:
    return grid[:, 0].T


def code_places(grid: Tensor) -> None:
    """This layout is our own, so there is nothing to find out."""


def codes_in(ready: Tensor, places: None, bits: int, rows: slice | Tensor) -> Tensor:
    return ready[:, rows].transpose(0, 1).flatten(1).view(torch.uint8) + 2 ** (bits - 1)


def kernel_product(x: Tensor, ready: Tensor, grid: Tensor, bits: int) -> Tensor:
    """[tokens, columns] to [tokens, padded rows]."""
    groups = pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP)).transpose(0, 1)
    groups = groups.clone(memory_format=torch.contiguous_format)  # the kernel needs aligned rows
    y = (groups.float().sum(-1).T @ grid[:, 1].float()).float()  # also under autocast
    for inputs, codes, scales in zip(groups.unbind(), ready.unbind(), grid[:, 0].unbind(), strict=True):
        y += torch._weight_int8pack_mm(inputs, codes, scales)
    return y.to(x.dtype)
