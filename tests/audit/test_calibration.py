"""Coverage by enumeration: of any n + 1 units, each is equally likely to be the new one."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.audit.calibration import thresholds


def calibrated(table, coverage, by_unit=True):
    """Each action's threshold for grades (units, actions), with NaN where a unit lacks the action."""
    units, owners = np.nonzero(~np.isnan(table))
    names = [str(action) for action in range(table.shape[1])]
    found = thresholds(table[units, owners].tolist(), units.tolist() * by_unit, owners.tolist(), names, coverage)
    return np.array(list(found[1].values()))


def failures(table, coverage):
    """(units, actions): where each unit fails when all the others calibrate."""
    return np.array([row > calibrated(np.delete(table, unit, 0), coverage) for unit, row in enumerate(table)])


@given(st.integers(0, 10**6), st.integers(20, 45), st.integers(1, 5), st.booleans(), st.booleans())
def test_whole_units_pass_with_the_stated_probability(seed, units, actions, ties, gaps):
    random = np.random.default_rng(seed)
    noise = random.normal(size=(units, actions)) + random.uniform(0, 2) * random.normal(size=(units, 1))
    table = np.exp(0.2 * noise * random.random(actions)).round(1 if ties else 12) * random.lognormal(-4, 2, actions)
    if gaps:
        table[12:, 1:][random.random((units - 12, actions - 1)) < 0.4] = np.nan
    failed = failures(table, Fraction(9, 10))
    assert failed.any(1).sum() <= units // 10
    assert (failed.sum(0) <= (~np.isnan(table)).sum(0) // 10).all()


@pytest.mark.parametrize("shared", [0, 1, 100])
def test_with_a_cut_for_each_action_no_coverage_is_wasted(shared):
    random = np.random.default_rng(0)
    table = np.exp(0.01 * (random.normal(size=(70, 3)) + shared * random.normal(size=(70, 1))) * [1, 2, 3])
    assert failures(table, Fraction(9, 10)).any(1).sum() == 7


def test_39_units_serve_seven_actions_of_different_scales():
    random, scales = np.random.default_rng(0), np.geomspace(1e-3, 0.1, 7)
    found = [calibrated(scales * random.lognormal(0, 0.3, (39, 7)), Fraction(39, 40)) for _ in range(400)]
    passes = np.vectorize(math.erfc)(-np.log(found / scales) / 0.3 / 2**0.5) / 2
    assert 0.975 <= passes.prod(1).mean() <= 0.985


def test_units_with_one_action_each_are_calibrated_like_pairs():
    table = np.where(np.arange(60)[:, None] % 3 == np.arange(3), np.random.default_rng(0).random((60, 3)), np.nan)
    assert (calibrated(table, Fraction(9, 10)) == calibrated(table, Fraction(9, 10), by_unit=False)).all()


def test_an_exact_action_stays_strict_and_one_stray_grade_in_it_is_refused():
    table = np.random.default_rng(0).uniform(0.01, 0.02, (39, 3)) * [0, 1, 1]
    assert (calibrated(table, Fraction(39, 40)) < [2e-6, 0.025, 0.025]).all()
    table[0, 0] = 0.01
    with pytest.raises(cw.InputError, match="bring 119 units"):
        calibrated(table, Fraction(39, 40))
