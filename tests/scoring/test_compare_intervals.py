"""A comparison's intervals and tests, against exact distributions and by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cwtorch.scoring.comparison.estimates import Mean, RateDifference

UNEVEN = np.array([40, 12, 12, *[3] * 10, *[1] * 17])


def of_singles(wins, losses, ties):
    return RateDifference(np.repeat([1.0, -1, 0], [wins, losses, ties]), np.ones(wins + losses + ties, int))


@given(st.integers(0, 40), st.integers(1, 40), st.integers(0, 500))
def test_single_pairs_get_mcnemars_exact_test(wins, losses, ties):
    assert of_singles(wins, losses, ties).p_value() == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


@pytest.mark.parametrize("count", [1, 8, 700])
def test_no_discordant_pair_is_no_certainty(count):
    limit, same = stats.binomtest(0, count).proportion_ci().high, of_singles(0, 0, count)
    assert same.limits(0.025) == pytest.approx((-limit, limit)) and same.p_value() == 1


@pytest.mark.parametrize(("count", "tail"), [(4, 0.025), (25, 0.025), (25, 0.001)])
def test_a_difference_of_rates_covers_over_all_outcomes(count, tail):
    outcomes = [
        (wins, losses, count - wins - losses) for wins in range(count + 1) for losses in range(count + 1 - wins)
    ]
    low, high = np.array([of_singles(*each).limits(tail) for each in outcomes]).T
    for win in np.linspace(0.001, 0.99, 20):
        for loss in np.linspace(0, 0.999 - win, 8):
            chances = stats.multinomial.pmf(outcomes, count, [win, loss, 1 - win - loss])
            assert chances[(low > win - loss) | (high < win - loss)].sum() <= 2 * tail


@pytest.mark.parametrize("sizes", [np.full(8, 20), UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize(("win", "loss"), [(0.3, 0.3), (0.6, 0.1), (0.05, 0)])
def test_it_covers_when_whole_units_go_one_way(sizes, win, loss):
    ways = np.random.default_rng(0).choice([1.0, -1, 0], (200, len(sizes)), p=[win, loss, 1 - win - loss])
    low, high = np.array([RateDifference(each * sizes, sizes).limits(0.025) for each in ways]).T
    assert ((low <= win - loss) & (win - loss <= high)).mean() >= 0.95


@pytest.mark.parametrize("sizes", [np.ones(4, int), np.ones(30, int), np.full(100, 5), UNEVEN], ids=len)
@pytest.mark.parametrize("law", [stats.norm(3), stats.expon(), stats.lognorm(0.8)], ids=lambda law: law.dist.name)
def test_a_mean_covers_though_each_units_pairs_are_copies(sizes, law):
    draws = law.rvs((1500, len(sizes)), random_state=0)
    low, high = np.array([Mean(each * sizes, sizes, (each.min(), each.max())).limits(0.025) for each in draws]).T
    assert ((low <= law.mean()) & (law.mean() <= high)).mean() >= (0.93 if law.dist.name == "lognorm" else 0.94)


def test_many_pairs_get_students_interval():
    values = np.random.default_rng(0).normal(size=5000)
    found, student = Mean(values, np.ones(5000, int), (-5, 5)), stats.ttest_1samp(values, 0)
    assert found.limits(0.025) == pytest.approx(student.confidence_interval(), abs=1e-4)
    assert found.p_value() == pytest.approx(student.pvalue, abs=0.005)


def test_units_that_all_agree_prove_no_more_than_a_sign_test():
    found = Mean(np.full(3, 0.1), np.ones(3, int), (-0.1, 0.1))
    assert found.p_value() == pytest.approx(0.25) and found.limits(0.025)[0] < 0
    alone = Mean(np.array([5.0]), np.array([10]), (-1, 1))
    assert alone.p_value() == 1 and alone.limits(0.025) == (-np.inf, np.inf)


@given(st.lists(st.tuples(st.integers(1, 5), st.sampled_from([1, 1, 1, 0.5, 0, -1])), min_size=1, max_size=40))
def test_limits_leave_out_0_exactly_at_the_p_value(units):
    sizes, shares = np.array(units).T
    for sign in (1, -1):
        leads, sizes = sign * np.floor(shares * sizes), sizes.astype(int)
        for found in (RateDifference(leads, sizes), Mean(leads, sizes, (-1, 1))):
            for factor in (0.99, 1.01) if 1e-12 < found.p_value() < 0.9 else ():
                low, high = found.limits(factor * found.p_value() / 2)
                assert (low > 0 or high < 0) == (factor > 1) and low <= found.value <= high
