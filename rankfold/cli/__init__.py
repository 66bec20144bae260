"""The command line. Progress goes to stderr and results to stdout.

Commands import what they need when they run, so that `--help` and a bad job file answer at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from rankfold.cli import export, inference, jobs, service
from rankfold.errors import displayable


@contextmanager
def _displayable_usage_errors() -> Iterator[None]:
    """They repeat the argument at fault, which may hold a password or escape codes."""
    try:
        yield
    except Exception as error:
        # Their class is click's or typer's own, depending on typer's version.
        if hasattr(error, "format_message"):
            message = displayable(error.format_message())
            error.format_message = lambda: message
        raise


class _Commands(TyperGroup):
    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _displayable_usage_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        with _displayable_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Shrinks large language models, one layer at a time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time of --help
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": jobs.run,
    "plan": jobs.plan,
    "clean": jobs.clean,
    "schema": jobs.schema,
    "submit": service.submit,
    "status": service.status,
    "logs": service.logs,
    "cancel": service.cancel,
    "resume": service.resume,
    "eval": inference.evaluate,
    "generate": inference.generate,
    "export": export.export,
}
for name, command in _COMMANDS.items():
    app.command(name, short_help=command.__doc__)(command)  # wrapped in the list, where it would be cut
