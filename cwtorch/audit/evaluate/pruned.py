"""An exact audit that reads few cells.

The grade needs every cell of the best witness, but of each other one only proof that s+1 cells cost more. A probe of
a few rows gives a lower bound on every cell, since the other rows can only add to it. That often is the proof;
otherwise it shows which cells to try, and what those leave undecided is evaluated in full. The number of rounds is
fixed, so a GPU runs them all and nothing is read on the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.audit.costs import Comparison
from cwtorch.audit.verdict import Evidence
from cwtorch_kernels.certify.op import certify_op
from cwtorch_kernels.certify.reference import tolerant
from cwtorch_kernels.dispatch import eager

SPARE = 4
"""Cells tried where the s+1 most promising did not suffice."""
LEAST_WITNESSES, LEAST_SIDE = 8, 16
LONG_STRIDE = 1 << 14
"""Pixels from one probed row to the next, above which the probe takes a tenth of a full evaluation or less."""
LEAST_WORK = {"cpu": 1 << 26, "cuda": 1 << 30}
"""Stored values below which a full evaluation takes less time than planning. A warped value counts as four."""


def _side(comparison: Comparison) -> float:
    """The height of a typical role."""
    return float(comparison.edited.shape[2] / math.sqrt(comparison.scope.support.shape[1]))


def _step(comparison: Comparison) -> int:
    """The probe reads one row in this many."""
    return LEAST_SIDE * (1 + (_side(comparison) >= 2 * LEAST_SIDE))


def _alike(probe: Tensor, grades: Tensor) -> Tensor:
    """Close rivals (B,Q) whose costs are all alike, as under noise. No few cells can beat those."""
    return grades < torch.minimum(1.5 * grades.amin(1, keepdim=True), 1.8 * probe.mean(2))


def pays(comparison: Comparison, exceptions: int) -> bool:
    """Whether `search` is likely to beat a full evaluation."""
    edited, (pictures, warps, whole) = comparison.edited, comparison.witnesses
    count = pictures.shape[1] if warps is None else warps.shape[0]
    if count < LEAST_WITNESSES or edited.device.type not in LEAST_WORK:
        return False
    work = edited.numel() * count * (1 if warps is None or whole else 4)
    few_cells = 8 * (exceptions + 1) <= comparison.scope.support.shape[1]
    if work < LEAST_WORK[edited.device.type] or not few_cells or _side(comparison) < LEAST_SIDE:
        return False
    cheap_probe = edited.shape[3] * _step(comparison) >= LONG_STRIDE
    if cheap_probe or not (edited.is_cpu and eager() and len(edited) >= 4):
        return True
    with torch.no_grad():  # where the first pair is like noise, the probe of the others would be wasted too
        probe = comparison.first().thinned(_step(comparison)).costs()[0]
        return not _alike(probe, probe.amax(2)).all()


class _Rows(NamedTuple):
    """Each witness (B,Q), judged alone."""

    grades: Tensor
    """Infinite if one of its costs is."""
    worst: Tensor
    """(B,Q,M) flags on s+1 cells that cost its grade or more."""
    blocked: Tensor | None
    """How many cells exceed the threshold, if there is one."""


def _rows(costs: Tensor, exceptions: int, threshold: float | None = None) -> _Rows:
    """The selection kernel, on tables of one witness each, is many times faster than `topk`."""
    tables, counts = costs.reshape(-1, 1, costs.shape[2]), threshold is not None
    found = certify_op(tables, None, None, None, threshold or 0.0, min(exceptions, costs.shape[2] - 1), counts)
    return _Rows(
        found[0].view(costs.shape[:2]), found[5].view(costs.shape), found[8].view(costs.shape[:2]) if counts else None
    )


def _contenders(grades: Tensor, settled: Tensor | None, allowed: Tensor | None) -> Tensor:
    """The witnesses (B,Q) that no settled one beats, overall or within the action. Ties go to the lowest index."""
    order = torch.arange(grades.shape[1], device=grades.device)
    bar, leader = (grades if settled is None else torch.where(settled, grades, torch.inf)).min(1, keepdim=True)
    unbeaten = torch.where(order <= leader, grades <= bar, grades < bar)
    if allowed is None:
        return unbeaten
    return unbeaten | (allowed & _contenders(grades, allowed if settled is None else settled & allowed, None))


def _undecided(rows: _Rows, complete: Tensor, allowed: Tensor | None) -> Tensor:
    """The witnesses (B,Q) that may still change the grade or, where roles are counted, the repair number."""
    undecided = _contenders(rows.grades, complete, allowed)
    if rows.blocked is not None:  # a broken witness blocks every role
        counted = complete if allowed is None else complete & allowed
        fewer = rows.blocked < torch.where(counted, rows.blocked, rows.worst.shape[2]).amin(1, keepdim=True)
        undecided |= fewer if allowed is None else fewer & allowed
    return undecided & ~complete


class _Table:
    """A lower bound on each cost (B,Q,M), which is exact where it is not `unknown`. It starts from the probe."""

    def __init__(self, comparison: Comparison, units: Tensor | None, step: int) -> None:
        self._comparison, self._units = comparison, units
        probe, self.stray = self.evaluate(comparison.thinned(step), None)
        self.costs = probe * (1 - 1e-4)  # its sums are rounded in another order
        self.unknown = torch.ones_like(probe, dtype=torch.bool)

    def evaluate(self, comparison: Comparison, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        costs, stray = comparison.costs(wanted)
        return costs if self._units is None else costs / self._units, stray

    def add(self, wanted: Tensor) -> None:
        wanted = wanted & self.unknown
        if _none(wanted):
            return
        costs, stray = self.evaluate(self._comparison, None if _none(~wanted) else wanted)
        self.costs, self.unknown, self.stray = (
            torch.where(wanted, costs, self.costs),
            self.unknown ^ wanted,
            self.stray | stray,
        )

    def floors(self, exact: bool) -> Tensor:
        """Each role's least finite cost (B,1,M): among the exact ones, or a lower bound on it."""
        costs = torch.where(self.unknown, torch.inf, self.costs) if exact else self.costs
        return costs.nan_to_num(torch.inf, torch.inf).amin(1, keepdim=True)


