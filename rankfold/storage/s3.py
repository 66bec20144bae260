"""A prefix on S3. An object appears whole by itself; credentials and the endpoint are AWS's usual ones."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from rankfold.errors import InputError, without_passwords
from rankfold.storage.disk import naming_full_disk
from rankfold.storage.folder import BUDGET_FOLDERS, Folder, InUse, retrying
from rankfold.storage.lease import Lease

try:
    import s3fs
    from aiohttp import ClientPayloadError
    from botocore.exceptions import BotoCoreError, HTTPClientError, IncompleteReadError, NoCredentialsError
    from botocore.exceptions import ConnectionError as EndpointError
    from botocore.parsers import ResponseParserError
except ImportError:
    raise InputError("an s3:// location needs s3fs; install rankfold with its `s3` extra") from None

# Another process changes the listings, and `retrying` does the retries.
_OPTIONS = {
    "use_listings_cache": False,
    "skip_instance_cache": True,
    "config_kwargs": {"retries": {"total_max_attempts": 1}},
}
_CHUNK_BYTES = 32 << 20
_BROKEN_TRANSFERS = (
    EndpointError,
    HTTPClientError,
    IncompleteReadError,
    ClientPayloadError,
    ResponseParserError,
)
# By the server's code or its HTTP status. EIO is retried.
_ERRNOS = {
    **dict.fromkeys(
        ("RequestTimeout", "IncompleteBody", "BadDigest", 408, 429, 500, 502, 503, 504), errno.EIO
    ),
    **dict.fromkeys(("QuotaExceeded", 507), errno.ENOSPC),
    403: errno.EACCES,
    412: errno.EEXIST,  # our only condition is that the object is new, and only AWS names the condition
}


def _answer(error: BaseException | None) -> dict[str, Any] | None:
    """The server's answer, which s3fs and fsspec leave among the causes of their own errors."""
    return None if error is None else getattr(error, "response", None) or _answer(error.__cause__)


def _translated(error: Exception) -> tuple[int, str]:
    """The errno and the words for a failed request."""
    if isinstance(error, NoCredentialsError):
        return errno.EACCES, "no AWS credentials were found"
    words = str(error) or type(error).__name__
    if not (answer := _answer(error)):
        broken = isinstance(error, (*_BROKEN_TRANSFERS, TimeoutError, ConnectionError))
        return errno.EIO if broken else getattr(error, "errno", None) or errno.EINVAL, words
    code, status = answer["Error"].get("Code"), answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    number = _ERRNOS.get(code) or _ERRNOS.get(status) or getattr(error, "errno", None) or errno.EINVAL
    return number, f"S3 answered {code or status}: {answer['Error'].get('Message') or 'no reason given'}"


@contextmanager
def _as_os_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (OSError, BotoCoreError, *_BROKEN_TRANSFERS) as error:
        # A missing object is an answer, and an error without a cause but with an errno is this machine's.
        if isinstance(error, FileNotFoundError) or (getattr(error, "errno", None) and not error.__cause__):
            raise
        number, words = _translated(error)
        raise OSError(number, without_passwords(words), location) from None


class S3Folder(Folder):
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._files = s3fs.S3FileSystem(**_OPTIONS)
        self._zarr_files = s3fs.S3FileSystem(asynchronous=True, **_OPTIONS)

    def _path(self, name: str) -> str:
        return f"{self.location.removeprefix('s3://')}/{name}".rstrip("/")

    def _do(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return retrying(_as_os_errors(self.location)(lambda: action(*args, **kwargs)))

    def _has_files(self, subfolder: str) -> bool:
        bucket, _, prefix = self._path(subfolder).partition("/")
        request = {"Bucket": bucket, "Prefix": f"{prefix}/", "MaxKeys": 100}
        while True:
            page = self._do(self._files.call_s3, "list_objects_v2", **request)
            if any(not item["Key"].endswith("/") for item in page.get("Contents", ())):
                return True
            if not page.get("NextContinuationToken"):
                return False
            request["ContinuationToken"] = page["NextContinuationToken"]

    def names(self, subfolder: str = "") -> list[str]:
        try:
            entries = self._do(self._files.ls, self._path(subfolder), detail=True)
        except FileNotFoundError:
            return []
        names = set()
        for entry in entries:
            if entry["name"] == self._path(subfolder) + "/":  # a marker for the folder itself
                continue
            name = entry["name"].rstrip("/").rpartition("/")[2]
            # SeaweedFS goes on listing a folder whose objects are deleted. That would make an empty
            # store or output look like the user's, so the top level is verified.
            if subfolder or entry["type"] != "directory" or self._has_files(name):
                names.add(name)
        return sorted(names)

    def _head(self, name: str) -> dict[str, Any]:
        bucket, _, key = self._path(name).partition("/")
        return self._do(self._files.call_s3, "head_object", Bucket=bucket, Key=key)

    def exists(self, name: str) -> bool:
        try:
            self._head(name)  # the library's `exists` can answer no when a request fails
        except FileNotFoundError:
            return False
        return True

    def is_folder(self, name: str) -> bool:
        return not self.exists(name)

    def read(self, name: str) -> bytes:
        return self._do(self._files.cat_file, self._path(name))

    def chunks(self, name: str) -> Iterator[bytes]:
        for start in range(0, self._head(name)["ContentLength"], _CHUNK_BYTES):
            yield self._do(self._files.cat_file, self._path(name), start=start, end=start + _CHUNK_BYTES)

    def stamp(self, name: str) -> str:
        head = self._head(name)
        return f"{head['ContentLength']} {head.get('ETag') or head['LastModified']}"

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

    def size(self, name: str = "") -> int:
        return sum(details["size"] for details in self._objects(name).values())

    @contextmanager
    def zarr_store(self, subfolder: str) -> Iterator[Any]:
        from zarr.storage import FsspecStore

        with _as_os_errors(self.location):
            yield FsspecStore(self._zarr_files, path=self._path(subfolder))

    @contextmanager
    def workspace(self, scratch: str | None) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=scratch, prefix="rankfold-") as folder:
            yield Path(folder)

    @contextmanager
    def on_disk(self, scratch: str | None) -> Iterator[Path]:
        with self.workspace(scratch) as folder, naming_full_disk(folder):
            for path in self._objects(""):
                name = path.removeprefix(self._path("") + "/")
                # Leaves out the lock, other jobs' outputs and markers of folders.
                hidden = name.startswith((".", "/", *BUDGET_FOLDERS))
                if not hidden and not path.endswith("/") and "/../" not in path:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    self._do(self._files.get_file, path, str(folder / name))
            yield folder

    def exclusive(self, holder: str, in_use: InUse, prefix: str = "") -> AbstractContextManager[None]:
        return Lease(self, self.create, holder, in_use, prefix)
