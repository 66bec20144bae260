"""Ray's Jobs API. Its client finds the token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from rankfold.errors import InputError, RankfoldError

JOB_FILE = "job.yaml"
# Ray hands this to a shell, so nothing of a job's goes into it.
_ENTRYPOINT = f"python -m rankfold run {JOB_FILE}"
_METADATA_KEY = "rankfold_job"
_STOP_SECONDS = "30"


@dataclass(frozen=True)
class Submitted:
    id: str
    state: str  # pending, running, succeeded, failed or stopped
    job: str  # as JSON
    started: float

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


def _submitted(details: Any) -> Submitted | None:
    if _METADATA_KEY not in (details.metadata or {}):
        return None
    state = details.status.value.lower()
    return Submitted(details.submission_id, state, details.metadata[_METADATA_KEY], details.start_time / 1000)


class JobsApi:
    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")) or "@" in address or "?" in address:
            raise InputError(
                "--address: give the dashboard's URL, such as http://head:8265, without a password"
            )
        self.address = address.rstrip("/")
        logging.getLogger("ray").setLevel(logging.ERROR)
        # The client would let these variables override the address that it is given.
        others = {
            name: value
            for name, value in os.environ.items()
            if name not in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")
        }
        with self._in_words(), patch.dict(os.environ, others, clear=True):
            self._client = JobSubmissionClient(self.address)

    @contextmanager
    def _in_words(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"{self.address} refused the request; put the cluster's token in RAY_AUTH_TOKEN"
            ) from None
        except OSError:
            raise RankfoldError(f"cannot reach a Ray dashboard at {self.address}") from None
        except RuntimeError as error:
            raise RankfoldError(f"{self.address}: {str(error).strip().splitlines()[-1]}") from None

    def submit(self, folder: Path, job: str) -> str:
        """Runs the job file in `folder`, which becomes its working directory. `job` is kept for `resume`."""
        with self._in_words():
            return self._client.submit_job(
                entrypoint=_ENTRYPOINT,
                submission_id=f"rankfold-{uuid.uuid4().hex[:10]}",
                runtime_env={
                    "working_dir": str(folder),
                    "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": _STOP_SECONDS},
                },
                metadata={_METADATA_KEY: job},
            )

    def all(self) -> list[Submitted]:
        with self._in_words():
            found = [job for details in self._client.list_jobs() if (job := _submitted(details))]
        return sorted(found, key=lambda job: job.started)

    def find(self, job_id: str) -> Submitted:
        for job in self.all():
            if job.id == job_id:
                return job
        raise InputError(f"{self.address} knows no job `{job_id}`; `rankfold status --address` lists them")

    def log(self, job: Submitted) -> str:
        with self._in_words():
            return self._client.get_job_logs(job.id)

    def follow(self, job: Submitted, write: Callable[[str], None]) -> None:
        async def relay() -> None:
            async for text in self._client.tail_job_logs(job.id):
                write(text)

        with self._in_words():
            asyncio.run(relay())

    def cancel(self, job: Submitted) -> None:
        with self._in_words():
            self._client.stop_job(job.id)
