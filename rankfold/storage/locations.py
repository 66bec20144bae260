"""From a location in a job to the folder behind it."""

from rankfold.storage.disk import DiskFolder
from rankfold.storage.folder import Folder


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def open_folder(location: str) -> Folder:
    if is_remote(location):
        from rankfold.storage.s3 import S3Folder  # needs the `s3` extra

        return S3Folder(location)
    return DiskFolder(location)
