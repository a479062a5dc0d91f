"""Payoffs and masses of very different sizes give the right value or a refusal."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.bounds import Constraint, PrecisionError, Relation
from cwtorch.bounds.solvers import precision
from tests.bounds.exact import least_cost
from tests.bounds.oracle import MU0, MU1

CORNERLESS = Relation.from_mask([[1, 1, 1], [1, 1, 1], [0, 1, 1]])


def penalised(penalty):
    return np.array([[0.0, 1, 1], [0, 0, 1], [penalty, 0, 0]])


@given(st.integers(0, 2**32), st.sampled_from(["simplex", "pot", "highs"]), st.sampled_from([0, 0, 9, 15, 22]))
def test_ends_equal_rational_arithmetic_or_are_refused(seed, solver, lightness):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 5, 2)
    plan = rng.integers(0, 4, shape).astype(object) * Fraction(1)
    plan[0, 0], plan[-1] = 1, plan[-1] / 10**lightness
    mask, payoff = (plan > 0) | (rng.random(shape) < 0.7), rng.normal(size=shape)
    payoff *= np.where(rng.random(shape) < 0.25, 10.0 ** rng.integers(4, 40, shape), 1)
    laws = [plan.sum(axis) / Fraction(plan.sum()) for axis in (1, 0)]
    try:
        found = cw.sharp_bounds(*(law.astype(float) for law in laws), payoff, Relation.from_mask(mask), solver=solver)
    except PrecisionError:
        assert abs(payoff).max() > 1e7
    else:
        expected = [float(sign * least_cost(*laws, sign * payoff, mask)) for sign in (1, -1)]
        assert [found.lower.item(), found.upper.item()] == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("penalty", [1e12, 1e18, 1e300])
@pytest.mark.parametrize("options", [{}, {"solver": "highs"}, {"given": [0, 2]}])
def test_a_penalty_acts_like_a_forbidden_cell(penalty, options):
    for bound, laws in (
        (cw.sharp_bounds, (MU0, MU1)),
        (partial(cw.confidence_bounds, method="clopper-pearson"), ([550, 350, 100], [200, 500, 300])),
    ):
        expected = bound(*laws, "improvement", CORNERLESS, **options).lower
        assert bound(*laws, penalised(penalty), **options).lower == pytest.approx(expected)


def test_a_penalty_under_a_budget_in_a_batch_and_at_another_scale():
    payoffs = np.stack([penalised(0), penalised(1e18), 1e-18 * penalised(1e18)])
    found = cw.sharp_bounds(MU0, MU1, payoffs, Relation.band(3, 1), 0.05)
    assert found.lower.numpy() / [1, 1, 1e-18] == pytest.approx([0.5] * 3)


def test_potentials_still_prove_the_end_beside_an_empty_state():
    found = cw.sharp_bounds([0.6, 0.4, 0], MU1, penalised(1e18))
    for end, (f, g) in zip((found.lower, found.upper), found.potentials, strict=True):
        assert f.numpy() @ [0.6, 0.4, 0] + g.numpy() @ MU1 == pytest.approx(end.item())


def test_a_solver_that_cannot_see_the_small_payoffs_is_caught(monkeypatch):
    monkeypatch.setattr(precision, "AIM", np.inf)
    with pytest.raises(PrecisionError, match="lower end"):
        cw.sharp_bounds(MU0, MU1, penalised(1e18))


def test_what_rounding_would_decide_is_refused():
    with pytest.raises(PrecisionError, match="rounding"):
        cw.sharp_bounds([0.5, 0.5, 1e-20], MU1, [[0, 1, 1], [0, 0, 1], [1e19] * 3])
    with pytest.raises(PrecisionError, match="rounding"):
        cw.sharp_bounds(MU0, MU0, 1e15 * (np.arange(3) - np.arange(3)[:, None]) + np.eye(3))
    with pytest.raises(PrecisionError, match="weight"):
        cw.sharp_bounds(MU0, MU1, "improvement", constraints=[Constraint(penalised(1e18), upper=0.5)])
    with pytest.raises(cw.bounds.SolverError):
        cw.CouplingLayer(Relation.band(3, 1), budget=0.05)(MU0, MU1, penalised(1e18))
