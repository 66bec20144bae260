"""Where jobs stand, from a cluster's job list and logs or from a job's store."""

import json
import time
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from rankfold.config.job import Job
from rankfold.errors import without_passwords
from rankfold.reporting.position import STATUS_SECONDS, Position
from rankfold.storage.store_root import StoreRoot

_SILENT_SECONDS = 15 * STATUS_SECONDS


class JobStatus(BaseModel):
    job: str
    state: str
    output: str
    stage: str | None = None
    unit: str | None = None
    done: int | None = None
    total: int | None = None
    workers: int | None = None
    left: str | None = None
    message: str | None = None

    @field_validator("job", "output", "message")
    @classmethod
    def _hide_passwords(cls, text: str | None) -> str | None:
        return text and without_passwords(text)

    def detail(self) -> str:
        if self.message or self.stage is None or self.state == "succeeded":
            return self.message or ""
        return str(Position(**self.model_dump(include=set(Position.__dataclass_fields__))))


class StoredStatus(BaseModel):
    """What a store's `status.json` holds."""

    state: str
    position: Position | None
    message: str | None
    updated: float


def stored_status(root: StoreRoot) -> StoredStatus | None:
    if (fields := root.read_status()) is None:
        return None
    try:
        return StoredStatus.model_validate(fields)
    except ValidationError:
        message = f"{root.folder.location}/status.json is damaged; a run writes it again"
        return StoredStatus(state="unknown", position=None, message=message, updated=0)


def in_store(job: Job, name: str) -> JobStatus:
    status = stored_status(StoreRoot(job.store_location))
    if status is None:
        return JobStatus(job=name, state="not started", output=job.output)
    if status.state == "running" and time.time() - status.updated > _SILENT_SECONDS:
        status.state, status.message = "failed", "it was killed; the same command resumes it"
    position = asdict(status.position) if status.position else {}
    return JobStatus(job=name, state=status.state, output=job.output, message=status.message, **position)


def on_cluster(address: str, job_id: str | None) -> list[JobStatus]:
    from rankfold.cluster.jobs_api import JobsApi

    api, found = JobsApi(address), []
    for job in api.all() if job_id is None else [api.find(job_id)]:
        log = api.log(job)
        position = Position.last_in(log)
        errors = [line.removeprefix("error: ") for line in log.splitlines() if line.startswith("error: ")]
        fields: dict[str, Any] = (asdict(position) if position else {}) | {
            "message": errors[-1] if errors else None
        }
        found.append(JobStatus(job=job.id, state=job.state, output=json.loads(job.job)["output"], **fields))
    return found
