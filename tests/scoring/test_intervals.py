"""The coverage of the summary's intervals, by enumeration of every total that a run can have."""

from bisect import bisect
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from cwtorch.scoring.intervals import rate


@cache
def interval(hits, sizes):
    return rate(hits, sizes)[2:]


def misses(kinds):
    """The chances that the interval lies above, and below, the expected share.

    Each of `kinds` is (units, size, fewest hits, most hits, chance of the most). Laws on two points are the extreme
    ones among those with a given mean.
    """
    law = np.ones(1)
    for units, _, fewest, most, chance in kinds:
        own = np.zeros(units * most + 1)
        many = np.arange(units + 1)
        np.add.at(own, units * fewest + many * (most - fewest), binom.pmf(many, units, chance))
        law = np.convolve(law, own)
    sizes = tuple(size for units, size, *_ in kinds for _ in range(units))
    truth = law @ np.arange(len(law)) / sum(sizes)
    # The limits rise with the hits, so the totals whose interval misses lie at the two ends.
    totals = range(len(law))
    above = bisect(totals, truth + 1e-12, key=lambda hits: interval(hits, sizes)[0])
    below = bisect(totals, truth - 1e-12, key=lambda hits: interval(hits, sizes)[1])
    return law[above:].sum(), law[:below].sum()


def test_the_limits_rise_with_the_hits_and_hold_the_rate():
    found = np.array([rate(hits, [1] * 20 + [3, 3, 14])[1:] for hits in range(41)])
    assert (
        (np.diff(found, axis=0) >= 0).all()
        and (found[:, 1] <= found[:, 0]).all()
        and (found[:, 0] <= found[:, 2]).all()
    )


@given(st.integers(1, 2000), st.floats(0, 1))
def test_pairs_that_are_their_own_units_get_the_exact_binomial_interval(pairs, share):
    hits = round(share * pairs)
    exact = binomtest(hits, pairs).proportion_ci()
    assert rate(hits, [1] * (pairs // 2), pairs - pairs // 2)[1:] == pytest.approx((hits / pairs, *exact))


@pytest.mark.parametrize("large", [0.03, 0.1, 0.5, 0.9, 0.97])
def test_one_unit_of_a_hundred_pairs_among_nine_hundred_singles(large):
    for single in (0.0, 0.1, 0.5, 0.9, 0.97, 1.0):
        assert max(misses([(1, 100, 0, 100, large), (900, 1, 0, 1, single)])) <= 0.025


@st.composite
def kinds(draw):
    size = draw(st.sampled_from([1, 1, 2, 3, 10, 40]))
    partly = sorted(draw(st.tuples(st.integers(0, size), st.integers(0, size))))
    fewest, most = draw(st.sampled_from([(0, size), partly]))
    return draw(st.sampled_from([1, 2, 5, 30])), size, fewest, most, draw(st.integers(0, 40)) / 40


@settings(max_examples=50)
@given(st.lists(kinds(), min_size=1, max_size=3))
def test_units_of_any_sizes_chances_and_dependence_are_covered(found):
    assert sum(misses(found)) <= 0.05


@pytest.mark.parametrize("sizes", [(10,) * 30, (1,) * 60 + (2,), (1, 2, 3, 5, 8) * 6])
def test_just_outside_each_limit_the_miss_is_rare_but_not_needlessly_so(sizes):
    """Coverage is lowest where the truth lies just beyond a limit."""
    groups, worst = list(zip(*np.unique(sizes, return_counts=True), strict=True)), 0.0
    for hits in np.linspace(1, sum(sizes), 16).astype(int):
        chance = interval(int(hits), sizes)[0] - 1e-9
        worst = max(worst, misses([(int(units), int(size), 0, int(size), chance) for size, units in groups])[0])
    assert 0.01 < worst <= 0.025


@pytest.mark.parametrize(("sizes", "most"), [([10] * 100, 1.2), ([1] * 998 + [2], 1.1), ([1, 2, 3] * 100, 1.5)])
def test_the_width_stays_near_that_of_a_binomial_over_the_units(sizes, most):
    found, exact = rate(sum(sizes) // 2, sizes), binomtest(len(sizes) // 2, len(sizes)).proportion_ci()
    assert found.high - found.low <= most * (exact.high - exact.low)
