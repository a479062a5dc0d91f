import copy

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.bounds import Relation
from tests.bounds import oracle
from tests.bounds.oracle import MU0, MU1


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), budget=st.sampled_from([0, 0.1]), sign=st.sampled_from([1, -1]))
def test_equals_the_dense_quadratic_program(seed, budget, sign):
    mu0, mu1, payoff, mask = oracle.case(seed)
    plan = cp.Variable(mask.shape, nonneg=True)
    rules = [plan.sum(1) == mu0, plan.sum(0) == mu1, cp.sum(cp.multiply(~mask, plan)) <= budget]
    cp.Problem(cp.Minimize(sign * cp.sum(cp.multiply(payoff, plan)) + cp.sum_squares(plan)), rules).solve(cp.CLARABEL)
    layer = cw.CouplingLayer(Relation.from_mask(mask), 2.0, budget=budget, maximize=sign < 0)
    np.testing.assert_allclose(layer(mu0, mu1, payoff), plan.value, atol=2e-4)


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), size=st.sampled_from([0, 1e-6, 1, 1e3, 1e9]))
def test_hard_programs_stay_near_the_sharp_end_with_finite_gradients(seed, size):
    mu0, mu1, payoff, mask = oracle.case(seed)
    inputs = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in (mu0, mu1, size * payoff)]
    plan = cw.CouplingLayer(Relation.from_mask(mask))(*inputs)
    assert plan.dtype == torch.float32 and plan.min() >= 0 and not plan[~mask].any()
    excess = (plan * inputs[2]).sum().item() - size * oracle.sharp(mu0, mu1, payoff, mask)[0]
    assert -1e-5 * size <= excess <= 0.005 + 1e-5 * size
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(plan.square().sum(), inputs))


def test_a_huge_cost_acts_like_a_forbidden_cell():
    payoff, step = torch.rand(3, 3, dtype=torch.float64), Relation.band(3, 1)
    plan = cw.CouplingLayer(Relation.full(3), 1.0)(MU0, MU1, payoff.where(step.mask, 1e12))
    torch.testing.assert_close(plan, cw.CouplingLayer(step, 1.0)(MU0, MU1, payoff))


@pytest.mark.parametrize(("smoothing", "budget"), [(1e-2, 0), (1.0, 0), (1.0, 0.02)])
def test_gradcheck(smoothing, budget):
    layer = cw.CouplingLayer(Relation.band(3, 1), smoothing, budget=budget)
    inputs = [(0.3 * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in [(2, 3), 3, (3, 3)]]
    assert torch.autograd.gradcheck(lambda a, b, h: layer(a.softmax(-1), b.softmax(-1), h), inputs)


def test_infeasible_items_raise_or_are_flagged(device):
    mu1 = torch.tensor([MU1, [0.0, 0, 1]], device=device, requires_grad=True)
    with pytest.raises(cw.InfeasibleError, match=r"In \[1\].* 0.55"):
        cw.CouplingLayer(Relation.band(3, 1))(MU0, mu1, "improvement")
    plans = cw.CouplingLayer(Relation.band(3, 1), on_infeasible="flag")(MU0, mu1, "improvement")
    assert plans.device.type == device.type and plans[1].isnan().all()
    torch.testing.assert_close(plans[0].sum(0), mu1[0])
    plans.square().nansum().backward()
    assert mu1.grad[0].any() and not mu1.grad[1].any()


def test_bounds_and_plans_work_inside_compiled_code():
    layer = cw.CouplingLayer(Relation.band(3, 1))

    def loss(payoff):
        return cw.sharp_bounds(MU0, MU1, 2 * payoff).lower + layer(MU0, MU1, payoff).square().sum()

    payoff = torch.rand(3, 3, requires_grad=True)
    found, expected = (torch.autograd.grad(f(payoff), payoff) for f in (torch.compile(loss, backend="eager"), loss))
    torch.testing.assert_close(found, expected)


def test_is_built_once_and_survives_what_modules_undergo():
    layer = cw.CouplingLayer(Relation.band(3, 1))
    with torch.inference_mode():
        plan, program = layer(MU0, MU1, "harm"), layer._program
    payoff = torch.zeros(3, 3, requires_grad=True)
    assert torch.autograd.grad(layer(MU0, MU1, payoff)[1, 1], payoff)[0][1, 1] < 0
    torch.testing.assert_close(layer.half()([MU0] * 3, MU1, "harm")[2], plan)
    assert layer._program is program and not layer.state_dict()
    torch.testing.assert_close(copy.deepcopy(layer)(MU0, MU1, "harm"), plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((None,), "Relation.full"), ((Relation.full(2), 0), "smoothing is 0"), ((Relation.full(600),), "limit")],
)
def test_bad_input(arguments, message):
    with pytest.raises(cw.InputError, match=message):
        cw.CouplingLayer(*arguments)
