"""Artifacts as Zarr groups.

Each write goes to a fresh folder, and counts only once a marker names that folder and its checksums. Nothing
is ever added to a stored array, so a retry cannot count twice.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash
from torch import Tensor

from rankfold.errors import DamagedArtifactError
from rankfold.storage.arrays import Entry, read_tensors, write_tensors
from rankfold.storage.folder import retrying
from rankfold.storage.store_root import StoreRoot


@dataclass(frozen=True)
class Artifact:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)


def _seal(marker: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(marker).encode())


class Store(StoreRoot):
    def has(self, key: str) -> bool:
        return self.folder.exists(f"artifacts/{key}.json")

    def _write_group(self, key: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        name = f"{key}.{uuid.uuid4().hex[:12]}.zarr"
        if not tensors:
            return {"group": None, "arrays": {}}
        with self.folder.zarr_store(f"artifacts/{name}") as place:
            return {"group": name, "arrays": write_tensors(place, tensors)}

    def write(self, key: str, artifact: Artifact) -> None:
        marker = retrying(lambda: self._write_group(key, artifact.tensors)) | {"facts": artifact.facts}
        self.folder.write(f"artifacts/{key}.json", json.dumps(marker | {"seal": _seal(marker)}).encode())

    def _read_group(self, name: str, arrays: dict[str, Entry]) -> dict[str, Tensor]:
        with self.folder.zarr_store(f"artifacts/{name}") as place:
            return read_tensors(place, arrays)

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
