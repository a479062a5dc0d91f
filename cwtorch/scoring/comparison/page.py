"""One self-contained HTML page about a comparison."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cwtorch import __version__
from cwtorch.io import outputs
from cwtorch.scoring.comparison.findings import Findings, number
from cwtorch.scoring.comparison.formats import PAGE_MARK
from cwtorch.scoring.comparison.gallery import Example
from cwtorch.scoring.comparison.joining import Joined
from cwtorch.scoring.comparison.scores import Flags, Scores
from cwtorch.scoring.report import LISTED_GROUPS, MOST_CELLS, log_ticks, templates

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#1c2430")
DASHES = ("none", "9 5", "2 4", "12 4 2 4")
CURVE_POINTS, DECADES = 400, 6


class Curves(NamedTuple):
    """Acceptance against the threshold, on a log scale. Places are shares of the chart's width and height."""

    points: dict[str, str]
    ticks: list[tuple[float, str]]
    line: float | None


class Damage(NamedTuple):
    """For each role, the share of an editor's valid pairs in which it is over the threshold, and in the certificate."""

    blocked: dict[int, float]
    certificate: dict[int, float]


def _curves(scores: Scores) -> Curves | None:
    grades, threshold = scores.grades[:, scores.rated], scores.threshold
    marked = [threshold] if 0 < threshold < math.inf else []
    positive = grades[(grades > 0) & np.isfinite(grades)]
    ends = [*(np.quantile(positive, [0.005, 0.999]) if positive.size else ()), *marked]
    if not grades.size or not ends:
        return None
    high = math.log10(max(ends)) + 0.1
    low = math.log10(min([max(min(ends), max(ends) / 10**DECADES), *marked])) - 0.1
    # The run's own threshold is one of the points, so each curve crosses its line at the editor's acceptance.
    thresholds = np.sort([*np.logspace(low, high, CURVE_POINTS), *marked])
    across = (np.log10(thresholds) - low) / (high - low)
    points = {}
    for editor, own in zip(scores.names, grades, strict=True):
        shares = np.searchsorted(np.sort(own), thresholds, side="right") / len(own)
        points[editor] = " ".join(f"{x:.4f},{1 - y:.4f}" for x, y in zip(across, shares, strict=True))
    return Curves(points, log_ticks(low, high), (math.log10(threshold) - low) / (high - low) if marked else None)


def _damage(table: pa.Table, valid: Flags) -> Damage:
    def shares(column: str, rows: Flags) -> dict[int, float]:
        """Largest first."""
        roles, counts = np.unique(pc.list_flatten(table[column].filter(rows)).to_numpy(), return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return dict(zip(roles[order].tolist(), (counts[order] / max(valid.sum(), 1)).tolist(), strict=True))

    return Damage(shares("blocked", valid), shares("certificate", valid & ~table["accepted"].to_numpy()))


def as_html(findings: Findings, joined: Joined, scores: Scores, examples: list[Example]) -> str:
    run, groups = findings.run, findings.groups[:LISTED_GROUPS]
    damage = dict(zip(scores.names, map(_damage, joined.tables, scores.valid), strict=True))
    is_one_grid = all(folder.run.grid == run.grid for folder in joined.folders.values())
    environment = templates(run)
    environment.filters["number"] = number
    return environment.get_template("comparison/page.html.jinja").render(
        findings=findings,
        run=run,
        version=__version__,
        styles={
            editor: (COLOURS[place % len(COLOURS)], DASHES[place // len(COLOURS) % len(DASHES)])
            for place, editor in enumerate(findings.editors)
        },
        curves=_curves(scores),
        damage=damage,
        most_certified=max((share for each in damage.values() for share in each.certificate.values()), default=1),
        as_map=is_one_grid and run.grid and math.prod(run.grid) <= MOST_CELLS,
        groups=groups,
        examples=examples,
        seal=f"{PAGE_MARK} {outputs.BLANK_SEAL}",
    )
