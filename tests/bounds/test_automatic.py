"""`method="auto"`: exact levels by summing over every sample, and widths beside independent references."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import cwtorch as cw
from cwtorch.bounds import Constraint, Relation, payoffs
from cwtorch.bounds.limits import binomials, means
from tests.bounds import oracle
from tests.bounds.test_coverage import samples

NO = np.array(False)


def ends(found):
    return np.stack([found.lower.numpy(), found.upper.numpy()], -1)


def overlap_limits(hits0, units0, hits1, units1, tail):
    parts = np.broadcast_arrays(*(np.asarray(x, float) for x in (hits0, units0, hits1, units1)))
    return binomials.Overlaps(*parts, NO, NO).exact(tail, np.ones(parts[0].shape, bool))


@pytest.mark.parametrize(("units0", "units1", "tail"), [(1, 1, 0.025), (5, 9, 0.25), (50, 50, 0.004), (7, 150, 0.025)])
def test_the_two_sample_limit_is_exact_and_wastes_little(units0, units1, tail):
    hits0, hits1, shares = np.arange(units0 + 1), np.arange(units1 + 1), np.linspace(0, 1, 41)
    limits = overlap_limits(hits0[:, None], units0, hits1, units1, tail)
    laws0, laws1 = stats.binom.pmf(hits0, units0, shares[:, None]), stats.binom.pmf(hits1, units1, shares[:, None])
    wrong = [laws0[i] @ (limits > shares[i] + shares[j] - 1 + 1e-12) @ laws1[j] for i, j in np.ndindex(41, 41)]
    assert 0.75 * tail < max(wrong) <= tail


@pytest.mark.parametrize(("units", "ratio"), [(10**4, 1.04), (10**6, 1.04), (10**12, 1.65)])
def test_the_two_sample_limit_nears_the_normal_one(units, ratio):
    margin = 0.1 - overlap_limits([0.6 * units], units, [0.5 * units], units, 0.025)[0]
    assert 1 < margin / (1.96 * np.sqrt((0.24 + 0.25) / units)) < ratio


def test_the_bet_on_two_means_is_fair():
    values0, values1, pairs = np.array([-3.0, 0, 1]), np.array([0.0, 1, 10]), samples(9)
    counts0, counts1 = np.repeat(pairs, len(pairs), 0) * 1.0, np.tile(pairs, (len(pairs), 1)) * 1.0
    limits = np.empty(len(counts0))
    means._bet(0, len(limits), values0, counts0, values1, counts1, 0.5, limits)
    laws = samples(5) / 5
    chances = stats.multinomial.pmf(pairs, 9, laws[:, None])
    wrong = [
        chances[i] @ (limits > laws[i] @ values0 + laws[j] @ values1 + 1e-12).reshape(len(pairs), -1) @ chances[j]
        for i, j in np.ndindex(len(laws), len(laws))
    ]
    assert 0.05 < max(wrong) <= 0.5


QUERIES = ["improvement", "harm", "no-change", "mean-change", "necessity", "sufficiency", payoffs.transition(0, 1)]


@pytest.mark.parametrize("payoff", QUERIES, ids=[*QUERIES[:-1], "transition"])
@pytest.mark.parametrize(("relation", "budget"), [(None, 0), (Relation.monotone(3), 0), (Relation.band(3, 1), 0.05)])
def test_coverage_over_every_sample(payoff, relation, budget):
    first, second, rng = samples(7), samples(8), np.random.default_rng(0)
    found = ends(cw.confidence_bounds(first[:, None], second, payoff, relation, budget, alpha=0.5))
    plans = rng.gamma(0.5, size=(60, 3, 3)) * (relation or Relation.full(3)).mask.numpy()
    plans /= plans.sum((1, 2), keepdims=True)
    truths = ends(cw.sharp_bounds(plans.sum(2), plans.sum(1), payoff, relation, budget))
    for plan, (lower, upper) in zip(plans, truths, strict=True):
        covers = (found[..., 0] <= lower + 1e-9) & (found[..., 1] >= upper - 1e-9)
        assert (
            stats.multinomial.pmf(first, 7, plan.sum(1)) @ covers @ stats.multinomial.pmf(second, 8, plan.sum(0)) > 0.5
        )


@settings(max_examples=80)
@given(seed=st.integers(0, 2**32), budget=st.sampled_from([0, 0, 0.1, 1]))
def test_huge_samples_give_the_sharp_interval(seed, budget):
    """A limit that is not valid for its relation falls inside it, and one wrongly taken for sharp stays outside."""
    rng = np.random.default_rng(seed)
    shape = (k0 := int(rng.integers(1, 9)), k0 if seed % 4 else int(rng.integers(1, 9)))
    steps = np.arange(shape[1]) - np.arange(k0)[:, None]
    masks = [steps < 99, steps < 99, steps >= 0, steps <= 0, abs(steps) <= 1, (steps == 0) | (steps == 1)]
    mask = [*masks, (rng.random(shape) < 0.6) | (steps == 0)][rng.integers(7)]
    additive = rng.normal(size=(k0, 1)) + rng.normal(size=shape[1])
    tables = [steps > 0, steps < 0, steps == 0, steps > 1, steps, additive, rng.random(shape) < 0.5, rng.random(shape)]
    payoff = rng.choice([1, -3]) * tables[rng.integers(8)] + 2.0
    plan = np.ceil(1e9 * (1e-5 + rng.gamma(0.3, size=shape))) * mask  # the oracle cannot resolve less
    counts = plan.sum(1), (1 + seed // 4 % 2) * plan.sum(0)
    found = cw.confidence_bounds(*counts, payoff, Relation.from_mask(mask), budget)
    lower, upper = oracle.sharp(plan.sum(1) / plan.sum(), plan.sum(0) / plan.sum(), payoff, mask, budget)
    slack = 60 * np.ptp(payoff) / np.sqrt(plan.sum()) + 1e-8
    assert lower - slack <= found.lower <= lower + 1e-8 and upper - 1e-8 <= found.upper <= upper + slack


@pytest.mark.parametrize("payoff", ["improvement", "no-change", "mean-change", "necessity", [[0, 1], [1, 2]]], ids=str)
@pytest.mark.parametrize("plan", [[[0.5, 0], [0, 0.5]], [[0.4, 0.1], [0.1, 0.4]], [[0.4, 0.2], [0, 0.4]]], ids=str)
def test_coverage_when_both_samples_are_the_same_units(payoff, plan):
    plan = np.array(plan)
    units = np.random.default_rng(0).multinomial(200, plan.ravel(), 4000).reshape(-1, 2, 2)
    found = cw.confidence_bounds(units.sum(2), units.sum(1), payoff)
    truth = cw.sharp_bounds(plan.sum(1), plan.sum(0), payoff)
    assert ((found.lower <= truth.lower + 1e-9) & (found.upper >= truth.upper - 1e-9)).double().mean() >= 0.95


def test_an_established_benefit_is_kept():
    """52 of 307 against 27 of 295 had pancreatitis; Newcombe's lower limit for the difference is 0.024."""
    counts = [52, 255], [27, 268]
    assert cw.confidence_bounds(*counts, "improvement", method="clopper-pearson").lower == 0
    assert 0.02 < cw.confidence_bounds(*counts, "improvement").lower < 0.024
    assert cw.confidence_bounds(*counts, "sufficiency").lower > 0 < cw.confidence_bounds(*counts, "necessity").lower


