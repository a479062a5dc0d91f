"""Labelled input gives the result of the plain arrays that it stands for, or is refused."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwtorch as cw
from cwtorch.bounds import Constraint, Relation, budget_curve, calibrate_budget, compatibility, payoffs
from tests.bounds.oracle import MU0, MU1

GRADES = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
STEP = Relation.band(3, 1)
orders = st.permutations(range(3))


def labels(order, named=False):
    return pd.CategoricalIndex(GRADES.categories[order], dtype=GRADES) if named else pd.Index(order)


def series(values, order, named=False):
    return pd.Series(np.array(values)[order], labels(order, named))


def frame(table, rows, cols, named=False):
    return pd.DataFrame(np.array(table)[rows][:, cols], labels(rows, named), labels(cols, named))


def ends(bounds):
    return torch.stack([bounds.lower, bounds.upper]).numpy()


@given(orders, orders, st.booleans())
def test_the_order_of_labels_does_not_matter(first, second, named):
    table, mask, values = np.random.default_rng(0).random((3, 3)), np.tri(3, dtype=bool).T, [0, 1, 5]
    mu0, mu1 = series(MU0, first, named), series(MU1, second, named)
    relation, flags = Relation.from_mask(frame(mask, second, first, named)), [True, False, True]
    assert (relation.mask.numpy() == mask).all()
    found = cw.sharp_bounds(mu0, mu1, frame(table, second, first, named), relation, given=series(flags, second, named))
    assert ends(found) == pytest.approx(ends(cw.sharp_bounds(MU0, MU1, table, relation, given=flags)))
    counted = (100 * mu0).round(), (100 * mu1).round()
    found = cw.confidence_bounds(*counted, payoffs.change_in(series(values, first, named)))
    assert ends(found) == pytest.approx(
        ends(cw.confidence_bounds([55, 35, 10], [20, 50, 30], payoffs.change_in(values)))
    )
    assert cw.hall_deficiency(mu0, mu1, Relation.band(3, 0)).states.tolist() == [0]
    assert compatibility(*counted, STEP).compatible
    assert cw.couplings.comonotone(mu0, mu1).equal(cw.couplings.comonotone(MU0, MU1))


def test_batches_dicts_constraints_curves_and_the_layer():
    mu0, mu1 = series(MU0, [2, 0, 1]), dict(series(MU1, [1, 2, 0]))
    for batch in ([mu0, mu0], pd.DataFrame([mu0, mu0])):
        assert cw.sharp_bounds(batch, mu1, "improvement", STEP).lower.tolist() == pytest.approx([0.55] * 2)
    harm = Constraint(frame(np.tri(3, k=-1), [2, 1, 0], [0, 2, 1]), upper=0)
    assert cw.sharp_bounds(mu0, mu1, "harm", constraints=[harm]).upper == pytest.approx(0)
    assert budget_curve(mu0, mu1, "improvement", STEP, [0]).lower.item() == pytest.approx(0.55)
    assert cw.CouplingLayer(STEP)(mu0, mu1, "improvement").sum(1).tolist() == pytest.approx(MU0)


def test_a_state_that_a_sample_lacks_is_still_there():
    control, treated = Counter([1, 0, 0, 0]), pd.Series([2, 2, 1]).value_counts()
    for relation, unseen in ((None, []), (Relation.monotone(4), [0])):
        expected = cw.confidence_bounds([3, 1, 0, *unseen], [0, 1, 2, *unseen], "improvement", relation)
        assert ends(cw.confidence_bounds(control, treated, "improvement", relation)) == pytest.approx(ends(expected))
    cured = pd.Series([True, True, True, False]).value_counts(normalize=True)
    assert cw.sharp_bounds({False: 1.0}, cured, "improvement").lower == 0.75


def test_units_are_paired_by_their_index():
    before, after = pd.Series([0, 1, 2, 0]), pd.Series([0, 1, 2, 2])[::-1]
    assert STEP.contains(before, after).tolist() == [True, True, True, False]
    grades = pd.Series(["low", "high"], dtype=GRADES)
    assert STEP.contains(grades, [0, 0]).tolist() == [True, False]
    strata, shares = pd.Series(list("aabb"))[::-1], pd.Series({"b": 0.1, "a": 0.9})
    assert calibrate_budget(pd.Series([True, True, False, False]), strata=strata, weights=shares).rate == 0.9
    noise = cw.couplings.abduct_uniform(pd.Series([0.1, 0.9]), pd.Series([1, 0])[::-1], draws=20)
    assert (noise[:, 0] < 0.1).all() and (noise[:, 1] > 0.9).all()
    with pytest.raises(cw.InputError, match="another index"):
        STEP.contains(before, after.set_axis(range(4, 8)))


REVERSED = pd.CategoricalIndex(GRADES.categories, GRADES.categories[::-1], ordered=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mu0": pd.Series(MU0, ["low", "mid", "high"])}, "label 'low'"),
        ({"mu0": pd.Series(MU0, [0, 1, np.nan])}, "label nan"),
        ({"mu0": pd.Series(MU0, [0, 1, 1])}, "twice"),
        ({"mu0": pd.Series(MU0, [1, 2, 3]), "mu1": pd.Series(MU1, [1, 2, 3])}, "lack 0"),
        ({"mu0": pd.Series(MU0, [1, 2, 3]), "relation": STEP}, "from 0 to 2"),
        ({"mu0": series(MU0, [0, 1, 2], True), "mu1": pd.Series(MU1, REVERSED)}, "differently"),
        ({"mu0": pd.DataFrame([MU0, MU1]), "mu1": pd.DataFrame([MU1, MU0], [1, 0])}, "another index"),
        ({"payoff": frame(np.eye(3), [0, 1], [0, 1, 2], True)}, "no entry for the state high"),
        ({"payoff": pd.DataFrame(np.eye(3), columns=list("abc"))}, "label 'a'"),
        ({"given": {0: 1}}, "dict of numbers"),
    ],
)
def test_labels_with_no_clear_meaning_are_refused(changes, message):
    with pytest.raises(cw.InputError, match=message):
        cw.sharp_bounds(**{"mu0": MU0, "mu1": MU1, "payoff": "improvement", **changes})
