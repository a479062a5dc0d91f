"""One round of pruning in plain torch. This module defines the op; `inputs.py` has the shapes.

The table holds a lower bound on each cost, from one row in some step, or the cost itself where that step is 1. A
verdict needs every cost of the best witnesses, but of the others only proof that they are worse, which a lower bound
can give. Early rounds guess which cells will give that proof, from how many rows. The last asks for whatever is still
in doubt, so that a selection from the table equals that from all costs. A kernel may guess differently, which changes
only the time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.select.reference import tolerant, usable_witnesses

POWERS = {"rmse": 2, "mae": 1, "max": 8}
"""A cost to this power grows in proportion to the rows that are read; for a maximum, roughly."""
CAUTION = 1.25
"""A cell is read this many times more closely than its estimate says will do."""
ALIKE = 1.5
"""A witness whose grade is within this factor of the best, and of its mean cost, is like noise. It is read in full."""


class Round(NamedTuple):
    """Both are (B,Q,M) uint8."""

    row_steps: Tensor
    """The step at which to read each cell now, or 0."""
    read: Tensor
    """The step of each cell once that is done."""


def _first_least(values: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """The least of `values` (B,Q) among the flagged ones, and the first index with it; each (B,1)."""
    least, index = torch.where(among, values, torch.inf).min(1, keepdim=True)
    return least, index


def _largest(values: Tensor, count: Tensor | int) -> Tensor:
    """Flags on the `count` largest along the last axis, and on those that tie with them."""
    ranks = (values.new_zeros(*values.shape[:-1], 1, dtype=torch.int64) + count - 1).clamp(0, values.shape[-1] - 1)
    return values >= values.sort(descending=True).values.gather(-1, ranks)


def plan_round(
    table: Tensor,
    read: Tensor | None,
    support: Tensor | None,
    pixels: Tensor | None,
    least_pixels: Tensor | None,
    allowed: Tensor | None,
    *,
    loss: str,
    probe_step: int,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    last: bool,
) -> Round:
    """`read` is that of the round before; after the probe it is None, for `probe_step` everywhere.

    The other tensors are those of a selection. A pair with a negative cell is out of range, and is read no further.
    """
    read = torch.full_like(table, probe_step, dtype=torch.uint8) if read is None else read
    usable = usable_witnesses(table, support, pixels, least_pixels, exceptions)
    finite, exact, order = table.isfinite(), read == 1, torch.arange(table.shape[1], device=table.device)
    sound = usable & finite.all(2)
    asked = sound if allowed is None else sound & allowed
    bounds = torch.where(finite & usable[:, :, None], table, torch.inf)
    estimates = bounds * read ** (1 / POWERS[loss])
    # The last round trusts only witnesses that were read in full.
    trusted = exact.all(2) if last else sound
    in_full, bars = (
        torch.zeros_like(sound),
        torch.full_like(table, -1),
    )  # witnesses to read in full; what cells must exceed

    # The grade: every rival needs s+1 cells above the leader's, overall and within the action.
    proved, likely = tolerant(bounds, exceptions), tolerant(estimates, exceptions)
    for among in (sound, asked):
        bar, leader = _first_least(likely, among & trusted)
        rivals = among & torch.where(order <= leader, proved <= bar, proved < bar)
        in_full = in_full | (rivals if last else among & (order == leader))
        chosen = rivals[:, :, None] & _largest(estimates, exceptions + 1)
        bars = torch.where(chosen, bars.maximum(bar[:, :, None]), bars)

    if not last:
        in_full = in_full | (sound & (likely < ALIKE * estimates.mean(2).minimum(_first_least(likely, sound)[0])))

    alone = torch.zeros_like(exact)  # single cells to read in full
    if diagnostics:
        # The repair number: every rival needs as many cells above the threshold as the leader has.
        fewest, leader = _first_least((estimates > threshold).sum(2).to(table.dtype), asked & trusted)
        rivals = asked & ((bounds > threshold).sum(2) < fewest)
        in_full = in_full | (rivals if last else asked & (order == leader))
        chosen = rivals[:, :, None] & _largest(estimates, fewest.clamp(max=table.shape[2]).long()[:, :, None])
        bars = torch.where(chosen, bars.clamp(min=threshold), bars)

        # The local score: a role whose best known cost is above it needs a better one, or proof that there is none.
        ceilings, floors = torch.where(exact, bounds, torch.inf).amin(1, keepdim=True), estimates.amin(1, keepdim=True)
        if last:
            alone = (ceilings > tolerant(bounds.amin(1, keepdim=True), exceptions)[:, :, None]) & (bounds < ceilings)
        else:
            alone = (ceilings >= tolerant(floors, exceptions)[:, :, None]) & (estimates == floors)
            alone = alone & (alone.cumsum(1) == 1)
            worst = _largest(floors, exceptions + 1) & ceilings.isfinite()  # estimates alone would pick the wrong roles
            bars = torch.where(worst, bars.maximum(floors), bars)

    steps = ((estimates / bars) ** POWERS[loss] / CAUTION).nan_to_num(1).clamp(min=1).log2().floor().exp2()
    steps = torch.where((bounds <= bars) & (not last), steps.minimum(read // 2), 0)
    steps = torch.where(in_full[:, :, None] | alone, 1, steps)
    steps = torch.where(exact | bounds.isinf() | (finite & (table < 0)).any((1, 2), keepdim=True), 0, steps).byte()
    return Round(steps, torch.where(steps > 0, steps, read))


def allocate(table: Tensor, *_: object, **__: object) -> Round:
    return Round(*(table.new_empty(table.shape, dtype=torch.uint8) for _ in Round._fields))
