"""`cwtorch demo`: the whole audit on a few photographs, with no download."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    out: Annotated[Path, typer.Option(help="Where to write.", file_okay=False)] = Path("cwtorch-demo"),
) -> None:
    """Audit edited photographs that have no masks, explain their faults, and write a report."""
    from cwtorch.demo import run

    run(out, typer.echo)
