"""An exact audit that reads few cells.

The grade needs every cell of the best witness, but only s+1 costly cells of each other one. A probe of a few rows
guesses which those are. The guess only orders the work: whatever the exact cells leave undecided is then
evaluated in full. The number of rounds is fixed, so nothing is read on the host.
"""

import math

import torch
from torch import Tensor

from cwtorch.audit.costs import Comparison
from cwtorch.audit.verdict import Evidence
from cwtorch_kernels.certify.reference import tolerant

SPARE = 1
"""Cells tried beyond the s+1 that could suffice."""
LEAST_WITNESSES, LEAST_SIDE = 8, 16
LEAST_WORK = {"cpu": 1 << 26, "cuda": 1 << 30}
"""Stored values below which a full evaluation takes less time than planning. A warped value counts as four."""


def _side(comparison: Comparison) -> float:
    """The height of a typical role."""
    return float(comparison.edited.shape[2] / math.sqrt(comparison.scope.support.shape[1]))


def pays(comparison: Comparison, exceptions: int) -> bool:
    """Whether `search` is likely to beat a full evaluation."""
    edited, (pictures, warps, whole) = comparison.edited, comparison.witnesses
    count = pictures.shape[1] if warps is None else warps.shape[0]
    if count < LEAST_WITNESSES or edited.device.type not in LEAST_WORK:
        return False
    work = edited.numel() * count * (1 if warps is None or whole else 4)
    few_cells = 4 * (exceptions + 1 + SPARE) <= comparison.scope.support.shape[1]
    return work >= LEAST_WORK[edited.device.type] and few_cells and _side(comparison) >= LEAST_SIDE


def _top(values: Tensor, count: int) -> Tensor:
    """Flags on the `count` largest along the last axis."""
    indices = values.topk(min(count, values.shape[-1]), sorted=False).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter_(-1, indices, True)


def _contenders(grades: Tensor, settled: Tensor, allowed: Tensor | None) -> Tensor:
    """The witnesses (B,Q) that no settled one beats, overall or within the action. Ties go to the lowest index."""
    order = torch.arange(grades.shape[1], device=grades.device)
    bar, leader = torch.where(settled, grades, torch.inf).min(1, keepdim=True)
    unbeaten = torch.where(order <= leader, grades <= bar, grades < bar)
    return unbeaten if allowed is None else unbeaten | (allowed & _contenders(grades, settled & allowed, None))


class _Table:
    """The cells evaluated so far. Unknown ones are 0, so a witness's grade here is a lower bound."""

    def __init__(self, comparison: Comparison, units: Tensor | None, wanted: Tensor) -> None:
        self._comparison, self._units = comparison, units
        self.known = wanted
        self.costs, self.stray = self.evaluate(wanted)

    def evaluate(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        costs, stray = self._comparison.costs(wanted)
        return costs if self._units is None else costs / self._units, stray

    def add(self, wanted: Tensor) -> None:
        costs, stray = self.evaluate(wanted & ~self.known)
        self.known, self.costs, self.stray = self.known | wanted, self.costs + costs, self.stray | stray

    def grades(self, exceptions: int) -> Tensor:
        return torch.where(self.costs.sum(2) < torch.inf, tolerant(self.costs, exceptions), torch.inf)

    def floors(self) -> Tensor:
        """An upper bound (B,M) on each role's least finite cost; exact where its whole column is known."""
        return torch.where(self.known, self.costs.nan_to_num(torch.inf, torch.inf), torch.inf).amin(1)


def _first_cells(comparison: Comparison, units: Tensor | None, allowed: Tensor | None, exceptions: int) -> Tensor:
    """All cells of the likely best witnesses, and the likely worst cells of the others."""
    step = int(min(max(_side(comparison) / 2, LEAST_SIDE), 2 * LEAST_SIDE, comparison.edited.shape[2]))
    guess = comparison.thinned(step).costs()[0].nan_to_num(torch.inf, torch.inf)
    guess = guess if units is None else guess / units
    grades = tolerant(guess, exceptions)
    likely = _contenders(grades, torch.ones_like(grades, dtype=torch.bool), allowed)
    # A probe cannot find the worst cells of a close rival whose costs are all alike, as under noise.
    likely |= (grades < 1.2 * grades.amin(1, keepdim=True)) & (grades < 1.25 * guess.mean(2))
    return likely[:, :, None] | _top(guess, exceptions + 1 + SPARE)


def search(
    comparison: Comparison,
    units: Tensor | None,
    allowed: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
) -> Evidence:
    """Evidence from which `decide` gives the verdict of a full evaluation. Costs are divided by `units` (Q,1)."""
    local = None
    with torch.no_grad():
        table = _Table(comparison, units, _first_cells(comparison, units, allowed, exceptions))
        grades = table.grades(exceptions)
        settled = table.known.all(2) & (grades < torch.inf)
        undecided = _contenders(grades, settled, allowed)
        if not diagnostics:
            table.add(undecided[:, :, None])
        else:
            # The repair number stands unless another witness may block fewer roles.
            blocked, roles = (table.costs > threshold).sum(2), table.costs.shape[2]
            eligible = grades < torch.inf if allowed is None else allowed & (grades < torch.inf)
            undecided |= eligible & (blocked < torch.where(settled & eligible, blocked, roles).amin(1, keepdim=True))
            # The local score stands unless a role that is not wholly known may exceed those that are.
            table.add(undecided[:, :, None] | _top(table.floors(), exceptions + 1 + SPARE)[:, None])
            floors = table.floors()
            table.add((floors > tolerant(torch.where(table.known.all(1), floors, 0), exceptions)[:, None])[:, None])
            local = tolerant(table.floors(), exceptions)
    costs = table.costs
    if torch.is_grad_enabled() and (comparison.edited.requires_grad or comparison.witnesses.images.requires_grad):
        # A grade is one cell of its witness, so only those cells are evaluated again for the gradient.
        deciding = table.known.all(2, keepdim=True) & (costs == table.grades(exceptions)[:, :, None])
        costs = torch.where(deciding, table.evaluate(deciding)[0], costs)
    return Evidence(costs, comparison.scope.active, comparison.scope.audited, table.stray, local)
