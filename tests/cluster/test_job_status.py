"""A `status.json` that was edited by hand is named, and stops nothing."""

import json

import pytest

from rankfold.cluster.job_status import in_store
from rankfold.config.job import Job
from rankfold.coordinator.status_writer import status_writer
from rankfold.reporting.progress import Progress
from rankfold.storage.store_root import StoreRoot

POSITION = {"stage": "fit", "unit": "layer 1", "done": 2, "total": 4, "workers": 1, "left": None}


@pytest.mark.parametrize(
    "edit",
    [
        {"updated": "yesterday"},
        {"state": ["running"]},
        {"message": 3},
        {"position": "fit"},
        {"position": {"stage": "fit"}},
        {"position": POSITION | {"done": "half"}},
    ],
    ids=str,
)
def test_wrong_types_give_a_message(job, edit):
    job = Job(**job())
    root = StoreRoot(job.store_location)
    root.create()
    root.write_status({"state": "running", "position": POSITION, "message": None})
    assert in_store(job, "job").detail() == "fit: finished layer 1 (2 of 4, 1 worker)"

    root.folder.write("status.json", json.dumps(root.read_status() | edit).encode())
    status = in_store(job, "job")
    assert status.state == "unknown" and "status.json is damaged" in status.detail()
    with status_writer(root, Progress()):
        pass
    assert in_store(job, "job").state == "succeeded"
