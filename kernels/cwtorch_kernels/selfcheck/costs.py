"""Problems for the scope and cost ops."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.costs import op, reference
from cwtorch_kernels.inputs import Comparison, Levels, Scope, Witnesses
from cwtorch_kernels.scope.op import KEEP_PIXELS, WEIGH_ROLES
from cwtorch_kernels.selfcheck.problem import Problem, Rand, some_roles

BYTE, HALF, BRAIN, SINGLE, DOUBLE = torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64
PAIRS = 3


class Case(NamedTuple):
    roles: str
    atlas: str
    """"stored", "identity", "warped", "shifted" (three far shifts) or "window" (all within one pixel)."""
    loss: str
    dtypes: tuple[torch.dtype, torch.dtype]
    shape: tuple[int, int, int]
    extras: str = ""
    """Any of "free", "borders", "channels-last", "scales", "shared" (roles) and "pruned"."""
    grid: tuple[int, int] = (2, 3)

    @property
    def name(self) -> str:
        types = "/".join(str(each).removeprefix("torch.") for each in dict.fromkeys(self.dtypes))
        return ", ".join(filter(None, [*self[:3], types, "×".join(map(str, self.shape)), self.extras]))


CASES = [
    Case("grid", "stored", "rmse", (SINGLE, SINGLE), (3, 37, 160), "pruned"),
    Case("grid", "warped", "rmse", (SINGLE, SINGLE), (1, 28, 28), "free borders"),
    Case("grid", "shifted", "max", (BYTE, BYTE), (1, 70, 256), "borders pruned"),
    Case("grid", "window", "rmse", (SINGLE, SINGLE), (3, 16, 96), "borders scales"),
    Case("labels", "stored", "mae", (HALF, HALF), (3, 19, 21), "channels-last scales"),
    Case("labels", "warped", "max", (SINGLE, BYTE), (2, 19, 21), "borders"),
    Case("masks", "shifted", "rmse", (BRAIN, BYTE), (1, 13, 32), "pruned"),
    Case("weights", "identity", "rmse", (DOUBLE, DOUBLE), (2, 9, 7), "shared"),
]


def _witnesses(case: Case, images: Tensor, working: torch.dtype, rand: Rand) -> Witnesses:
    if case.atlas in ("stored", "identity"):
        return Witnesses(images)
    window = [(down, right) for down in (0, -1, 1) for right in (0, 1, -1)]
    moves = window if case.atlas == "window" else [(0, 0), (2, -3), (-1, 9)]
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


def _of_case(case: Case, rand: Rand) -> Iterator[Problem]:
    working, size = torch.promote_types(case.dtypes[0], SINGLE), case.shape[1:]
    edited, images = (
        (255 * rand(*leading, *case.shape) if dtype == BYTE else 2 * rand(*leading, *case.shape) - 1).to(dtype)
        for leading, dtype in zip(
            [(PAIRS,), (PAIRS, 3) if case.atlas == "stored" else (PAIRS,)], case.dtypes, strict=True
        )
    )
    if "channels-last" in case.extras:
        edited, images = (each.movedim(-3, -1).contiguous().movedim(-1, -3) for each in (edited, images))
    if edited.is_floating_point():
        edited[1, 0, 1, :4] = torch.nan
        edited[2] *= 9
    (edit_low, edit_span), (low, span) = ((0.0, 255.0) if dtype == BYTE else (-1.0, 2.0) for dtype in case.dtypes)
    levels = Levels(gain=span / edit_span, bias=low - edit_low * span / edit_span, low=low, span=span)
    witnesses = _witnesses(case, images, working, rand)
    count = reference.witness_count(images, witnesses.warps)

    layout = some_roles(case.roles, 1 if "shared" in case.extras else PAIRS, *size, rand, case.grid)
    members, roles = layout.members, layout.boxes.shape[1]
    keep = None if case.roles == "grid" else members >= 0 if members.dim() == 3 else members.amax(1) > 0
    if "free" in case.extras or (keep is not None and len(keep) > 1):
        keep = (rand(PAIRS, *size) < 0.8) & (True if keep is None else keep)
    known = _known(witnesses.warps, *size) if witnesses.warps is not None and "borders" in case.extras else None
    full = reference.pool(torch.ones(len(members), size[0] * size[1], dtype=working), members, roles, largest=False)
    tensors, options = (full, members, layout.boxes, keep, known), {"grid": layout.grid, "min_support": 0.7}
    yield Problem(f"weights: {case.name}", WEIGH_ROLES, tensors, options)

    scope = Scope(layout, keep, known, WEIGH_ROLES.reference(*tensors, **options).support)
    scales = 0.5 + rand(count).to(working) if "scales" in case.extras else None
    comparison = Comparison(edited, witnesses, scope, case.loss, levels, scales)
    inputs, constants = op.flattened(comparison)
    yield Problem(
        f"costs: {case.name}", op.ROLE_COSTS, inputs, {**constants, "check_range": True}, view=_marks_by_witness
    )
    if "pruned" in case.extras:
        yield _pruned(case, comparison, rand)
    if case.loss == "max":
        constants.pop("loss")
        yield Problem(f"worst pixels: {case.name}", op.WORST_PIXELS, inputs[:-1], constants)
    elif edited.is_floating_point():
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
        yield from _of_case(case, rand)
