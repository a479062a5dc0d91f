"""The potentials of `covariate_bounds`, against a general solver and against `sharp_bounds`."""

import cvxpy as cp
import numpy as np
import pytest

import cwtorch as cw
from cwtorch.bounds.covariates.limits import possible_scores
from cwtorch.bounds.covariates.potentials import maximise, nearest_feasible, steady_potentials


def problem(states, kind, units=12):
    rng = np.random.default_rng(states)
    y0, y1 = np.indices((states, states))
    cost = rng.random((states, states)) if "random" in kind else (y1 > y0).astype(float)
    if "band" in kind:
        cost[abs(y0 - y1) > 1] = np.inf
    if "holes" in kind:
        cost[(rng.random(cost.shape) < 0.4) | (y0 == 1)] = np.inf
        cost[0, 0] = 0
    laws = rng.dirichlet(np.ones(states), (units, 2))
    laws[0] = 1 / states  # every tie at once
    return cost, laws, rng


KINDS = ["steps", "random", "steps band", "random holes"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("states", [2, 5, 12])
def test_they_solve_their_quadratic_program(states, kind):
    cost, laws, rng = problem(states, kind)
    curvatures = laws * 10 ** rng.uniform(-1.5, 1, (len(laws), 2, 1))
    found = maximise(cost, laws, curvatures)
    assert (found[:, 0, :, None] + found[:, 1, None, :] <= cost).all()

    rows, cols = np.nonzero(np.isfinite(cost))
    f, g = cp.Variable(laws[:, 0].shape), cp.Variable(laws[:, 1].shape)
    gain = sum(
        cp.sum(cp.multiply(laws[:, arm], x) - cp.multiply(curvatures[:, arm] / 2, x**2)) for arm, x in enumerate((f, g))
    )
    best = cp.Problem(cp.Maximize(gain), [f[:, rows] + g[:, cols] <= cost[rows, cols][None]]).solve(cp.CLARABEL)
    assert (laws * found - curvatures / 2 * found**2).sum() == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_penalty_they_give_the_sharp_bound_of_the_nearest_feasible_laws(kind):
    cost, laws, _ = problem(6, kind, units=200)
    allowed = np.isfinite(cost)
    feasible, relation = nearest_feasible(allowed, laws), cw.Relation.from_mask(allowed)
    fits = cw.hall_deficiency(laws[:, 0], laws[:, 1], relation).mass.numpy() < 1e-12
    np.testing.assert_allclose(feasible[fits], laws[fits], atol=1e-8)

    sharp = cw.sharp_bounds(feasible[:, 0], feasible[:, 1], np.where(allowed, cost, 0), relation)
    found = steady_potentials(cost, feasible, laws, np.full((200, 2), 1e-7))
    np.testing.assert_allclose((found * feasible).sum((1, 2)), sharp.lower, atol=1e-5)


def test_among_equally_high_potentials_the_steadiest_are_taken():
    # P(Y1 > Y0) is at most P(Y0 = 0) and at most P(Y1 = 1). Both are 1/2, so the best mix follows the arms' sizes.
    laws, chances = np.full((1, 2, 2), 0.5), np.array([[0.2, 0.8]])
    found = steady_potentials(np.array([[1.0, 0], [1, 1]]), laws, laws, 1e-4 / chances)[0]
    np.testing.assert_allclose(np.ptp(found, axis=1), [0.2, 0.8], atol=1e-4)


def test_a_scores_mean_does_not_depend_on_the_model():
    rng = np.random.default_rng(0)
    potentials, chances = rng.normal(size=(9, 2, 4)), rng.dirichlet([1, 1], 9)
    truth, wrong = rng.dirichlet(np.ones(4), (2, 9, 2))
    means = (possible_scores(potentials, wrong, chances) * truth * chances[..., None]).sum((1, 2))
    np.testing.assert_allclose(means, (potentials * truth).sum((1, 2)))
