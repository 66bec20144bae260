"""Commands that take a job."""

from typing import Any

import typer

from rankfold.cli.common import AsJson, JobFile, Overrides, import_libraries, reported, show
from rankfold.errors import GateError, displayable


def run(job_file: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run a job. The same command again resumes it."""
    with reported("Finished work is stored; the same command resumes the job."):
        from rankfold.config.job_file import load_job

        job = load_job(job_file, overrides or ())

        import_libraries()
        from rankfold.coordinator import pipeline
        from rankfold.reporting.terminal import summarise

        def tell(reports: list[Any]) -> None:
            show(as_json, [report.model_dump() for report in reports], *map(summarise, reports))

        try:
            tell(pipeline.run(job))
        except GateError as error:
            tell(error.reports)
            raise


def plan(job_file: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Forecast a job's sizes, memory, disk and time, without reading the weights."""
    with reported():
        from rankfold.config.job_file import load_job

        job = load_job(job_file, overrides or ())

        import_libraries()
        from rankfold.planning.forecasting import forecast
        from rankfold.reporting.terminal import summarise_plan

        result = forecast(job)
        show(as_json, result.model_dump(), summarise_plan(result))


def clean(job_file: JobFile, overrides: Overrides = None) -> None:
    """Free a job's store. Its output stays."""
    with reported():
        from rankfold.config.job_file import load_job
        from rankfold.config.units import show_bytes
        from rankfold.storage.store_root import StoreRoot

        root = StoreRoot(load_job(job_file, overrides or ()).store_location)
        typer.echo(displayable(f"Freed {show_bytes(root.clean())} in {root.folder.location}"))


def schema() -> None:
    """Print the JSON Schema of a job file, for editors."""
    from rankfold.config.json_schema import job_schema

    show(True, job_schema())
