"""The innermost loop of rounding with error feedback: one block of columns, one after another.

It is a torch operator. A CPU runs the plain loop, which takes five calls a column; a GPU runs one Triton
kernel.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def plain_loop(
    aims: Tensor, errors: Tensor, steps: Tensor, lowest: Tensor, feedback: Tensor, top: Tensor
) -> None:
    """The first four are [columns, rows] and contiguous. `errors` holds the weights, and each becomes its
    rounding error. Each of `aims` becomes its code less the zero point, from `lowest` to `lowest + top`,
    where `top` has a value for each row. `feedback[k, j]` is the share of column k's error that column j
    makes up for, and is zero unless k > j. All but `top` may be stacks, with gaps between their matrices."""
    columns = zip(
        *(t.unbind(-2) for t in (aims, errors, steps, lowest, lowest + top, feedback.mT)), strict=True
    )
    by_row = errors.mT
    for aim, error, step, low, high, shares in reversed(list(columns)):
        aim.addmv_(by_row, shares) if aim.ndim == 1 else aim.add_(torch.bmm(shares[:, None], errors)[:, 0])
        aim.div_(step).round_().clamp_(low, high)
        error.addcmul_(aim, step, value=-1)


def agrees_with_plain_loop(
    kernel: Callable[..., None], device: torch.device, columns: int, rows: int
) -> bool:
    seeded = torch.Generator().manual_seed(0)
    weights, feedback = (
        torch.randn(2, columns, width, generator=seeded).to(device) for width in (rows, columns)
    )
    grid, results = (torch.full_like(weights, 0.25), torch.full_like(weights, -7)), []
    top = 7.0 + 8 * (torch.arange(rows, device=device) % 2)
    for function in (plain_loop, kernel):
        aims, errors = weights.clone(), weights.clone()
        function(aims, errors, *grid, 0.1 * feedback.tril(-1), top)
        results.append(torch.cat([aims, errors], 1))
    # A tie that is broken the other way changes the rest of its row.
    return bool(torch.isclose(results[0], results[1], atol=1e-5).all(1).float().mean() > 0.9)


@cache
def _gpu_kernel(device: torch.device) -> Callable[..., None]:
    """Triton compiles at its first call, and needs a C compiler for that, which some images lack."""
    try:
        from rankfold.methods.round_block_triton import triton_loop

        if agrees_with_plain_loop(triton_loop, device, 100, 80):
            return triton_loop
        cause = "it gives other codes"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # its compilers share no narrower class
        cause = str(error).strip().partition("\n")[0]
    log.warning("rounding runs without its Triton kernel, and so more slowly: %s", cause)
    return plain_loop


_NAME = "rankfold::round_block"
torch.library.define(
    _NAME,
    "(Tensor(a!) aims, Tensor(b!) errors, Tensor steps, Tensor lowest, Tensor feedback, Tensor top) -> ()",
)
torch.library.impl(_NAME, "cpu", plain_loop)
torch.library.impl(_NAME, "cuda", lambda aims, *others: _gpu_kernel(aims.device)(aims, *others))
round_block: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None] = torch.ops.rankfold.round_block
