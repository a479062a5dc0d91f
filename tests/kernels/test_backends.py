"""Every backend that can run here, against the reference and against brute force."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cwtorch_kernels import selfcheck
from cwtorch_kernels.boxes.reference import label_boxes
from cwtorch_kernels.certify.reference import certify
from cwtorch_kernels.costs.reference import costs
from tests import oracles

KERNELS = {"numba": ("cpu", torch.device("cpu"))}
if torch.cuda.is_available():
    KERNELS["triton"] = ("cuda", torch.device("cuda"))
if os.environ.get("TRITON_INTERPRET"):
    KERNELS["interpreter"] = ("cuda", torch.device("cpu"))
every_backend = pytest.mark.parametrize("backend", ["reference", *KERNELS])


def run(backend, op, *arguments):
    if backend == "reference":
        return op(*arguments)
    result = selfcheck.Problem("", op, arguments).on(*KERNELS[backend])
    return result.cpu() if isinstance(result, torch.Tensor) else [each.cpu() for each in result]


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
    tensors = [torch.tensor([each]) for each in (table, allowed, active)]
    found = [field[0].tolist() for field in run(backend, certify, *tensors, None, threshold, exceptions, True)]
    grade, witness, requested, chosen, accepted, certificate, valid, local, repair, blocked = found
    roles, asked = np.flatnonzero(active).tolist(), np.flatnonzero(allowed).tolist()

    overall = oracles.tolerant_grade(table, roles, exceptions)
    assert valid == (len(roles) > exceptions and overall[0] < math.inf)
    if not valid:
        assert (grade, requested, local, accepted, repair) == (math.inf, math.inf, math.inf, False, len(active))
        return
    assert (grade, witness) == overall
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
    found = run(backend, certify, table.repeat(roles + 1, 1, 1), None, active, None, 0.5, exceptions, True)
    assert found[0][0] == 0.75
    assert found[5][0].all()
    assert (found[0][1:] == 0.25).all() or roles == 1


@every_backend
@pytest.mark.parametrize("exceptions", [0, 1, 8, 9, 300, 698, 699])
def test_any_number_of_exceptions_selects_that_order_statistic(backend, exceptions):
    table = torch.stack([torch.rand(2, 700), (5 * torch.rand(2, 700)).floor(), (80 * torch.rand(2, 700) - 60).exp()])
    found = run(backend, certify, table, None, None, None, 0.5, exceptions, True)
    assert found[0].tolist() == np.sort(table.numpy())[..., -1 - exceptions].min(1).tolist()
    assert found[7].tolist() == np.sort(table.numpy().min(1))[:, -1 - exceptions].tolist()


@every_backend
@pytest.mark.parametrize(("count", "height", "width"), [(1, 1, 1), (3, 5, 17), (40, 12, 16)])
def test_scattered_labels_give_the_costs_of_brute_force(backend, count, height, width):
    labels = torch.randint(-1, count, (2, height, width), dtype=torch.int32)
    found = run(backend, label_boxes, labels, count)
    masks = (labels[:, None] == torch.arange(count)[:, None, None]).numpy()
    for b, m in np.ndindex(2, count):
        ys, xs = masks[b, m].nonzero()
        box = [ys.min(), ys.max() + 1, xs.min(), xs.max() + 1, len(ys)] if len(ys) else [height, 0, width, 0, 0]
        assert found[b, m].tolist() == box

    edited, witnesses, support = (
        torch.rand(2, 3, height, width),
        torch.rand(2, 2, 3, height, width),
        found[..., 4].clamp(min=1).float(),
    )
    arguments = (
        edited,
        witnesses,
        None,
        labels,
        found[..., :4],
        labels >= 0,
        support,
        None,
        "rmse",
        False,
        False,
        [1.0, 0.0, 0.0, 1.0],
    )
    np.testing.assert_allclose(
        run(backend, costs, *arguments)[0], oracles.regional_costs(edited, witnesses, masks), atol=1e-6
    )


def test_check_command_passes_here(cli):
    code, out, _ = cli("check")
    assert code == 0
    assert f"torch {torch.__version__.split('+')[0]}" in out
    assert out.count("  ok ") == len(list(selfcheck.problems())) * (1 + torch.cuda.is_available())


def test_check_command_notices_a_wrong_kernel(cli, monkeypatch):
    monkeypatch.setattr("cwtorch_kernels.boxes.cpu.label_boxes", lambda *arguments: label_boxes(*arguments) + 1)
    code, out, _ = cli("check", "--device", "cpu")
    assert (code, out.count("FAILED")) == (1, 1)
    assert cli("check", "--device", "tpu")[0] == 2
