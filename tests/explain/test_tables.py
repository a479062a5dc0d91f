"""Explanations and nerves of cost tables, against (5) evaluated on every subset."""

import math
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cwtorch as cw
from experiments.scaling import finite_sharpness, sharpness


@st.composite
def problems(draw):
    count, roles = draw(st.integers(1, 4)), draw(st.integers(1, 7))
    values = st.sampled_from([0.0] * 6 + [0.25, 0.5] * 3 + [0.75, 1.0] * 4 + [math.nan, math.inf])
    row = st.lists(values, min_size=roles, max_size=roles)
    return draw(st.lists(row, min_size=count, max_size=count)), draw(st.integers(0, min(roles - 1, 2)))


def subsets(roles):
    return [set(each) for size in range(roles + 1) for each in combinations(range(roles), size)]


def grade(table, subset, exceptions):
    sound = [row for row in table if all(math.isfinite(row[role]) for role in subset)]
    kept = list(combinations(subset, max(len(subset) - exceptions, 0)))
    return min((max((row[role] for role in each), default=0) for row in sound for each in kept), default=math.inf)


@settings(max_examples=150)
@given(problems())
def test_the_nerve_equals_brute_force(problem):
    (table, exceptions), roles = problem, len(problem[0][0])
    why, every = cw.explain(torch.tensor(table), 0.5, exceptions), subsets(roles)
    grades = [grade(table, subset, exceptions) for subset in every]
    assert [why.nerve.grade(subset) for subset in every] == grades
    faces = [subset for subset, value in zip(every, grades, strict=True) if value <= 0.5]
    others = [subset for subset in every if subset not in faces]
    assert [subset for subset in every if subset in why.nerve] == faces
    assert sorted(why.nerve.maximal_faces(None)) == sorted(sorted(a) for a in faces if not any(a < b for b in faces))
    minimal = sorted(sorted(a) for a in others if not any(b < a for b in others))
    assert sorted(why.nerve.minimal_explanations(None)) == minimal
    assert why.certificate in minimal if minimal else why.certificate == []
    assert why.accepted == (not minimal) and why.grade == grades[-1] and why.text


@given(problems())
def test_blockers_and_repair(problem):
    table, exceptions = problem
    why = cw.explain(torch.tensor(table), 0.5, exceptions)
    blockers = [[role for role, cost in enumerate(row) if not cost <= 0.5] for row in table]
    assert why.blockers == dict(enumerate(blockers))
    if sizes := [len(own) for own, row in zip(blockers, table, strict=True) if all(map(math.isfinite, row))]:
        assert why.repair == blockers[why.repair_witness] and why.repair_range == (min(sizes),) * 2
        assert all(map(math.isfinite, table[why.repair_witness]))
    else:
        assert not why.valid and why.text.startswith("No result") and why.decide() == "undecided"


@pytest.mark.parametrize(("count", "exceptions"), [(2, 0), (5, 2), (72, 1)])
def test_theorem_3_is_sharp(count, exceptions):
    assert sharpness(cw.explain(finite_sharpness(count, exceptions), 0.5, exceptions)) == (
        count * (exceptions + 1),
        1,
        0,
    )


def test_enumeration_is_lazy():
    why = cw.explain(torch.eye(60).repeat_interleave(2, 1), 0.5)  # 2⁶⁰ minimal explanations
    found = list(why.nerve.minimal_explanations(limit=7))
    assert len(set(map(tuple, found))) == 7 and all(len(each) == 60 for each in found)
    assert len(next(why.nerve.minimal_explanations(None))) == 60


def test_a_large_certificate_is_minimal(device):
    costs = torch.rand(72, 1024, device=device)
    roles = cw.explain(costs, 0.9, 2).certificate
    assert not cw.certify(costs[None, :, roles], 0.9, 2).accepted
    rests = torch.stack([costs[:, [other for other in roles if other != role]] for role in roles])
    assert cw.certify(rests, 0.9, 2).accepted.all()


@given(st.integers(0, 10_000), st.sampled_from([0.02, 0.1]))
def test_a_decision_survives_any_error_within_delta(seed, delta):
    costs = 0.2 + torch.rand(3, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    low, high = (bool(cw.certify((costs + shift)[None], 0.75, 1).accepted) for shift in (-delta, delta))
    why = cw.explain(costs, 0.75, 1)
    assert why.decide(delta) == why.nerve.decide(delta) == ("accepted" if high else "undecided" if low else "rejected")


def test_a_tie_in_float32_falls_as_in_certify():
    costs = torch.tensor([[0.1, 0.1]])  # above the float64 0.1
    why = cw.explain(costs, 0.1)
    assert why.accepted and why.decide() == "accepted" and why.certificate == why.repair == [] and [0, 1] in why.nerve


def test_action_and_active_narrow_the_question():
    costs = torch.tensor([[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]])
    assert cw.explain(costs, 0.5, active=torch.tensor([True, True, False])).accepted
    why = cw.explain(costs, 0.5, action=1, witness_names=["thin", "thick"], role_names=["a", "b", "c"])
    assert (why.certificate, why.blockers, why.repair, why.repair_witness) == ([0], {1: [0]}, [0], 1)
    assert 'No witness of "thick" explains "a"' in why.text


def test_the_table_may_change_afterwards():
    costs = torch.eye(2)
    why = cw.explain(costs, 0.5)
    costs.zero_()
    assert why.nerve.grade() == 1 and why.blockers == {0: [0], 1: [1]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cw.explain(torch.rand(1, 2, 3), 0.5), r"\(Q,M\)"),
        (lambda: cw.explain(-torch.ones(2, 3), 0.5), "negative"),
        (lambda: cw.explain(torch.rand(2, 3), 0.5, 3), "exceptions"),
        (lambda: cw.explain(torch.rand(2, 3), 0.5, role_names=["a"]), "role_names"),
        (lambda: cw.explain(torch.rand(2, 3), 0.5, action=2), "action"),
        (lambda: cw.explain(torch.rand(2, 3), 0.5).nerve.grade([3]), "roles"),
        (lambda: cw.explain(torch.rand(2, 3), 0.5).nerve.maximal_faces(-1), "limit"),
        (lambda: cw.explain(torch.rand(2, 3), 0.5).decide(-1), "delta"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(cw.InputError, match=message):
        call()
