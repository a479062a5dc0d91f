import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, multinomial

import cwtorch as cw
from cwtorch.bounds import Constraint, Relation, calibrate_budget, compatibility
from cwtorch.bounds.limits import dual
from cwtorch.bounds.query import BoundsQuery
from tests.bounds import oracle
from tests.bounds.oracle import MU0, MU1

COUNTS = [550, 350, 100], [200, 500, 300]
STEP = Relation.band(3, 1)


def test_known_value(device):
    found = cw.confidence_bounds(*torch.tensor(COUNTS, device=device), "improvement", STEP, method="clopper-pearson")
    assert [found.lower.item(), found.upper.item()] == pytest.approx([0.40727678, 0.75578471], abs=1e-8)
    assert found.compatible and not found.vacuous and found.level == 0.95
    assert found.lower.device.type == device.type


@pytest.mark.parametrize("solver", ["simplex", "pot", "highs"])
@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), budget=st.sampled_from([0, 0.1]), conditional=st.booleans())
def test_equals_the_dense_program_over_the_region(solver, seed, budget, conditional):
    mu0, mu1, payoff, mask = oracle.case(seed, feasible=seed % 3 > 0, states=5)
    rng = np.random.default_rng(seed)
    counts = [rng.multinomial(rng.choice([1, 30, 3000]), law / law.sum()) for law in (mu0, mu1)]
    method = rng.choice(["clopper-pearson", "hoeffding"])
    low, high = oracle.clopper_pearson(*counts, 0.1)
    if method == "hoeffding":
        radii = [np.sqrt(np.log(2 * len(low) / 0.1) / (2 * c.sum())) for c in counts]
        low, high = (np.concatenate([c / c.sum() + s * r for c, r in zip(counts, radii, strict=True)]) for s in (-1, 1))
    states = (rng.random(len(mu0)) < 0.5) | (mu0 == mu0.max()) if conditional else np.ones(len(mu0), bool)
    found = cw.confidence_bounds(
        *counts,
        payoff,
        Relation.from_mask(mask),
        budget,
        0.1,
        method,
        solver=solver,
        given=states if conditional else None,
    )
    share = oracle.interval(low, high, states[:, None] + 0.0 * payoff, mask, budget)
    vacuous = share is None or share[0] < 1e-9
    assert (found.compatible, found.vacuous) == (share is not None, vacuous)
    expected = (
        [payoff[states].min(), payoff[states].max()]
        if vacuous
        else oracle.interval(low, high, payoff, mask, budget, states)
    )
    assert [found.lower.item(), found.upper.item()] == pytest.approx(expected, abs=1e-7)


def test_constraints_narrow_the_interval():
    harm, gain = np.tril(np.ones((3, 3)), -1), np.triu(np.ones((3, 3)), 1)
    box = oracle.clopper_pearson(*COUNTS, 0.05)
    expected = oracle.interval(*box, gain, np.ones((3, 3)), rows=[harm.ravel()], limits=[0.02])
    found = cw.confidence_bounds(*COUNTS, gain, method="clopper-pearson", constraints=[Constraint(harm, upper=0.02)])
    assert [found.lower.item(), found.upper.item()] == pytest.approx(expected)
    assert found.upper < cw.confidence_bounds(*COUNTS, gain).upper - 0.05


@pytest.mark.parametrize("method", ["auto", "clopper-pearson", "hoeffding", "dual"])
def test_a_rejected_relation_gives_the_whole_range_and_spares_the_batch(method):
    batch = cw.confidence_bounds(COUNTS[0], COUNTS, "improvement", Relation.band(3, 0), method=method)
    assert batch.compatible.tolist() == [True, False]
    assert (batch.lower.tolist(), batch.upper.tolist()) == ([0, 0], [0, 1])


def test_the_whole_range_of_a_large_table():
    first, last = np.eye(1, 3000)[0] * 9000, np.eye(1, 3000, 2999)[0] * 9000
    found = cw.confidence_bounds(first, last, "mean-change", Relation.band(3000, 1))
    assert (found.lower.item(), found.upper.item(), found.compatible.item()) == (-2999, 2999, False)


def test_compatibility_turns_at_the_least_budget_of_the_region():
    least = compatibility(*COUNTS, Relation.band(3, 0)).deficiency.item()
    box = oracle.clopper_pearson(*COUNTS, 0.05)
    assert least == pytest.approx(oracle.interval(*box, 1 - np.eye(3), np.ones((3, 3)))[0])
    passed = compatibility(*COUNTS, Relation.band(3, 0), [least - 1e-6, least]).compatible
    assert passed.tolist() == [False, True]


@pytest.mark.parametrize(
    ("mu0", "mu1", "relation", "budget", "units"),
    [
        (MU0, MU1, STEP, 0, 2000),
        (MU0, MU1, STEP, 0.05, 2000),
        (MU0, MU0, Relation.monotone(3), 0, 300),  # on the edge of feasibility
        ([0.99, 0.01], [0.01, 0.98, 0.01], None, 0, 3),
    ],
)
def test_dual_covers(mu0, mu1, relation, budget, units):
    """At α = 0.5 a margin that is too small shows within a few samples."""
    rng, truth = np.random.default_rng(0), cw.sharp_bounds(mu0, mu1, "improvement", relation, budget)
    counts = [rng.multinomial(units, law, 40) for law in (mu0, mu1)]
    found = cw.confidence_bounds(*counts, "improvement", relation, budget, 0.5, "dual")
    assert (found.lower > truth.lower + 1e-12).sum() <= 10 and (found.upper < truth.upper - 1e-12).sum() <= 10
    assert (found.upper - found.lower).mean() < truth.upper - truth.lower + 4 / units**0.5


