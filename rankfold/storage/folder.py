"""A folder whose files appear whole or not at all, and survive a crash once they have appeared."""

import os
import shutil
import uuid
from pathlib import Path

TEMPORARY = ".rankfold-"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    def __init__(self, location: str) -> None:
        self.path = Path(location).expanduser().resolve()
        self.location = str(self.path)

    def names(self, subfolder: str = "") -> list[str]:
        path = self.path / subfolder
        return sorted(entry.name for entry in path.iterdir()) if path.exists() else []

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        draft = (self.path / name).with_name(TEMPORARY + uuid.uuid4().hex)
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        self.move_in(draft, name)

    def move_in(self, file: Path, name: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        _sync(file)
        file.replace(self.path / name)
        _sync((self.path / name).parent)

    def sync(self, subfolder: str) -> None:
        for path in [*(self.path / subfolder).rglob("*"), self.path / subfolder]:
            _sync(path)

    def remove(self, name: str) -> None:
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
