"""An output folder. A manifest says which files are ours, and nothing else is ever changed or deleted."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from rankfold.errors import InputError
from rankfold.storage.disk import DiskFolder
from rankfold.storage.folder import TEMPORARY, open_folder
from rankfold.storage.hashing import file_digest

MANIFEST = "rankfold-manifest.json"
# Written again after each evaluation, so they have no checksum.
REPORTS = ("report.json",)


def _is_shard(name: str) -> bool:
    return name.endswith(".safetensors")


class Output:
    def __init__(self, location: str) -> None:
        self.folder = open_folder(location)

    def _manifest(self) -> dict[str, Any]:
        if not self.folder.exists(MANIFEST):
            return {"key": None, "files": {}}
        try:
            manifest = json.loads(self.folder.read(MANIFEST))
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest["files"]):
                raise ValueError
        except (ValueError, KeyError):
            raise InputError(
                f"output: {self.folder.location}/{MANIFEST} is damaged; move the folder away"
            ) from None
        return manifest

    def check(self) -> None:
        """Refuses a folder that holds anything of the user's, an edited file of ours included."""
        location = self.folder.location
        try:
            names = self.folder.names()
        except OSError as error:
            raise InputError(f"output: cannot use {location}: {error}") from None
        files = self._manifest()["files"] if names else {}
        ours = {name.split("/")[0] for name in files} | {MANIFEST, *(REPORTS if files else ())}
        for name in set(names) - ours:
            if not name.startswith(TEMPORARY) and not (
                name.startswith("keep-") and self.folder.is_folder(name)
            ):
                raise InputError(
                    f"output: {location} holds other files, such as {name}; name a new or empty folder"
                )
        for name, digest in files.items():
            if not digest or _is_shard(name) or not self.folder.exists(name):
                continue
            if xxhash.xxh3_128_hexdigest(self.folder.read(name)) != digest:
                raise InputError(f"output: {location}/{name} was edited; move it away, or name a new folder")

    def check_writable(self) -> None:
        try:
            self.folder.write(f"{TEMPORARY}probe", b"")
            self.folder.remove(f"{TEMPORARY}probe")
            self.folder.remove_if_empty()
        except OSError as error:
            raise InputError(f"output: cannot write to {self.folder.location}: {error}") from None

    def is_finished(self) -> bool:
        return self._manifest()["key"] is not None

    def holds(self, key: str, digest: Callable[[Path], str]) -> bool:
        """Whether this is the finished, undamaged export that `key` stands for."""
        manifest = self._manifest()
        if manifest["key"] != key or not all(map(self.folder.exists, [*manifest["files"], *REPORTS])):
            return False
        if not isinstance(self.folder, DiskFolder):
            return True  # S3 checks its objects itself
        path = self.folder.path
        return all(
            digest(path / name) == value for name, value in manifest["files"].items() if _is_shard(name)
        )

    @contextmanager
    def staging(self, key: str, scratch: str | None = None) -> Iterator[Path]:
        """Yields a folder to fill, and then publishes it. An earlier result stays whole until then, and
        `config.json` comes last, so a half-published folder does not load."""
        with self.folder.workspace(scratch) as staged:
            yield staged
            self.check()  # hours may have passed since the job began
            paths = {
                path.relative_to(staged).as_posix(): path
                for path in sorted(staged.rglob("*"))
                if path.is_file()
            }
            files = {name: file_digest(path) for name, path in paths.items() if name not in REPORTS}
            earlier = self._manifest()["files"]
            self._write_manifest(None, dict.fromkeys([*earlier, *files]))
            for name in ["config.json", *REPORTS, *earlier]:
                self.folder.remove(name)
            for name in sorted(paths, key="config.json".__eq__):
                self.folder.move_in(paths[name], name)
            self._write_manifest(key, files)

    def _write_manifest(self, key: str | None, files: dict[str, Any]) -> None:
        self.folder.write(MANIFEST, json.dumps({"key": key, "files": files}, indent=2).encode())
