"""Every backend that can run here, against the reference and against brute force."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cwtorch_kernels import selfcheck
from cwtorch_kernels.boxes.op import LABEL_BOXES
from cwtorch_kernels.costs.op import ROLE_COSTS, flattened
from cwtorch_kernels.inputs import Comparison, Layout, Scope, Witnesses
from cwtorch_kernels.select.fields import Selection
from cwtorch_kernels.select.op import SELECT_WITNESS
from tests import oracles

KERNELS = {"numba": ("cpu", torch.device("cpu"))}
if torch.cuda.is_available():
    KERNELS["triton"] = ("cuda", torch.device("cuda"))
if os.environ.get("TRITON_INTERPRET"):
    KERNELS["interpreter"] = ("cuda", torch.device("cpu"))
every_backend = pytest.mark.parametrize("backend", ["reference", *KERNELS])


def run(backend, op, *tensors, **constants):
    return selfcheck.Problem("", op, tensors, constants).on(*KERNELS.get(backend, (None, torch.device("cpu"))))


def select(backend, table, *, threshold, exceptions, allowed=None, active=None):
    support = None if active is None else active[:, None].to(table.dtype)
    constants = {"threshold": threshold, "exceptions": exceptions, "diagnostics": True, "locate": True}
    tensors = table, support, None, None, allowed, None, None, None, None
    return Selection(*run(backend, SELECT_WITNESS, *tensors, **constants, area=1, miniature=()))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("problem", list(selfcheck.problems()), ids=lambda problem: problem.name)
def test_kernel_matches_the_reference(backend, problem):
    error, passed = problem.errors(*KERNELS[backend])
    assert passed, error


@st.composite
def selections(draw):
    count, roles = draw(st.integers(1, 4)), draw(st.integers(1, 9))
    values = st.sampled_from([0.0, -0.0, 0.25, 0.5, 0.75, 1.0] * 6 + [math.nan, math.inf, -math.inf])

    def lists(element, size):
        return st.lists(element, min_size=size, max_size=size)

    table = draw(lists(lists(values, roles), count))
    allowed, active = (draw(lists(st.sampled_from([True, True, False]), size)) for size in (count, roles))
    return table, allowed, active, draw(st.sampled_from([0.0, 0.3, 0.5])), draw(st.integers(0, min(roles - 1, 3)))


@every_backend
@given(selection=selections())
def test_selection_equals_brute_force(backend, selection):
    table, allowed, active, threshold, exceptions = selection
    flags = {"allowed": torch.tensor([allowed]), "active": torch.tensor([active])}
    found = select(backend, torch.tensor([table]), threshold=threshold, exceptions=exceptions, **flags)
    grade, witness, requested, chosen, accepted, valid, _, _, certificate, local, repair, blocked, cell, _ = (
        field[0].tolist() for field in found
    )
    roles, asked = np.flatnonzero(active).tolist(), np.flatnonzero(allowed).tolist()

    overall = oracles.tolerant_grade(table, roles, exceptions)
    assert valid == (len(roles) > exceptions and overall[0] < math.inf and any(allowed))
    if not valid:
        assert (grade, requested, local, accepted, repair) == (math.inf, math.inf, math.inf, False, len(active))
        return
    assert (grade, witness) == overall
    assert cell == witness * len(active) + next(role for role in roles if table[witness][role] == grade)
    assert (requested, chosen) == oracles.tolerant_grade(table, roles, exceptions, asked)
    assert accepted == (requested <= threshold)
    assert local == oracles.local_score(table, roles, exceptions)
    assert repair == oracles.repair_number(table, roles, threshold, asked)
    assert blocked == [
        requested < math.inf and on and cost > threshold for on, cost in zip(active, table[chosen], strict=True)
    ]
    proof = np.flatnonzero(certificate).tolist()  # (7)
    assert set(proof) <= set(roles)
    assert len(proof) <= len(asked) * (exceptions + 1)
    assert oracles.tolerant_grade(table, proof, exceptions, asked)[0] == requested


@every_backend
@pytest.mark.parametrize(("count", "exceptions"), [(1, 0), (4, 2), (3, 11)])
def test_the_construction_of_theorem_3_needs_every_role(backend, count, exceptions):
    table = 0.25 + 0.5 * torch.eye(count).repeat_interleave(exceptions + 1, 1)
    roles = count * (exceptions + 1)
    active = torch.cat([torch.ones(1, roles), 1 - torch.eye(roles)]).bool()
    found = select(backend, table.repeat(roles + 1, 1, 1), threshold=0.5, exceptions=exceptions, active=active)
    assert found.grade[0] == 0.75
    assert found.certificate[0].all()
    assert (found.grade[1:] == 0.25).all() or roles == 1


@every_backend
@pytest.mark.parametrize("exceptions", [0, 1, 8, 9, 300, 698, 699])
def test_any_number_of_exceptions_selects_that_order_statistic(backend, exceptions):
    table = torch.stack([torch.rand(2, 700), (5 * torch.rand(2, 700)).floor(), (80 * torch.rand(2, 700) - 60).exp()])
    found = select(backend, table, threshold=0.5, exceptions=exceptions)
    assert found.grade.tolist() == np.sort(table.numpy())[..., -1 - exceptions].min(1).tolist()
    assert found.local.tolist() == np.sort(table.numpy().min(1))[:, -1 - exceptions].tolist()


@every_backend
@pytest.mark.parametrize(("count", "height", "width"), [(1, 1, 1), (3, 5, 17), (40, 12, 16)])
def test_scattered_labels_give_the_costs_of_brute_force(backend, count, height, width):
    labels = torch.randint(-1, count, (2, height, width), dtype=torch.int32)
    (found,) = run(backend, LABEL_BOXES, labels, count=count)
    masks = (labels[:, None] == torch.arange(count)[:, None, None]).numpy()
    for b, m in np.ndindex(2, count):
        ys, xs = masks[b, m].nonzero()
        box = [ys.min(), ys.max() + 1, xs.min(), xs.max() + 1, len(ys)] if len(ys) else [height, 0, width, 0, 0]
        assert found[b, m].tolist() == box

    edited, witnesses = torch.rand(2, 3, height, width), torch.rand(2, 2, 3, height, width)
    scope = Scope(Layout(labels, found[..., :4].contiguous(), ()), labels >= 0, None, found[:, None, :, 4].float())
    tensors, constants = flattened(Comparison(edited, Witnesses(witnesses), scope, "rmse"))
    (costs,) = run(backend, ROLE_COSTS, *tensors, **constants, check_range=True)
    np.testing.assert_allclose(costs, oracles.regional_costs(edited, witnesses, masks), atol=1e-6)


def test_check_command_passes_here(cli):
    code, out, _ = cli("check")
    assert code == 0
    assert f"torch {torch.__version__.split('+')[0]}" in out
    assert out.count("  ok ") == len(list(selfcheck.problems())) * (1 + torch.cuda.is_available())


def test_check_command_notices_a_wrong_kernel(cli, monkeypatch):
    monkeypatch.setattr(
        "cwtorch_kernels.boxes.cpu.label_boxes", lambda labels, count: LABEL_BOXES.reference(labels, count) + 1
    )
    code, out, _ = cli("check", "--device", "cpu")
    assert (code, out.count("FAILED")) == (1, 1)
    assert cli("check", "--device", "tpu")[0] == 2
