"""`cwtorch report`: the HTML report of a result folder."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cwtorch.cli import options as shared


def report(
    folder: Annotated[Path, typer.Argument(help="The --out folder of an audit.")],
    out: Annotated[Path | None, Option(help="The page.", show_default="report.html there", dir_okay=False)] = None,
    csv: shared.Csv = None,
    worst: shared.Worst = 6,
    partial: Annotated[bool, Option("--partial", help="Report on an unfinished run.")] = False,
) -> None:
    """Write the self-contained HTML report of an audit, and optionally its rows as CSV."""
    from cwtorch import scoring
    from cwtorch.io.outputs import check_output
    from cwtorch.scoring.results import is_exported

    if csv is not None:
        check_output(csv, is_exported, inputs=[out])
    typer.echo(f"Report: {scoring.write_report(folder, out=out, worst=worst, partial=partial)}")
    if csv is not None:
        scoring.export_csv(folder, csv, partial=partial)
        typer.echo(f"Rows: {csv}")
