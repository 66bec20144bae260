"""Artifacts as Zarr groups.

Each write goes to a fresh folder, and counts only once a marker names that folder and its checksums. Nothing
is ever added to a stored array, so a retry cannot count twice.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor

from rankfold.errors import DamagedArtifactError
from rankfold.storage.arrays import Array, read_arrays, write_arrays
from rankfold.storage.folder import retrying
from rankfold.storage.hashing import tensor_digest
from rankfold.storage.home import StoreHome


@dataclass(frozen=True)
class Artifact:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)


def _seal(marker: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(marker).encode())


class Store(StoreHome):
    def has(self, key: str) -> bool:
        return self.folder.exists(f"artifacts/{key}.json")

    def _write_group(self, key: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        name = f"{key}.{uuid.uuid4().hex[:12]}.zarr"
        if not tensors:
            return {"group": None, "arrays": {}}
        tensors = {array: tensor.cpu().contiguous() for array, tensor in tensors.items()}
        with self.folder.zarr_store(f"artifacts/{name}") as place:
            write_arrays(place, {array: _to_array(tensor) for array, tensor in tensors.items()})
        entries = {
            array: {"dtype": str(tensor.dtype).removeprefix("torch."), "digest": tensor_digest(tensor)}
            for array, tensor in tensors.items()
        }
        return {"group": name, "arrays": entries}

    def write(self, key: str, artifact: Artifact) -> None:
        marker = retrying(lambda: self._write_group(key, artifact.tensors)) | {"facts": artifact.facts}
        self.folder.write(f"artifacts/{key}.json", json.dumps(marker | {"seal": _seal(marker)}).encode())

    def _read_group(self, name: str, arrays: dict[str, dict[str, str]]) -> dict[str, Tensor]:
        with self.folder.zarr_store(f"artifacts/{name}") as place:
            found = read_arrays(place, arrays)
        return {array: _checked_tensor(found[array], array, **entry) for array, entry in arrays.items()}

    def read(self, key: str, wanted: Callable[[str], bool] = lambda name: True) -> Artifact:
        try:
            marker = json.loads(self.folder.read(f"artifacts/{key}.json"))
            if marker.pop("seal") != _seal(marker):
                raise ValueError("its marker was changed")
            arrays = {name: entry for name, entry in marker["arrays"].items() if wanted(name)}
            tensors = retrying(lambda: self._read_group(marker["group"], arrays)) if arrays else {}
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedArtifactError(f"the stored artifact {key} is damaged: {error}") from None
        return Artifact(tensors, marker["facts"])

    def facts(self, key: str) -> dict[str, Any]:
        return self.read(key, lambda name: False).facts

    def cached(self, key: str, compute: Callable[[], Artifact]) -> Artifact:
        if not self.has(key):
            self.write(key, compute())
        return self.read(key)

    def keys(self) -> Iterator[str]:
        for kind in self.folder.names("artifacts"):
            for name in self.folder.names(f"artifacts/{kind}"):
                if name.endswith(".json"):
                    yield f"{kind}/{name.removesuffix('.json')}"

    def discard_damaged(self) -> list[str]:
        """Reads everything once, so that one restart mends any number of damaged artifacts."""
        damaged = []
        for key in self.keys():
            try:
                self.read(key)
            except DamagedArtifactError:
                self.folder.remove(f"artifacts/{key}.json")
                damaged.append(key)
        return damaged


def _to_array(tensor: Tensor) -> Array:
    """Zarr has no bfloat16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _checked_tensor(array: Array, name: str, dtype: str, digest: str) -> Tensor:
    tensor = torch.from_numpy(array)
    if dtype == "bfloat16":
        tensor = tensor.view(torch.bfloat16)
    # Zarr reads a missing chunk as zeros, so only the digest tells.
    if tensor_digest(tensor) != digest:
        raise ValueError(f"{name} does not match its checksum")
    return tensor
