"""From a location in a job to the folder behind it."""

from collections.abc import Iterable
from pathlib import Path

from rankfold.errors import InputError
from rankfold.storage.disk import DiskFolder
from rankfold.storage.folder import Folder


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def open_folder(location: str) -> Folder:
    if is_remote(location):
        from rankfold.storage.s3 import S3Folder  # needs the `s3` extra

        return S3Folder(location)
    return DiskFolder(location)


def check_apart(field: str, location: str, other: str, places: Iterable[str | Path]) -> None:
    """Refuses a location that is one of `places`, holds one or lies inside one. Links are followed."""
    ours = open_folder(location).location
    for place in places:
        theirs = open_folder(str(place)).location
        if Path(ours).is_relative_to(theirs):
            raise InputError(f"{field}: {ours} is, or lies inside, the {other} folder; keep them apart")
        if Path(theirs).is_relative_to(ours):
            raise InputError(f"{other}: {theirs} is, or lies inside, the {field} folder; keep them apart")
