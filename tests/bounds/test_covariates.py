"""`covariate_bounds`: its values against known bounds, its guarantees, and input as users have it."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm

import cwtorch as cw
from benchmarks.covariate_designs import Design, confounded, curved, useless
from benchmarks.covariate_trials import trial
from cwtorch.bounds.covariates import study as studies
from cwtorch.bounds.covariates.models import Learner
from cwtorch.bounds.covariates.sample import read_sample
from experiments.covariate_coverage import Nonsense, simulate
from tests.no_float64 import MPS, NoFloat64


def draw(**design):
    return Design(**design).draw(np.random.default_rng(0))


def ends(study, **changes):
    found = cw.covariate_bounds(**study | changes)
    return found.lower.item(), found.upper.item()


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"signal": curved},
        {"propensity": confounded, "known": False, "payoff": "mean-change"},
        {"oversampled": True, "given": 2},
        {"relation": cw.Relation.band(4, 1), "effect": 0.5, "payoff": "no-change"},
        {"relation": cw.Relation.monotone(4), "budget": 0.03},
    ],
    ids=["linear", "curved", "confounded", "weighted and conditional", "relation", "budget"],
)
def test_a_large_study_finds_the_sharp_bounds(design):
    design = Design(units=11_000, columns=3, **design)
    found = cw.covariate_bounds(**design.draw(np.random.default_rng(0)), alpha=0.001)
    lower, upper = design.truth
    assert lower - 0.09 < found.lower < lower and upper < found.upper < upper + 0.09
    assert found.estimate == pytest.approx(design.truth, abs=0.035)
    assert found.asymptotic and found.compatible and not found.vacuous and found.level == 0.999


@pytest.mark.parametrize(
    "design",
    [
        Design(units=200, options={"model": Nonsense()}),
        Design(units=300, cluster_size=25, payoff="mean-change", options={"covariates": None}, signal=useless),
        Design(units=100, signal=useless, effect=0.3, cuts=(0.99,), options={"covariates": None}),
    ],
    ids=["wrong model", "clusters", "rare events"],
)
def test_it_covers(design):
    found, (lower, upper) = simulate(design, 60), design.truth
    assert np.mean((found[:, 0] <= lower) & (found[:, 1] >= upper)) >= 0.9


def test_without_covariates_a_mean_change_has_welchs_interval():
    study = draw(units=4000, payoff="mean-change")
    control, treated = (study["outcome"][study["treatment"] == arm] for arm in (0, 1))
    error = math.sqrt(control.var() / len(control) + treated.var() / len(treated))
    expected = norm.interval(0.95, treated.mean() - control.mean(), error)
    assert ends(study, covariates=None, propensity=None) == pytest.approx(expected, abs=0.002)


def test_copies_of_a_unit_in_its_cluster_add_nothing():
    study = draw(payoff="mean-change") | {"covariates": None}
    copies = study | {name: study[name].repeat(10) for name in ("treatment", "outcome")}
    names = [f"school {unit}" for unit in np.arange(600).repeat(10)]
    assert ends(copies, clusters=names) == pytest.approx(ends(study), abs=0.005)
    assert np.ptp(ends(copies)) < 0.4 * np.ptp(ends(study))


def test_weights_count_by_ratio_and_zero_drops_a_row():
    study = draw(units=200, oversampled=True)
    assert ends(study, weights=1e6 * study["weights"]) == pytest.approx(ends(study))
    padded = {name: np.concatenate([study[name]] * 2) for name in ("treatment", "outcome", "covariates")}
    assert ends(study | padded, weights=np.r_[study["weights"], np.zeros(200)]) == pytest.approx(ends(study))


def test_an_outcome_that_never_occurred_may_still_occur():
    lower, upper = ends({"treatment": [0, 1] * 50, "outcome": [0] * 100, "covariates": None, "payoff": "improvement"})
    assert lower == 0 and upper >= 1 - 0.025 ** (1 / 50) - 0.005  # Clopper and Pearson's limit


@pytest.mark.parametrize(("share", "least", "most"), [(0.5, 1.1, 2), (0.2, 1, 1.001)])
def test_only_potentials_that_hang_on_the_folds_add_to_the_error(monkeypatch, share, least, most):
    # The upper end is the lesser of P(Y0 = 0) and P(Y1 = 1). With no effect, they tie if the share is a half.
    study = draw(units=2000, signal=useless, effect=0, cuts=(share,)) | {"covariates": None}
    error = cw.covariate_bounds(**study).standard_error.upper
    monkeypatch.setattr(studies.limits, "instability", lambda *_: 0)
    assert least <= error / cw.covariate_bounds(**study).standard_error.upper <= most


def test_a_relation_that_fails_only_within_groups_is_rejected():
    rng = np.random.default_rng(0)
    group, treated = rng.integers(2, size=(2, 600))
    outcome = rng.random(600) < np.where(group == treated, 0.8, 0.2)  # one group gains what the other loses
    study = {"treatment": treated, "outcome": outcome, "payoff": "harm", "relation": cw.Relation.monotone(2)}
    assert cw.covariate_bounds(**study, covariates=None).compatible
    found = cw.covariate_bounds(**study, covariates=group)
    assert not found.compatible and found.vacuous and (found.lower, found.upper) == (0, 1)
    assert 0.15 < found.deficiency < 0.3
    assert cw.covariate_bounds(**study, covariates=group, budget=0.35).compatible


def test_poor_overlap_is_reported_and_nothing_is_extrapolated():
    rng = np.random.default_rng(0)
    never = np.arange(1000) < 400  # nobody in this group is treated, so it may gain or not
    treated = ~never & (rng.random(1000) < 0.5)
    with pytest.warns(cw.bounds.OverlapWarning, match="40% of the units") as caught:
        found = cw.covariate_bounds(treated, treated, never, "improvement")
    assert found.overlap.poor and "Overlap is poor" in found.caveat and caught[0].filename == __file__
    assert 0.5 < found.lower < 0.62 and found.upper == 1
    assert not cw.covariate_bounds(**draw(units=100)).overlap.poor


class TestFiniteSample:
    def test_it_is_wider_and_still_gains_from_covariates(self):
        design = Design(units=3000, options={"finite_sample": True})
        study = design.draw(np.random.default_rng(0))
        found = cw.covariate_bounds(**study)
        assert not found.asymptotic and found.lower < design.truth[0] and found.upper > design.truth[1]
        assert np.ptp(ends(study, finite_sample=False)) < found.upper - found.lower
        assert found.upper - found.lower < 0.6 * np.ptp(ends(study, covariates=None))

    def test_a_budget_is_paid_for(self):
        design = Design(units=3000, relation=cw.Relation.monotone(4), options={"finite_sample": True})
        study = design.draw(np.random.default_rng(0))
        hard, soft, free = (ends(study, budget=budget, payoff="harm")[1] for budget in (0, 0.03, 1))
        assert hard == 0 and 0.03 <= soft < 0.07 and free > 0.1

    def test_a_score_depends_on_no_later_unit_and_stays_above_the_floor(self, monkeypatch):
        """These are the two premises of the proof."""
        seen = []

        def record(sample, scores, floor, tail):
            seen.append((sample, scores, floor))
            return studies.Limit(0, 0, 0)

        monkeypatch.setattr(studies.limits, "finite_sample_limit", record)
        rng = np.random.default_rng(0)
        design = {"clusters": rng.integers(60, size=150), "weights": rng.uniform(0.2, 3, 150)}

        def units():
            x = pd.DataFrame({"x": np.where(rng.random(150) < 0.1, np.nan, rng.normal(size=150))})
            x["text"], x["chance"] = rng.choice(list("abc"), 150), expit(2 * rng.normal(size=150))
            return x.assign(treatment=rng.random(150) < x["chance"], outcome=rng.integers(3, size=150))

        def run(rows):
            columns = {"covariates": rows[["x", "text"]], "propensity": rows["chance"], **design}
            sample = read_sample((3, 3), treatment=rows["treatment"], outcome=rows["outcome"], **columns)
            study = studies.Sequential(sample, 3, Learner("model", None, True), np.random.default_rng(1))
            study.lower_limit(np.tri(3), np.tri(3, k=1, dtype=bool), 0, 0.025)
            return study.splits

        rows = units()
        earlier, block = run(rows)[-2]
        kept = np.r_[earlier, block[design["clusters"][block] == design["clusters"][block[0]]]]
        changed = units()
        changed.iloc[kept] = rows.iloc[kept]
        run(changed)
        (sample, first, floor), (_, second, same_floor) = seen
        np.testing.assert_allclose(first[kept], second[kept], atol=1e-7)
        assert floor == same_floor and abs(first - second).max() > 0.1
        assert (sample.totals(first) / sample.totals(1).mean() >= floor).all()


class TestClassifiers:
    def test_the_users_is_used_and_never_changed(self):
        ensemble = pytest.importorskip("sklearn.ensemble")
        study, model = draw(units=11_000, columns=1), ensemble.ExtraTreesClassifier(2, max_depth=5)
        before = copy.deepcopy(vars(model))
        found = ends(study, model=model)
        assert vars(model).keys() == before.keys() and model.random_state is None
        assert found == ends(study, model=model)
        assert np.ptp(found) < 0.4 < np.ptp(ends(study, model=Nonsense()))

    def test_it_never_predicts_a_cluster_that_it_saw(self):
        calls = []

        class Spy:
            def fit(self, x, y, sample_weight):
                assert set(y) == set(range(y.max() + 1)) and np.ptp(sample_weight) > 0
                self.schools, self.count = set(x["school"]), y.max() + 1

            def predict_proba(self, x):
                calls.append(self.schools & set(x["school"]))
                return np.ones((len(x), self.count)) / self.count

        study, spy = draw(units=200, cluster_size=10, oversampled=True, known=False), Spy()
        frame = pd.DataFrame({"school": study["clusters"].astype(str)})
        ends(
            study,
            covariates=frame,
            outcome=2 * study["outcome"],
            states=7,
            model=spy,
            propensity_model=spy,
            encode=False,
        )
        assert len(calls) > 15 and not any(calls) and not vars(spy)

    def test_columns_follow_its_classes(self):
        class Reversed:
            classes_ = (1, 0)

            def fit(self, x, y):
                self.shares = [y[x[:, 0] == value].mean() for value in (0, 1)]

            def predict_proba(self, x):
                share = np.take(self.shares, x[:, 0].astype(int))
                return np.stack([share, 1 - share], axis=1)

        group, treated = np.random.default_rng(0).integers(2, size=(2, 400))
        found = cw.covariate_bounds(treated, group == treated, group, "improvement", propensity=0.5, model=Reversed())
        assert found.estimate == pytest.approx((group.mean(),) * 2, abs=0.02)


class TestInput:
    @pytest.mark.parametrize("kind", ["text", "category", "ordered", "missing", "nullable", "dates", "numerals"])
    def test_a_column_of_any_kind_informs(self, kind):
        rng = np.random.default_rng(0)
        group, treated = rng.integers(2, size=(2, 200))
        words = pd.Series(np.array(["north", "south"])[group])
        column = {
            "text": words.where(group == 1, None),
            "category": words.astype("category"),
            "ordered": words.astype(pd.CategoricalDtype(["south", "north"], ordered=True)),
            "missing": np.where(group, np.nan, rng.normal(size=200)),
            "nullable": pd.Series(group, dtype="boolean").mask(group == 1),
            "dates": pd.Series(pd.to_datetime(group * 400 + rng.integers(9, size=200), unit="D", utc=True)),
            "numerals": np.r_[["n/a"], (9 * group + rng.random(200)).astype(str)[1:]],
        }[kind]
        frame = pd.DataFrame({"column": column, "id": [f"p{n}" for n in range(200)], "empty": np.nan, "same": 1})
        found = cw.covariate_bounds(treated, group, frame, "improvement", propensity=0.5)
        assert found.upper < 0.1  # the group fixes the outcome; without it, half could improve

    def test_pandas_objects_pair_by_index_and_categories_keep_their_order(self):
        study = draw(units=100, propensity=confounded)
        names = pd.Categorical.from_codes(study["outcome"], ["none", "mild", "clear", "full"], ordered=True)
        labelled = {
            "treatment": pd.Series(study["treatment"]),
            "outcome": pd.Series(names)[::-1],
            "covariates": pd.DataFrame(study["covariates"]).sample(frac=1, random_state=0),
            "propensity": pd.Series(study["propensity"])[::-1],
            "states": None,
        }
        assert ends(study | labelled) == pytest.approx(ends(study))

    def test_tensors_and_images_on_a_device_without_float64(self):
        study = draw(units=100, columns=4)
        tensors = {name: torch.tensor(study[name]) for name in ("treatment", "outcome")}
        tensors["covariates"] = torch.tensor(study["covariates"]).float().view(100, 1, 2, 2).requires_grad_()
        with NoFloat64():
            found = cw.covariate_bounds(**study | {name: each.to(MPS) for name, each in tensors.items()})
            assert found.lower.device.type == "mps"
            assert (found.lower.item(), found.upper.item()) == pytest.approx(ends(study), abs=1e-3)

    def test_a_payoff_of_any_scale_and_arms_with_different_states(self):
        study = draw(units=300)
        study |= {"outcome": study["outcome"].clip(max=2 + study["treatment"]), "states": None}
        payoff = np.random.default_rng(0).random((3, 4))
        lower, upper = ends(study, payoff=payoff)
        assert payoff.min() < lower < upper < payoff.max()
        assert ends(study, payoff=7 - 1000 * payoff) == pytest.approx((7 - 1000 * upper, 7 - 1000 * lower))

    @pytest.mark.parametrize("finite_sample", [False, True])
    def test_the_smallest_study_says_nothing(self, finite_sample):
        study = {"treatment": [0, 0, 1, 1], "outcome": [0, 1, 0, 1], "covariates": [0.1, 0.5, 0.2, 0.9]}
        assert ends(study, payoff="no-change", propensity=0.5, states=2, finite_sample=finite_sample) == (0, 1)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"treatment": np.arange(40)}, r"treatment\[2\] is 2"),
            ({"treatment": np.ones(40)}, "units in the control arm is 0"),
            ({"outcome": np.full(40, 0.5)}, "whole state numbers"),
            ({"outcome": np.full(40, 4)}, "from 0 to 3"),
            ({"outcome": pd.Series([None, *[1] * 39], dtype="Int64")}, "missing in 1 of the rows"),
            ({"outcome": np.zeros(39)}, "there are 40 units"),
            ({"covariates": np.zeros((39, 2))}, "39 rows"),
            ({"covariates": np.full(40, np.inf)}, "NaN for a missing"),
            ({"covariates": np.zeros((40, 5000))}, "5,000 columns"),
            ({"propensity": 1.0}, "above 0 and below 1"),
            ({"weights": -np.ones(40)}, "finite weights"),
            ({"clusters": [None, *"a" * 39]}, r"clusters\[0\] is missing"),
            ({"clusters": ["a"] * 40}, "clusters in the control arm is 1"),
            ({"model": Nonsense}, "an object with fit and predict_proba"),
            ({"states": 101}, "the limit is 100"),
            ({"payoff": np.zeros((2, 4, 4))}, "batch"),
            ({"finite_sample": True, "propensity": None}, "needs propensity"),
            ({"finite_sample": True, "states": None}, "needs states"),
            ({"finite_sample": True, "given": 0}, "takes no given"),
        ],
    )
    def test_bad_input_is_refused(self, changes, message):
        with pytest.raises(cw.InputError, match=message):
            ends(draw(units=40), **changes)


@pytest.mark.parametrize(
    ("name", "least", "most"), [("indo_rct", 0.02, 0.22), ("nsw_mixtape", 0.01, 0.42), ("opt", 0.35, 0.82)]
)
def test_public_trials_show_their_benefit(data, name, least, most):
    lower, upper = ends(trial(name))
    assert least < lower < upper < most
