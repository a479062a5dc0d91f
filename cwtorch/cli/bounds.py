"""`cwtorch bounds`: what a trial says about a unit's two potential outcomes."""

import csv
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def bounds(
    table: Annotated[Path, typer.Argument(help="A CSV, Parquet or JSONL file with one row per unit.")],
    treatment: Annotated[str, Option(help="The column that holds each unit's arm.")],
    outcome: Annotated[str, Option(help="The column that holds its ordered outcome.")],
    order: Annotated[str, Option(help="Every level, lowest first, with commas. Text levels need it.")] = "",
    control: Annotated[str | None, Option(help="The control arm, unless its name says so.")] = None,
    treated: Annotated[str | None, Option(help="The treated arm, if there are more than two.")] = None,
    query: Annotated[str, Option(help="improvement, harm, no-change or mean-change.")] = "improvement",
    given: Annotated[str, Option(help="Ask only about units with these control outcomes.")] = "",
    relation: Annotated[
        str, Option(help="none, monotone (never lower), decreasing, or band:W (at most W levels).")
    ] = "none",
    budget: Annotated[float, Option(help="The share of units that may break the relation.")] = 0.0,
    alpha: Annotated[float, Option(help="One minus the confidence level.")] = 0.05,
    method: Annotated[str, Option(help="clopper-pearson, hoeffding or dual.")] = "clopper-pearson",
    seed: Annotated[int, Option(help="Of the split that the dual method makes.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of words.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the result into this PNG, SVG or PDF file.")] = None,
) -> None:
    """Bound the share of a trial's units that the treatment helps or harms."""
    from cwtorch.bounds.report import Report
    from cwtorch.bounds.trial import read_trial
    from cwtorch.checks import choice
    from cwtorch.io.outputs import check_output, is_figure

    if plot:
        choice("the suffix of --plot", plot.suffix[1:].lower(), ("png", "svg", "pdf"))
        check_output(plot, is_figure, inputs=[table])
    trial = read_trial(table, treatment, outcome, _levels(order), control, treated)
    report = Report(trial, query, relation, budget, _levels(given), alpha, method, seed)
    if plot:
        report.plot(plot)
    typer.echo(json.dumps(report.as_json(), indent=1) if as_json else report.as_text())


def _levels(text: str) -> list[str]:
    """A list with commas, in which a level that holds a comma is quoted."""
    return [level.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for level in row]
