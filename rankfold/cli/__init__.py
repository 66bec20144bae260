"""The command line. Progress goes to stderr and results to stdout.

Commands import what they need when they run, so that `--help` and a bad job file answer at once.
"""

from collections.abc import Callable

import typer

from rankfold.cli import export, inference, jobs, service

app = typer.Typer(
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