def _none(flags: Tensor) -> bool:
    """Whether no flag is set, where asking is free. On a GPU it would stall, so the empty round runs instead."""
    return flags.is_cpu and eager() and not flags.any()


def _narrow(table: _Table, allowed: Tensor | None, threshold: float | None, exceptions: int, step: int) -> None:
    """Evaluate cells until the table gives the grades and, with a `threshold`, the diagnostics."""
    probe, (grades, promising, _) = table.costs, _rows(table.costs, exceptions)
    least = grades.amin(1, keepdim=True)

    # The likely best witnesses. Of the others the likely worst cells, unless their lower bounds should suffice.
    complete = _contenders(grades, None, allowed) | _alike(probe, grades)
    table.add(complete[:, :, None] | (promising & (grades < math.sqrt(step) * least)[:, :, None]))
    if _none(~complete):
        return

    # More cells of the witnesses still standing, and the likely worst roles.
    rows = _rows(table.costs, exceptions, threshold)
    undecided = _undecided(rows, complete, allowed)
    wanted = undecided[:, :, None]
    if not _none(undecided):
        wanted = wanted & _rows(probe, exceptions + SPARE).worst
    if threshold is not None:
        floors = table.floors(exact=True)
        wanted = wanted | ((floors >= tolerant(floors, exceptions)[:, :, None]) & (table.costs < floors))
    table.add(wanted)

    # The best of those that still stand, which often beats the rest.
    if not _none(undecided):
        grades = _rows(table.costs, exceptions).grades
        leading = _contenders(grades, None, allowed)
        table.add(leading[:, :, None])
        undecided = _undecided(_rows(table.costs, exceptions, threshold), complete | leading, allowed)

    # Whatever could still change a field. The local score is at least that of the lower bounds.
    wanted = undecided[:, :, None]
    if threshold is not None:
        floors, least = table.floors(exact=True), tolerant(table.floors(exact=False), exceptions)[:, :, None]
        wanted = wanted | ((floors > least) & (table.costs < floors))
    table.add(wanted)


def search(
    comparison: Comparison,
    units: Tensor | None,
    allowed: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
) -> Evidence:
    """Evidence from which `decide` gives the verdict of a full evaluation. Costs are divided by `units` (Q,1)."""
    step = _step(comparison)
    with torch.no_grad():
        table = _Table(comparison, units, step)
        _narrow(table, allowed, threshold if diagnostics else None, exceptions, step)
        local = tolerant(table.floors(exact=True)[:, 0], exceptions) if diagnostics else None
    costs = table.costs
    if torch.is_grad_enabled() and (comparison.edited.requires_grad or comparison.witnesses.images.requires_grad):
        # A grade is one cell of its witness, so only those cells are evaluated again for the gradient.
        deciding = ~table.unknown.any(2, keepdim=True) & (costs == _rows(costs, exceptions).grades[:, :, None])
        costs = torch.where(deciding, table.evaluate(comparison, deciding)[0], costs)
    return Evidence(costs, comparison.scope.active, comparison.scope.audited, table.stray, local)
