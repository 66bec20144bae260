"""Where each tensor lies in a safetensors file, so that any range of its bytes can be read.

safetensors reads only along a tensor's axes and into memory of its own, which cannot be pinned or shared.
"""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rankfold.errors import InputError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    # These occur only as the codes and scales of quantised weights. torch does little with the last one.
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,
}
FLOATS = ("F64", "F32", "F16", "BF16")
_COPIED_AT_ONCE = 16 << 20


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class TensorFile:
    path: Path
    identity: tuple[int, int, int]  # size, and the times of the last write and change

    def is_visible(self) -> bool:
        """Whether this machine has that very file. A copy under the same path may hold other weights."""
        try:
            return _identity(self.path) == self.identity and os.access(self.path, os.R_OK)
        except OSError:
            return False

    def read_into(self, buffer: Tensor, offset: int) -> None:
        with self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(buffer.numpy().data)
        # Not the change time, which a new link to the file also moves.
        if count < len(buffer) or _identity(self.path)[:2] != self.identity[:2]:
            raise InputError(f"model: {self.path} changed while it was in use; run the command again")


@dataclass(frozen=True)
class Header:
    dtype: str
    shape: tuple[int, ...]
    file: TensorFile | None = None  # None for weights that have not been fetched
    offset: int = 0
    nbytes: int = 0

    def read_into(self, buffer: Tensor, start: int = 0) -> None:
        """Fills a byte tensor with this tensor's bytes from `start` on."""
        assert self.file is not None
        self.file.read_into(buffer, self.offset + start)

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[: self.nbytes].view(DTYPES[self.dtype]).view(self.shape)

    def read(self) -> Tensor:
        buffer = torch.empty(self.nbytes, dtype=torch.uint8)
        self.read_into(buffer)
        return self.view(buffer)

    def pieces(self) -> Iterator[Tensor]:
        """Its bytes, a bounded number at a time."""
        for start in range(0, self.nbytes, _COPIED_AT_ONCE):
            buffer = torch.empty(min(_COPIED_AT_ONCE, self.nbytes - start), dtype=torch.uint8)
            self.read_into(buffer, start)
            yield buffer

    def parts(self, key: str) -> dict[str, "Header"]:
        """What the files hold of the tensor `key`. A quantised one has several parts."""
        return {key: self}

    def made_from(self, key: str, stored: dict[str, Tensor]) -> Tensor:
        """The tensor `key`, from the values of its `parts`."""
        return stored[key]

    def rows(self, rows: range) -> "Header":
        size = self.nbytes // self.shape[0]
        shape, offset = (len(rows), *self.shape[1:]), self.offset + rows.start * size
        return replace(self, shape=shape, offset=offset, nbytes=len(rows) * size)


def copy_tensors(headers: dict[str, Header], path: Path) -> None:
    """Writes stored tensors to a new safetensors file bit for bit, even in a dtype that torch lacks."""
    # The widest elements come first, so that every tensor is aligned.
    order = sorted(headers, key=lambda key: -headers[key].nbytes / max(1, math.prod(headers[key].shape)))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in order:
        header = headers[key]
        entries[key] = {
            "dtype": header.dtype,
            "shape": header.shape,
            "data_offsets": [end, end + header.nbytes],
        }
        end += header.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            for piece in headers[key].pieces():
                file.write(piece.numpy().data)


def read_headers(path: Path) -> dict[str, Header]:
    try:
        with safe_open(path, "pt", backend="pread"):  # checks the header against the file
            file = TensorFile(path, _identity(path))
    except SafetensorError as error:
        raise InputError(f"model: {path} is damaged ({error}); fetch it again") from None
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        entries = json.loads(stream.read(length))
    entries.pop("__metadata__", None)
    headers = {}
    for key, entry in entries.items():
        start, stop = entry["data_offsets"]
        headers[key] = Header(entry["dtype"], tuple(entry["shape"]), file, 8 + length + start, stop - start)
    return headers
