"""Supplied losses, the fractional-Helly bounds, and nets."""

import math
from decimal import Decimal, getcontext
from fractions import Fraction
from itertools import combinations

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import cwtorch as cw
from experiments import scaling


def whole_program(slopes, offsets, simplex):
    count = slopes.shape[1]
    equal = {"A_eq": [[1] * count + [0]], "b_eq": [1]} if simplex else {}
    limits = [(0, 1) if simplex else (-1, 2)] * count + [(None, None)]
    return linprog(np.eye(count + 1)[-1], np.c_[slopes, -np.ones(len(slopes))], -offsets, bounds=limits, **equal).fun


@given(st.integers(0, 10_000), st.integers(1, 300), st.integers(1, 6), st.booleans(), st.booleans())
def test_affine_minimax_equals_the_whole_program(seed, roles, count, simplex, ties):
    rng = np.random.default_rng(seed)
    slopes, offsets = (
        np.round(each) if ties else each for each in (rng.normal(size=(roles, count)), rng.normal(size=roles))
    )
    best = cw.affine_minimax(slopes, offsets, **({"domain": cw.atlas.simplex(count)} if simplex else {"box": (-1, 2)}))
    truth, chosen, weights = whole_program(slopes, offsets, simplex), best.certificate, best.weights.numpy()
    assert best.valid and [best.grade, best.lower, (slopes @ best.point.numpy() + offsets).max()] == pytest.approx(
        [truth] * 3, abs=1e-8
    )
    assert len(chosen) <= count + 1 - simplex and weights.min() > 0 and weights.sum() == pytest.approx(1)
    assert whole_program((weights @ slopes[chosen])[None], weights @ offsets[chosen, None], simplex) == pytest.approx(
        truth, abs=1e-8
    )


@pytest.mark.parametrize(
    ("losses", "width", "shift"), [(1e-12, 1, 0), (1e12, 1, 0), (1, 1e6, 0), (1, 1e-6, 0), (1, 1, 1e6)]
)
def test_units_do_not_matter(losses, width, shift):
    slopes, offsets, point = scaling.repeated_simplex(2000, 4, np.random.default_rng(0))
    best = cw.affine_minimax(losses * slopes / width, losses * offsets + shift, box=(-width, width))
    assert best.valid and len(best.certificate) == 5 and best.point.numpy() / width == pytest.approx(point, abs=1e-8)


@pytest.mark.parametrize("box", [(-1e6, 1e6), (-1, 1e7), (-1e9, 1e9)])
def test_a_box_far_wider_than_the_answer(box):
    slopes, offsets, point = scaling.repeated_simplex(2000, 4, np.random.default_rng(0))
    best = cw.affine_minimax(slopes, offsets, box=box)
    assert best.lower <= 1 + 1e-9 and (best.valid or box[1] > 1e8)  # rounding alone may open so wide a bound
    assert best.grade.item() == pytest.approx(1, abs=1e-9) and best.point.numpy() == pytest.approx(point, abs=1e-8)


@pytest.mark.parametrize("spread", [0, 1e-17, 1e-11, 1e-7])
def test_offsets_that_hardly_differ(spread):
    rng = np.random.default_rng(0)
    slopes, offsets = rng.normal(1.5, size=(500, 4)), spread * rng.normal(size=500)
    best = cw.affine_minimax(slopes, offsets, box=(-1, 2))
    assert best.valid and best.grade.item() == pytest.approx(whole_program(slopes, offsets, False), abs=1e-9)


def test_affine_minimax_over_a_polytope_is_differentiable(device):
    slopes, offsets = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ((9, 2), 9)
    )
    triangle = cw.atlas.polytope([[-1, 0], [0, -1], [1, 1]], [-1, 0, 2])
    best = cw.affine_minimax(slopes, offsets, domain=triangle)
    assert best.valid and best.point.device == slopes.device and best.point[0] >= 1 and best.point.sum() <= 2 + 1e-12
    assert torch.autograd.gradcheck(lambda *both: cw.affine_minimax(*both, domain=triangle).grade, (slopes, offsets))


def test_an_unfinished_solve_is_not_valid(monkeypatch):
    monkeypatch.setattr(cw.atlas.minimax, "MAX_ROUNDS", 2)
    best = cw.affine_minimax(*scaling.repeated_simplex(5000, 8, np.random.default_rng(0))[:2], box=(-1, 1))
    assert not best.valid and best.lower < 1 < best.grade


@pytest.mark.parametrize("row", scaling.TABLE_2, ids=lambda row: row[0])
def test_table_2(row):
    outcome = row[3]()()
    assert row[1] in outcome.found and outcome.error < 1e-10


def test_the_smallest_circle_needs_three_of_many_tied_points():
    x, angles = cp.Variable(2), np.arange(9) * 2 * np.pi / 9
    points = np.r_[np.c_[np.cos(angles), np.sin(angles)], [[0.1, 0.2]]] + [0.5, 0]
    best = cw.convex_minimax([cp.norm(x - point) for point in points], x, box=(-3, 3))
    assert best.valid and [best.grade, best.lower, *best.point] == pytest.approx([1, 1, 0.5, 0], abs=1e-6)
    assert len(best.certificate) == 3 and best.weights.numpy() @ points[best.certificate] == pytest.approx(
        [0.5, 0], abs=1e-4
    )


