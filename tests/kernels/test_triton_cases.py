"""Cases for the shapes that only the Triton kernels have, on a GPU or, through `test_triton.py`, in the interpreter."""

import os

import pytest
import torch

from cwtorch_kernels.loss.op import SMOOTH_GRADES
from cwtorch_kernels.prune.op import PLAN_ROUND
from cwtorch_kernels.scope.op import KEEP_PIXELS, WEIGH_ROLES
from cwtorch_kernels.select.fields import RANGE_TOO_WIDE, Selection
from cwtorch_kernels.select.op import SELECT_WITNESS
from cwtorch_kernels.selfcheck import Problem
from cwtorch_kernels.selfcheck.problem import some_roles
from cwtorch_kernels.selfcheck.selection import MINIATURE

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")


@pytest.fixture(autouse=True, params=["interpreter" if INTERPRETED else "triton"])
def backend():
    if not INTERPRETED and not torch.cuda.is_available():
        pytest.skip("needs a GPU; test_triton.py runs it in the interpreter")


def assert_agrees(op, *tensors, changes=(), **constants):
    error, passed = Problem("", op, tensors, constants, changes).errors("cuda", DEVICE)
    assert passed, error


def selection(**changed):
    usual = {"threshold": 0.5, "exceptions": 0, "diagnostics": True, "locate": True, "area": 1, "miniature": MINIATURE}
    return usual | changed


@pytest.mark.parametrize(
    ("size", "margin"), [((1, 1), 1), ((70, 3), 2), ((3, 300), 140), ((90, 140), 9), ((9, 9), 10**9)]
)
def test_a_margin_frees_the_square_around_each_mark(size, margin):
    height, width = size
    marks = [(0, 0), (height - 1, width - 1), (height // 3, 10 * width // 11)]
    free = torch.zeros(3, width, height, dtype=torch.int64).mT
    for b, (y, x) in enumerate(marks):
        free[b, y, x] = -(2**40)
    (keep,) = Problem("", KEEP_PIXELS, (free, None), {"margin": margin}).on("cuda", DEVICE)
    for kept, (y, x) in zip(keep, marks, strict=True):
        distance = torch.maximum((torch.arange(height)[:, None] - y).abs(), (torch.arange(width) - x).abs())
        assert torch.equal(kept, distance > margin)


@pytest.mark.parametrize(("kind", "count"), [("grid", 19), ("labels", 2), ("masks", 3), ("weights", 2)])
def test_roles_are_weighed_under_any_known_columns(kind, count):
    layout = some_roles(kind, 2, 67, 35, lambda *shape: torch.rand(shape))
    known, keep = torch.randint(0, 36, (count, 67, 2), dtype=torch.int32), torch.rand(2, 35, 67).mT < 0.7
    known[0], keep[1, :, :12] = 0, False
    tensors = 300 * torch.rand(len(layout.members), 6), layout.members, layout.boxes, keep, known
    assert_agrees(WEIGH_ROLES, *tensors, grid=layout.grid, min_support=0.25)


def test_a_single_pixel_is_weighed():
    layout, keep = some_roles("grid", 1, 1, 1, None), torch.ones(1, 1, 1, dtype=torch.bool)
    assert_agrees(WEIGH_ROLES, torch.ones(1, 6), layout.members, layout.boxes, keep, None, grid=(2, 3), min_support=0)


@pytest.mark.parametrize(("dtype", "pairs"), [(torch.float16, 6), (torch.float64, 130)])
def test_one_bright_value_anywhere_clears_a_dark_picture(dtype, pairs):
    source = (torch.rand(pairs, 2, 9, 21, 3).movedim(-1, 2)[..., :20] / 255).to(dtype)
    source[1, 0, 0, 0, 0] = source[2, -1, -1, -1, -1] = source[3, 0, -1, -1, -1] = 0.1
    source[4, 1, 1, 4, 7], source[6:] = torch.nan, 0.5
    tensors = torch.rand(pairs, 1, 3), *[None] * 5, source, None, None
    found = Selection(*Problem("", SELECT_WITNESS, tensors, selection()).on("cuda", DEVICE))
    assert (found.reason == RANGE_TOO_WIDE).nonzero().flatten().tolist() == [0, 5]


@pytest.mark.parametrize("diagnostics", [False, True])
def test_a_table_of_many_witnesses_is_spread_over_programs(diagnostics, monkeypatch):
    monkeypatch.setattr("cwtorch_kernels.select.cuda.LONGEST_TABLE", 20)
    costs, totals = (4 * torch.rand(2, 7, 3)).floor() / 4, torch.zeros(24).double()[::2] if diagnostics else None
    tensors = costs, None, None, None, torch.arange(7)[None] > 1, None, None, totals, None
    assert_agrees(SELECT_WITNESS, *tensors, changes=(7,), **selection(diagnostics=diagnostics))


@pytest.mark.parametrize(
    ("loss", "exceptions", "diagnostics"), [("rmse", 1, True), ("mae", 0, False), ("max", 2, True)]
)
def test_early_rounds_of_pruning_guess_as_the_reference_does(loss, exceptions, diagnostics):
    table = torch.rand(3, 9, 1) * torch.rand(3, 9, 40)
    read = torch.tensor([1, 4, 16, 16], dtype=torch.uint8)[torch.randint(4, table.shape)]
    constants = {"loss": loss, "probe_step": 16, "threshold": 0.2, "exceptions": exceptions, "diagnostics": diagnostics}
    assert_agrees(PLAN_ROUND, table, read, None, None, None, torch.rand(3, 9) < 0.5, **constants, last=False)


def test_a_tiny_temperature_gives_the_grade_and_its_cell():
    costs = torch.rand(3, 5, 7)
    costs[2] = 0
    constants = {"exceptions": 0, "temperature": 1e-12}
    value, slopes = Problem("", SMOOTH_GRADES, (costs, None, None), constants).on("cuda", DEVICE)
    assert torch.equal(value, costs.amax(2).amin(1))
    torch.testing.assert_close(slopes[:2], (costs == value[:, None, None]).float()[:2])
    torch.testing.assert_close(slopes[2], torch.full((5, 7), 1 / 35))


if INTERPRETED:

    @triton.jit
    def faulty(values, FAULT: tl.constexpr):
        own = values + 4 * tl.program_id(0) + tl.arange(0, 4)
        tl.store(own, 1.0)
        if FAULT != "load races" and FAULT != "stores race":
            tl.debug_barrier()
        if FAULT == "stores race":
            tl.store(own, 2.0)
        elif FAULT == "not aligned":
            tl.load((values.to(tl.pointer_type(tl.uint8)) + 1).to(tl.pointer_type(tl.float32)))
        elif FAULT == "another program":
            tl.load(values + 7)
        else:
            tl.load(own + 4 * tl.program_id(0) if FAULT == "out of bounds" else own)

    @pytest.mark.parametrize("fault", ["out of bounds", "not aligned", "load races", "stores race", "another program"])
    def test_the_strict_interpreter_notices(fault):
        faulty[(2,)](torch.zeros(8), None)
        with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
            faulty[(2,)](torch.zeros(12)[:8], fault)
