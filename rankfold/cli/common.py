"""What the commands share: options, error reporting and output."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from rankfold.errors import RankfoldError, displayable, plain

JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key.sub=value ...]", show_default=False)]
Model = Annotated[str, typer.Argument(help="A hub id or a folder, dense or compressed.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Workers = Annotated[int | None, typer.Option(help="Default: one per GPU, else 1.")]
Address = Annotated[str | None, typer.Option(help="A running Ray cluster. Default: this machine.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu or cuda. Default: auto.")]
Memory = Annotated[str | None, typer.Option(help="Cap on a worker's host memory, such as 16GB.")]


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps it, to keep lines above itself.
        print(displayable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def reported(on_stop: str = "") -> Iterator[None]:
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
        typer.echo(f"error: {displayable(error)}. {on_stop}", err=True)
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, handler)


@cache
def import_libraries() -> None:
    """Imports torch and transformers with the garbage collector off. Their objects live until exit, and not
    scanning them shortens a command's start."""
    gc.disable()
    try:
        import_module("rankfold.models.checkpoint")
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings list their objects as leaks
        gc.enable()


def show(as_json: bool, value: Any, *text: Any) -> None:
    """Prints a result: `value` as JSON, or else `text`, which is anything that rich renders."""
    if as_json:
        typer.echo(json.dumps(value, indent=2))
        return
    from rich.console import Console, Group
    from rich.segment import Segments

    console = Console()
    pieces = (piece._replace(text=plain(piece.text)) for piece in console.render(Group(*text)))
    console.print(Segments(pieces), crop=False)
