"""An output folder. A manifest says which files are ours, and nothing else is ever changed or deleted."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rankfold.errors import InputError
from rankfold.storage.folder import TEMPORARY, Folder
from rankfold.storage.hashing import file_digest

MANIFEST = "rankfold-manifest.json"
REPORTS = ("report.json",)


class Output:
    def __init__(self, location: str) -> None:
        self.folder = Folder(location)

    def _manifest(self) -> dict[str, Any]:
        if not self.folder.exists(MANIFEST):
            return {"key": None, "files": {}}
        try:
            return json.loads(self.folder.read(MANIFEST))
        except ValueError:
            raise InputError(
                f"output: {self.folder.location}/{MANIFEST} is damaged; move the folder away"
            ) from None

    def check(self) -> None:
        """Refuses a folder that holds anything of the user's, an edited file of ours included."""
        try:
            names = self.folder.names()
        except OSError as error:
            raise InputError(f"output: cannot use {self.folder.location}: {error.strerror}") from None
        files = self._manifest()["files"]
        ours = {name.split("/")[0] for name in files} | {MANIFEST, *(REPORTS if files else ())}
        for name in names:
            other_budget = name.startswith("keep-") and self.folder.is_folder(name)
            if name not in ours and not name.startswith(TEMPORARY) and not other_budget:
                raise InputError(
                    f"output: {self.folder.location} holds other files, such as {name}; name a new or empty folder"
                )
        for name, digest in files.items():
            path = self.folder.path / name
            if digest and not name.endswith(".safetensors") and path.exists() and file_digest(path) != digest:
                raise InputError(
                    f"output: {path} was edited, and would be overwritten; move it, or name a new folder"
                )

    def holds(self, key: str, digest: Callable[[Path], str]) -> bool:
        """Whether this is the finished, undamaged export that `key` stands for."""
        manifest = self._manifest()
        present = all(map(self.folder.exists, [*manifest["files"], *REPORTS]))
        shards = {name: value for name, value in manifest["files"].items() if name.endswith(".safetensors")}
        return (
            manifest["key"] == key
            and present
            and all(digest(self.folder.path / n) == d for n, d in shards.items())
        )

    @contextmanager
    def staging(self, key: str) -> Iterator[Path]:
        """Yields a folder to fill, and then publishes it. An earlier result stays whole until then, and
        `config.json` comes last, so a half-published folder does not load."""
        for name in self.folder.names():
            if name.startswith(TEMPORARY):
                self.folder.remove(name)
        staged = self.folder.path / f"{TEMPORARY}staging"
        staged.mkdir(parents=True)
        try:
            yield staged
            paths = {
                path.relative_to(staged).as_posix(): path
                for path in sorted(staged.rglob("*"))
                if path.is_file()
            }
            files = {name: file_digest(path) for name, path in paths.items() if name not in REPORTS}
            earlier = self._manifest()["files"]
            self._write_manifest(None, dict.fromkeys([*earlier, *files]))
            for name in ["config.json", *REPORTS, *earlier]:
                if ".." not in Path(name).parts and not Path(name).is_absolute():
                    self.folder.remove(name)
            for name in sorted(paths, key="config.json".__eq__):
                self.folder.move_in(paths[name], name)
            self._write_manifest(key, files)
        finally:
            self.folder.remove(staged.name)

    def _write_manifest(self, key: str | None, files: dict[str, Any]) -> None:
        self.folder.write(MANIFEST, json.dumps({"key": key, "files": files}, indent=2).encode())
