"""Packs this package, a job and its small data, for a stock Ray image that has our dependencies."""

import json
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import yaml

from rankfold.cluster.jobs_api import JOB_FILE, JobsApi
from rankfold.config.job import Job
from rankfold.config.job_file import load_job
from rankfold.config.paths import relocated
from rankfold.config.sources import DataSource, Evaluation
from rankfold.config.units import show_bytes
from rankfold.errors import InputError, RankfoldError
from rankfold.storage.locations import is_remote

log = logging.getLogger(__name__)

SHIPPED_BYTES = 100_000_000
_CANCEL_SECONDS = 60


def _check_paths(job: Job) -> None:
    for field, location in (("output", job.output), ("store", job.store_location)):
        if not (is_remote(location) or Path(location).is_absolute()):
            raise InputError(
                f"{field}: `{location}` is relative, and Ray deletes a job's working directory; give an "
                "absolute path that the cluster shares, or s3://"
            )
    if not Path(job.model).is_absolute() and Path(job.model).expanduser().exists():
        raise InputError(
            f"model: `{job.model}` is a folder here and is not shipped; give its absolute path on the cluster"
        )


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100  # `resolve` would follow links


def _ship_data(job: Job, folder: Path) -> Job:
    """Copies what is small. Other paths must be the cluster's own."""
    shipped, room, evaluation = set(), SHIPPED_BYTES, job.evaluation or Evaluation()
    items = [DataSource(path=evaluation.task_data)] if evaluation.task_data else []
    for source in (*job.calibration.sources, *evaluation.sources, *items):
        if not source.is_local:
            continue
        try:
            files = source.files()
        except InputError:
            log.warning("%s is not on this machine, so it must be on the cluster", source.path)
            continue
        size = sum(file.stat().st_size for file in files)
        if size > room:
            log.warning("%s (%s) is not shipped, so it must be on the cluster", source.path, show_bytes(size))
            continue
        room -= size
        shipped.add(source.path)
        for file in files:
            # Under its whole path, so that folders and globs find the same files.
            copy = folder / f"data{file}"
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    moved = relocated(job, lambda path: f"./data{path}" if path in shipped else path, images=False)
    return load_job(job.model_dump() | moved)


def submit(job: Job, address: str) -> str:
    _check_paths(job)
    for source in (*job.calibration.sources, *(job.evaluation or Evaluation()).sources):
        if source.is_local and not Path(source.path).is_absolute():
            source.files()  # a relative path can only mean this machine
    job = load_job(job.model_dump() | relocated(job, _absolute), ["cluster.address=auto"])
    api = JobsApi(address)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(
            Path(__file__).parents[1], folder / "rankfold", ignore=shutil.ignore_patterns("__pycache__")
        )
        (folder / JOB_FILE).write_bytes(
            yaml.safe_dump(_ship_data(job, folder).model_dump(mode="json"), encoding="utf-8")
        )
        return api.submit(folder, job.model_dump_json())


def resume(job_id: str, address: str, overrides: list[str]) -> str:
    """Ray has deleted the earlier package by now, so the job is packed again."""
    earlier = JobsApi(address).find(job_id)
    if not earlier.ended:
        raise InputError(f"{job_id} is still {earlier.state}; cancel it first")
    return submit(load_job(json.loads(earlier.job), overrides), address)


def cancel(job_id: str, address: str) -> str:
    """Returns the state that the job ended in."""
    api = JobsApi(address)
    api.cancel(api.find(job_id))
    deadline = time.monotonic() + _CANCEL_SECONDS
    while not (job := api.find(job_id)).ended:
        if time.monotonic() > deadline:
            raise RankfoldError(f"{job_id} has not stopped after {_CANCEL_SECONDS} s")
        time.sleep(0.5)
    return job.state
