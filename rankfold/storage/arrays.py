"""Arrays in a Zarr group that is written once.

Zarr's `create_array` asks the store half a dozen times what is there already, and each of its calls changes
threads. For small arrays that is most of the cost, so a whole group is one call that asks nothing.
"""

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, cpu
from zarr.core.metadata import ArrayV3Metadata
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath

Array = np.ndarray[Any, Any]

_CHUNK_BYTES = 16 << 20
_WORTH_A_THREAD = 1 << 20
_METADATA = "zarr.json"
_GROUP = json.dumps({"attributes": {}, "zarr_format": 3, "node_type": "group"}, indent=2).encode()


class LocalArrays(LocalStore):
    """Handles small files in the calling thread, and renames none: a marker publishes the group."""

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        path = Path(self.root, key)
        if byte_range or path.stat().st_size > _WORTH_A_THREAD:
            return await super().get(key, prototype, byte_range)
        return cpu.Buffer.from_bytes(path.read_bytes())

    async def set(self, key: str, value: Buffer) -> None:
        if len(value) > _WORTH_A_THREAD:
            return await super().set(key, value)
        path = Path(self.root, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value.as_buffer_like())
        return None


@lru_cache(1024)
def _describe(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    pieces = max(1, -(-int(np.prod(shape)) * dtype.itemsize // _CHUNK_BYTES))
    rows, *others = (max(1, extent) for extent in shape)
    files: dict[str, Buffer] = {}
    # Zarr would compress by default, for 8% at half the speed.
    zarr.create_array(files, shape=shape, dtype=dtype, chunks=(-(-rows // pieces), *others), compressors=None)
    return files[_METADATA].to_bytes()


@lru_cache(1024)
def _parse(description: bytes) -> ArrayV3Metadata:
    return ArrayV3Metadata.from_dict(json.loads(description))


def _open(place: Store, name: str, description: bytes) -> zarr.AsyncArray[ArrayV3Metadata]:
    return zarr.AsyncArray(_parse(description), StorePath(place, name), {"write_empty_chunks": True})


def write_arrays(place: Store, arrays: dict[str, Array]) -> None:
    descriptions = {name: _describe(array.shape, array.dtype) for name, array in arrays.items()}

    async def write() -> None:
        await place.set(_METADATA, cpu.Buffer.from_bytes(_GROUP))
        for name, description in descriptions.items():
            await place.set(f"{name}/{_METADATA}", cpu.Buffer.from_bytes(description))
            await _open(place, name, description).setitem(..., arrays[name])

    sync(write())


def read_arrays(place: Store, names: Iterable[str]) -> dict[str, Array]:
    async def read_one(name: str) -> Array:
        description = await place.get(f"{name}/{_METADATA}", cpu.buffer_prototype)
        if description is None:
            raise FileNotFoundError(f"{name} is missing")
        return np.asarray(await _open(place, name, description.to_bytes()).getitem(...))

    async def read() -> dict[str, Array]:
        return {name: await read_one(name) for name in names}

    return sync(read())
