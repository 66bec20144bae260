"""Copies between the host and a GPU that run beside the computation.

That takes pinned memory and a stream of their own, and a thread for the host's part of the work.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor

_PINNED_BYTES = 32 << 20  # torch keeps pinned blocks for good, and reuses each once its copy has ended

# Fills a byte tensor with the bytes from a given offset on.
Fill = Callable[[Tensor, int], object]


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _pieces(span: slice) -> list[slice]:
    return [
        slice(at, min(at + _PINNED_BYTES, span.stop)) for at in range(span.start, span.stop, _PINNED_BYTES)
    ]


def _pinned(piece: slice) -> Tensor:
    return torch.empty(piece.stop - piece.start, dtype=torch.uint8, pin_memory=True)


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _upload(self, nbytes: int, span: slice, fill: Fill) -> Tensor:
        if self._device.type == "cpu":
            buffer = torch.empty(nbytes, dtype=torch.uint8)
            fill(buffer[span], span.start)
            return buffer
        with torch.cuda.stream(self._stream):
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            for piece in _pieces(span):
                fill(pinned := _pinned(piece), piece.start)
                buffer[piece].copy_(pinned, non_blocking=True)
            self._stream.record_event().synchronize()
        return buffer

    def upload(self, nbytes: int, span: slice, fill: Fill) -> Future[Tensor]:
        """Starts filling `span` of a new byte tensor on the device. `receive` returns it."""
        return self._thread.submit(self._upload, nbytes, span, fill)

    def receive(self, upload: Future[Tensor]) -> Tensor:
        buffer = upload.result()
        if buffer.is_cuda:
            # Or the next upload could be given this memory while kernels still read it.
            buffer.record_stream(torch.cuda.current_stream())
        return buffer

    def _download(self, source: Tensor, target: Tensor, written: torch.cuda.Event) -> None:
        source.record_stream(self._stream)
        self._stream.wait_event(written)
        with torch.cuda.stream(self._stream):
            for piece in _pieces(slice(0, len(source))):
                pinned = _pinned(piece).copy_(source[piece], non_blocking=True)
                self._stream.synchronize()
                target[piece] = pinned

    def download(self, source: Tensor, target: Tensor) -> Future[None]:
        """Starts copying a tensor on the GPU into one on the host."""
        written = torch.cuda.current_stream().record_event()
        return self._thread.submit(self._download, as_bytes(source), as_bytes(target), written)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
