"""`round_block.plain_loop` as one kernel. Each program keeps the errors of a few rows in registers."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS = 32


@triton.jit  # type: ignore[untyped-decorator]
def kernel(
    aims: tl.tensor,
    errors: tl.tensor,
    steps: tl.tensor,
    lowest: tl.tensor,
    feedback: tl.tensor,
    top: tl.tensor,
    columns: int,
    rows: int,
    stride: int,
    errors_stride: int,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)  # of a stack
    aims, steps, lowest = aims + matrix * stride, steps + matrix * stride, lowest + matrix * stride
    errors, feedback = errors + matrix * errors_stride, feedback + matrix * columns * columns
    row, others = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    inside, made = row < rows, tl.zeros((COLUMNS, ROWS), tl.float32)
    span = tl.load(top + row, inside, 0.0)
    for turn in range(columns):
        column = columns - 1 - turn
        at = column * rows + row
        shares = tl.load(feedback + column * columns + others, others < columns, 0.0)
        step, low = tl.load(steps + at, inside, 1.0), tl.load(lowest + at, inside, 0.0)
        aim = tl.load(aims + at, inside, 0.0) + tl.sum(made * shares[:, None], 0)
        code = tl.minimum(tl.maximum(tl.floor(aim / step + 0.5), low), low + span)
        error = tl.load(errors + at, inside, 0.0) - code * step
        made = tl.where(others[:, None] == column, error[None, :], made)
        tl.debug_barrier()  # several threads may read an entry that one of them now overwrites
        tl.store(aims + at, code, inside)
        tl.store(errors + at, error, inside)


def triton_loop(
    aims: Tensor, errors: Tensor, steps: Tensor, lowest: Tensor, feedback: Tensor, top: Tensor
) -> None:
    *stack, columns, rows = aims.shape
    assert not stack or aims.stride(0) == steps.stride(0) == lowest.stride(0)
    if rows:
        sizes = columns, rows, aims.stride(0), errors.stride(0), triton.next_power_of_2(columns), _ROWS
        kernel[(triton.cdiv(rows, _ROWS), *stack)](
            aims, errors, steps, lowest, feedback.mT.contiguous(), top, *sizes
        )
