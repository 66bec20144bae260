"""The command line. Progress goes to stderr and results to stdout.

Commands import what they need when they run, so that `--help` and a bad job file answer at once.
"""

import typer

from rankfold.cli import inference, jobs

app = typer.Typer(
    help="Shrinks large language models, one layer at a time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command()(jobs.run)
app.command("eval")(inference.evaluate)
