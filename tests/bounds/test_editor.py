import numpy as np
import pytest
from scipy import optimize, special, stats

import cwtorch as cw
from cwtorch.bounds.calibration import bounded_mean
from tests.bounds.oracle import MU0, MU1

STEP = cw.Relation.band(3, 1)


def bounds(mu0=MU0, relation=STEP, **options):
    return cw.sharp_bounds(mu0, MU1, "improvement", relation, **options)


def features(table):
    return np.divmod(np.repeat(np.arange(9), np.ravel(table)), 3)


def test_an_editor_on_an_end_of_the_interval_is_inside():
    check = cw.check_editor(*features([[20, 35, 0], [0, 15, 20], [0, 0, 10]]), "improvement", bounds())
    assert (check.value, check.pairs, check.violation) == (0.55, 100, 0)
    assert check.inside and check.consistent and check.within_budget
    assert check.standard_error == pytest.approx((0.55 * 0.45 / 99) ** 0.5)
    assert check.interval == pytest.approx(tuple(stats.binomtest(55, 100).proportion_ci()))


@pytest.mark.parametrize(("copies", "consistent"), [(1, True), (50, False)])
def test_only_a_large_sample_shows_that_a_miss_is_real(copies, consistent):
    table = copies * np.array([[4, 3, 4], [0, 7, 0], [0, 0, 2]])  # right marginals, wrong coupling
    check = cw.check_editor(*features(table), "improvement", bounds())
    assert (check.value, check.violation) == (0.35, 0.2)
    assert (check.inside, check.consistent, check.within_budget) == (False, consistent, False)


def test_the_condition_and_budget_of_the_bounds_apply():
    found = cw.confidence_bounds([55, 35, 10], [20, 50, 30], "mean-change", STEP, 0.1, given=[0])
    check = cw.check_editor(*features([[4, 3, 4], [0, 7, 0], [0, 0, 2]]), "mean-change", found)
    assert (check.value, check.pairs, check.violation, check.within_budget) == (1, 11, 0.2, True)
    assert check.interval[0] == pytest.approx(2 - check.interval[1]) and 0 < check.interval[0] < 0.5  # of 0 to 2


def test_a_payoff_with_two_values_gets_a_binomial_interval():
    check = cw.check_editor(*features([[7, 3, 0], [0] * 3, [0] * 3]), 5 * np.eye(3) - 2, bounds())
    assert check.interval == pytest.approx(5 * np.array(stats.binomtest(7, 10).proportion_ci()) - 2)


def test_a_huge_end_does_not_excuse_a_miss_at_the_other():
    payoff = np.array([[0, 1, 1], [0, 0, 1], [1e18, 0, 0]])
    check = cw.check_editor([0] * 500, [0] * 500, payoff, cw.sharp_bounds(MU0, MU1, payoff))
    assert not check.inside


@pytest.mark.parametrize(
    ("features0", "result", "message"),
    [
        ([0, 3], bounds, r"features0\[1\] is 3"),
        ([0, 1, 2], bounds, "3 entries and features1 2"),
        ([0, 1], lambda: (0.2, 0.4), "not one interval"),
        ([0, 1], lambda: bounds([MU0]), "not one interval"),
        ([0, 1], lambda: bounds(given=[2]), "covers 0 of"),
        ([0, 1], lambda: bounds(relation=cw.Relation.band(3, 0), on_infeasible="flag"), "infeasible"),
    ],
)
def test_bad_input(features0, result, message):
    with pytest.raises(cw.InputError, match=message):
        cw.check_editor(features0, [0, 1], "improvement", result())


@pytest.mark.parametrize("size", [2, 40, 3000])
@pytest.mark.parametrize("law", ["uniform", "rare", "zeros", "tiny"])
def test_the_betting_limits_are_where_the_bets_win(size, law):
    draws = np.random.default_rng(size).random(size)
    shares = {"uniform": draws, "rare": 1.0 * (draws < 0.02), "zeros": 0 * draws, "tiny": 1e-14 * draws}[law]
    fractions = 0.99 / 2.0 ** np.arange(max(1, np.log2(size) // 2))[:, None]

    def least(values):
        def surplus(mean):
            return special.logsumexp(np.log(1 - fractions + fractions * values / mean).sum(1), b=0.025 / len(fractions))

        return optimize.brentq(surplus, 1e-15, 1, xtol=1e-20) if surplus(1e-15) > 0 else 0

    assert bounded_mean(shares, 0.025) == pytest.approx((least(shares), 1 - least(1 - shares)), rel=1e-9, abs=1e-17)
