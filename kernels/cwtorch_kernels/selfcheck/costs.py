"""Problems for the scope and cost ops."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.costs import op, reference
from cwtorch_kernels.inputs import Comparison, Layout, PixelScale, Scope, Witnesses
from cwtorch_kernels.scope.op import KEEP_PIXELS, WEIGH_ROLES
from cwtorch_kernels.select.reference import select_witness
from cwtorch_kernels.selfcheck.problem import Problem, Rand, some_roles

BYTE, HALF, BRAIN, SINGLE, DOUBLE = torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64
PAIRS = 3


class Case(NamedTuple):
    roles: str
    atlas: str
    """"stored", "identity", "warped", "shifted" (far shifts) or "window" (a square of shifts, the nearest first)."""
    loss: str
    dtypes: tuple[torch.dtype, torch.dtype]
    shape: tuple[int, int, int]
    extras: str = ""
    """Any of "free", "borders", "channels-last", "scales", "shared" (roles), "unit" (range), "pruned", "searched" and
    "forward"."""
    grid: tuple[int, int] = (2, 3)
    witnesses: int = 3

    @property
    def name(self) -> str:
        types = "/".join(str(each).removeprefix("torch.") for each in dict.fromkeys(self.dtypes))
        return ", ".join(filter(None, [*self[:3], types, "×".join(map(str, self.shape)), self.extras]))


CASES = [
    Case("grid", "stored", "rmse", (SINGLE, SINGLE), (3, 37, 160), "pruned searched"),
    Case("grid", "warped", "rmse", (SINGLE, SINGLE), (1, 28, 28), "free borders", grid=(4, 4)),
    Case("grid", "shifted", "max", (BYTE, BYTE), (1, 18, 64), "borders pruned"),
    Case("grid", "window", "rmse", (SINGLE, SINGLE), (3, 6, 64), "borders scales", grid=(1, 2), witnesses=9),
    Case("grid", "window", "rmse", (BYTE, BYTE), (2, 10, 44), "free borders", grid=(1, 3), witnesses=9),
    Case("labels", "stored", "mae", (HALF, HALF), (3, 19, 21), "channels-last scales", witnesses=2),
    Case("labels", "warped", "max", (SINGLE, BYTE), (2, 9, 11), "borders"),
    Case("masks", "shifted", "rmse", (BRAIN, BYTE), (1, 13, 32), "pruned"),
    Case("weights", "stored", "rmse", (SINGLE, SINGLE), (1, 30, 40), "shared forward"),
    Case("weights", "identity", "rmse", (DOUBLE, DOUBLE), (2, 9, 7), "shared"),
    Case("grid", "shifted", "rmse", (BYTE, BYTE), (3, 19, 101), "free borders scales"),
]
"""Between them they reach each GPU kernel, and each of its shapes."""


def _witnesses(case: Case, images: Tensor, working: torch.dtype, rand: Rand) -> Witnesses:
    if case.atlas in ("stored", "identity"):
        return Witnesses(images)
    if case.atlas == "window":
        steps = range(-(math.isqrt(case.witnesses) // 2), math.isqrt(case.witnesses) // 2 + 1)
        moves = sorted(((-down, -right) for down in steps for right in steps), key=lambda move: math.hypot(*move))
    else:
        moves = list(itertools.islice(itertools.cycle([(0, 0), (2, -3), (-1, 9)]), case.witnesses))
    warps = torch.tensor([[1.0, 0, right, 0, 1, down] for down, right in moves])
    if case.atlas == "warped":
        return Witnesses(images, (warps + 0.4 * rand(len(moves), 6) - 0.2).to(working))
    return Witnesses(images, warps.to(working), tuple(step for move in moves for step in move))


def _known(warps: Tensor, height: int, width: int) -> Tensor:
    points = torch.stack(torch.broadcast_tensors(torch.arange(width), torch.arange(height)[:, None], torch.ones(())))
    u, v = torch.einsum("qij,jyx->iqyx", warps.double().view(-1, 2, 3), points.double())
    inside = (u >= 0) & (u <= width - 1) & (v >= 0) & (v <= height - 1)
    first = inside.byte().argmax(2)
    return torch.stack([first, first + inside.sum(2)], 2).int()


def _marks_by_witness(results: list[Tensor]) -> list[Tensor]:
    """A kernel may mark any cells of a witness that is out of range."""
    marked = (results[0] < 0).any(2, keepdim=True)
    return [torch.where(marked, 0, results[0]), marked]


def _pruned(case: Case, comparison: Comparison, rand: Rand) -> Problem:
    tensors, constants = op.flattened(comparison)
    costs = reference.role_costs(*tensors, **constants, check_range=False)
    steps = torch.tensor([0, 0, 1, 1, 2, 4], dtype=torch.uint8)[(6 * rand(*costs.shape)).long()]

    def allowed(results: list[Tensor]) -> list[Tensor]:
        """A kernel chooses its rows, so a lower bound need only be one, and not a vacuous one."""
        (table,), bounded = results, (steps > 1) & costs.isfinite()
        sound = (table[bounded] <= costs[bounded]).all() & (table[bounded].sum() > 0.2 * costs[bounded].sum())
        return [torch.where(steps > 1, 0, table), sound]

    tensors, constants = (*tensors, torch.ones_like(costs), steps), {**constants, "check_range": False, "probe_step": 4}
    return Problem(f"some costs: {case.name}", op.REFINE_COSTS, tensors, constants, changes=(9,), view=allowed)


def _searched(case: Case, comparison: Comparison) -> Problem:
    """With a first edit that a witness explains, so that most of its cells are skipped."""
    edited, allowed = comparison.edited.clone(), torch.arange(case.witnesses)[None] > 0
    edited[0] = 0.95 * comparison.witnesses.images[0, 1]
    tensors, constants = op.flattened(comparison._replace(edited=edited))
    decision: dict[str, Any] = {"threshold": 0.1, "exceptions": 0, "diagnostics": True}

    def decided(results: list[Tensor]) -> list[Tensor]:
        given: tuple[Any, ...] = results[0][:1], None, None, None, allowed, None, None, None, None
        found = select_witness(*given, **decision, locate=False, area=1, miniature=())
        return [found.grade, found.witness, found.requested, found.local, found.repair, found.blocked]

    constants = {**constants, **decision, "check_range": True}
    return Problem(f"search: {case.name}", op.SEARCH_COSTS, (*tensors, None, None, allowed), constants, view=decided)


def _range(case: Case, dtype: torch.dtype) -> tuple[float, float]:
    """Its low end and its span."""
    return (0.0, 255.0) if dtype == BYTE else (0.0, 1.0) if "unit" in case.extras else (-1.0, 2.0)


def _noise(case: Case, dtype: torch.dtype, leading: tuple[int, ...], rand: Rand) -> Tensor:
    low, span = _range(case, dtype)
    images = (low + span * rand(*leading, *case.shape)).to(dtype)
    return images.movedim(-3, -1).contiguous().movedim(-1, -3) if "channels-last" in case.extras else images


def _weighing(case: Case, layout: Layout, keep: Tensor | None, known: Tensor | None) -> Problem:
    members, working = layout.members, torch.promote_types(case.dtypes[0], SINGLE)
    ones = torch.ones(len(members), math.prod(case.shape[1:]), dtype=working)
    tensors = reference.pool(ones, members, layout.boxes.shape[1], largest=False), members, layout.boxes, keep, known
    return Problem(f"weights: {case.name}", WEIGH_ROLES, tensors, {"grid": layout.grid, "min_support": 0.7})


def comparison_of(case: Case, rand: Rand, pairs: int = PAIRS) -> Comparison:
    """A batch of noise, within its range."""
    working, size = torch.promote_types(case.dtypes[0], SINGLE), case.shape[1:]
    edited = _noise(case, case.dtypes[0], (pairs,), rand)
    images = _noise(case, case.dtypes[1], (pairs, case.witnesses) if case.atlas == "stored" else (pairs,), rand)
    (edit_low, edit_span), (low, span) = (_range(case, dtype) for dtype in case.dtypes)
    pixel_scale = PixelScale(gain=span / edit_span, bias=low - edit_low * span / edit_span, low=low, span=span)
    witnesses = _witnesses(case, images, working, rand)

    layout = some_roles(case.roles, 1 if "shared" in case.extras else pairs, *size, rand, case.grid)
    members = layout.members
    keep = None if case.roles == "grid" else members >= 0 if members.dim() == 3 else members.amax(1) > 0
    if "free" in case.extras or (keep is not None and len(keep) > 1):
        keep = (rand(pairs, *size) < 0.8) & (True if keep is None else keep)
    known = _known(witnesses.warps, *size) if witnesses.warps is not None and "borders" in case.extras else None
    scope = Scope(layout, keep, known, _weighing(case, layout, keep, known).on(None, edited.device)[0])
    count = reference.witness_count(images, witnesses.warps)
    scales = 0.5 + rand(count).to(working) if "scales" in case.extras else None
    return Comparison(edited, witnesses, scope, case.loss, pixel_scale, scales, check_range=True)


def problems_of(case: Case, rand: Rand) -> Iterator[Problem]:
    """Of the three edits, the second holds NaN and the third is out of range."""
    comparison = comparison_of(case, rand)
    edited, (images, warps, _), scope = comparison[:3]
    count, roles, working = reference.witness_count(images, warps), scope.layout.boxes.shape[1], scope.support.dtype
    if edited.is_floating_point():
        edited[1, 0, min(1, case.shape[1] - 1), :4] = torch.nan
        edited[2] *= 9
    yield _weighing(case, *scope[:3])
    inputs, constants = op.flattened(comparison)
    yield Problem(
        f"costs: {case.name}", op.ROLE_COSTS, inputs, {**constants, "check_range": True}, view=_marks_by_witness
    )
    if "pruned" in case.extras:
        yield _pruned(case, comparison, rand)
    if "searched" in case.extras:
        yield _searched(case, comparison)
    if case.loss == "max":
        constants.pop("loss")
        yield Problem(f"worst pixels: {case.name}", op.WORST_PIXELS, inputs[:-1], constants)
    elif edited.is_floating_point() and "forward" not in case.extras:
        costs = reference.role_costs(*inputs, **constants, check_range=False)
        constants |= {"for_edit": True, "for_witnesses": images.is_floating_point()}
        grad = (rand(PAIRS, count, roles) * (rand(PAIRS, count, 1) < 0.7)).to(working)
        yield Problem(f"gradients: {case.name}", op.COST_GRADIENTS, (*inputs, costs, grad, None), constants)
        if case.roles in ("grid", "weights"):
            cells = (count * roles * rand(PAIRS)).long()
            chosen = (
                costs.flatten(1).gather(1, cells[:, None])[:, 0],
                torch.ones((), dtype=working).expand(PAIRS),
                cells,
            )
            yield Problem(f"gradients of one cell: {case.name}", op.COST_GRADIENTS, (*inputs, *chosen), constants)


def problems(rand: Rand) -> Iterator[Problem]:
    for dtype, size, margin in [(torch.bool, (9, 70), 0), (BYTE, (40, 150), 3), (HALF, (21, 19), 11)]:
        free = (rand(PAIRS, *size) < 0.002).to(dtype)
        free = free + 0.01 if dtype == HALF else free
        covered = rand(1, *size) < 0.9 if margin else None
        yield Problem(f"kept pixels: margin {margin}", KEEP_PIXELS, (free, covered), {"margin": margin})
    for case in CASES:
        yield from problems_of(case, rand)
    source = rand(2, 3, 13, 27)
    source[1, 0, 4, 5] = torch.nan  # which the first warp, a whole-pixel move, must not spread
    warps = torch.tensor([[1, 0, 2, 0, 1, -1], [0.96, 0.28, -1.3, -0.28, 0.96, 3.1]])
    yield Problem("warped images", op.WARP_IMAGES, (source, warps), {"low": 0.0})
    yield Problem("warped images: strided, filled", op.WARP_IMAGES, (source.half().mT, warps.double()), {"low": -1.0})
