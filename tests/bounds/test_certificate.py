"""A wrong or unfinished answer is an error, whichever solver gave it."""

import numpy as np
import pytest
import torch

import cwtorch as cw
from cwtorch.bounds import Constraint, Relation, SolverError, layer
from cwtorch.bounds.solvers import budget, highs, transport
from cwtorch_kernels.jit import kernel
from tests.bounds.oracle import MU0, MU1


@pytest.mark.parametrize("solver", ["simplex", "pot", "highs"])
@pytest.mark.parametrize("budget", [0, 0.01])
def test_an_iteration_limit_is_an_error(solver, budget):
    law, payoff = np.full(30, 1 / 30), torch.rand(30, 30)
    with pytest.raises(SolverError):
        cw.sharp_bounds(law, law, payoff, Relation.band(30, 5), budget, solver=solver, max_iterations=3)


def lose_mass(answer):
    answer.flows[:] *= 1 - 1e-7


def swap_plans(answer):
    answer.flows[:] = answer.flows[:, ::-1].copy()


def swap_plans_and_claim_their_values(answer):
    swap_plans(answer)
    answer.potentials[:] = -answer.potentials[:, ::-1]
    answer.prices[:] = 0


def spoil_a_potential(answer):
    answer.potentials[0, 0, 0] = np.nan


def spoil_a_flow(answer):
    answer.flows[0, 0, 0] = np.nan


@pytest.mark.parametrize(
    "fault", [lose_mass, swap_plans, swap_plans_and_claim_their_values, spoil_a_potential, spoil_a_flow]
)
@pytest.mark.parametrize(
    ("owner", "options"),
    [(transport.Transport, {}), (budget, {"budget": 0.05}), (highs, {"budget": 0.05, "solver": "highs"})],
)
@pytest.mark.parametrize("sampled", [False, True])
def test_a_lying_solver_is_caught(monkeypatch, fault, owner, options, sampled):
    honest = owner.solve

    def lying(*arguments):
        answer = honest(*arguments)
        fault(answer)
        return answer

    monkeypatch.setattr(owner, "solve", lying)
    bound, laws = (
        (cw.confidence_bounds, ([550, 350, 100], [200, 500, 300])) if sampled else (cw.sharp_bounds, (MU0, MU1))
    )
    with pytest.raises(SolverError, match="not proved"):
        bound(*laws, "improvement", Relation.band(3, 1), **options)


def test_an_ignored_constraint_is_caught(monkeypatch):
    honest = highs.solve
    monkeypatch.setattr(highs, "solve", lambda p, *rest: honest(p._replace(limits=p.limits + 0.01), *rest))
    with pytest.raises(SolverError, match=r"misplaces 0\.01"):
        cw.sharp_bounds(MU0, MU1, "improvement", constraints=[Constraint("harm", upper=0.1)])


def test_a_flow_that_is_not_maximal_is_caught(monkeypatch):
    def idle(start, stop, net, masses, unit, flows, stuck):
        stuck[:] = False

    monkeypatch.setattr(transport, "max_flows", kernel(idle))
    with pytest.raises(SolverError, match="minimum cut"):
        cw.hall_deficiency(MU0, MU1, Relation.band(3, 1))


def test_a_rough_layer_plan_is_caught(monkeypatch):
    monkeypatch.setattr(layer, "_SETTINGS", dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-2))
    with pytest.raises(SolverError, match="not proved"):
        cw.CouplingLayer(Relation.band(3, 1))(MU0, MU1, "improvement")
