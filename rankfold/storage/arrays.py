"""Tensors as the arrays of a Zarr group that is written once.

An array costs several files and milliseconds whatever its size, so the small tensors of one dtype share one.
"""

from collections import defaultdict
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
import zarr
from torch import Tensor

from rankfold.storage.hashing import tensor_digest

# A tensor's dtype and digest; for a small one also its shared `array`, its `offset` there and its `shape`.
Entry = dict[str, Any]

_CHUNK_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20


def _write_array(group: zarr.Group, name: str, tensor: Tensor) -> None:
    array = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()  # Zarr lacks it
    pieces = max(1, -(-array.nbytes // _CHUNK_BYTES))
    rows, *others = (max(1, extent) for extent in array.shape)
    # Zarr would compress by default, for 8% at half the speed, and scan each chunk for zeros.
    chunks = (-(-rows // pieces), *others)
    group.create_array(name, data=array, chunks=chunks, compressors=None, config={"write_empty_chunks": True})


def write_tensors(place: Any, tensors: dict[str, Tensor]) -> dict[str, Entry]:
    group, entries = zarr.create_group(place), {}
    small: defaultdict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        tensor, dtype = tensor.cpu().contiguous(), str(tensor.dtype).removeprefix("torch.")
        entry: Entry = {"dtype": dtype, "digest": tensor_digest(tensor)}
        if tensor.nbytes > _SMALL_BYTES:
            _write_array(group, name, tensor)
        else:
            array = f"small-{dtype}"
            entry |= {"array": array, "offset": sum(map(len, small[array])), "shape": list(tensor.shape)}
            small[array].append(tensor.flatten())
        entries[name] = entry
    for array, parts in small.items():
        _write_array(group, array, torch.cat(parts))
    return entries


def read_tensors(place: Any, entries: dict[str, Entry]) -> dict[str, Tensor]:
    @cache
    def read_array(name: str) -> Tensor:
        return torch.from_numpy(np.asarray(zarr.open_array(place, path=name, mode="r", zarr_format=3)[...]))

    tensors = {}
    for name, entry in entries.items():
        tensor = read_array(entry.get("array", name))
        if "array" in entry:
            tensor = tensor[entry["offset"] :][: prod(entry["shape"])].clone().view(entry["shape"])
        tensors[name] = tensor.view(torch.bfloat16) if entry["dtype"] == "bfloat16" else tensor
        # Zarr reads a missing chunk as zeros, so only the digest tells.
        if tensor_digest(tensors[name]) != entry["digest"]:
            raise ValueError(f"{name} does not match its checksum")
    return tensors
