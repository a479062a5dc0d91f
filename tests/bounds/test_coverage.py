"""Stated levels, checked by summing over every possible sample."""

import math
from itertools import product

import numpy as np
import pytest
from scipy import stats

import cwtorch as cw
from cwtorch.bounds import Relation, calibrate_budget, compatibility
from tests.bounds.oracle import MU0, MU1

STEP = Relation.band(3, 1)


def samples(units):
    return np.array([(a, b, units - a - b) for a in range(units + 1) for b in range(units + 1 - a)])


@pytest.mark.parametrize("options", [{}, {"method": "hoeffding"}, {"given": [0]}, {"budget": 0.05}])
def test_confidence_bounds_cover_the_sharp_interval(options):
    counts = samples(9)
    found = cw.confidence_bounds(counts[:, None], counts, "improvement", STEP, alpha=0.5, **options)
    asked = {name: value for name, value in options.items() if name != "method"}
    for mu0, mu1 in ((MU0, MU1), ([0.9, 0.05, 0.05], [0.1, 0.8, 0.1]), ([0.5, 0.5, 0], [0, 0.5, 0.5])):
        truth = cw.sharp_bounds(mu0, mu1, "improvement", STEP, **asked)
        chances = np.outer(*(stats.multinomial.pmf(counts, 9, law) for law in (mu0, mu1)))
        covers = (found.lower <= truth.lower + 1e-9) & (found.upper >= truth.upper - 1e-9)
        assert chances[covers].sum() >= found.level == 0.5


def test_a_true_relation_is_rarely_rejected():
    counts = samples(12)
    passed = compatibility(counts[:, None], counts, Relation.band(3, 0), alpha=0.5).compatible
    chances = stats.multinomial.pmf(counts, 12, MU0)
    assert 0.5 <= np.outer(chances, chances)[passed].sum() < 0.9999


def test_an_editors_interval_allows_for_a_rare_value():
    payoff, counts = np.array([[0, 1, 30]] * 3), samples(16)
    bounds = cw.sharp_bounds(MU0, MU1, payoff)
    low, high = np.transpose(
        [cw.check_editor([0] * 16, np.repeat(range(3), n), payoff, bounds).interval for n in counts]
    )
    for law in samples(25) / 25:
        mean = law @ payoff[0]
        assert stats.multinomial.pmf(counts, 16, law)[(low <= mean) & (mean <= high)].sum() >= 0.95


def test_an_editors_interval_shrinks_with_the_variance():
    changes = np.repeat([0, 1, 2], [100, 1800, 100])
    check = cw.check_editor([1] * 2000, changes, "mean-change", cw.sharp_bounds(MU0, MU1, "mean-change"))
    assert 1.96 < check.interval[1] / check.standard_error < 4


def test_a_budget_covers_the_mass_outside_with_fixed_or_chance_strata():
    strata, flags = [0] * 6 + [1] * 10, lambda hits, size: [True] * hits + [False] * (size - hits)
    masses = np.reshape(
        [
            calibrate_budget(flags(a, 6) + flags(b, 10), 0.2, strata=strata, weights={0: 0.7, 1: 0.3}).mass
            for a, b in product(range(7), range(11))
        ],
        (7, 11),
    )
    for first, second in product(np.linspace(0, 0.95, 12), repeat=2):
        chances = np.outer(stats.binom.pmf(range(7), 6, first), stats.binom.pmf(range(11), 10, second))
        assert chances[masses >= 0.7 * first + 0.3 * second].sum() >= 0.8
    by_chance = np.array([calibrate_budget(flags(k, 100), strata=flags(k, 100)).mass for k in range(101)])
    assert stats.binom.pmf(range(101), 100, 0.3)[by_chance >= 0.3].sum() >= 0.95


def test_a_projected_relation_has_no_level_until_something_gives_it_one():
    seen = Relation.from_mask(STEP.mask, origin=Relation.PANEL)

    def level(relation, budget=0.0):
        return cw.confidence_bounds([55, 35, 10], [20, 50, 30], "improvement", relation, budget).level

    assert math.isnan(level(seen)) and math.isnan(level(seen, 0.1))
    assert level(seen.outer(0.01)) == level(seen, calibrate_budget([False] * 50, 0.01)) == pytest.approx(0.94)
    assert level(seen, 1) == level(Relation.from_mask(np.ones((3, 3)), origin=Relation.PANEL)) == 0.95
