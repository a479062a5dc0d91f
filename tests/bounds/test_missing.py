from itertools import product

import numpy as np
import pytest
from scipy import stats

import cwtorch as cw
from cwtorch.bounds import Relation, bounds_with_missing
from tests.bounds.test_coverage import samples

COUNTS, MISSING = np.array([[5, 3, 1], [1, 4, 4]]), (3, 3)
CASES = [
    ("improvement", None),
    ("improvement", Relation.monotone(3)),
    ("no-change", None),
    ("mean-change", None),
    ("necessity", Relation.band(3, 1)),
]


@pytest.mark.parametrize(("payoff", "relation"), CASES)
def test_the_range_is_that_of_every_completion(payoff, relation):
    """With equal sizes the program's corners are whole numbers of units."""
    laws0, laws1 = ((counts + samples(3)) / 12 for counts in COUNTS)
    each = cw.sharp_bounds(laws0[:, None], laws1, payoff, relation, on_infeasible="flag")
    expected = [each.lower[each.feasible].min().item(), each.upper[each.feasible].max().item()]
    assert [*map(float, bounds_with_missing(*COUNTS, MISSING, payoff, relation))] == pytest.approx(expected)
    for method in ("auto", "clopper-pearson", "hoeffding"):
        found = cw.confidence_bounds(*COUNTS * 10**9, payoff, relation, method=method, missing=[3e9, 3e9])
        assert found.lower <= expected[0] + 1e-12 and found.upper >= expected[1] - 1e-12
        assert [found.lower.item(), found.upper.item()] == pytest.approx(expected, abs=1e-3)


def test_a_regime_with_none_missing_may_have_empty_states():
    assert [*map(float, bounds_with_missing([1, 0, 0], [0, 1, 1], (0, 1), "improvement"))] == pytest.approx([2 / 3, 1])


def test_a_bet_on_means_takes_the_worst_completion():
    counts, missing = np.full((2, 80), 10**7), np.array([[2e8, 0], [0, 2e8]])
    found = cw.confidence_bounds(np.tile(counts[0], (2, 1)), counts[1], "mean-change", missing=missing)
    assert [*found.lower, *found.upper] == pytest.approx([-7.9, -7.9, 7.9, 7.9], abs=0.01)


@pytest.mark.parametrize("payoff", ["improvement", "sufficiency"])
def test_coverage_when_the_outcome_decides_what_is_missing(payoff):
    """Only controls that did well are lost, and only treated units that did badly."""
    seen = samples(10)[1:]
    pairs = np.array(list(product(seen, seen)))
    found = cw.confidence_bounds(pairs[:, 0, :2], pairs[:, 1, :2], payoff, alpha=0.5, missing=pairs[:, :, 2])
    chances = stats.multinomial.pmf(pairs, 10, [[0.5, 0.1, 0.4], [0.1, 0.5, 0.4]]).prod(1)
    assert chances[found.lower > 0].sum() <= 0.25  # both laws are (0.5, 0.5)
    dropped = cw.confidence_bounds(pairs[:, 0, :2], pairs[:, 1, :2], payoff, alpha=0.5)
    assert chances[dropped.lower > 0].sum() > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": 3}, "one number for each regime"),
        ({"missing": (1, -1)}, r"missing\[1\] is -1"),
        ({"missing": (0.5, 0)}, "whole numbers"),
        ({"missing": (1, 0), "method": "dual"}, "missing units"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(cw.InputError, match=message):
        cw.confidence_bounds(*COUNTS, "harm", **options)
