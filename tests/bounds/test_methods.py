"""The methods that take over from the plain simplex: each must run where it should, and agree with POT or SciPy."""

from contextlib import nullcontext

import highspy
import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

import cwtorch as cw
from cwtorch.bounds import Constraint, Relation
from cwtorch.bounds.solvers import highs, transport
from tests.bounds import oracle
from tests.bounds.test_sharp import ends


@pytest.fixture
def solved_by(monkeypatch):
    """Each kernel that ran on the ends, and how many were still unsolved after it."""
    calls, run_ranges = [], transport.run_ranges

    def watched(method, count, work, *arguments):
        run_ranges(method, count, work, *arguments)
        if method is not transport.max_flows:
            calls.append((method.__name__, int(arguments[2].sum())))

    monkeypatch.setattr(transport, "run_ranges", watched)
    return calls


def marginals(relation, plan):
    return [np.bincount(index, plan / plan.sum(), relation.shape[0]) for index in relation.cells]


def scattered(seed, states=150):
    """Some states are empty, and some have no cell at all."""
    rng = np.random.default_rng(seed)
    relation = Relation.from_edges(*rng.integers(states, size=(2, states * rng.choice([4, 8, 40]))), states)
    return marginals(relation, rng.random(len(relation)) * (rng.random(len(relation)) < 0.5)), relation


@pytest.mark.parametrize("values", [(0, 1), (-1e-9, 3e-9), (0.3, np.pi, -2)])
@pytest.mark.parametrize("seed", range(4))
def test_few_payoff_values_on_a_scattered_relation_need_no_pivots(solved_by, seed, values):
    laws, relation = scattered(seed)
    payoff = np.random.default_rng(seed).choice(values, relation.shape)
    found = cw.sharp_bounds(*laws, payoff, relation)
    assert solved_by[0] == ("primal_dual_ends", 0)
    assert ends(found) == pytest.approx(ends(cw.sharp_bounds(*laws, payoff, relation, solver="pot")), rel=1e-9, abs=0)


def test_the_simplex_finishes_what_the_primal_dual_method_leaves(solved_by, monkeypatch):
    laws, relation = scattered(0)
    expected = ends(cw.sharp_bounds(*laws, "improvement", relation, solver="pot"))
    monkeypatch.setattr(transport, "_PRIMAL_DUAL_PHASES", 1)
    assert ends(cw.sharp_bounds(*laws, "improvement", relation)) == pytest.approx(expected, abs=1e-12)
    assert solved_by == [("primal_dual_ends", 2), ("simplex_ends", 0)]


@pytest.mark.parametrize("kind", ["scattered", "shuffled triangle"])
@pytest.mark.parametrize("seed", range(3))
def test_a_deficiency_that_needs_long_searches_equals_scipys(kind, seed):
    rng, states, units = np.random.default_rng(seed), 3000 if kind == "scattered" else 300, 10**6
    rows, cols = rng.integers(states, size=(2, 8 * states)) if kind == "scattered" else np.triu_indices(states)
    relation = Relation.from_edges(rng.permutation(states)[rows], rng.permutation(states)[cols], states)
    supply, demand = rng.multinomial(units, np.full(states, 1 / states), 2)
    each, source, sink = np.arange(states), 2 * states, 2 * states + 1
    tails = np.r_[0 * each + source, relation.rows, states + each]
    heads = np.r_[each, states + relation.cols, 0 * each + sink]
    capacities = np.r_[supply, np.full(len(relation), units), demand].astype(np.int32)
    graph = csr_array((capacities, (tails.astype(np.int32), heads.astype(np.int32))), shape=(sink + 1, sink + 1))
    found = cw.hall_deficiency(supply / units, demand / units, relation).mass.item()
    assert found == pytest.approx(1 - maximum_flow(graph, source, sink).flow_value / units, abs=1e-12)


def bell_on_a_band(states, hole=False):
    relation = Relation.band(states, 5)
    rows, cols = relation.cells
    plan = np.exp(-0.5 * ((rows / states - 0.5) / 0.2) ** 2) * (1 + (cols > rows) / 4)
    return marginals(relation, plan * ~(hole & (abs(rows - states // 20) < 20))), relation


@pytest.mark.parametrize("hole", [False, True])
def test_smooth_laws_get_an_interior_start(solved_by, hole):
    laws, relation = bell_on_a_band(1500, hole)
    found = cw.sharp_bounds(*laws, "improvement", relation)
    assert [name for name, _ in solved_by] == ["simplex_ends", "move_towards_optimum", "simplex_ends"]
    assert ends(found) == pytest.approx(ends(cw.sharp_bounds(*laws, "improvement", relation, solver="pot")), abs=1e-11)


def test_an_interior_start_leaves_no_long_join(monkeypatch):
    """The second simplex is held to the patience that the first ran out of."""
    patiences, run_ranges = [], transport.run_ranges

    def impatient(method, count, work, *arguments):
        if method is transport.simplex_ends:
            patiences.append(arguments[6])
            arguments = *arguments[:6], patiences[0], *arguments[7:]
        run_ranges(method, count, work, *arguments)

    monkeypatch.setattr(transport, "run_ranges", impatient)
    laws, relation = bell_on_a_band(20_000)
    assert cw.sharp_bounds(*laws, "improvement", relation).feasible
    assert patiences[0] > patiences[1] == 0


@pytest.mark.parametrize("limit", [0.2, -0.1])
def test_highs_resumes_and_generates_columns(monkeypatch, limit):
    monkeypatch.setattr(highs, "_PIVOTS_PER_RUN", 20)
    rng, states = np.random.default_rng(0), 50
    laws, payoff = rng.dirichlet(np.ones(states), 2), rng.normal(size=(states, states))
    weights, everything = np.tril(np.ones((states, states)), -1) - 0.3, np.ones((states, states), bool)
    found = cw.sharp_bounds(*laws, payoff, constraints=[Constraint(weights, upper=limit)])
    assert ends(found) == pytest.approx(oracle.sharp(*laws, payoff, everything, 0, None, [weights.ravel()], [limit]))
    with pytest.raises(cw.InfeasibleError, match="constraints"):
        cw.sharp_bounds(*laws, payoff, constraints=[Constraint(weights, upper=-0.31)])


@pytest.mark.parametrize("failures", [2, 100])
def test_highs_starts_afresh_after_a_numerical_failure_but_not_for_ever(monkeypatch, failures):
    statuses, honest = [highspy.HighsModelStatus.kSolveError] * failures, highspy.Highs.getModelStatus
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda model: statuses.pop() if statuses else honest(model))
    with pytest.raises(cw.SolverError, match="Solve error") if failures > highs._RESTARTS else nullcontext():
        assert ends(cw.sharp_bounds(oracle.MU0, oracle.MU1, "improvement", solver="highs")) == pytest.approx(
            [0.35, 0.8]
        )
