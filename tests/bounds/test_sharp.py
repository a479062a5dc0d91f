import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.bounds import Constraint, Relation, budget_curve, payoffs
from tests.bounds import oracle
from tests.bounds.oracle import MU0, MU1

seeds = st.integers(0, 2**32)
STEP = Relation.band(3, 1)


def ends(bounds):
    return torch.stack([bounds.lower, bounds.upper], -1).detach().cpu().numpy()


@pytest.mark.parametrize("solver", ["auto", "pot", "highs"])
@pytest.mark.parametrize(
    ("relation", "budget", "expected"),
    [(None, 0, [0.35, 0.8]), (STEP, 0, [0.55, 0.7]), (STEP, 0.05, [0.5, 0.75]), (STEP, 1, [0.35, 0.8])],
)
def test_known_values(solver, relation, budget, expected):
    bounds = cw.sharp_bounds(MU0, MU1, "improvement", relation, budget, solver=solver)
    assert ends(bounds) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("solver", ["simplex", "pot", "highs"])
@given(seed=seeds, budget=st.sampled_from([0, 0, 0.1, "least"]), single=st.booleans())
def test_every_solver_equals_the_dense_program(solver, seed, budget, single):
    mu0, mu1, payoff, mask = oracle.case(seed, feasible=seed % 3 > 0)
    payoff = payoff * [1, 1e-12, 1e12, 10.0 ** np.random.default_rng(seed).integers(-9, 9, mask.shape)][seed % 4]
    budget = min(oracle.deficiency(mu0, mu1, mask), 1) if budget == "least" else budget
    expected = oracle.sharp(mu0, mu1, payoff, mask, budget)
    laws = [law.astype(np.float32 if single else float) for law in (mu0, mu1)]
    bounds = cw.sharp_bounds(*laws, payoff, Relation.from_mask(mask), budget, solver=solver, on_infeasible="flag")
    assert bounds.feasible == (expected is not None)
    tolerance = abs(payoff).max() * (1e-6 if single else 1e-9)
    np.testing.assert_allclose(ends(bounds), expected or [np.nan] * 2, rtol=0, atol=tolerance)


@pytest.mark.parametrize("solver", ["simplex", "highs"])
def test_a_huge_payoff_does_not_hide_small_ones(solver):
    payoff = np.array([[1.0, 2, 1e9], [3, 1, 2], [1e9, 5, 1]])
    expected = oracle.sharp(MU0, MU1, payoff * STEP.mask.numpy(), STEP.mask.numpy())[0]
    assert cw.sharp_bounds(MU0, MU1, payoff, solver=solver).lower == pytest.approx(expected, abs=1e-6)


@given(seed=seeds, budget=st.sampled_from([0, 0.1]))
def test_plans_attain_the_ends_and_potentials_prove_them(seed, budget):
    mu0, mu1, payoff, mask = oracle.case(seed)
    bounds = cw.sharp_bounds(mu0, mu1, payoff, Relation.from_mask(mask), budget)
    parts = zip((1, -1), ends(bounds), bounds.plans, bounds.potentials, bounds.budget_prices, strict=True)
    for sign, end, plan, (f, g), price in parts:
        plan, f, g, price = (x.numpy() for x in (plan, f, g, price))
        assert plan.min() >= 0 and plan[~mask].sum() <= budget + 1e-12
        np.testing.assert_allclose(np.r_[plan.sum(1), plan.sum(0)], np.r_[mu0, mu1], atol=1e-12)
        assert (plan * payoff).sum() == pytest.approx(end, abs=1e-12)
        slack = sign * (payoff - f[:, None] - g) + price * ~mask
        assert slack[mask | (budget > 0)].min() >= -1e-12
        assert f @ mu0 + g @ mu1 - sign * price * budget == pytest.approx(end, abs=1e-11)


