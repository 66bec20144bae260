"""`rankfold-manifest.json`: which files of an output are ours, and with what content."""

import json
from pathlib import PurePosixPath

import xxhash
from pydantic import BaseModel, field_validator

from rankfold.errors import InputError
from rankfold.storage.folder import Folder

MANIFEST = "rankfold-manifest.json"

# By location, name and stamp, so that a copied output's shards are read once in a process.
_shard_checksums: dict[tuple[str, str, str], str] = {}


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def _is_shard(name: str) -> bool:
    return name.endswith(".safetensors")


def _stamp(folder: Folder, name: str, digest: str | None) -> str:
    return xxhash.xxh3_64_hexdigest(f"{folder.stamp(name)} {digest}".encode())


class Manifest(BaseModel):
    key: str | None  # what the checkpoint was made from; None until it is published whole
    files: dict[str, str | None]  # checksums; an earlier release left None while it published
    earlier: dict[str, str] = {}  # the checksums of files that are being replaced, which are ours too
    stamps: dict[str, str] = {}  # a shard with this stamp still has its checksum, and need not be read
    # For the card and the page: each checksum that is ours, and what it was written from.
    documents: dict[str, dict[str, str]] | None = None

    @field_validator("files", "earlier")
    @classmethod
    def _inside(cls, files: dict[str, str]) -> dict[str, str]:
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise ValueError(f"{path} is outside the folder")
        return files

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        if not folder.exists(MANIFEST):
            return cls(key=None, files={})
        try:
            return cls.model_validate_json(folder.read(MANIFEST))
        except ValueError:
            raise InputError(
                f"output: {folder.location}/{MANIFEST} is damaged, so rankfold cannot tell its own files "
                "from yours; move the folder away, and the same command writes it again"
            ) from None

    def write(self, folder: Folder) -> None:
        folder.write(MANIFEST, json.dumps(self.model_dump(exclude_defaults=True), indent=2).encode())

    def take_stamps(self, folder: Folder) -> None:
        """Call it only when the shards are known to have their checksums."""
        self.stamps = {
            name: _stamp(folder, name, digest) for name, digest in self.files.items() if _is_shard(name)
        }

    def checksum_now(self, folder: Folder, name: str) -> str | None:
        """Of the file as it is in the folder. None if it is missing."""
        try:
            if not _is_shard(name):
                return checksum(folder.read(name))
            stamp = _stamp(folder, name, self.files.get(name))
        except FileNotFoundError:
            return None
        if stamp == self.stamps.get(name):
            return self.files[name]
        if (known := (folder.location, name, stamp)) not in _shard_checksums:
            digest = xxhash.xxh3_128()
            for chunk in folder.chunks(name):
                digest.update(chunk)
            _shard_checksums[known] = digest.hexdigest()
        return _shard_checksums[known]
