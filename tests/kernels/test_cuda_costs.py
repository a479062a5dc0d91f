"""Each shape of the CUDA cost kernels, on a GPU or, through `test_triton.py`, in the interpreter."""

import math
import os
import re
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")
from triton.runtime import interpreter

from benchmarks.absent_gpu import absent_gpu
from cwtorch_kernels.costs import cuda, op, reference
from cwtorch_kernels.costs.cuda import bands, boxes, job, products, windows
from cwtorch_kernels.inputs import PixelScale
from cwtorch_kernels.selfcheck import Problem
from cwtorch_kernels.selfcheck.costs import BRAIN, BYTE, DOUBLE, HALF, SINGLE, Case, comparison_of, problems_of

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")


def rand(*shape):
    return torch.rand(shape)


def case(roles, atlas, shape, extras="", *, dtype=SINGLE, loss="rmse", grid=(1, 3), witnesses=2):
    return Case(roles, atlas, loss, (dtype, dtype), shape, extras, grid, witnesses)


@pytest.fixture(params=["interpreter" if INTERPRETED else "triton"])
def launched(monkeypatch):
    """The plans that were prepared. In the interpreter, each promise of aligned runs is checked too."""
    if not INTERPRETED and not torch.cuda.is_available():
        pytest.skip("needs a GPU; test_triton.py runs it in the interpreter")

    def checked(handle, name, values):
        if name == "tt.divisibility":
            runs = np.moveaxis(handle.data, -1, 0).reshape(-1, values[-1], handle.data.size // handle.data.shape[-1])
            assert (runs[:, 0] % values[-1] == 0).all() and (np.diff(runs, axis=1) == 1).all()

    plans, launcher = [], cuda._launcher
    monkeypatch.setattr(cuda, "_launcher", lambda plan, **more: plans.append(plan) or launcher(plan, **more))
    monkeypatch.setattr(interpreter.TensorHandle, "set_attr", checked)
    return plans


def costs_of(comparison, backend="cuda"):
    tensors, constants = op.flattened(comparison)
    problem = Problem("", op.ROLE_COSTS, tensors, {**constants, "check_range": comparison.check_range})
    return problem.on(backend, DEVICE)[0]


def assert_ran(plan, kernel, **facts):
    found = vars(plan.arguments["FORM"]) | plan.arguments | getattr(plan.arguments.get("WINDOW"), "__dict__", {})
    assert (plan.kernel.__name__, {name: found[name] for name in facts}) == (kernel, facts)


SHAPES = [
    (case("grid", "stored", (1, 32, 128), "unit forward", grid=(1, 4), witnesses=1), "bands", {"WHOLE_CELLS": True}),
    (case("grid", "stored", (2, 27, 139), "free forward", witnesses=1, grid=(2, 7)), "bands", {"VECTOR": 1}),
    (case("grid", "identity", (3, 7, 24), "channels-last free", dtype=HALF), "bands", {"interleaved": 3, "GROUP": 8}),
    (case("grid", "stored", (1, 28, 28), "pruned", dtype=BYTE, grid=(4, 4), witnesses=5), "bands", {"BANDS": 16}),
    (case("grid", "shifted", (6, 5, 20), "forward", dtype=DOUBLE, loss="mae", witnesses=3), "bands", {}),
    (case("grid", "window", (1, 3, 7), "borders forward", grid=(1, 1), witnesses=25), "windows", {"packed": False}),
    (case("labels", "window", (1, 3, 11), "pruned", dtype=BRAIN, loss="max", witnesses=9), "windows", {}),
    (case("grid", "window", (1, 2, 8), "borders", dtype=BYTE, witnesses=81), "windows", {"aligned": True}),
    (
        case("grid", "window", (2, 4, 21), "channels-last free", dtype=BYTE, loss="mae", witnesses=9),
        "windows",
        {"packed": True, "aligned": False},
    ),
    (case("labels", "stored", (2, 9, 12), "shared", grid=(7, 10), witnesses=11), "products", {"BM": 64, "VECTOR": 4}),
    (case("weights", "warped", (1, 7, 9), "borders free scales", loss="mae", grid=(2, 2)), "products", {"FLAT": False}),
    (case("grid", "stored", (2, 2, 1), "pruned", grid=(3, 2)), "boxes", {}),
]


@pytest.mark.parametrize(("case", "kernel", "facts"), SHAPES, ids=[f"{each[1]}: {each[0].name}" for each in SHAPES])
def test_a_shape_matches_the_reference(launched, case, kernel, facts):
    for problem in problems_of(case, rand):
        if problem.op.package.endswith("costs"):
            error, passed = problem.errors("cuda", DEVICE)
            assert passed, (problem.name, error)
    assert_ran(launched[0], kernel, **facts)


KERNELS = {
    "bands": case("grid", "stored", (1, 34, 16), "unit free", grid=(1, 2)),
    "windows": case("grid", "window", (1, 4, 12), "unit free borders", grid=(1, 2), witnesses=9),
    "products": case("weights", "stored", (1, 8, 12), "unit free", grid=(2, 2)),
    "boxes": case("masks", "identity", (2, 8, 12), "unit free", grid=(2, 2)),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


@every_kernel
def test_split_cells_with_wide_offsets_are_refined_bit_for_bit(launched, kernel, monkeypatch):
    for module in (bands, windows, products, boxes):
        monkeypatch.setattr(module, "SHARE", 16)
    monkeypatch.setattr(job, "LARGEST_INDEX", 0)
    comparison = comparison_of(KERNELS[kernel], rand, pairs=2)
    comparison.edited[1] += 3
    costs, expected = costs_of(comparison), costs_of(comparison, None)
    torch.testing.assert_close(costs[0], expected[0])
    assert (costs[1] == reference.OUT_OF_RANGE).any(1).all()
    assert_ran(launched[0], kernel, wide=True)
    assert launched[0].splits > 1

    tensors, constants = op.flattened(comparison)
    steps, table = (torch.rand(costs.shape) < 0.5).byte(), torch.full_like(costs, 7).mT.contiguous().mT
    steps[1], constants = 0, {**constants, "check_range": True, "probe_step": 4}
    (refined,) = Problem("", op.REFINE_COSTS, (*tensors, table, steps), constants, changes=(9,)).on("cuda", DEVICE)
    assert torch.equal(refined, torch.where(steps == 1, costs, 7))


@every_kernel
def test_split_cells_may_use_the_same_scratch_again(launched, kernel, monkeypatch):
    """As they do in a CUDA graph, and whenever the allocator hands out the same memory."""
    for module in (bands, windows, products, boxes):
        monkeypatch.setattr(module, "SHARE", 16)
    allocator = cuda.allocator
    monkeypatch.setattr(
        cuda, "allocator", lambda *given: (cache if given[2] == torch.int64 else partial)(allocator(*given))
    )
    comparison = comparison_of(KERNELS[kernel], rand, pairs=1)
    tensors, constants = op.flattened(comparison)
    tensors = [each if each is None else each.to(DEVICE) for each in tensors]
    launch = op.ROLE_COSTS.prepare("cuda", *tensors, **constants, check_range=True)
    for edited in (comparison.edited, 1 - comparison.edited):
        expected = costs_of(comparison._replace(edited=edited), None)
        torch.testing.assert_close(launch(edited.to(DEVICE), *tensors[1:]).cpu(), expected)


@every_kernel
def test_a_value_reaches_only_the_cells_that_audit_it(launched, kernel):
    comparison = comparison_of(KERNELS[kernel], rand, pairs=4)
    edited, keep = comparison.edited, comparison.scope.keep
    y, x = keep.all(0).nonzero()[0]
    edited[0, :, ~keep[0]], edited[1, :, ~keep[1]] = torch.nan, 50
    edited[2, 0, y, x], edited[3, 0, y, x] = torch.nan, torch.inf
    expected = costs_of(comparison, None)
    assert expected.isnan().any() and expected.isinf().any() and expected.isfinite().any(2).all()
    torch.testing.assert_close(costs_of(comparison), expected, equal_nan=True)
    assert_ran(launched[0], kernel)


@pytest.mark.parametrize(("kernel", "low"), [*((kernel, 0.0) for kernel in KERNELS), ("bands", 100.0)])
def test_the_range_ends_exactly_at_its_slack(launched, kernel, low):
    comparison = comparison_of(KERNELS[kernel], rand, pairs=3)._replace(pixel_scale=PixelScale(low=low))
    images, (y, x) = comparison.witnesses.images, comparison.scope.keep.all(0).nonzero()[0]
    comparison.edited[0, 0, y, x] = -0.5
    images[..., y, x] = torch.tensor([1.5, 1.51, -0.51]).view(-1, *[1] * (images.dim() - 3))
    comparison.edited.add_(low), images.add_(low)
    marked = (costs_of(comparison) < 0).any(2)
    assert marked.any(1).tolist() == [False, True, True]
    assert torch.equal(marked, (costs_of(comparison, None) < 0).any(2))


@every_kernel
def test_a_pair_has_the_same_bits_alone_and_at_another_address(launched, kernel):
    comparison = comparison_of(KERNELS[kernel], rand, pairs=2)
    tensors, constants = op.flattened(comparison)
    by_pair = {"edited", "images", "members", "boxes", "keep", "support"}
    alone = [
        each if each is None else (each[-1:] if name in by_pair else each).to(DEVICE)
        for name, each in zip(job.Data._fields, tensors, strict=True)
    ]
    alone[0] = torch.cat([alone[0].new_zeros(1), alone[0].flatten()])[1:].view_as(alone[0])
    costs = op.ROLE_COSTS.prepare("cuda", *alone, **constants, check_range=True)(*alone)
    slack = 3e-7 if INTERPRETED and kernel == "products" else 0  # NumPy's matrix product orders its sums by shape
    torch.testing.assert_close(costs.cpu(), costs_of(comparison)[1:], rtol=slack, atol=0)


def test_products_keep_the_digits_of_float32(launched):
    comparison = comparison_of(case("weights", "stored", (1, 2, 32), "shared", grid=(2, 2)), rand, pairs=1)
    scope = comparison.scope._replace(support=comparison.scope.support.double())
    exact = costs_of(comparison._replace(scope=scope), None)
    torch.testing.assert_close(costs_of(comparison).double(), exact, rtol=3e-7, atol=0)
    assert_ran(launched[0], "products", roles="weights")


@pytest.mark.parametrize("loss", ["rmse", "mae"])
def test_the_two_ptx_instructions_give_exact_sums(launched, loss, monkeypatch):
    def as_documented(builder, text, constraints, handles, types, *_):
        name, operands = text.rstrip(";").split(" ", 1)
        a, b, c = (handles[int(each[1:]) - 1].data for each in operands.split(", ")[1:])
        a, b = (np.ascontiguousarray(each)[..., None].view(np.uint8).astype(np.int64) for each in (a, b))
        results = {"vabsdiff4.u32.u32.u32": (abs(a - b) << [0, 8, 16, 24]).sum(-1), "dp4a.u32.u32": (a * b).sum(-1) + c}
        handle = interpreter.TensorHandle(results[name].astype(np.uint32), handles[0].dtype)
        return SimpleNamespace(get_result=lambda _: handle)

    if INTERPRETED:
        monkeypatch.setattr(windows, "target", lambda: SimpleNamespace(backend="cuda"))
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", as_documented)
    comparison = comparison_of(case("grid", "window", (1, 3, 12), dtype=BYTE, loss=loss, witnesses=9), rand, pairs=1)
    torch.testing.assert_close(costs_of(comparison), costs_of(comparison, None), rtol=3e-7, atol=0)
    assert_ran(launched[0], "windows", packed=True, ptx=torch.version.hip is None)


@pytest.mark.skipif(INTERPRETED, reason="needs the compiler")
def test_shared_roles_and_a_pairs_own_are_multiplied_by_one_instruction():
    instructions = []
    for extras in ("shared", ""):
        tensors, constants = op.flattened(
            comparison_of(case("weights", "stored", (1, 8, 8), extras, grid=(8, 8)), rand)
        )
        with absent_gpu("sm_90", compiling=True) as gpu:
            op.ROLE_COSTS.prepare("cuda", *tensors, **constants, check_range=False)(*tensors)
        instructions.append(set(re.findall(r"mma\.sync|wgmma\.mma_async", gpu.launches[0].kernel.asm["ptx"])))
    assert instructions[0] == instructions[1] != set()


def planned(case, pairs):
    """The launches of `role_costs` on a batch that is never allocated."""
    empty, roles = partial(torch.empty, device="meta"), math.prod(case.grid)
    layers = (roles,) if case.roles in ("masks", "weights") else ()
    kind = {"masks": torch.bool, "weights": SINGLE}.get(case.roles, torch.int32)
    edited, members = (
        empty(pairs, *case.shape, dtype=case.dtypes[0]),
        empty(pairs, *layers, *case.shape[1:], dtype=kind),
    )
    stored = empty(pairs, case.witnesses, *case.shape, dtype=case.dtypes[1])
    images, warps = (stored, None) if case.atlas == "stored" else (edited, empty(case.witnesses, 6))
    tensors = edited, images, warps, None, members, empty(pairs, roles, 4), None, empty(1, 1, roles), None
    reach = math.isqrt(case.witnesses) // 2
    shifts = (-reach, reach) + (reach, -reach) * (case.witnesses - 1) if case.atlas == "window" else ()
    plans = []
    with absent_gpu(), mock.patch.object(cuda, "_launcher", plans.append):
        grid = case.grid if case.roles == "grid" else ()
        cuda.prepare_role_costs(
            *tensors, loss=case.loss, pixel_scale=PixelScale(), grid=grid, shifts=shifts, check_range=True
        )
    return plans


@given(
    st.builds(
        case,
        st.sampled_from(["grid", "grid", "labels", "masks", "weights"]),
        st.sampled_from(["stored", "warped", "window"]),
        st.tuples(st.integers(1, 5), st.integers(2, 3000), st.integers(2, 3000)),
        dtype=st.sampled_from([BYTE, HALF, SINGLE]),
        grid=st.tuples(st.integers(1, 40), st.integers(1, 40)),
        witnesses=st.integers(1, 100),
    )
)
def test_the_batch_does_not_choose_the_order_of_sums(case):
    alone, together = (planned(case, pairs) for pairs in (1, 1000))
    dealing = {"count", "cells", "rows", "BR", "num_warps", "sizes", "FORM"}
    for one, many in zip(alone, together, strict=True):
        assert one.kernel is many.kernel
        assert all(one.arguments[name] == many.arguments[name] for name in one.arguments.keys() - dealing)
        assert many.arguments.get("num_warps", 4) in (1, 2, 4, 8)