@pytest.mark.parametrize("kind", ["band", "shuffled", "ring", "pieces", "scattered"])
@pytest.mark.parametrize("payoff", ["random", "ties"])
@pytest.mark.parametrize("uniform", [False, True])
def test_long_networks_equal_pot(kind, payoff, uniform):
    """Long enough that the simplex solves many stretches and joins them."""
    rng, states = np.random.default_rng(0), 700
    rows, steps = np.repeat(np.arange(states), 5), np.tile(np.arange(-2, 3), states)
    cols = (rows + steps) % states if kind == "ring" else (rows + steps).clip(0, states - 1)
    if kind == "pieces":
        cols = np.where(rows // 150 == cols // 150, cols, rows)
    if kind == "scattered":
        cols = np.where(steps, rng.integers(states, size=len(rows)), rows)
    plan = 1.0 * (steps == 0) if uniform else rng.gamma(0.3, size=len(rows)) * (rng.random(len(rows)) < 0.6)
    table = rng.random((states, states)) if payoff == "random" else np.triu(np.ones((states, states)), 1)
    if kind == "shuffled":
        first, second = rng.permutation(states), rng.permutation(states)
        rows, cols, table = first[rows], second[cols], table[first.argsort()][:, second.argsort()]
    program = *(np.bincount(x, plan / plan.sum(), states) for x in (rows, cols)), table
    relation = Relation.from_edges(rows, cols, states)
    expected = cw.sharp_bounds(*program, relation, solver="pot")
    assert ends(cw.sharp_bounds(*program, relation)) == pytest.approx(ends(expected), abs=1e-11)


@pytest.mark.parametrize("laws", ["equal", "close", "apart"])
@pytest.mark.parametrize("kind", ["rising", "falling", "band"])
def test_dense_relations_equal_pot_and_need_few_pivots(kind, laws):
    """With laws that press against an edge of the relation, breadth-first order needs over 40 pivots a state."""
    rng, states = np.random.default_rng(0), 260
    relation = Relation.band(states, 60) if kind == "band" else Relation.monotone(states, increasing=kind == "rising")
    steps = relation.cols - relation.rows
    distance = 60 - steps if kind == "band" else abs(steps)
    plan = rng.random(len(relation)) * (distance <= {"equal": 0, "close": 1, "apart": states}[laws])
    mu0, mu1 = (np.bincount(index, plan / plan.sum(), states) for index in (relation.rows, relation.cols))
    payoff, limit = rng.random((states, states)), None if laws == "apart" else 12 * states
    expected = ends(cw.sharp_bounds(mu0, mu1, payoff, relation, solver="pot"))
    assert ends(cw.sharp_bounds(mu0, mu1, payoff, relation, max_iterations=limit)) == pytest.approx(expected, abs=1e-11)
    sampled = (mu0 * 1e5).round(), (mu1 * 1e5).round(), payoff, relation
    assert ends(cw.confidence_bounds(*sampled)) == pytest.approx(ends(cw.confidence_bounds(*sampled, solver="pot")))


def test_a_very_long_band_is_proved():
    law = np.random.default_rng(0).dirichlet(np.ones(600_000))
    bounds = cw.sharp_bounds(law, law, "mean-change", Relation.band(len(law), 1))
    assert ends(bounds) == pytest.approx([0, 0], abs=1e-9)


def test_a_payoff_function_sees_only_allowed_pairs():
    states, seen = 30_000, []

    def payoff(y0, y1):
        seen.append((len(y0), (y0 - y1).abs().max().item()))
        return y1 > y0

    law = np.full(states, 1 / states)
    bounds = cw.sharp_bounds(law, law, payoff, Relation.band(states, 1))
    assert seen == [(3 * states - 2, 1)]
    assert ends(bounds) == pytest.approx([0, 0.5])  # neighbours swap
    with pytest.raises(cw.InputError, match="Read `flows`"):
        _ = bounds.plans


def test_forbidden_cells_are_never_read():
    payoff = np.where(STEP.mask, np.triu(np.ones((3, 3)), 1), np.nan)
    assert ends(cw.sharp_bounds(MU0, MU1, payoff, STEP)) == pytest.approx([0.55, 0.7])


@pytest.mark.parametrize(
    ("payoff", "table"),
    [
        ("harm", [[0, 0, 0], [1, 0, 0], [1, 1, 0]]),
        ("no-change", np.eye(3)),
        ("mean_change", [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]]),
        (payoffs.change_in([0, 1, 5]), [[0, 1, 5], [-1, 0, 4], [-5, -4, 0]]),
        (payoffs.transition(0, 2), [[0, 0, 1], [0, 0, 0], [0, 0, 0]]),
    ],
)
def test_named_payoffs(payoff, table):
    expected = oracle.sharp(MU0, MU1, np.array(table), np.ones((3, 3)), given=[1, 0, 1])
    assert ends(cw.sharp_bounds(MU0, MU1, payoff, given=[0, 2])) == pytest.approx(expected)


@given(seed=seeds, budget=st.sampled_from([0, 0.1]))
def test_conditions_and_constraints(seed, budget):
    mu0, mu1, payoff, mask = oracle.case(seed)
    rng = np.random.default_rng(seed + 1)
    states, weights = (rng.random(len(mu0)) < 0.5) | (mu0 == mu0.max()), 50 * rng.normal(size=mask.shape)
    expected = oracle.sharp(mu0, mu1, payoff, mask, budget, states, [weights.ravel(), -weights.ravel()], [9, 4])
    asked = {"given": states, "constraints": [Constraint(weights, -4, 9)], "on_infeasible": "flag"}
    bounds = cw.sharp_bounds(mu0, mu1, payoff, Relation.from_mask(mask), budget, **asked)
    np.testing.assert_allclose(ends(bounds), expected or [np.nan] * 2, atol=1e-8)


