"""What the machine under a worker has to offer."""

import ctypes
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from rankfold.errors import InputError

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# An allowance for the context and the kernels of CUDA, cuBLAS and NCCL, which torch does not count.
CUDA_OWN_BYTES = 10**9
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Host:
    memory: int
    resident: int  # what the process holds before any work
    scratch: int  # free bytes
    device_memory: int  # 0 on a CPU


def describe_host(device: torch.device, scratch: str | None) -> Host:
    # A container's limit does not show in the machine's total.
    limits = [Path(name).read_text().strip() for name in _CGROUP_LIMITS if Path(name).exists()]
    memory = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
    try:
        free_disk = shutil.disk_usage(scratch or tempfile.gettempdir()).free
    except OSError as error:
        raise InputError(f"cluster.scratch: cannot use {scratch}: {error.strerror}") from None
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise InputError(
            f"cluster.device: a {torch.cuda.get_device_name(device)} has no bfloat16; use a GPU of "
            "compute capability 8.0 or later, or `cpu`"
        )
    device_memory = 0
    if device.type == "cuda":
        share = torch.cuda.get_per_process_memory_fraction(torch.cuda.current_device())
        device_memory = int(share * torch.cuda.get_device_properties(device).total_memory)
    release_memory()  # such as what tokenising left
    return Host(memory, psutil.Process().memory_info().rss, free_disk, device_memory)


def cap_device_memory(cap: int) -> Callable[[], None]:
    """Torch's allocator then runs out at `cap`, less what CUDA holds itself. Returns what undoes that."""
    device = torch.cuda.current_device()
    before, total = (
        torch.cuda.get_per_process_memory_fraction(device),
        torch.cuda.get_device_properties(device).total_memory,
    )
    share = min(before, max(cap - CUDA_OWN_BYTES, 1) / total) if cap < total else before
    torch.cuda.set_per_process_memory_fraction(share, device)
    return partial(torch.cuda.set_per_process_memory_fraction, before, device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Some programs and images turn it on, and its three digits are too few for a Cholesky factorisation."""
    lowered = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if lowered:
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        if lowered:
            torch.set_float32_matmul_precision("high")


def tune_allocator(scarce: bool, spare: int = 0) -> None:
    """Fresh pages cost more than most operations on them, so glibc should reuse large blocks. Where memory is
    scarce it reuses only those that are small beside the `spare` bytes, and returns the others at once. The
    peak is then about the sum of the live tensors."""
    if _GLIBC:
        reused = min(max(1 << 18, spare // 128), 1 << 24) if scarce else 1 << 28
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, reused)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, max(1 << 22, 8 * reused) if scarce else 1 << 30)
        # Or a thread other than the main one, such as a Ray actor's, unmaps each of its heaps once empty.
        _GLIBC.mallopt(_M_TOP_PAD, 1 << 17 if scarce else 1 << 26)


def release_memory() -> None:
    """glibc keeps freed pages between live blocks, so without this the peak would grow with depth."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
