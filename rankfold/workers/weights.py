"""Brings source weights to a worker's device, ahead of their use.

The workers of a node each read one slice of a layer's bytes and gather the rest, so a node reads a layer
once. A worker that cannot see the checkpoint is given its slice by the coordinator.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from rankfold.models.checkpoint import Checkpoint, Part, Tensors, Weights
from rankfold.workers.collectives import Collectives
from rankfold.workers.transfers import Transfers

_ALIGNMENT = 256  # what CUDA's allocator gives, and its kernels may count on

# Returns the bytes of a slice that the coordinator has read.
Supply = Callable[[], Tensor]


@dataclass(frozen=True)
class Request:
    """For `part`, of which the worker reads the `number`th of `count` slices."""

    part: Part
    number: int = 0
    count: int = 1


class ByteLayout:
    """A part's stored tensors, end to end in one buffer."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        self._headers, self._offsets, self.nbytes = checkpoint.stored(request.part), {}, 0
        for key, header in self._headers.items():
            self._offsets[key] = self.nbytes
            self.nbytes += -(-header.nbytes // _ALIGNMENT) * _ALIGNMENT
        bounds = (self.nbytes * number // request.count for number in range(request.count + 1))
        self.slices = [slice(*ends) for ends in pairwise(bounds)]
        self.own = self.slices[request.number]

    def read_into(self, buffer: Tensor, start: int) -> None:
        """Fills `buffer` with the bytes from `start` on."""
        for key, header in self._headers.items():
            offset = self._offsets[key]
            first, last = max(start, offset), min(start + len(buffer), offset + header.nbytes)
            if first < last:
                header.read_into(buffer[first - start : last - start], first - offset)

    def read_own(self) -> Tensor:
        buffer = torch.zeros(self.own.stop - self.own.start, dtype=torch.uint8)
        self.read_into(buffer, self.own.start)
        return buffer

    def views(self, buffer: Tensor) -> Tensors:
        return {key: header.view(buffer[self._offsets[key] :]) for key, header in self._headers.items()}


class WeightReader:
    def __init__(self, group: Collectives) -> None:
        self.checkpoints: dict[str, Checkpoint] = {}
        self._group, self._transfers = group, Transfers(group.device)
        self._pending: deque[tuple[Request, ByteLayout, Future[Tensor]]] = deque()

    def prefetch(self, request: Request, supply: Supply | None) -> None:
        layout, supplied = (
            ByteLayout(self.checkpoints[request.part.checkpoint], request),
            supply and cache(supply),
        )

        def fill(buffer: Tensor, start: int) -> None:
            if supplied is None:
                layout.read_into(buffer, start)
            else:
                buffer.copy_(supplied()[start - layout.own.start :][: len(buffer)])

        self._pending.append((request, layout, self._transfers.upload(layout.nbytes, layout.own, fill)))

    def take(self) -> Weights:
        """The oldest request's weights, on the device and in their stored dtypes."""
        request, layout, upload = self._pending.popleft()
        whole = self._transfers.receive(upload)
        if request.count > 1:
            self._group.gather_on_node([whole[piece] for piece in layout.slices])
        return self.checkpoints[request.part.checkpoint].assemble(request.part, layout.views(whole))

    def close(self) -> None:
        self._pending.clear()
        self._transfers.close()