X = cp.Variable(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cw.affine_minimax([[1.0]], [0.0]), "bounded"),
        (lambda: cw.affine_minimax([[1.0]], [0.0], box=(0, math.inf)), "unbounded"),
        (lambda: cw.affine_minimax([[1.0]], [0.0], box=(1, 0)), "empty"),
        (lambda: cw.affine_minimax([[1.0], [math.inf]], [0.0, 0.0], box=(-1, 1)), "role 1"),
        (lambda: cw.affine_minimax([[1.0]], [0.0, 1.0], box=(-1, 1)), "shapes"),
        (lambda: cw.affine_minimax([[1.0]], [0.0], domain=cw.atlas.simplex(2)), "2 parameters"),
        (lambda: cw.convex_minimax([cp.norm(X), cp.sqrt(X[0])], X, box=(0, 1)), r"losses\[1\] is not convex"),
        (lambda: cw.convex_minimax([cp.square(X)], X, box=(0, 1)), "scalar"),
        (lambda: cw.helly.most_faces(3, 3, 1), "roles"),
        (lambda: cw.helly.core_from_faces(4, 1, 7), "at most 6"),
        (lambda: cw.atlas.rotation_net(0, 90, 1e-9), "step"),
        (lambda: cw.atlas.rotation_net(5, -5, 1), "high"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(cw.InputError, match=message):
        call()


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 6)), min_size=2, max_size=9))
def test_helly_bounds_hold_for_intervals(intervals):
    sets = [set(range(start, start + length + 1)) for start, length in intervals]
    faces, roles = sum(bool(a & b) for a, b in combinations(sets, 2)), len(sets)
    depth = max(sum(point in each for each in sets) for point in range(16))
    assert faces <= cw.helly.most_faces(roles, 1, depth)
    assert (
        cw.helly.core_from_share(roles, 1, Fraction(faces, math.comb(roles, 2)))
        <= cw.helly.core_from_faces(roles, 1, faces)
        <= depth
    )


def test_helly_bounds_are_attained_and_exact():
    # Five whole lines and five distinct points: six share a point, and all pairs meet but those of two points.
    assert cw.helly.most_faces(10, 1, 6) == math.comb(10, 2) - math.comb(5, 2)
    faces = cw.helly.most_faces(100_000, 16, 99_990)
    assert [cw.helly.core_from_faces(100_000, 16, faces + more) for more in (0, 1)] == [99_990, 99_991]
    assert [cw.helly.core_from_share(100, 1, round(1 - k * k / 100, 2)) for k in range(11)] == list(range(100, -1, -10))
    getcontext().prec = 60
    assert cw.helly.core_from_share(10**15, 6, 0.5) == math.ceil((1 - Decimal("0.5") ** (Decimal(1) / 7)) * 10**15)


@pytest.mark.parametrize("border", ["ignore", "fill"])
def test_the_slack_covers_every_angle_between_the_points(device, border):
    coarse = torch.rand(2, 1, 4, 5, device=device)
    source = torch.cat(
        [torch.nn.functional.interpolate(coarse, (24, 30), mode="bilinear"), torch.rand(2, 1, 24, 30, device=device)]
    )
    auditor = cw.Auditor(cw.atlas.rotation_net(-9, 9, 3, border), cw.grid(3), threshold=1e-3)
    turned, slack = cw.atlas.rotations(np.arange(-9, 9.1, 0.5), border="fill").render(source), auditor.slack(source)
    grades = torch.stack([auditor(source, each).grade for each in turned.unbind(1)]).amax(0)
    assert (grades <= slack).all() and (slack < 12 * grades).all()
    why = auditor.explain(source[0], turned[0, 3])
    assert not why.accepted and why.decide() == "undecided" and "not tried" in why.text
    assert auditor.explain(source[0], 1 - source[0]).decide() == "rejected"


def test_nets_are_saved_with_their_slack(tmp_path):
    source, gamma = torch.rand(2, 1, 8, 8), lambda image, power: image**power
    for atlas in (
        cw.atlas.net(gamma, 1, 2, 0.25, 1 / math.e, "gamma"),
        cw.atlas.gain_bias(cw.atlas.rotation_net(0, 2, 1)),
    ):
        auditor = cw.Auditor(atlas, cw.grid(2), threshold=0.01)
        auditor.save(tmp_path / "a")
        loaded = cw.Auditor.load(tmp_path / "a", {"gamma": gamma})
        assert torch.equal(loaded.slack(source), auditor.slack(source)) and (loaded.slack(source) > 0).all()
    auditor = cw.Auditor(cw.atlas.net(gamma, 1, 2, 0.25, 1 / math.e), cw.grid(2), threshold=0.01)
    assert auditor.slack(source).tolist() == pytest.approx([0.125 / math.e] * 2)
    assert (auditor(source, source**1.125).grade <= auditor.slack(source)).all()
    assert not cw.Auditor(cw.atlas.identity(), cw.grid(2)).slack(source).any()
