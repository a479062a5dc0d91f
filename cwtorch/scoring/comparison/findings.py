"""A comparison's figures, arranged into the sheets that every written form shows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from typing import NamedTuple

import pandas as pd

from cwtorch.scoring.comparison.frames import ALL
from cwtorch.scoring.intervals import TAIL, percent
from cwtorch.scoring.plan import Run
from cwtorch.scoring.scales import scale_of


class Cell(NamedTuple):
    """A figure and its interval, as they are shown."""

    value: str
    low: str = ""
    high: str = ""
    is_marked: bool = False
    """The best of its column, or a difference whose interval leaves out 0."""
    p_value: str = ""


class Sheet(NamedTuple):
    title: str
    corner: str
    """The heading of the rows' names."""
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]


def number(value: float, sign: str = "") -> str:
    """Three significant digits, or four from 0.1 up, where SSIM and PSNR lie.

    >>> number(0.00123456), number(0.98765), number(27.3), number(0.25, "+"), number(0.0), number(math.nan)
    ('0.00123', '0.9877', '27.30', '+0.2500', '0', 'n/a')
    """
    if math.isnan(value):
        return "n/a"
    return f"{value:{sign}#.{4 if abs(value) >= 0.1 else 3}g}".removesuffix(".") if value else "0"


def _points(share: float) -> str:
    """A difference of rates. A small one keeps a digit, so that an interval shows which side of 0 it ends on."""
    return f"{100 * share:+{'.1f' if abs(share) >= 0.001 else '.1g'}}%" if share else "0.0%"


def _pairs(count: int) -> str:
    return "1 pair" if count == 1 else f"{count:,} pairs"


def heading(metric: str) -> str:
    return f"{metric} {'↑' if scale_of(metric).higher_is_better else '↓'}"


@dataclass
class Findings:
    table: pd.DataFrame
    pairs: pd.DataFrame
    ranking: pd.DataFrame
    notes: list[str]
    by: str | None
    count: int
    units: int
    """The rated pairs, and the units that they fall in."""
    run: Run
    """One of the runs, for what they have in common."""

    @cached_property
    def editors(self) -> list[str]:
        """Best first."""
        return list(self.ranking["editor"])

    @cached_property
    def metrics(self) -> list[str]:
        return list(self.table["metric"].unique())

    @cached_property
    def groups(self) -> list[str]:
        return [group for group in self.table["group"].unique() if group != ALL]

    @cached_property
    def means(self) -> dict[tuple[str, str, str], tuple[float, float, float, int]]:
        """Mean, limits and count, by editor, group and metric."""
        return {row[:3]: row[3:] for row in self.table.itertuples(index=False, name=None)}

    @cached_property
    def _differences(self) -> dict[tuple[str, str, str], tuple[float, float, float, float]]:
        found = {}
        for first, second, metric, difference, low, high, p_value in self.pairs.itertuples(index=False, name=None):
            found[first, second, metric] = difference, low, high, p_value
            found[second, first, metric] = -difference, -high, -low, p_value
        return found

    @property
    def headline(self) -> str:
        editors = f"{len(self.editors)} editor{'s' if len(self.editors) > 1 else ''}"
        units = f" in {self.units:,} units" if self.units != self.count else ""
        return f"{editors} on {_pairs(self.count)}{units}; threshold {self.run.threshold:.3g}"

    @property
    def remarks(self) -> list[str]:
        """The notes, after what a reader of the ranking must know."""
        found = []
        if self.count and not self.ranking["acceptance"].any():
            found.append(
                "No edit is accepted, so the ranking is by mean grade. An editor's median grade is the threshold "
                "that would accept half of its edits."
            )
        return found + self.notes

    def _column(self, group: str, metric: str) -> list[Cell]:
        figures = [self.means[editor, group, metric][:3] for editor in self.editors]
        means, shown = [mean for mean, _, _ in figures], percent if metric == "acceptance" else number
        best = (max if scale_of(metric).higher_is_better else min)(means)
        return [
            Cell("n/a")
            if math.isnan(mean)
            else Cell(shown(mean), shown(low), shown(high), mean == best and len(set(means)) > 1)
            for mean, low, high in figures
        ]

    def group_sheet(self, group: str) -> Sheet:
        columns = [self._column(group, metric) for metric in self.metrics]
        count = self.means[self.editors[0], group, "acceptance"][3]
        title = f"{self.by} {group}: {_pairs(count)}"
        rows = [(editor, list(cells)) for editor, *cells in zip(self.editors, *columns, strict=True)]
        return Sheet(title, "editor", list(map(heading, self.metrics)), rows)

    def ranking_sheet(self) -> Sheet:
        """Counts that are 0 for every editor are not shown."""
        pooled = self.group_sheet(ALL)
        more = {"median grade": [Cell(number(each)) for each in self.ranking["median_grade"]]}
        for name in ("no_result", "unchanged"):
            if self.ranking[name].any():
                more[name.replace("_", " ")] = [Cell(f"{each:,}") for each in self.ranking[name]]
        rows = [(editor, cells + others) for (editor, cells), *others in zip(pooled.rows, *more.values(), strict=True)]
        return Sheet("Means with 95% intervals, best editor first", "editor", [*pooled.columns, *more], rows)

    def metric_sheet(self, metric: str, groups: Iterable[str]) -> Sheet:
        """Editors against groups."""
        columns = {group: self._column(group, metric) for group in groups}
        rows = [(editor, list(cells)) for editor, *cells in zip(self.editors, *columns.values(), strict=True)]
        return Sheet(f"{heading(metric)} by {self.by}", "editor", list(columns), rows)

    def difference(self, first: str, second: str, metric: str) -> Cell:
        *figures, p_value = self._differences[first, second, metric]
        if math.isnan(p_value):
            return Cell("n/a")
        value, low, high = (_points(each) if metric == "acceptance" else number(each, "+") for each in figures)
        return Cell(value, low, high, p_value < 2 * TAIL, "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}")

    def difference_sheet(self, neighbours_only: bool) -> Sheet:
        couples = pairwise(self.editors) if neighbours_only else combinations(self.editors, 2)
        rows = [
            (f"{first} − {second}", [self.difference(first, second, metric) for metric in self.metrics])
            for first, second in couples
        ]
        which = "Each editor against the next" if neighbours_only and len(rows) > 1 else "Differences"
        title = f"{which}, paired, and corrected for {self.pairs['p_value'].count():,} comparisons"
        return Sheet(title, "editors", list(map(heading, self.metrics)), rows)