@pytest.mark.parametrize("relation", [None, Relation.monotone(7)])
def test_power_with_seven_levels(relation):
    edges, rng = np.r_[-np.inf, np.linspace(-1.5, 1.5, 6), np.inf], np.random.default_rng(0)
    counts = [rng.multinomial(50, np.diff(stats.norm.cdf(edges - shift)), 1000) for shift in (0, 0.8)]
    assert (cw.confidence_bounds(*counts, "improvement", relation).lower > 0).double().mean() > 0.75


@pytest.mark.parametrize("states", [2, 5, 38, 300])
def test_a_mean_change_is_within_twice_welchs_width(states):
    rng, values = np.random.default_rng(0), np.linspace(290, 630, states)
    units = [abs(rng.normal(mean, 48, (n, 1)) - values).argmin(1) for mean, n in ((483, 2032), (491, 1762))]
    low, high = stats.ttest_ind(values[units[1]], values[units[0]], equal_var=False).confidence_interval()
    found = cw.confidence_bounds(*(np.bincount(u, minlength=states) for u in units), payoffs.change_in(values))
    assert found.lower < low and found.upper > high and found.upper - found.lower < 2 * (high - low)


@pytest.mark.parametrize("payoff", QUERIES, ids=[*QUERIES[:-1], "transition"])
def test_never_much_wider_than_the_papers_method(payoff):
    rng = np.random.default_rng(0)
    for states, units in ((2, 10), (3, 500), (7, 20), (7, 60)):
        law = np.array([np.ones(states), 0.1 ** np.arange(states), np.arange(states) == 0])
        counts = [rng.multinomial(units + more, law / law.sum(1, keepdims=True), (10, 3)) for more in (0, 1)]
        for relation in (None, Relation.monotone(states), Relation.band(states, 1)):
            auto, paper = (
                np.diff(ends(cw.confidence_bounds(*counts, payoff, relation, method=method))).mean(0)
                for method in ("auto", "clopper-pearson")
            )
            assert (auto <= 1.05 * paper).all()


