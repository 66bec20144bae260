"""An output folder. A manifest says which files are ours, and nothing else is ever changed or deleted."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from rankfold.errors import InputError
from rankfold.storage.disk import DiskFolder
from rankfold.storage.folder import TEMPORARY
from rankfold.storage.hashing import file_digest
from rankfold.storage.locations import open_folder

log = logging.getLogger(__name__)

MANIFEST = "rankfold-manifest.json"
# Written again after each evaluation, so they have no checksum.
REPORTS = ("report.json",)
# Written from the report, for people, who may edit or replace them. The manifest holds, for each, the
# checksums that are ours and what each was written from.
CARD, PAGE = DOCUMENTS = ("README.md", "report.html")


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
        manifest = self._manifest() if names else {"files": {}}
        files = manifest["files"]
        ours = {name.split("/")[0] for name in files} | {MANIFEST, *(REPORTS if files else ())}
        if "documents" in manifest or (files and set(REPORTS) <= set(names)):  # a job's result
            ours |= set(DOCUMENTS)
        for name in set(names) - ours:
            if not name.startswith(TEMPORARY) and not (
                name.startswith("keep-") and self.folder.is_folder(name)
            ):
                raise InputError(
                    f"output: {location} holds other files, such as {name}; name a new or empty folder"
                )
        for name, digest in files.items():
            if digest and not _is_shard(name) and self._checksum(name) not in (None, digest):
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
    def staging(
        self, key: str, scratch: str | None = None, digests: Mapping[str, str] = {}
    ) -> Iterator[Path]:
        """Yields a folder to fill, and then publishes it. An earlier result stays whole until then, and
        `config.json` comes last, so a half-published folder does not load. `digests` holds, by then, the
        checksums that the files' writers took."""
        with self.folder.workspace(scratch) as staged:
            yield staged
            self.check()  # hours may have passed since the job began
            paths = {
                path.relative_to(staged).as_posix(): path
                for path in sorted(staged.rglob("*"))
                if path.is_file()
            }
            files = {
                name: digests.get(name) or file_digest(path)
                for name, path in paths.items()
                if name not in REPORTS
            }
            earlier = self._manifest()["files"]
            for name in DOCUMENTS:
                if self.origin_of(name):
                    self.folder.remove(name)
            documents: dict[str, Any] = {"documents": {}} if set(REPORTS) <= set(paths) else {}
            self._write_manifest({"key": None, "files": dict.fromkeys([*earlier, *files]), **documents})
            for name in ["config.json", *REPORTS, *earlier]:
                self.folder.remove(name)
            for name in sorted(paths, key="config.json".__eq__):
                self.folder.move_in(paths[name], name)
            self._write_manifest({"key": key, "files": files, **documents})

    def _checksum(self, name: str) -> str | None:
        return xxhash.xxh3_128_hexdigest(self.folder.read(name)) if self.folder.exists(name) else None

    def origin_of(self, document: str) -> str | None:
        """What a document was written from. None if it is missing, or not as we wrote it."""
        ours = self._manifest().get("documents", {}).get(document)
        return ours.get(self._checksum(document)) if ours else None

    def write_document(self, name: str, origin: str, render: Callable[[], bytes]) -> None:
        """Leaves the file alone if it is the user's, or was written from `origin` already."""
        earlier = self.origin_of(name)
        if earlier == origin:
            return
        if earlier is None and name in self.folder.names():
            log.warning(
                "%s/%s is yours, so it stays, and may not describe this result. Move it away for a new one.",
                self.folder.location,
                name,
            )
            return
        content, manifest = render(), self._manifest()
        # Both versions are ours, as the job may stop between the two writes.
        ours = {self._checksum(name): earlier} if earlier else {}
        manifest.setdefault("documents", {})[name] = ours | {xxhash.xxh3_128_hexdigest(content): origin}
        self._write_manifest(manifest)
        self.folder.write(name, content)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        self.folder.write(MANIFEST, json.dumps(manifest, indent=2).encode())
