"""Failures that are told to the user in words, without a traceback, and text that is safe to show."""

import re
from collections.abc import Sequence
from typing import Any

# Control characters but for the tab and the line break, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A password may hold `/` and `@`, a token may stand alone, and a path object drops one slash of `://`.
_USER = re.compile(r"(\w://?)(?:[^\s/:@]*:\S*|[^\s/]+)@")
_QUERY = re.compile(r"(?i)([?&][\w-]*(?:password|token|secret|signature|credential|sig|key)=)[^\s&`'\"]+")


def plain(text: str) -> str:
    """Spells out control characters, as `\\x1b`, so that they cannot steer a terminal."""
    text = text.replace("\r\n", "\n").encode(errors="replace").decode()
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def without_passwords(text: str) -> str:
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***@", text))


def displayable(message: object) -> str:
    return plain(without_passwords(str(message)))


class RankfoldError(Exception):
    """The job could not finish."""

    exit_status = 1

    def __str__(self) -> str:
        return displayable(super().__str__())


class InputError(RankfoldError):
    """The job, the model or the data is unusable as given. The message names the remedy."""

    exit_status = 2


class GateError(RankfoldError):
    """The job finished, but an output is worse than `evaluation.max_kl` allows."""

    def __init__(self, message: str, reports: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.reports = list(reports)  # of every output


class DamagedArtifactError(RankfoldError):
    """A stored artifact does not match its checksum."""


class WorkerLostError(RankfoldError):
    """A worker died or stopped answering."""


class DeviceMemoryError(RankfoldError):
    """A worker's GPU ran out of memory."""


class StoreInUseError(InputError):
    def __init__(self, location: str, holder: str) -> None:
        super().__init__(f"store: {location} is in use by {holder}; wait for that run, or stop it")


class OutputInUseError(InputError):
    def __init__(self, location: str, holder: str) -> None:
        super().__init__(
            f"output: {location} is in use by {holder}; wait for that run, stop it, or name another output"
        )
