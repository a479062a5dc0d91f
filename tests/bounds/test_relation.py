import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import cwtorch as cw
from cwtorch.bounds import Relation


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 7), (7, 2)])
def test_constructors_allow_the_cells_of_their_formula(shape):
    y0, y1 = np.indices(shape)
    for relation, expected in [
        (Relation.full(shape), y0 >= 0),
        (Relation.band(shape, 0), y0 == y1),
        (Relation.band(shape, 2), abs(y0 - y1) <= 2),
        (Relation.band(shape, 10**30), y0 >= 0),
        (Relation.monotone(shape), y1 >= y0),
        (Relation.monotone(shape, increasing=False), y1 <= y0),
        (Relation.from_mask(torch.tensor(y0 != y1)), y0 != y1),
    ]:
        np.testing.assert_array_equal(relation.mask, expected)
        np.testing.assert_array_equal(relation.contains(y0.ravel(), y1.ravel()), expected.ravel())
        assert len(relation) == expected.sum()


def test_edges_are_sorted_and_counted_once():
    relation = pickle.loads(pickle.dumps(Relation.from_edges([2, 0, 2, 0], [1, 1, 1, 0], (3, 2))))
    assert (relation.rows.tolist(), relation.cols.tolist()) == ([0, 0, 2], [0, 1, 1])


def test_results_warn_of_a_panel_relation_until_it_is_declared_outer():
    panel = Relation.from_mask(np.eye(2), origin=f"{Relation.PANEL} of 10 pairs")
    sharp = cw.sharp_bounds([0.5, 0.5], [0.5, 0.5], "harm", panel)
    assert "of 10 pairs" in sharp.caveat and "too narrow" in sharp.caveat
    assert cw.confidence_bounds([5, 5], [5, 5], "harm", panel).caveat == sharp.caveat
    outer = cw.confidence_bounds([5, 5], [5, 5], "harm", panel.outer(0.02))
    assert outer.caveat is None and outer.level == pytest.approx(0.93)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Relation.band(0, 1), "states was 0"),
        (lambda: Relation.band(3, 1.5), "width was 1.5"),
        (lambda: Relation.full(100_000), "limit is 50,000,000"),
        (lambda: Relation.from_mask([[0.3, 1]]), "other than 0 and 1"),
        (lambda: Relation.from_mask([True]), r"shape \(1,\)"),
        (lambda: Relation.from_edges([0, -1], [0, 0], 2), r"rows\[1\] is -1"),
        (lambda: Relation.from_edges([0], [0.5], 2), r"cols\[0\] is 0.5"),
        (lambda: Relation.from_edges([0], [0, 1], 2), "1 entries and cols 2"),
        (lambda: Relation.full(2).outer(2), "beta is 2"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(cw.InputError, match=message):
        build()


def test_flows_load_no_general_solver():
    script = """
import sys, cwtorch as cw
cw.sharp_bounds([0.5, 0.5], [0.4, 0.6], "harm", cw.Relation.band(2, 0), 0.2)
assert "highspy" not in sys.modules
cw.CouplingLayer(cw.Relation.full(2))
assert "torch._dynamo" not in sys.modules
assert not {"cvxpy", "cvxpylayers", "ot", "pandas", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
