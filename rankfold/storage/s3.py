"""A prefix on S3. An object appears whole by itself; credentials and the endpoint are AWS's usual ones."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from rankfold.errors import InputError
from rankfold.storage.folder import Folder, retrying
from rankfold.storage.lease import Lease

try:
    import s3fs
    from botocore.exceptions import ConnectionError as EndpointError
    from botocore.exceptions import HTTPClientError, NoCredentialsError
except ImportError:
    raise InputError("an s3:// location needs s3fs; install rankfold with its `s3` extra") from None

# Another process changes the listings, and `retrying` does the retries.
_OPTIONS = {
    "use_listings_cache": False,
    "skip_instance_cache": True,
    "config_kwargs": {"retries": {"total_max_attempts": 1}},
}


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (EndpointError, HTTPClientError) as error:
        raise OSError(errno.EIO, str(error)) from None
    except NoCredentialsError:
        raise PermissionError(errno.EACCES, "no AWS credentials were found") from None
    except OSError as error:
        # s3fs's code for a server's internal error.
        if error.errno == getattr(errno, "EREMOTEIO", errno.EIO):
            raise OSError(errno.EIO, error.strerror) from None
        raise


class S3Folder(Folder):
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._files = s3fs.S3FileSystem(**_OPTIONS)
        self._zarr_files = s3fs.S3FileSystem(asynchronous=True, **_OPTIONS)

    def _path(self, name: str) -> str:
        return f"{self.location.removeprefix('s3://')}/{name}".rstrip("/")

    def _do(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return retrying(_as_os_errors()(lambda: action(*args, **kwargs)))

    def names(self, subfolder: str = "") -> list[str]:
        try:
            paths = self._do(self._files.ls, self._path(subfolder))
        except FileNotFoundError:
            return []
        return sorted(
            {path.rstrip("/").rpartition("/")[2] for path in paths if path != self._path(subfolder) + "/"}
        )

    def exists(self, name: str) -> bool:
        bucket, _, key = self._path(name).partition("/")
        try:
            # Not the library's `exists`, which can answer no when it means that it does not know.
            self._do(self._files.call_s3, "head_object", Bucket=bucket, Key=key)
        except FileNotFoundError:
            return False
        return True

    def is_folder(self, name: str) -> bool:
        return not self.exists(name)

    def read(self, name: str) -> bytes:
        return self._do(self._files.cat_file, self._path(name))

    def write(self, name: str, content: bytes) -> None:
        self._do(self._files.pipe_file, self._path(name), content)

    def create(self, name: str, content: bytes) -> None:
        """Raises FileExistsError if another writer was first."""
        self._do(self._files.pipe_file, self._path(name), content, mode="create")

    def move_in(self, file: Path, name: str) -> None:
        self._do(self._files.put_file, str(file), self._path(name))

    def _objects(self, name: str) -> dict[str, Any]:
        return self._do(self._files.find, self._path(name), detail=True)

    def remove(self, name: str) -> None:
        # One by one: the library's `rm` would read a name as a glob.
        for path in self._objects(name):
            with suppress(FileNotFoundError):
                self._do(self._files.rm_file, path)

    def size(self) -> int:
        return sum(details["size"] for details in self._objects("").values())

    @contextmanager
    def zarr_store(self, subfolder: str) -> Iterator[Any]:
        from zarr.storage import FsspecStore

        with _as_os_errors():
            yield FsspecStore(self._zarr_files, path=self._path(subfolder))

    @contextmanager
    def workspace(self, scratch: str | None) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=scratch, prefix="rankfold-") as folder:
            yield Path(folder)

    @contextmanager
    def on_disk(self, scratch: str | None) -> Iterator[Path]:
        with self.workspace(scratch) as folder:
            for name in self.names():
                if not self.is_folder(name):
                    self._do(self._files.get_file, self._path(name), str(folder / name))
            yield folder

    def exclusive(self, holder: str) -> AbstractContextManager[None]:
        return Lease(self, self.create, holder)