def test_a_batch_equals_its_items_and_flags_spare_the_rest(device):
    logits = torch.randn(2, 300, 4, dtype=torch.float64, device=device, requires_grad=True)
    mu0, mu1 = logits.softmax(-1)
    payoff, budgets = torch.randn(300, 4, 4, device=device, requires_grad=True), torch.arange(300) % 2 * 0.1
    bounds = cw.sharp_bounds(mu0, mu1, payoff, Relation.band(4, 1), budgets, on_infeasible="flag")
    assert bounds.lower.dtype == torch.float64 and bounds.lower.device.type == device.type
    assert 100 < bounds.feasible.sum() < 290
    for item in range(0, 300, 7):
        program = (x[item].detach().cpu().double().numpy() for x in (mu0, mu1, payoff))
        expected = oracle.sharp(*program, Relation.band(4, 1).mask.numpy(), budgets[item].item())
        np.testing.assert_allclose(ends(bounds)[item], expected or [np.nan] * 2, atol=1e-9)
    assert bounds.plans.lower[~bounds.feasible].isnan().all()
    bounds.lower.square().nansum().backward()
    assert payoff.grad[bounds.feasible].any() and not payoff.grad[~bounds.feasible].any()
    assert logits.grad.isfinite().all()


def test_batches_broadcast_and_may_be_empty():
    bounds = cw.sharp_bounds(MU0, [[MU1], [MU0]], "improvement", given=np.eye(3, dtype=bool))
    assert bounds.plans.upper.shape == (2, 3, 3, 3)
    np.testing.assert_allclose(bounds.upper, [[1, 0.3 / 0.35, 0], [0.45 / 0.55, 0.1 / 0.35, 0]])
    assert cw.sharp_bounds(np.empty((0, 3)), MU1, "harm", STEP, 0.1).lower.shape == (0,)