@pytest.mark.parametrize("law", [(0.5, 0.3, 0.2), (0.1, 0.8, 0.1)])
def test_the_bet_behind_dual_is_fair(law):
    """Summed over every possible sample, the bound is wrong with probability at most δ, yet not never."""
    query = BoundsQuery({"counts0": (3,), "counts1": (1,)}, "harm", None, 0, torch.device("cpu"))
    samples = np.array([(a, b, 30 - a - b) for a in range(31) for b in range(31 - a)])
    rest = np.c_[samples, np.full(len(samples), 30.0)]
    pilot, potentials = (np.broadcast_to(row, rest.shape) for row in ([5.0, 3, 2, 10], [-1, 0.5, 2, 0]))
    for delta in (0.01, 0.2, 0.5):
        wrong = dual.mean_bound(query, potentials, pilot, rest, delta) > potentials[0, :3] @ law
        assert (chance := multinomial.pmf(samples, 30, law) @ wrong) <= delta
    assert chance > 0.02


def test_dual_is_repeatable_and_far_narrower_with_many_states():
    rng = np.random.default_rng(0)
    laws = binom.pmf(np.arange(20), 19, [[0.4], [0.55]])
    counts, sharp = rng.multinomial(10_000, laws), cw.sharp_bounds(*laws, "improvement")
    bands, dual = (cw.confidence_bounds(*counts, "improvement", method=m) for m in ("clopper-pearson", "dual"))
    excess = [(found.upper - found.lower) - (sharp.upper - sharp.lower) for found in (bands, dual)]
    assert 0 < excess[1] < excess[0] / 2
    assert cw.confidence_bounds(counts, counts[1], "improvement", method="dual").lower[0] == dual.lower
    assert cw.confidence_bounds(*counts, "improvement", method="dual", seed=1).lower != dual.lower
    scaled = cw.confidence_bounds(*counts, lambda y0, y1: 1e9 * (y1 > y0).double() - 7, method="dual")
    assert scaled.upper.item() == pytest.approx(1e9 * dual.upper.item() - 7)


def test_calibrated_budgets():
    violated, strata = [True] * 3 + [False] * 97, ["a"] * 40 + ["b"] * 60
    pooled = calibrate_budget(torch.tensor(violated), beta=0.02)
    assert binom.cdf(3, 100, pooled.mass) == pytest.approx(0.02)
    assert (pooled.rate, pooled.pairs) == (0.03, 100)
    limit_a, limit_b = calibrate_budget(violated[:40], 0.01).mass, 1 - 0.01 ** (1 / 60)
    assert calibrate_budget(violated, 0.02, strata=strata).mass == pytest.approx(0.4 * limit_a + 0.6 * limit_b)
    unseen = calibrate_budget(violated, 0.03, strata=strata, weights={"b": 0.7, "a": 0.2, "c": 0.1})
    assert unseen.mass == pytest.approx(0.2 * limit_a + 0.7 * limit_b + 0.1)
    found = cw.confidence_bounds(*COUNTS, "improvement", STEP, pooled)
    assert found.level == pytest.approx(0.93)
    assert found.lower == cw.confidence_bounds(*COUNTS, "improvement", STEP, pooled.mass).lower


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cw.confidence_bounds(MU0, COUNTS[1], "harm"), r"counts0\[0\] is 0.55"),
        (lambda: cw.confidence_bounds([3, -1], [1, 1], "harm"), r"counts0\[1\] is -1"),
        (lambda: cw.confidence_bounds([1, 1], [0, 0], "harm"), "sum of counts1 is 0"),
        (lambda: cw.confidence_bounds(*COUNTS, "harm", alpha=0), "alpha is 0"),
        (lambda: cw.confidence_bounds(*COUNTS, "harm", alpha=95), "alpha is 95"),
        (lambda: cw.confidence_bounds(*COUNTS, "harm", STEP.outer(0.96)), "no confidence"),
        (lambda: cw.confidence_bounds(*COUNTS, "harm", method="wald"), "'hoeffding'"),
        (lambda: cw.confidence_bounds(*COUNTS, "harm", method="dual", given=[0]), "takes no given"),
        (lambda: cw.confidence_bounds([10**9, 1], [1, 1], "harm", method="dual"), "takes 999,999,999"),
        (lambda: calibrate_budget([0.2]), "booleans"),
        (lambda: calibrate_budget([True], strata=[1, 2]), "not 1 labels"),
        (lambda: calibrate_budget([True], strata=[1], weights={2: 1}), "lacks the stratum 1"),
        (lambda: calibrate_budget([True], strata=[1], weights={1: 0.5}), "sum of weights"),
        (lambda: Constraint("harm", 2, 1), "runs from 2 to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(cw.InputError, match=message):
        call()
