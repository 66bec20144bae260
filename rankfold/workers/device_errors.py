"""Tells the errors of CUDA and its libraries apart by their remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rankfold.errors import DeviceMemoryError, WorkerLostError

# Only torch's own allocator has an error class. cuBLAS and cuSOLVER also fail to make a handle without
# memory.
_NO_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|(cublas|cusolverDn)Create")
_DEVICE = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS|CUSOLVER_STATUS|cuDNN error|CUDNN_STATUS|NCCL error"
)


@contextmanager
def device_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if _NO_MEMORY.search(cause):
            raise DeviceMemoryError(cause) from None
        if _DEVICE.search(cause):
            raise WorkerLostError(f"a worker's GPU failed: {cause}") from None
        raise