@pytest.mark.parametrize("options", [{}, {"budget": 0.03}, {"given": [0, 1]}, {"solver": "pot"}])
def test_gradients(options):
    def both(logits0, logits1, payoff):
        bounds = cw.sharp_bounds(logits0.softmax(-1), logits1.softmax(-1), payoff, Relation.band((3, 4), 2), **options)
        return bounds.lower, bounds.upper

    inputs = [(0.3 * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in [(2, 3), 4, (3, 4)]]
    assert torch.autograd.gradcheck(both, inputs)


def test_the_gradient_at_an_empty_state_is_the_cost_of_filling_it():
    mu0, payoff = torch.tensor([0.6, 0.4, 0], dtype=torch.float64, requires_grad=True), torch.randn(3, 3)
    lower = cw.sharp_bounds(mu0, MU1, payoff).lower
    step = torch.tensor([-1e-6, 0, 1e-6], dtype=torch.float64)
    moved = cw.sharp_bounds(mu0 + step, MU1, payoff).lower
    assert (torch.autograd.grad(lower, mu0)[0] @ step).item() == pytest.approx((moved - lower).item())


@given(seed=seeds)
def test_hall_deficiency_is_the_worst_set(seed):
    mu0, mu1, _, mask = oracle.case(seed, feasible=False)
    found = cw.hall_deficiency(mu0, mu1, Relation.from_mask(mask))
    assert found.mass.item() == pytest.approx(oracle.deficiency(mu0, mu1, mask), abs=1e-12)
    states = found.states.numpy()
    assert mu0[states].sum() - mu1[mask[states].any(0)].sum() == pytest.approx(found.mass.item(), abs=1e-12)


def test_infeasibility_names_the_deficiency_and_the_states():
    with pytest.raises(cw.InfeasibleError, match=r"1 of 2 .* In \[1\].*\{0\} hold 0.35 ") as caught:
        cw.sharp_bounds(MU0, [MU0, MU1], "harm", Relation.band(3, 0), 0.3)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.deficiency, error.states, error.item) == (pytest.approx(0.35), [0], (1,))
    assert [s.tolist() for s in cw.hall_deficiency(MU0, [MU0, MU1], Relation.band(3, 0)).states] == [[], [0]]
    with pytest.raises(cw.InfeasibleError, match="constraints"):
        cw.sharp_bounds(MU0, MU1, "harm", constraints=[Constraint("improvement", upper=0.3)])
    with pytest.raises(cw.InfeasibleError, match=r"\{0, 1, 2\} hold 1 "):
        cw.sharp_bounds(MU0, MU1, "harm", Relation.from_edges([], [], 3))
    with pytest.raises(cw.InfeasibleError):
        cw.sharp_bounds([0.5, 0.5], [0.5 + 1e-10, 0.5 - 1e-10], "harm", Relation.band(2, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_of_a_dtype_is_accepted(dtype):
    mu0, mu1 = torch.tensor([0.3, 0.1, 0.6], dtype=dtype), torch.tensor([0.4, 0.25, 0.35], dtype=dtype)
    relation = Relation.from_mask([[1, 0, 0], [1, 0, 0], [0, 1, 1]])
    assert ends(cw.sharp_bounds(mu0, mu1, "harm", relation)) == pytest.approx([0.35] * 2, abs=torch.finfo(dtype).eps)


@pytest.mark.parametrize("short", [0, 1e-15, 1e-13, 9e-13])
def test_a_budget_within_rounding_of_the_deficiency(short):
    mu1, payoff = np.add(MU0, [-short, short, 0]), torch.randn(3, 3, dtype=torch.float64)
    bounds = cw.sharp_bounds(MU0, mu1, payoff, Relation.band(3, 0), [0, 0.1])
    assert ends(bounds)[0] == pytest.approx([payoff.diag().numpy() @ MU0] * 2, abs=1e-10)


@pytest.mark.parametrize("solver", ["simplex", "pot", "highs"])
def test_a_state_with_almost_no_mass(solver):
    payoff = [[1, 2, 3], [2, 0, 1], [-9, 9, -9]]
    bounds = cw.sharp_bounds([0.5, 0.5, 1e-30], MU1, payoff, solver=solver)
    assert ends(bounds) == pytest.approx(oracle.sharp([0.5, 0.5, 0], MU1, np.array(payoff), np.ones((3, 3))))


def test_budget_curve(tmp_path):
    curve = budget_curve(MU0, MU1, "improvement", Relation.band(3, 0))
    assert curve.budgets[0].item() == curve.deficiency == pytest.approx(0.35)
    assert ends(curve)[-1] == pytest.approx([0.35, 0.8])
    expected = [oracle.sharp(MU0, MU1, np.triu(np.ones((3, 3)), 1), np.eye(3), b) for b in curve.budgets]
    np.testing.assert_allclose(ends(curve), expected, atol=1e-9)
    np.testing.assert_array_equal(curve.plot().axes[0].lines[1].get_ydata(), curve.upper)
    assert budget_curve(MU0, MU1, "harm", Relation.band(3, 0), [0.4, 0.1]).lower.isnan().tolist() == [True, False]


WIDE = np.full(5000, 1 / 5000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mu0": [1.1, -0.1, 0]}, r"mu0\[1\] is -0.1"),
        ({"mu1": [np.nan, 0.5, 0.5]}, r"mu1\[0\] is nan"),
        ({"mu0": [0.5, 0.3, 0.2001]}, "sum of mu0 is 1.0001"),
        ({"mu0": torch.tensor([MU0, [0.5, 0.3, 0.2001]])}, r"sum of mu0\[1\] is 1.000"),
        ({"mu0": [55, 35, 10]}, "confidence_bounds"),
        ({"mu0": 1.0}, r"mu0 was .* shape \(\)"),
        ({"mu0": ["a", "b"]}, "real numbers"),
        ({"mu0": [[1], [0.5, 0.5]]}, "not an array"),
        ({"mu0": [MU0] * 2, "mu1": [MU1] * 3}, "batch sizes differ"),
        ({"payoff": np.ones((3, 2))}, r"payoff has shape \(3, 2\)"),
        ({"payoff": np.diag([1, np.inf, 1])}, r"not finite at \(1, 1\)"),
        ({"payoff": lambda y0, y1: 1.0}, "one value per cell"),
        ({"payoff": "benefit"}, "'improvement'"),
        ({"payoff": payoffs.transition(0, 3)}, "Number them from 0"),
        ({"payoff": payoffs.change_in([1, 2])}, "one value for each state"),
        ({"relation": Relation.band(4, 1)}, r"relation has \(4, 4\)"),
        ({"relation": np.eye(3)}, "from_mask"),
        ({"budget": -0.1}, "budget is -0.1"),
        ({"budget": 5}, "budget is 5"),
        ({"budget": np.nan}, "budget is nan"),
        ({"given": [3]}, r"given\[0\] is 3"),
        ({"given": []}, "no state"),
        ({"mu0": [0.5, 0.5, 0], "given": 2}, "mass of given"),
        ({"on_infeasible": "ignore"}, "'raise', 'flag'"),
        ({"constraints": [np.eye(3)]}, "list of Constraint"),
        ({"constraints": [Constraint("harm", upper=1)], "solver": "pot"}, "takes no constraints"),
        ({"mu0": WIDE, "mu1": WIDE, "relation": Relation.band(5000, 1), "budget": 0.1}, "limit is 1,000,000"),
        ({"mu0": WIDE, "mu1": WIDE, "relation": Relation.band(5000, 30), "solver": "highs"}, "limit is 250,000"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(cw.InputError, match=message):
        cw.sharp_bounds(**{"mu0": MU0, "mu1": MU1, "payoff": "improvement", **changes})
