"""Commands that take a job."""

from rankfold.cli.common import AsJson, JobFile, Overrides, reported, show


def run(job_file: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run a job. The same command again resumes it."""
    with reported("Finished work is stored; the same command resumes the job."):
        from rankfold.jobfile import load_job

        job = load_job(job_file, overrides or ())

        from rankfold.coordinator import pipeline
        from rankfold.summary import summarise

        reports = pipeline.run(job)
        show(as_json, [report.model_dump() for report in reports], *map(summarise, reports))
