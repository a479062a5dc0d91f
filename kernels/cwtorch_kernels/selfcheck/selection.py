"""Problems for the ops that read a table of costs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.loss.op import REDUCE_GRADES, SMOOTH_GRADES
from cwtorch_kernels.prune.op import PLAN_ROUND
from cwtorch_kernels.select.fields import TOTALS
from cwtorch_kernels.select.op import ADD_TO_TOTALS, SELECT_WITNESS
from cwtorch_kernels.selfcheck.problem import Problem, Rand

PAIRS = 10
MINIATURE = (0.0, 1.5 / 255, 1 / 65535)


class Case(NamedTuple):
    shape: tuple[int, int, int]
    exceptions: int
    dtype: torch.dtype
    extras: str
    """Any of "scoped", "diagnosed", "strided", "totals" (added afterwards too), "pruned" and "smoothed"."""

    @property
    def name(self) -> str:
        size, dtype = "×".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")
        return f"{size}, {self.exceptions} exceptions, {dtype}"


CASES = [
    Case((PAIRS, 9, 6), 0, torch.float32, "scoped diagnosed totals pruned smoothed"),
    Case((270, 2, 16), 0, torch.float32, "diagnosed smoothed"),  # a GPU program takes many pairs
    Case((261, 2, 7), 1, torch.float32, "scoped diagnosed strided"),
    Case((PAIRS, 5, 700), 3, torch.float32, "scoped diagnosed pruned"),  # several tiles of witnesses
    Case((PAIRS, 3, 61), 25, torch.float64, "scoped pruned"),
    Case((PAIRS, 2, 4100), 40, torch.float32, "scoped diagnosed"),  # several tiles of roles
]


def _table(case: Case, rand: Rand) -> Tensor:
    """With ties, broken witnesses, a broken pair and one that is out of range."""
    roles = case.shape[2]
    table = (rand(*case.shape) * roles).floor().to(case.dtype) / roles
    table[1, 0, 3], table[2, :, 2], table[3, 1, 1], table[4, 1, 4] = torch.nan, torch.inf, -1, -torch.inf
    return table.permute(2, 1, 0).contiguous().permute(2, 1, 0) if "strided" in case.extras else table


def _scope(case: Case, rand: Rand) -> tuple[Tensor | None, ...]:
    """support, pixels, least_pixels and allowed; with unusable witnesses, an empty pair and an unknown action."""
    if "scoped" not in case.extras:
        return (None,) * 4
    pairs, count, roles = case.shape
    distinct = 1 if "strided" in case.extras else count  # or else all witnesses share a scope
    support, pixels = (rand(pairs, distinct, roles) < 0.8).to(case.dtype), (30 * rand(pairs, distinct, 5)).int()
    allowed = rand(pairs, count) < 0.7
    support[0, 0, 1:], pixels[5], allowed[6] = 0, 0, False
    allowed[1:5, 0] = allowed[7:10, 1] = True
    return support, pixels, torch.tensor([40], dtype=torch.int32), allowed


def _sources(case: Case, rand: Rand) -> Tensor:
    """One is miniature. Others are bright in just one place, are flat, or are dark in whole steps."""
    source = rand(case.shape[0], 2, 9, 40)
    source[7:10] /= 255
    source[8, 0, 8, 30], source[9], source[0] = 0.5, 0.001, source[0].round() / 255
    return source[..., 1:, :33] if "strided" in case.extras else source


def _closer(read: Tensor) -> Callable[[list[Tensor]], list[Tensor]]:
    def view(results: list[Tensor]) -> list[Tensor]:
        """Before the last round a kernel may guess, but it must ask for something, and only for more than was read."""
        row_steps, now_read = results
        recorded = now_read == torch.where(row_steps > 0, row_steps, read)
        return [(row_steps == 1).any(), (row_steps < read).all(), recorded.all()]

    return view


def _of_case(case: Case, rand: Rand) -> Iterator[Problem]:
    (pairs, count, roles), scoped, diagnostics = case.shape, "scoped" in case.extras, "diagnosed" in case.extras
    table, scope = _table(case, rand), _scope(case, rand)
    reasons = 7 * (rand(pairs) < 0.1).byte() if scoped else None
    totals = rand(len(TOTALS) + roles + 1).double() if diagnostics else None
    counted = rand(pairs) < 0.8 if diagnostics and scoped else None
    decision = {"threshold": 0.9, "exceptions": case.exceptions, "diagnostics": diagnostics}
    constants = {**decision, "locate": scoped, "area": 150, "miniature": MINIATURE}
    tensors = table, *scope, reasons, _sources(case, rand), totals, counted
    yield Problem(f"selection: {case.name}", SELECT_WITNESS, tensors, constants, changes=(7,))
    if "totals" in case.extras:
        found = SELECT_WITNESS.reference(*tensors[:7], None, None, **constants)
        columns = totals, counted, found.reason, found.grade, found.requested, found.local, found.repair, found.blocked
        yield Problem(f"totals: {case.name}", ADD_TO_TOTALS, columns, {"threshold": 0.9}, changes=(0,))
    if "pruned" in case.extras:
        bounds = table if scope[0] is None else torch.where(scope[0] > 0, table, 0)
        read = torch.where(rand(pairs, count, 1) < 0.4, 1, 1 + 3 * (rand(*case.shape) < 0.7)).byte()
        constants = {**decision, "loss": "rmse", "probe_step": 16, "last": True}
        yield Problem(f"pruning: {case.name}", PLAN_ROUND, (bounds, read, *scope), constants)
        if not case.exceptions:
            constants, view = {**constants, "last": False}, _closer(torch.full_like(read, 16))
            yield Problem(
                f"pruning, first round: {case.name}", PLAN_ROUND, (bounds, None, *scope), constants, view=view
            )
    if "smoothed" in case.extras:
        constants = {"exceptions": 0, "temperature": 0.1}
        yield Problem(f"smoothed grades: {case.name}", SMOOTH_GRADES, (table, scope[0], scope[3]), constants)


def problems(rand: Rand) -> Iterator[Problem]:
    for case in CASES:
        yield from _of_case(case, rand)
    for reduction, pairs in [("mean", 1500), ("none", 5)]:
        grades, reason = rand(pairs), torch.zeros(pairs, dtype=torch.uint8)
        grades[:2], reason[0], reason[1] = torch.inf, 4, 4 if reduction == "mean" else 1
        tensors = grades, reason, rand(pairs) < 0.9 if reduction == "mean" else None
        yield Problem(f"loss: {reduction}", REDUCE_GRADES, tensors, {"hinge": 0.3, "reduction": reduction})
