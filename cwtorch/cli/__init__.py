"""The `cwtorch` command. Each module holds the function of its name, and imports torch only when it runs."""

import io
import sys

import typer

from cwtorch.cli import audit, bounds, calibrate, check, compare, counterfactual, demo, report
from cwtorch.cli.flags import with_flags
from cwtorch.errors import InputError, SolverError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Audit counterfactual image edits, bound counterfactual features, and estimate them."""


for _command in (
    demo.demo,
    audit.audit,
    calibrate.calibrate,
    report.report,
    compare.compare,
    bounds.bounds,
    counterfactual.counterfactual,
    check.check,
):
    app.command()(_command)


def main() -> None:
    """Run the command line. Bad input and file errors end with one message and exit code 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's code page lacks most letters and symbols
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, SolverError, OSError) as error:
        typer.echo(f"error: {with_flags(str(error))}", err=True)
        sys.exit(2)