def test_a_custom_payoff_on_many_states_gains_too():
    rng = np.random.default_rng(0)
    laws, payoff = rng.dirichlet(np.full(25, 5), 2), rng.random((25, 25))
    counts, sharp = rng.multinomial([10_000, 9_900], laws), np.diff(ends(cw.sharp_bounds(*laws, payoff)))
    auto, paper = (np.diff(ends(cw.confidence_bounds(*counts, payoff, method=m))) for m in ("auto", "clopper-pearson"))
    assert 0 < auto - sharp < (paper - sharp) / 2
    payoff[0, 0] = 1e18  # beside which the other payoffs are lost in the rounding of a bet
    assert cw.confidence_bounds(*counts, payoff).lower <= cw.sharp_bounds(*laws, payoff).lower


def test_a_result_depends_on_no_seed_batch_or_spelling():
    rng, relation = np.random.default_rng(0), Relation.monotone(8)
    counts0 = rng.multinomial([30, 900, 900, 900], np.full(8, 1 / 8))
    counts1, budgets = rng.multinomial(900, np.arange(1, 9) / 36), [0, 0, 0.1, 1]
    steps = np.arange(8) - np.arange(8)[:, None]
    tables = {"improvement": steps > 0, "no-change": steps == 0, "mean-change": steps}
    batch = cw.confidence_bounds(counts0, counts1, np.array([*tables.values()])[:, None], relation, budgets)
    for found, name in zip(ends(batch), tables, strict=True):
        for k, budget in enumerate(budgets):
            assert found[k] == pytest.approx(
                ends(cw.confidence_bounds(counts0[k], counts1, name, relation, budget, seed=k))
            )
    harm = cw.confidence_bounds(counts1, counts0, "harm", Relation.monotone(8, increasing=False), budgets)
    assert ends(harm) == pytest.approx(ends(batch)[0])


def test_limits_that_contradict_the_bands_give_way_to_them():
    """No unit can cross the empty middle, so the bands allow no change, yet the means differ by 3.6 standard errors."""
    asked = [15_220, 0, 0, 0, 14_780], [14_780, 0, 0, 0, 15_220], "mean-change", Relation.band(5, 1)
    found = cw.confidence_bounds(*asked)
    assert found.compatible and not found.vacuous and -0.002 < found.lower < 0 < found.upper < 0.002


def test_limits_that_cross_give_the_bands_and_not_the_whole_range():
    """The treated arm is lower, but not by enough to reject the relation."""
    asked = [14_770, 0, 0, 0, 15_230], [15_230, 0, 0, 0, 14_770], "improvement", Relation.monotone(5)
    found = cw.confidence_bounds(*asked)
    assert found.compatible and not found.vacuous
    assert ends(found) == pytest.approx(ends(cw.confidence_bounds(*asked, method="clopper-pearson")))


@pytest.mark.parametrize("alpha", [1e-30, 1e-140, 1e-200])
def test_a_tiny_alpha_only_widens(alpha):
    asked = [299, 1], [0, 300], "mean-change"
    found, usual = cw.confidence_bounds(*asked, alpha=alpha), cw.confidence_bounds(*asked)
    assert -1 <= found.lower < usual.lower and usual.upper <= found.upper <= 1


def test_constraints_still_narrow():
    counts = [550, 350, 100], [200, 500, 300]
    held = cw.confidence_bounds(*counts, "improvement", constraints=[Constraint("mean-change", upper=0.5)])
    few_harmed = cw.confidence_bounds(*counts, "improvement", constraints=[Constraint("harm", upper=0.02)])
    assert held.compatible and few_harmed.upper < cw.confidence_bounds(*counts, "improvement").upper - 0.03


def test_necessity_and_sufficiency_are_those_of_tian_and_pearl():
    p0, p1 = 0.3, 0.8  # the chances of the event without and with the cause
    laws = [1 - p0, p0], [1 - p1, p1]
    assert ends(cw.sharp_bounds(*laws, "necessity")) == pytest.approx([1 - p0 / p1, (1 - p0) / p1])
    assert ends(cw.sharp_bounds(*laws, "sufficiency")) == pytest.approx([(p1 - p0) / (1 - p0), 1])
    assert ends(cw.sharp_bounds(*laws, "necessity", Relation.monotone(2))) == pytest.approx([1 - p0 / p1] * 2)


@pytest.mark.parametrize("states", [None, [2]])
def test_necessity_is_harm_with_the_regimes_exchanged(states):
    counts, relation = np.array([[55, 35, 10], [20, 50, 30]]), Relation.band(3, 1)
    for bound, (first, second) in ((cw.sharp_bounds, counts / 100), (cw.confidence_bounds, counts)):
        found = bound(first, second, "necessity", relation, given=states)
        assert ends(found) == pytest.approx(ends(bound(second, first, "harm", relation, given=states or [1, 2])))
    check = cw.check_editor([0, 0, 1, 2, 0], [0, 2, 2, 2, 1], "necessity", found)
    assert check.value == pytest.approx(2 / 3 if states else 3 / 4)
