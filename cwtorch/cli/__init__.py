"""The `cwtorch` command. Each module holds the function of its name, and imports torch only when it runs."""

import re
import sys

import typer

from cwtorch.cli import audit, bounds, calibrate, check, counterfactual, demo, report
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
    bounds.bounds,
    counterfactual.counterfactual,
    check.check,
):
    app.command()(_command)


def _with_flags(message: str) -> str:
    """The library names its own arguments, which a user of the command knows as options.

    >>> _with_flags("Discard them with restart=True.")
    'Discard them with --restart.'
    """
    return re.sub(r"\b(restart|partial)=True\b(?! in Python)", r"--\1", message)


def main() -> None:
    """Run the command line. Bad input and file errors end with one message and exit code 2."""
    try:
        app()
    except (InputError, SolverError, OSError) as error:
        typer.echo(f"error: {_with_flags(str(error))}", err=True)
        sys.exit(2)
