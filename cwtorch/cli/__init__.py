"""The `cwtorch` command. Each module holds the function of its name, and imports torch only when it runs."""

import pkgutil
import sys
from importlib import import_module

import typer

from cwtorch.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Audit counterfactual image edits, bound counterfactual features, and estimate them."""


for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):
        app.command()(getattr(import_module(f"{__name__}.{_module.name}"), _module.name))


def main() -> None:
    """Run the command line. Bad input and file errors end with one message and exit code 2."""
    try:
        app()
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
