"""Holds activations on the device, then in host memory, then on disk, as the budgets allow."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int


def _raw(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Activations:
    def __init__(self, device: torch.device, device_bytes: int, host_bytes: int, scratch: str | None) -> None:
        self._device, self._scratch = device, scratch
        self._room = {"cuda": device_bytes, "cpu": host_bytes}
        self._held: dict[Hashable, Tensor | _OnDisk] = {}
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free_slots: defaultdict[int, list[int]] = defaultdict(list)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def put(self, key: Hashable, tensor: Tensor) -> None:
        self.drop(key)
        tensor = tensor.detach().contiguous()
        for place in (self._device.type, "cpu"):
            if tensor.nbytes <= self._room[place]:
                self._room[place] -= tensor.nbytes
                self._held[key] = tensor.to(place)
                return
        self._held[key] = self._spill(tensor.cpu())

    def get(self, key: Hashable) -> Tensor:
        held = self._held[key]
        if isinstance(held, _OnDisk):
            assert self._file is not None
            tensor = torch.empty(held.shape, dtype=held.dtype)
            self._file.seek(held.offset)
            self._file.readinto(_raw(tensor))  # type: ignore[attr-defined]
            held = tensor
        return held.to(self._device)

    def pop(self, key: Hashable) -> Tensor:
        tensor = self.get(key)
        self.drop(key)
        return tensor

    def drop(self, key: Hashable) -> None:
        held = self._held.pop(key, None)
        if isinstance(held, _OnDisk):
            self._free_slots[held.nbytes].append(held.offset)
        elif held is not None:
            self._room[held.device.type] += held.nbytes

    def _spill(self, tensor: Tensor) -> _OnDisk:
        if self._file is None:
            # It has no name, so the system frees it however this process ends.
            self._file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        slots = self._free_slots[tensor.nbytes]
        offset = slots.pop() if slots else self._end
        self._end = max(self._end, offset + tensor.nbytes)
        self._file.seek(offset)
        self._file.write(_raw(tensor))
        return _OnDisk(offset, tensor.shape, tensor.dtype, tensor.nbytes)

    def close(self) -> None:
        self._held.clear()
        if self._file is not None:
            self._file.close()
