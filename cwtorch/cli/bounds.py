"""`cwtorch bounds`: what a trial says about a unit's two potential outcomes."""

import csv
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cwtorch.errors import InputError

MAX_PLOTTED_PAIRS = 15


def bounds(
    table: Annotated[Path, typer.Argument(help="A CSV, Parquet or JSONL file with one row per unit.")],
    treatment: Annotated[str, Option(help="The column that holds each unit's arm.")],
    outcome: Annotated[str, Option(help="The column that holds its ordered outcome.")],
    order: Annotated[str, Option(help="Every level, lowest first, with commas. Text levels need it.")] = "",
    control: Annotated[str | None, Option(help="The control arm, unless its name says so.")] = None,
    treated: Annotated[str | None, Option(help="The treated arm. Of three or more, every pair is compared.")] = None,
    query: Annotated[
        str, Option(help="improvement, harm, no-change, mean-change, necessity or sufficiency.")
    ] = "improvement",
    given: Annotated[
        str, Option(help="Ask only about units with these control outcomes (for necessity, treated outcomes).")
    ] = "",
    covariates: Annotated[
        list[str] | None,
        Option(help="Columns, with commas, that were measured before treatment. They narrow the bounds."),
    ] = None,
    cluster: Annotated[str | None, Option(help="The column that groups units which may depend on each other.")] = None,
    weights: Annotated[str | None, Option(help="The column that holds sampling weights.")] = None,
    propensity: Annotated[
        float | None,
        Option(help="The known chance of treatment, for use with those three. By default it is estimated."),
    ] = None,
    relation: Annotated[
        str, Option(help="none, monotone (never lower), decreasing, or band:W (at most W levels).")
    ] = "none",
    budget: Annotated[float, Option(help="The share of units that may break the relation.")] = 0.0,
    alpha: Annotated[float, Option(help="One minus the confidence level, of all pairs together.")] = 0.05,
    method: Annotated[str, Option(help="auto, clopper-pearson, hoeffding or dual.")] = "auto",
    seed: Annotated[int, Option(help="Of the split that covariates or the dual method make.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of words.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the result into this PNG, SVG or PDF file.")] = None,
) -> None:
    """Bound the share of a trial's units that the treatment helps or harms."""
    from cwtorch.bounds.confidence import METHODS
    from cwtorch.bounds.inputs import probability
    from cwtorch.checks import choice
    from cwtorch.cli.relations import parse_relation
    from cwtorch.cli.trial_findings import Analysis, compare_arms
    from cwtorch.cli.trial_report import QUERIES, TrialReport
    from cwtorch.cli.trial_table import read_trial
    from cwtorch.io.outputs import check_output, is_figure, save_figure

    choice("--query", query, QUERIES)
    choice("--method", method, METHODS)
    probability("--alpha", alpha, closed=False)
    columns = [name for text in covariates or () for name in _listed(text) if name]
    by_rows = bool(columns) or cluster is not None or weights is not None
    if by_rows and method != "auto":
        raise InputError(
            f"--method {method} reads counts alone. Leave it out with --covariates, --cluster or --weights."
        )
    if propensity is not None and not by_rows:
        raise InputError("--propensity matters only with --covariates, --cluster or --weights. Leave it out.")
    if plot:
        choice("the suffix of --plot", plot.suffix[1:].lower(), ("png", "svg", "pdf"))
        check_output(plot, is_figure, inputs=[table])

    trial = read_trial(
        table,
        treatment,
        outcome,
        order=_listed(order),
        control=control,
        treated=treated,
        covariates=columns,
        cluster=cluster,
        weights=weights,
    )
    if len(trial.pairs) > 1 and propensity is not None:
        raise InputError("--propensity is of one pair of arms. Choose it with --control and --treated.")
    if plot and len(trial.pairs) > MAX_PLOTTED_PAIRS:
        raise InputError(
            f"--plot draws at most {MAX_PLOTTED_PAIRS} pairs of arms, not {len(trial.pairs)}. Choose with --control."
        )
    allowed, restriction = parse_relation(relation, len(trial.levels))
    states = sorted({trial.state_of(level) for level in _listed(given)}) or None
    analysis = Analysis(trial, query, states, allowed, budget, alpha, method, seed, propensity)
    report = TrialReport(analysis, [compare_arms(analysis, pair) for pair in trial.pairs], relation, restriction)
    if plot:
        from cwtorch.cli.trial_plot import draw

        save_figure(draw(report), plot, dpi=150)
    typer.echo(json.dumps(report.as_json(), indent=1) if as_json else report.as_text())


def _listed(text: str) -> list[str]:
    """A list with commas, in which a level that holds a comma is quoted."""
    return [level.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for level in row]
