from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import cwtorch as cw
from cwtorch.bounds import Relation, SolverError
from cwtorch.bounds.solvers import highs
from tests.bounds import oracle
from tests.bounds.oracle import MU0, MU1
from tests.bounds.test_certificate import lose_mass, spoil_a_potential, swap_plans, swap_plans_and_claim_their_values
from tests.bounds.test_sharp import ends

LAWS = [0.6, 0.3, 0.1], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]
RISING = Relation.monotone(3)


def rises_twice(y0, y1, y2):
    return (y0 < y1) & (y1 < y2)


def dense_program(laws, table, masks, budget=0.0, given=None):
    """Both ends, or None, and the least budget: one variable for each history, listed by brute force."""
    histories = list(product(*(range(len(law)) for law in laws)))
    sums = [[h[regime] == state for h in histories] for regime, law in enumerate(laws) for state in range(len(law))]
    broken = [any(not mask[h[i], h[j]] for (i, j), mask in masks.items()) for h in histories]
    counted = np.ones(len(laws[0]), bool) if given is None else given
    values = np.array([table[h] * counted[h[0]] for h in histories]) / laws[0][counted].sum()
    fixed = {"A_eq": sums, "b_eq": np.concatenate(laws), "options": oracle.EXACT}
    least = linprog(broken, **fixed).fun
    if least > budget + 1e-9:
        return None, least
    return [sign * linprog(sign * values, [broken], [budget], **fixed).fun for sign in (1, -1)], least


