"""Grades, certificates and repair numbers in plain torch. This module defines the ops; `inputs.py` has the shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cwtorch_kernels.select import fields
from cwtorch_kernels.select.fields import Selection

OFF_GRID = 0.01
"""A value further than this from a whole number of steps, beyond its own rounding, was not stored in such steps."""


def tolerant(costs: Tensor, exceptions: int) -> Tensor:
    """The (s+1)-th largest cost along the last axis: what is left once the s worst roles are excused."""
    return costs.topk(exceptions + 1, dim=-1).values[..., -1]


def certificate(costs: Tensor, grade: Tensor, exceptions: int, active: Tensor) -> Tensor:
    """Theorem 3, per witness (B,Q,M): its first s+1 active roles that cost `grade` or more, or its first broken one."""
    broken = ~costs.isfinite()
    sound = ~broken.any(2, keepdim=True)
    against = torch.where(sound, (costs >= grade[:, None, None]) & active, broken)
    return against & (against.cumsum(2) <= torch.where(sound, exceptions + 1, 1))


def usable_witnesses(
    costs: Tensor, support: Tensor | None, pixels: Tensor | None, least_pixels: Tensor | None, exceptions: int
) -> Tensor:
    """(B,Q): those with more audited roles than exceptions, and enough audited pixels."""
    usable = costs.new_ones(costs.shape[:2], dtype=torch.bool)
    if support is not None:
        usable = usable & ((support > 0).sum(2) > exceptions)
    if pixels is not None and least_pixels is not None:
        usable = usable & (pixels.sum(2) >= least_pixels[:, None])
    return usable


def is_miniature(source: Tensor, origin: float, reach: float, step: float) -> Tensor:
    """(B,): pictures that were scaled down to almost nothing, unlike those that are just dark or flat.

    All their values lie within `reach` of `origin`, yet they vary, and by less than the `step` of a stored image.
    """
    values = source.detach().flatten(1).to(torch.promote_types(source.dtype, torch.float32))
    steps, rounding = (values - origin) / step, values.abs() * (torch.finfo(source.dtype).eps / 2 / step)
    off_grid = ((steps - steps.round()).abs() > OFF_GRID + rounding).any(1)
    return ((values - origin).abs() <= reach).all(1) & (values.amin(1) < values.amax(1)) & off_grid


def select_witness(
    costs: Tensor,
    support: Tensor | None,
    pixels: Tensor | None,
    least_pixels: Tensor | None,
    allowed: Tensor | None,
    reasons: Tensor | None,
    source: Tensor | None,
    totals: Tensor | None,
    counted: Tensor | None,
    *,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    locate: bool,
    area: int,
    miniature: Sequence[float],
) -> Selection:
    """Decide each pair. An invalid one has infinite grades, witnesses and cells of 0, and a repair number of M.

    A witness that is not usable, or has a cost that is not finite, explains nothing. `audited` is the share of `area`
    under the requested witness or, if no witness is left, the largest share. `cell` is q · M + m for the first active
    role that holds the grade. A pair's `reason` is the first that applies, in the order of the code below.

    Args:
        costs: (B,Q,M), float32 or float64, with any strides. The threshold is rounded to that dtype.
        support: (R,K,M). A cell is active where it is above 0, and otherwise costs 0 whatever it holds. None for all.
        allowed: (R,Q) bool, the witnesses of the requested action. None for all.
        reasons: (B,) uint8, other than 0 for pairs already known to be invalid.
        source: (B,C,H,W) or (B,Q,C,H,W) floats with any strides, for `is_miniature`, whose other arguments are
            `miniature`. A kernel stops at the first value beyond reach, which is nearly always among the first it
            tries.
        totals, counted: as for `add_to_totals`, which needs `diagnostics`.
    """
    (pairs, count, roles), device = costs.shape, costs.device
    allowed = costs.new_ones(1, count, dtype=torch.bool) if allowed is None else allowed
    active = costs.new_ones(1, 1, roles, dtype=torch.bool) if support is None else support > 0
    costs = torch.where(active, costs.detach(), 0)
    finite, usable = costs.isfinite(), usable_witnesses(costs, support, pixels, least_pixels, exceptions)
    sound = finite.all(2) & usable

    reason = torch.zeros(pairs, dtype=torch.uint8, device=device) if reasons is None else reasons
    for code, applies in (
        (fields.UNKNOWN_ACTION, ~allowed.any(1)),
        (fields.OUT_OF_RANGE, (finite & (costs < 0)).any((1, 2))),
        (fields.RANGE_TOO_WIDE, False if source is None else is_miniature(source, *miniature)),
        (fields.NOTHING_TO_AUDIT, ~usable.any(1)),
        (fields.NOT_FINITE, ~sound.any(1)),
    ):
        reason = torch.where((reason == fields.VALID) & applies, code, reason)
    valid = reason == fields.VALID
    sound = sound & valid[:, None]

    grades = torch.where(sound, tolerant(costs, exceptions), torch.inf)
    grade, witness = grades.min(1)
    requested, chosen = torch.where(allowed, grades, torch.inf).min(1)
    solved = requested.isfinite()
    proof = (certificate(costs, requested, exceptions, active) & (allowed & usable)[:, :, None]).any(1)
    seen = (witness.new_full((1, 1), area) if pixels is None else pixels.sum(2)).expand(pairs, count)
    audited = torch.where(solved, seen.gather(1, chosen[:, None])[:, 0], seen.amax(1)).to(costs.dtype) / area

    def row(table: Tensor, index: Tensor) -> Tensor:
        return table.expand(costs.shape).take_along_dim(index[:, None, None], 1)[:, 0]

    def cell(value: Tensor, index: Tensor) -> Tensor:
        role = ((row(costs, index) == value[:, None]) & row(active, index)).byte().argmax(1)
        return torch.where(value.isfinite(), index * roles + role, 0) if locate else index.new_empty(0)

    local, repair, blocked = costs.new_empty(0), witness.new_empty(0), valid.new_empty(0, roles)
    if diagnostics:
        floors, over = torch.where(finite & usable[:, :, None], costs, torch.inf).amin(1), costs > threshold
        local = torch.where(valid, tolerant(floors, exceptions), torch.inf)
        repair = torch.where(sound & allowed, over.sum(2), roles).amin(1)  # (9)
        blocked = row(over, chosen) & solved[:, None]
    found = Selection(
        grade=grade,
        witness=witness,
        requested=requested,
        requested_witness=chosen,
        accepted=solved & (requested <= threshold),
        valid=valid,
        reason=reason,
        audited=audited,
        certificate=proof,
        local=local,
        repair=repair,
        blocked=blocked,
        cell=cell(grade, witness),
        requested_cell=cell(requested, chosen),
    )
    if totals is not None:
        add_to_totals(totals, counted, reason, grade, requested, local, repair, blocked, threshold=threshold)
    return found


def add_to_totals(
    totals: Tensor,
    counted: Tensor | None,
    reason: Tensor,
    grade: Tensor,
    requested: Tensor,
    local: Tensor,
    repair: Tensor,
    blocked: Tensor,
    *,
    threshold: float,
) -> None:
    """Add the `counted` pairs (B,) bool, or all, to `totals`: float64 sums of `fields.TOTALS`, then by role."""
    counted = torch.ones_like(reason, dtype=torch.bool) if counted is None else counted
    empty, solved, fits = reason == fields.NOTHING_TO_AUDIT, requested < torch.inf, local <= threshold
    results = [solved, requested <= threshold, fits, fits & (grade > threshold), grade, requested, repair]
    columns = [~empty, *(torch.where(solved, each.to(totals.dtype), 0) for each in results), empty]
    rows = torch.cat([torch.stack(columns, 1), blocked], 1)
    totals[: rows.shape[1]] += torch.where(counted[:, None], rows.detach(), 0).sum(0)


def allocate(costs: Tensor, *_: object, diagnostics: bool, locate: bool, **__: object) -> Selection:
    packing = fields.Packing(costs, diagnostics=diagnostics, locate=locate)
    return Selection(**{name: costs.new_empty(each.shape, dtype=each.dtype) for name, each in packing.fields.items()})
