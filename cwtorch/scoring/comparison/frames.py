"""The data frames of a comparison."""

import math
import re
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cwtorch.errors import InputError
from cwtorch.scoring.comparison.estimates import Mean, RateDifference, Units
from cwtorch.scoring.comparison.joining import Joined
from cwtorch.scoring.comparison.scores import Metric, Scores
from cwtorch.scoring.comparison.sources import UNKNOWN, Codes
from cwtorch.scoring.intervals import TAIL, rate
from cwtorch.scoring.scales import scale_of

ALL, UNLABELLED, MOST_GROUPS = "all", "(none)", 1000
TABLE_COLUMNS = ["editor", "group", "metric", "mean", "lower", "upper", "count"]
PAIRS_COLUMNS = ["first", "second", "metric", "difference", "lower", "upper", "p_value"]
Groups = dict[str, NDArray[np.intp]]


def unit_codes(joined: Joined) -> Codes:
    """A pair that names no unit is its own."""
    codes, labels = joined.labels("unit")
    return np.where(codes == UNKNOWN, len(labels) + np.arange(len(codes)), codes)


def groups_of(joined: Joined, by: str | None) -> Groups:
    """The pairs of each group. `ALL` comes first, and the others in the order that people count in."""
    groups = {ALL: np.arange(len(joined))}
    if by is None:
        return groups
    codes, labels = joined.labels(by)
    present = [code for code in np.unique(codes).tolist() if code != UNKNOWN and labels[code]]
    if len(present) > MOST_GROUPS:
        raise InputError(f"{by} has {len(present):,} values. Group by a column with at most {MOST_GROUPS:,}.")
    for code in sorted(present, key=lambda code: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), labels[code])):
        name = labels[code]
        while name in (ALL, UNLABELLED) or (name != labels[code] and name in labels):
            name = f"{by}={name}"
        groups[name] = np.flatnonzero(codes == code)
    if present and len(others := np.flatnonzero(~np.isin(codes, present))):
        groups[UNLABELLED] = others
    return groups


def _means(name: str, metric: Metric, pairs: NDArray[np.intp], codes: Codes) -> list[tuple[float, float, float]]:
    """Each editor's mean and limits."""
    if not len(pairs):
        return [(math.nan, math.nan, math.nan)] * len(metric.values)
    units, scale = Units(codes[pairs]), scale_of(name)
    if name == "acceptance":
        several = units.sizes[units.sizes > 1].tolist()
        of_hits = cache(lambda hits: rate(hits, several, singles=len(units.sizes) - len(several))[1:])
        return [of_hits(int(values[pairs].sum())) for values in metric.values]
    means = [Mean(units.totals(values[pairs]), units.sizes, metric.seen) for values in metric.values]
    limits = np.clip([each.limits(TAIL) for each in means], min(scale.least, metric.seen[0]), scale.most).tolist()
    return [(each.value, low, high) for each, (low, high) in zip(means, limits, strict=True)]


def table_of(scores: Scores, groups: Groups, codes: Codes) -> pd.DataFrame:
    rows: dict[str, list[tuple[object, ...]]] = {editor: [] for editor in scores.names}
    for group, members in groups.items():
        for name, metric in scores.metrics.items():
            pairs = members[metric.counted[members]]
            for editor, figures in zip(scores.names, _means(name, metric, pairs, codes), strict=True):
                rows[editor].append((editor, group, name, *figures, len(pairs)))
    return pd.DataFrame([row for own in rows.values() for row in own], columns=TABLE_COLUMNS)


def pairs_of(scores: Scores, codes: Codes) -> pd.DataFrame:
    """Bonferroni's correction, over all rows: unlike Holm's, it has intervals that agree with its tests."""
    couples = list(combinations(range(len(scores.names)), 2))
    tests = len(couples) * sum(bool(metric.counted.any()) for metric in scores.metrics.values())
    figures: dict[tuple[int, int, str], tuple[float, ...]] = {}
    for name, metric in scores.metrics.items():
        if not metric.counted.any():
            continue
        units, scale = Units(codes[metric.counted]), scale_of(name)
        totals = [units.totals(values[metric.counted]) for values in metric.values]
        span, widest = metric.seen[1] - metric.seen[0], scale.most - min(scale.least, metric.seen[0])
        for first, second in couples:
            leads = totals[first] - totals[second]
            found = (
                RateDifference(leads, units.sizes) if name == "acceptance" else Mean(leads, units.sizes, (-span, span))
            )
            low, high = np.clip(found.limits(TAIL / tests), -widest, widest)
            figures[first, second, name] = found.value, low, high, min(found.p_value() * tests, 1.0)
    rows = [
        (scores.names[first], scores.names[second], name, *figures.get((first, second, name), [math.nan] * 4))
        for first, second in couples
        for name in scores.metrics
    ]
    return pd.DataFrame(rows, columns=PAIRS_COLUMNS).astype(dict.fromkeys(PAIRS_COLUMNS[3:], float))


def ranking_of(scores: Scores, table: pd.DataFrame) -> pd.DataFrame:
    """By acceptance, and then by mean grade, which still tells editors apart when none is accepted."""
    pooled = table[table["group"] == ALL].pivot(index="editor", columns="metric", values="mean").loc[scores.names]
    grades = scores.grades[:, scores.rated]
    ranking = pd.DataFrame(
        {
            "editor": scores.names,
            "acceptance": pooled["acceptance"].to_numpy(),
            "grade": pooled["grade"].to_numpy(),
            "median_grade": np.quantile(grades, 0.5, axis=1, method="inverted_cdf") if grades.size else math.nan,
            "no_result": (scores.rated & ~scores.valid).sum(1),
            "unchanged": scores.unchanged.sum(1),
        }
    ).sort_values(["acceptance", "grade"], ascending=[False, True], kind="stable", ignore_index=True)
    keys = ranking[["acceptance", "grade"]].fillna(0)
    ranking.insert(0, "rank", np.maximum.accumulate(np.where(keys.duplicated(), 0, ranking.index + 1)))
    return ranking
