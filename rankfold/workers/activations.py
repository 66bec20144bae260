"""Holds activations on the device, then in host memory, then on disk, as the budgets allow.

What is needed last gives way first. A forward sweep parks the inputs that only the backward sweep needs, and
that takes them in reverse order, so the oldest parked tensor is the one to move. Other tensors are used in
turn, over and over: moving one to make room for another would only add copies.
"""

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from rankfold.storage.disk import naming_full_disk
from rankfold.workers.transfers import Transfers, as_bytes


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int


def _raw(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


class Activations:
    def __init__(self, device: torch.device, device_bytes: int, host_bytes: int, scratch: str | None) -> None:
        self._device, self._scratch = device, scratch
        self._room = {"cuda": device_bytes, "cpu": host_bytes}
        self._held: dict[Hashable, Tensor | _OnDisk] = {}
        # Both as ordered sets.
        self._parked: dict[Hashable, None] = {}
        self._spare: dict[Hashable, None] = {}
        self._transfers = Transfers(device)
        self._download: Future[None] | None = (
            None  # at most one, as its tensor still takes room on the device
        )
        self._uploads: dict[Hashable, Future[Tensor]] = {}
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free_slots: defaultdict[int, list[int]] = defaultdict(list)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def put(self, key: Hashable, tensor: Tensor) -> None:
        self.drop(key)
        self._place(key, tensor.detach().contiguous(), list(dict.fromkeys([self._device.type, "cpu"])))

    def park(self, key: Hashable) -> None:
        """Says that it is needed before everything parked so far, and after all else."""
        self._parked[key] = None

    def offer(self, key: Hashable, tensor: Tensor) -> None:
        """For what can be computed again. It stays only while the device has room to spare."""
        self.drop(key)
        if tensor.nbytes <= self._room[self._device.type]:
            self.put(key, tensor)
            self._spare[key] = None

    def _place(self, key: Hashable, tensor: Tensor, places: list[str]) -> None:
        for number, place in enumerate(places):
            while tensor.nbytes > self._room[place] and self._evict(place, places[number + 1 :]):
                pass
            if tensor.nbytes <= self._room[place]:
                self._room[place] -= tensor.nbytes
                self._held[key] = tensor if tensor.device.type == place else self._to_host(tensor)
                return
        self._settle()
        with naming_full_disk(self._scratch or tempfile.gettempdir()):
            self._held[key] = self._spill(tensor.cpu())

    def _to_host(self, tensor: Tensor) -> Tensor:
        self._settle()
        copy = torch.empty(tensor.shape, dtype=tensor.dtype)
        self._download = self._transfers.download(tensor, copy)
        return copy

    def _settle(self) -> None:
        """Before any tensor on the host is read."""
        download, self._download = self._download, None
        if download is not None:
            download.result()

    def _evict(self, place: str, slower: list[str]) -> bool:
        """Frees some room in `place`, if anything there may give way."""
        if self._spare and place == self._device.type:
            self.drop(next(reversed(self._spare)))
            return True
        for key in self._parked:
            if isinstance(held := self._held[key], Tensor) and held.device.type == place:
                self._room[place] += held.nbytes
                self._place(key, held, slower)
                return True
        return False

    def prefetch(self, key: Hashable) -> None:
        """Starts bringing a tensor from the host, for the next `get`."""
        held = self._held.get(key)
        if isinstance(held, Tensor) and held.device.type != self._device.type and key not in self._uploads:
            # The one thread that copies has ended any download of it by then.
            source = as_bytes(held)
            self._uploads[key] = self._transfers.upload(
                held.nbytes,
                slice(0, held.nbytes),
                lambda buffer, at: buffer.copy_(source[at:][: len(buffer)]),
            )

    def get(self, key: Hashable) -> Tensor:
        self.prefetch(key)
        held = self._held[key]
        if key in self._uploads:
            tensor = self._transfers.receive(self._uploads.pop(key)).view(held.dtype).view(held.shape)
            self._settle()  # raises if the download failed
            if key in self._parked and tensor.nbytes <= self._room[self._device.type]:
                self.put(key, tensor)  # the backward sweep reads it twice
            return tensor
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
        self._parked.pop(key, None)
        self._spare.pop(key, None)
        self._uploads.pop(key, None)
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
        self._file.flush()
        return _OnDisk(offset, tensor.shape, tensor.dtype, tensor.nbytes)

    def close(self) -> None:
        self._transfers.close()
        self._held.clear()
        self._uploads.clear()
        if self._file is not None:
            self._file.close()