def random_program(seed):
    """Empty states, ties, unequal regimes and relations in either direction. A third may be infeasible."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, size=rng.integers(2, 5)))
    plan = rng.random(shape) * (rng.random(shape) < 0.25)
    plan[tuple(rng.integers(shape))] = 1
    masks = {}
    for pair in combinations(range(len(shape)), 2):
        seen = plan.sum(tuple(set(range(len(shape))) - set(pair))) > 0
        mask = (seen & (seed % 3 > 0)) | (rng.random(seen.shape) < 0.7)
        masks |= [{}, {pair: mask}, {pair[::-1]: mask.T}][rng.integers(3)]
    laws = [np.moveaxis(plan, r, 0).reshape(shape[r], -1).sum(1) / plan.sum() for r in range(len(shape))]
    return laws, rng.normal(size=shape) if seed % 2 else 1.0 * rng.integers(2, size=shape), masks


def relations_of(masks):
    return {pair: Relation.from_mask(mask) for pair, mask in masks.items()}


@given(seed=st.integers(0, 2**32), budget=st.sampled_from([0, 0, 0.1]), conditional=st.booleans(), single=st.booleans())
def test_it_equals_the_dense_program(seed, budget, conditional, single):
    laws, table, masks = random_program(seed)
    states = laws[0] >= laws[0].mean() - 1e-9 if conditional else None
    expected, least = dense_program(laws, table, masks, budget, states)
    rounded = [law.astype(np.float32 if single else float) for law in laws]
    bounds = cw.joint_bounds(rounded, table, relations_of(masks), budget, given=states, on_infeasible="flag")
    tolerance = 1e-5 if single else 1e-9
    assert bounds.deficiency.item() == pytest.approx(least, abs=tolerance)
    np.testing.assert_allclose(ends(bounds), expected or [np.nan] * 2, rtol=0, atol=tolerance)


@pytest.mark.parametrize("budget", [0, 0.05])
def test_generated_columns_reach_the_optimum_of_all(budget):
    rng, states = np.random.default_rng(0), 15
    laws, table = rng.dirichlet(np.full(states, 3.0), 3), rng.normal(size=(states,) * 3)
    masks = {(0, 2): Relation.band(states, 9).mask.numpy()}
    bounds = cw.joint_bounds(laws, table, relations_of(masks), budget)
    assert bounds.cells.shape[1] > highs._FEW_CELLS
    assert ends(bounds) == pytest.approx(dense_program(laws, table, masks, budget)[0], abs=1e-9)
    for sign, end, plan, potentials, price in zip(
        (1, -1), ends(bounds), bounds.plans, bounds.potentials, bounds.budget_prices, strict=True
    ):
        plan, (f, g, k), outside = plan.numpy(), (each.numpy() for each in potentials), ~masks[0, 2][:, None]
        np.testing.assert_allclose([plan.sum((1, 2)), plan.sum((0, 2)), plan.sum((0, 1))], laws, atol=1e-10)
        assert (plan * table).sum() == pytest.approx(end) and (plan * outside).sum() <= budget + 1e-10
        slack = sign * (table - f[:, None, None] - g[:, None] - k) + (price.item() if budget else 1e9) * outside
        assert slack.min() > -1e-9
        assert f @ laws[0] + g @ laws[1] + k @ laws[2] - sign * price.item() * budget == pytest.approx(end)


def test_a_middle_regime_narrows_a_query_on_the_outer_two():
    """One step at most at each dose allows two in all, but only through the little mass in the middle state."""
    laws, step = ([0.5, 0.25, 0.25], [0.45, 0.1, 0.45], [0.25, 0.25, 0.5]), Relation.band(3, 1)
    jump = cw.bounds.payoffs.transition(0, 2)
    assert cw.sharp_bounds(laws[0], laws[2], jump, Relation.band(3, 2)).upper.item() == pytest.approx(0.5)
    assert cw.joint_bounds(laws, lambda y0, _, y2: jump(y0, y2), step).upper.item() == pytest.approx(0.1)


def test_relations_that_hold_in_pairs_can_fail_together():
    halves, differ = [[0.5, 0.5]] * 3, Relation.from_mask([[0, 1], [1, 0]])
    with pytest.raises(cw.InfeasibleError, match=r"at least 1 of the mass.*not all together") as caught:
        cw.joint_bounds(halves, rises_twice, dict.fromkeys(combinations(range(3), 2), differ))
    assert caught.value.deficiency == pytest.approx(1)
    with pytest.raises(cw.InfeasibleError, match=r"In \[1\].*regimes 1 and 2 alone needs 0.35"):
        cw.joint_bounds([MU0, [MU0, MU1], [MU1, MU0]], rises_twice, RISING)


def test_a_long_chain_lists_only_its_admissible_cells():
    law = np.full(40, 1 / 40)
    bounds = cw.joint_bounds([law] * 7, lambda *states: states[0] == states[-1], Relation.band(40, 0))
    assert bounds.cells.shape == (7, 40) and ends(bounds) == pytest.approx([1, 1])
    with pytest.raises(cw.InputError, match="Read `flows`"):
        _ = bounds.plans


def test_a_huge_penalty_does_not_hide_small_payoffs():
    table = np.random.default_rng(0).random((3, 3, 3))
    allowed = RISING.mask.numpy()[:, :, None] & RISING.mask.numpy()
    lower = cw.joint_bounds(LAWS, np.where(allowed, table, 1e18)).lower
    assert lower.item() == pytest.approx(cw.joint_bounds(LAWS, table, RISING).lower.item())


def test_labels_batches_and_gradients():
    shuffled = [pd.Series(law)[[2, 0, 1]] for law in LAWS]
    assert ends(cw.joint_bounds(shuffled, rises_twice, RISING)) == pytest.approx([0.1, 0.4])

    def both(logits, table):
        bounds = cw.joint_bounds(
            logits.softmax(-1), table, {(2, 0): Relation.from_mask([[1, 1], [0, 1]])}, 0.3, given=0
        )
        return bounds.lower, bounds.upper

    arguments = [(0.3 * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in [(3, 2, 2), (2, 2, 2)]]
    assert torch.autograd.gradcheck(both, arguments)


@pytest.mark.parametrize("fault", [lose_mass, swap_plans, swap_plans_and_claim_their_values, spoil_a_potential])
@pytest.mark.parametrize("relations", [None, RISING])
def test_a_lying_solver_is_caught(monkeypatch, fault, relations):
    honest = highs.solve

    def lying(*arguments):
        fault(solution := honest(*arguments))
        return solution

    monkeypatch.setattr(highs, "solve", lying)
    with pytest.raises(SolverError, match="not proved"):
        cw.joint_bounds(LAWS, rises_twice, relations)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"laws": [MU0]}, "2 to 20 laws"),
        ({"laws": np.array(MU0)}, "2 to 20 laws"),
        ({"laws": [MU0, MU1, [0.5, 0.6, 0]]}, r"sum of laws\[2\]"),
        ({"laws": [np.full(500, 2e-3)] * 3}, "125,000,000 cells, and the limit is 2,000,000"),
        ({"laws": [np.full(2000, 5e-4)] * 3}, "6,000 states, and the limit is 2,000"),
        ({"payoff": "improvement"}, "function of 3 index tensors"),
        ({"payoff": np.eye(3)}, r"shape \(3, 3\), but the regimes have \(3, 3, 3\)"),
        ({"payoff": lambda y0, y1, y2: 1 / y2}, r"not finite at \(0, 0, 0\)"),
        ({"relations": [RISING, RISING]}, "Pass a dict"),
        ({"relations": {(0, 3): RISING}}, "regimes from 0 to 2"),
        ({"relations": {(1, 1): RISING}}, "two different regimes"),
        ({"relations": {(0, 1): np.eye(3)}}, "is a ndarray"),
        ({"relations": Relation.full(4)}, r"states=\(3, 3\)"),
        ({"budget": 2}, "budget is 2"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(cw.InputError, match=message):
        cw.joint_bounds(**{"laws": LAWS, "payoff": rises_twice, **changes})
