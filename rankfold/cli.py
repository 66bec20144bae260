"""The command line. Progress goes to stderr and results to stdout."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from rankfold.errors import RankfoldError

app = typer.Typer(
    help="Shrinks large language models, one layer at a time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key.sub=value ...]", show_default=False)]
Model = Annotated[str, typer.Argument(help="A hub id or a folder, dense or compressed.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Workers = Annotated[int | None, typer.Option(help="Default: one per GPU, else 1.")]
Address = Annotated[str | None, typer.Option(help="A running Ray cluster. Default: this machine.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
Memory = Annotated[str | None, typer.Option(help="Cap on a worker's host memory, such as 16GB.")]


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps it, to keep lines above itself.
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def _reported(on_stop: str = "") -> Iterator[None]:
    """Tells failures in words, with the documented exit status."""
    logging.getLogger("rankfold").handlers = [_Stderr()]
    logging.getLogger("rankfold").setLevel(logging.INFO)
    logging.getLogger("rankfold").propagate = False
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(f"Stopped. {on_stop}", err=True)
        raise typer.Exit(1) from None
    except RankfoldError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(error.exit_status) from None
    except OSError as error:
        typer.echo(f"error: {error}. {on_stop}", err=True)
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, handler)


def _show(as_json: bool, value: Any, *text: Any) -> None:
    from rich.console import Console

    if as_json:
        typer.echo(json.dumps(value, indent=2))
    else:
        Console().print(*text)


@app.command()
def run(job_file: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run a job. The same command again resumes it."""
    with _reported("Finished work is stored; the same command resumes the job."):
        from rankfold.jobfile import load_job

        job = load_job(job_file, overrides or ())

        from rankfold.coordinator import pipeline
        from rankfold.summary import summarise

        reports = pipeline.run(job)
        _show(as_json, [report.model_dump() for report in reports], *map(summarise, reports))


@app.command("eval")
def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(help="Text to score; may be given several times.")],
    length: Annotated[int | None, typer.Option(min=2, help="Default: 2048, or the model's context.")] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Score the first N windows. Default: all.")
    ] = None,
    workers: Workers = None,
    address: Address = None,
    device: Device = "auto",
    memory: Memory = None,
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Measure a checkpoint's perplexity, one layer at a time."""
    with _reported():
        from rankfold.job import Cluster
        from rankfold.jobfile import checked

        cluster = checked(
            Cluster, {"workers": workers, "address": address, "device": device, "memory": memory}
        )

        from rankfold.coordinator.evaluate import evaluate_checkpoint
        from rankfold.summary import table

        scores = evaluate_checkpoint(model, data, length, samples, cluster, trust_remote_code)
        rows = [[name, f"{value:.4f}"] for name, value in scores.items()]
        _show(as_json, {"perplexity": scores}, table(["data", "perplexity"], rows))
