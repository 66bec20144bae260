"""The command line. Progress goes to stderr and results to stdout.

Commands import what they need when they run, so that `--help` and a bad job file answer at once.
"""

import typer

from rankfold.cli import export, inference, jobs, service

app = typer.Typer(
    help="Shrinks large language models, one layer at a time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in (jobs.run, jobs.plan, jobs.clean):
    app.command()(command)
for control in (service.submit, service.status, service.logs, service.cancel, service.resume):
    app.command()(control)
app.command("eval")(inference.evaluate)
app.command()(inference.generate)
app.command()(export.export)
