"""Commands that hand a job to a Ray cluster, and watch or steer it there."""

from pathlib import Path
from typing import Annotated

import typer

from rankfold.cli.common import AsJson, JobFile, Overrides, reported, show
from rankfold.errors import InputError, displayable, without_passwords

_ADDRESS = typer.Option(
    envvar="RAY_API_SERVER_ADDRESS", help="The cluster's dashboard, such as http://head:8265."
)
Dashboard = Annotated[str, _ADDRESS]
JobId = Annotated[str, typer.Argument(metavar="ID", show_default=False)]


def submit(job_file: JobFile, address: Dashboard, overrides: Overrides = None) -> None:
    """Hand a job to a Ray cluster, and print its id."""
    with reported():
        from rankfold.config.job_file import load_job

        job = load_job(job_file, overrides or ())

        from rankfold.cluster import submission

        typer.echo(submission.submit(job, address))


def status(
    job: Annotated[str | None, typer.Argument(metavar="[ID | JOB.yaml]", show_default=False)] = None,
    overrides: Overrides = None,
    address: Annotated[str | None, _ADDRESS] = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's stage, layer, workers and time remaining; without an id, every job's."""
    with reported():
        from rankfold.cluster import job_status
        from rankfold.config.job_file import load_job
        from rankfold.reporting.terminal_tables import table

        if job is not None and (Path(job).is_file() or job.endswith((".yaml", ".yml"))):
            found = [job_status.in_store(load_job(job, overrides or ()), job)]
        elif address is None:
            raise InputError("give a job file, or --address for the jobs on a cluster")
        else:
            found = job_status.on_cluster(address, job)
        rows = [[one.job, one.state, one.output, one.detail()] for one in found]
        values = [one.model_dump() for one in found]
        show(as_json, values if job is None else values[0], table(["job", "state", "output", ""], rows))


def logs(
    job_id: JobId,
    address: Dashboard,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a job's log."""
    with reported("The job runs on."):
        import json

        from rankfold.cluster.jobs_api import JobsApi

        def write(text: str) -> None:
            typer.echo(
                json.dumps({"log": without_passwords(text)}) if as_json else displayable(text), nl=as_json
            )

        api = JobsApi(address)
        job = api.find(job_id)
        api.follow(job, write) if follow else write(api.log(job))


def cancel(job_id: JobId, address: Dashboard) -> None:
    """Stop a job. Its finished work stays in the store."""
    with reported():
        from rankfold.cluster import submission

        state = submission.cancel(job_id, address)
        typer.echo(f"{job_id} has {state}" + "; `rankfold resume` continues it" * (state != "succeeded"))


def resume(job_id: JobId, address: Dashboard, overrides: Overrides = None) -> None:
    """Submit a stopped or failed job again, and print its new id."""
    with reported():
        from rankfold.cluster import submission

        typer.echo(submission.resume(job_id, address, overrides or []))
