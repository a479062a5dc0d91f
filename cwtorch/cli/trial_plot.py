"""A trial's bounds as a picture."""

import textwrap

import numpy as np
from matplotlib.figure import Figure, SubFigure

from cwtorch.bounds.curve import budget_curve
from cwtorch.cli.trial_findings import ArmComparison
from cwtorch.cli.trial_report import TrialReport
from cwtorch.wording import printable


def draw(report: TrialReport) -> Figure:
    """A row for each pair of arms: their outcomes, and the intervals against the budget."""
    pairs = len(report.comparisons)
    figure = Figure(figsize=(10, 4 * pairs), layout="constrained")
    for row, comparison in zip(figure.subfigures(pairs, squeeze=False).flat, report.comparisons, strict=True):
        _draw_pair(row, report, comparison)
    return figure


def _draw_pair(row: SubFigure, report: TrialReport, comparison: ArmComparison) -> None:
    analysis, laws, (left, right) = report.analysis, comparison.laws, row.subplots(1, 2)
    states = np.arange(len(analysis.trial.levels))
    bars = [left.bar(states + 0.4 * k - 0.2, laws[k], 0.4, color=("0.6", "C2")[k]) for k in (0, 1)]
    ticks = states[:: 1 + len(states) // 13].tolist()
    left.set_xticks(
        ticks, [printable(analysis.trial.levels[k]) for k in ticks], rotation=30, ha="right", parse_math=False
    )
    left.set_ylabel("share of the arm")
    control, treated = map(printable, comparison.arms)
    for text in left.legend(bars, [f"control: {control}", f"treated: {treated}"]).get_texts():
        text.set_parse_math(False)

    label, budgets = f"{report.level()} confidence interval", [analysis.budget] * 2
    if comparison.worst_case:
        ends = comparison.worst_case.confidence[:2]
        right.plot(budgets, ends, "_:", color="C3", markersize=14, label=f"{label}, whatever is missing")
        label += ", missing outcomes dropped"
    right.plot(budgets, comparison.observed.confidence[:2], "_-", color="C1", markersize=14, label=label)
    if comparison.defined:
        budget_curve(laws[0], laws[1], analysis.payoff, analysis.relation, given=analysis.given).plot(right)
    right.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), fontsize="small")
    row.suptitle(textwrap.fill(report.question(comparison), 100), parse_math=False)
