"""Where jobs stand, from a cluster's job list and logs or from a job's store."""

import json
import time
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, field_validator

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


def in_store(job: Job, name: str) -> JobStatus:
    status = StoreRoot(job.store_location).read_status()
    if status is None:
        return JobStatus(job=name, state="not started", output=job.output)
    if status["state"] == "running" and time.time() - status["updated"] > _SILENT_SECONDS:
        status |= {"state": "failed", "message": "it was killed; the same command resumes it"}
    return JobStatus(
        job=name,
        state=status["state"],
        output=job.output,
        message=status["message"],
        **status["position"] or {},
    )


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
