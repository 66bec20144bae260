"""The local files that a job's data sections refer to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankfold.config.job import Job
from rankfold.config.sources import Calibration, DataSource, Evaluation, as_source, is_task_file


def local_files(job: Job) -> dict[str, list[Path]]:
    """The files behind each local path, folder or glob of the job's data. Refuses a path without any."""
    files: dict[str, set[Path]] = {}
    for source in (*job.calibration.sources, *(job.evaluation or Evaluation()).sources):
        if source.is_local:
            files.setdefault(source.path, set()).update(source.files())
    return {path: sorted(found) for path, found in files.items()}


def relocated(job: Job, move: Callable[[str], str], images: bool = True) -> dict[str, Any]:
    """The job's two data sections as plain values, with `move` applied to each local path as it is written.

    A source that moves keeps its name in reports.
    """

    def moved(item: str | DataSource) -> Any:
        source = as_source(item)
        if source.is_local and (path := move(source.path)) != source.path:
            item = source = source.model_copy(update={"path": path, "label": source.name})
        if source.images and images:
            item = source.model_copy(update={"images": move(source.images)})
        return item if isinstance(item, str) else item.model_dump(exclude_defaults=True)

    def dumped(section: Calibration | Evaluation) -> dict[str, Any]:
        data = (
            [moved(item) for item in section.data] if isinstance(section.data, list) else moved(section.data)
        )
        return section.model_dump(mode="json") | {"data": data}

    evaluation = None
    if own := job.evaluation:
        tasks = [move(task) if is_task_file(task) else task for task in own.tasks]
        evaluation = dumped(own) | {"tasks": tasks, "task_data": own.task_data and move(own.task_data)}
    return {"calibration": dumped(job.calibration), "evaluation": evaluation}
