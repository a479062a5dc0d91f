"""Bounds on a device without float64, and without the optional solvers."""

import sys

import pytest
import torch

import cwtorch as cw
from cwtorch.bounds import Constraint, budget_curve, calibrate_budget, compatibility, payoffs
from tests.bounds.oracle import MU0, MU1
from tests.no_float64 import MPS, NoFloat64

STEP = cw.Relation.band(3, 1)
CALLS = {
    "sharp": lambda t: cw.sharp_bounds(t(MU0), t(MU1), "improvement", STEP, t([0, 0.05])).lower,
    "plans": lambda t: cw.sharp_bounds(t(MU0), t(MU1), t([[0.0, 1, 5], [2, 0, 1], [7, 3, 0]])).plans.upper,
    "function": lambda t: cw.sharp_bounds(t(MU0), MU1, lambda y0, y1: t([1.0, 2, 4])[y1] * y0, given=t([1])).upper,
    "change_in": lambda t: cw.sharp_bounds(t(MU0), t(MU1), payoffs.change_in(t([0.0, 1, 5])), given=0).lower,
    "constraint": lambda t: cw.sharp_bounds(t(MU0), MU1, "harm", constraints=[Constraint("harm", upper=0.1)]).upper,
    "joint": lambda t: cw.joint_bounds([t(MU0), t(MU1), t(MU1)], lambda y0, y1, y2: y0 < y2, STEP, given=0).upper,
    "hall": lambda t: cw.hall_deficiency(t(MU0), t(MU1), cw.Relation.band(3, 0)).mass,
    "curve": lambda t: budget_curve(t(MU0), t(MU1), "improvement", cw.Relation.band(3, 0)).upper,
    "confidence": lambda t: cw.confidence_bounds(t([55, 35, 10]), t([20, 50, 30]), "improvement", STEP).lower,
    "missing": lambda t: cw.bounds.bounds_with_missing(t([5, 3]), t([2, 6]), t([1, 2]), "necessity").lower,
    "covariates": lambda t: (
        cw.covariate_bounds(
            t([0, 1] * 30), t([0, 1, 1] * 20), t([[0.0], [1], [2], [4]] * 15), "improvement", propensity=0.5
        ).upper
    ),
    "compatibility": lambda t: compatibility(t([550, 350, 100]), t([200, 500, 300]), cw.Relation.band(3, 0)).deficiency,
    "layer": lambda t: cw.CouplingLayer(STEP)(t(MU0), t(MU1), torch.eye(3, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_device_without_float64_gets_the_cpus_result_in_float32(name):
    expected = CALLS[name](torch.tensor)
    with NoFloat64():
        found = CALLS[name](lambda values: torch.tensor(values).to(MPS))
        assert found.device == MPS and found.dtype == torch.float32
        found = found.cpu()
    torch.testing.assert_close(found, expected.float())


def test_gradients_and_an_editors_check_reach_such_a_device():
    def run(device):
        logits = torch.tensor(MU0).log().requires_grad_()
        bounds = cw.sharp_bounds(logits.to(device).softmax(-1), MU1, "improvement", STEP)
        pairs = torch.tensor([[0, 0], [0, 1], [1, 1], [1, 2], [2, 2]]).repeat_interleave(
            torch.tensor([4, 7, 3, 4, 2]), 0
        )
        sources, outputs = pairs.to(device).T
        check = cw.check_editor(sources, outputs, "improvement", bounds)
        budget = calibrate_budget(sources < outputs, strata=sources)
        return torch.autograd.grad(bounds.lower.cpu(), logits)[0].tolist(), check.value, budget, check.inside

    with NoFloat64():
        found = run(MPS)
    assert found[:3] == run("cpu")[:3]
    assert found[1] == 0.55 and found[3]  # on the lower end, which float32 rounds


def test_a_float32_softmax_is_accepted_even_once_widened():
    laws = torch.randn(2, 200, 50).softmax(-1)
    assert cw.sharp_bounds(*laws.double(), "harm").feasible.all()


def test_only_the_option_that_needs_a_missing_solver_fails(monkeypatch):
    for name in ("ot", "cvxpy", "cvxpylayers", "moreau"):
        monkeypatch.setitem(sys.modules, name, None)
    assert cw.sharp_bounds(MU0, MU1, "improvement", STEP, solver="highs").upper.item() == pytest.approx(0.7)
    with pytest.raises(ImportError, match="`pot` extra"):
        cw.sharp_bounds(MU0, MU1, "harm", solver="pot")
    with pytest.raises(ImportError, match="CouplingLayer needs cvxpylayers"):
        cw.CouplingLayer(STEP)
