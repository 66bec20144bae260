"""Failures that are told to the user in words, without a traceback."""


class RankfoldError(Exception):
    """The job could not finish."""

    exit_status = 1


class InputError(RankfoldError):
    """The job, the model or the data is unusable as given. The message names the remedy."""

    exit_status = 2


class DamagedArtifactError(RankfoldError):
    """A stored artifact does not match its checksum."""


class WorkerLostError(RankfoldError):
    """A worker died or stopped answering."""


class DeviceMemoryError(RankfoldError):
    """A worker's GPU ran out of memory."""


class StoreInUseError(InputError):
    def __init__(self, location: str, holder: str) -> None:
        super().__init__(f"store: {location} is in use by {holder}; wait for that run, or stop it")
