"""Downloads from the Hugging Face hub, with failures told in words."""

import logging
import time
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from rankfold.errors import InputError, RankfoldError
from rankfold.models.tensor_files import Header

log = logging.getLogger(__name__)

_PAUSES = (1, 2, 4)  # seconds before each further attempt
_TRANSIENT_STATUSES = (408, 429)


def _is_transient(error: BaseException) -> bool:
    """Whether the connection or the server failed, as opposed to the request or this machine's disk."""
    if huggingface_hub.is_offline_mode() or isinstance(error, HFValidationError):
        return False
    for link in (error, error.__cause__):
        if status := getattr(getattr(link, "response", None), "status_code", None):
            return status >= 500 or status in _TRANSIENT_STATUSES
    return True


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder, which is named after its commit. Another attempt keeps the finished files."""
    pauses = list(_PAUSES)
    while True:
        try:
            return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        except GatedRepoError:
            raise InputError(
                f"model: {name} is gated; accept its licence on the hub, and set HF_TOKEN"
            ) from None
        except RevisionNotFoundError:
            raise InputError(
                f"revision: {name} has no branch, tag or commit `{revision}`; correct it, or leave it out"
            ) from None
        except Exception as error:  # the hub's HTTP and Xet clients share no class of errors
            if (
                isinstance(error, OSError)
                and error.errno
                and not isinstance(error, ConnectionError | TimeoutError)
            ):
                raise  # such as a full disk
            reason = (str(error).splitlines() or [type(error).__name__])[0]
            if isinstance(error, RepositoryNotFoundError) or not _is_transient(error):
                at = f" at `revision: {revision}`" if revision else ""
                raise InputError(f"model: `{name}` is no folder, nor on the hub{at}: {reason}") from None
            if not pauses:
                raise RankfoldError(
                    f"model: `{name}` is no folder, and its download failed {len(_PAUSES) + 1} times: "
                    f"{reason}. Check the connection, and run the command again"
                ) from None
            log.warning("the download of %s failed, and is tried again: %s", name, reason)
            time.sleep(pauses.pop(0))


def headers_on_hub(name: str, revision: str | None) -> dict[str, Header]:
    """Every tensor's dtype and shape, without its bytes. Empty if the hub does not give them."""
    if huggingface_hub.is_offline_mode():
        return {}
    try:
        files = huggingface_hub.get_safetensors_metadata(name, revision=revision).files_metadata
    except Exception as error:  # fetching the weights will name the cause
        log.debug("no headers of %s: %s", name, error)
        return {}
    return {
        key: Header(info.dtype, tuple(info.shape), nbytes=info.data_offsets[1] - info.data_offsets[0])
        for file in files.values()
        for key, info in file.tensors.items()
    }
