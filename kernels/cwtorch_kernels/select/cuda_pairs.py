"""The Triton kernel that decides pairs. `cuda_tables.py` describes its tiles.

It reads a tile of whole rows at a time, keeps all else in registers, and writes each result once. So its threads share
nothing through memory, and nothing has to be cleared first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cwtorch_kernels.select import fields
from cwtorch_kernels.select.cuda_miniature import is_miniature
from cwtorch_kernels.select.cuda_tables import (
    INF,
    any_of,
    count_roles,
    first_least,
    is_allowed,
    lower,
    magnitudes,
    own_pairs,
    read_cells,
    tolerant,
    usable_witnesses,
    witnesses_from,
)
from cwtorch_kernels.select.cuda_totals import NOTHING_TO_AUDIT, add_blocked, add_results, is_counted

VALID, NOT_FINITE = tl.constexpr(fields.VALID), tl.constexpr(fields.NOT_FINITE)
OUT_OF_RANGE, RANGE_TOO_WIDE = tl.constexpr(fields.OUT_OF_RANGE), tl.constexpr(fields.RANGE_TOO_WIDE)
UNKNOWN_ACTION = tl.constexpr(fields.UNKNOWN_ACTION)
USABLE, SEEN, BROKEN, NEGATIVE, OVER, NOTES = map(tl.constexpr, range(6))
"""The columns of `Summary.notes`, and their number."""


class Extras(NamedTuple):
    """Tensors that `reference.select_witness` describes, or their strides."""

    reasons: Any
    totals: Any
    counted: Any


class Summary(NamedTuple):
    """What is left of a table that is too large for one program a pair. `cuda_rows.py` makes it."""

    notes: Any
    """(B,Q,NOTES) int32."""
    grades: Any
    """(B,Q): each witness's (s+1)-th largest cost."""
    local: Any
    """(B,), or None without diagnostics."""


@triton.jit
def field(block: tl.tensor, offset: int, dtype: tl.constexpr) -> tl.tensor:
    return (block + offset).to(tl.pointer_type(dtype))


@triton.jit
def _store(block: tl.tensor, offset: int, place: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """In the dtype of `values`; flags take a byte each."""
    dtype: tl.constexpr = tl.uint8 if values.dtype == tl.int1 else values.dtype
    tl.store(field(block, offset, dtype) + place, values.to(dtype), mask)


@triton.jit
def evidence_against(
    sizes: tl.tensor,
    active: tl.tensor,
    broken: tl.tensor,
    requested: tl.tensor,
    exceptions: tl.tensor,
    before: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """`reference.certificate`, for rows with `before` costly cells in earlier tiles; and this tile's costly cells."""
    costly = active & (sizes >= tl.where(broken, INF, requested))
    return costly & (before + tl.cumsum(costly.to(tl.int32), 2) <= tl.where(broken, 1, exceptions + 1)), costly


@triton.jit
def first_role(flags: tl.tensor, role: tl.tensor, roles: int) -> tl.tensor:
    """The first flagged role in each row, or else `roles`."""
    return tl.min(tl.where(flags, role, roles), 2, keep_dims=True)


@triton.jit
def cell_number(q: tl.tensor, role: tl.tensor, roles: int, grade: tl.tensor) -> tl.tensor:
    return tl.where(grade < INF, q.to(tl.int64) * roles + role, 0)


@triton.jit
def _cell(
    table: tl.tuple, steps: tl.tuple, b: tl.tensor, q: tl.tensor, role: tl.tensor, roles: int, grade: tl.tensor
) -> tl.tensor:
    costs, active = read_cells(table, steps, b, q, role, roles)
    return cell_number(q, first_role(active & (costs == grade), role, roles), roles, grade)


@triton.jit
def _first_reason(reason: tl.tensor, applies: tl.tensor, code: tl.constexpr) -> tl.tensor:
    return tl.where((reason == VALID) & applies, code, reason)


@triton.jit(do_not_specialize=["pairs", "count", "bands", "exceptions", "area"])
def decide_pairs(
    table: tl.tuple,
    extras: tl.tuple,
    source: tl.tensor,
    summary: tl.tuple,
    block: tl.tensor,
    steps: tl.tuple,
    extra_steps: tl.tuple,
    picture: tl.tuple,
    at: tl.tuple,
    pairs: int,
    count: int,
    roles: int,
    bands: int,
    exceptions: tl.tensor,
    area: tl.int64,
    threshold: tl.float64,
    MINIATURE: tl.constexpr,
    SUMMARISED: tl.constexpr,
    DIAGNOSTICS: tl.constexpr,
    LOCATE: tl.constexpr,
    BB: tl.constexpr,
    BQ: tl.constexpr,
    BM: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    """Fill the fields that lie `at` offsets in `block`. If SUMMARISED, all but those that name roles."""
    real: tl.constexpr = table.costs.dtype.element_ty
    b, exists = own_pairs(pairs, BB)
    role, limit = tl.arange(0, BM)[None, None, :], tl.full((), threshold, real)

    # Each of these keeps a running result for each place in the tile.
    grades, witnesses = tl.full((BB, BQ, 1), INF, real), tl.zeros((BB, BQ, 1), tl.int32)
    asked_grades, asked_witnesses, asked_seen, most_seen = grades, witnesses, witnesses, witnesses
    repairs, floors = witnesses + roles, tl.full((BB, BQ, BM), INF, real)
    some_allowed, some_usable = tl.zeros((BB, BQ, 1), tl.int1), tl.zeros((BB, BQ, 1), tl.int1)
    lowest = tl.zeros((BB, BQ, BM), real)  # of the finite costs
    for first in range(0, count, BQ):
        q = witnesses_from(first, count, BQ)[0]
        if not SUMMARISED:
            costs, active = read_cells(table, steps, b, q, role, roles)
            usable, seen = usable_witnesses(table, steps, b, q, count_roles(active), exceptions, bands)
            sizes = magnitudes(costs)
            broken, over = tl.max(sizes, 2, keep_dims=True) == INF, count_roles(sizes > limit)
            own = tolerant(sizes, exceptions)
            lowest = tl.minimum(lowest, tl.where(tl.abs(costs) < INF, costs, 0))
            floors = tl.minimum(floors, tl.where(usable, sizes, INF))
        else:
            notes = summary.notes + (b * count + q) * NOTES
            usable, seen = tl.load(notes + USABLE) != 0, tl.load(notes + SEEN)
            broken, over = tl.load(notes + BROKEN) != 0, tl.load(notes + OVER)
            own = tl.load(summary.grades + b * count + q)
            lowest -= tl.load(notes + NEGATIVE).to(real)
        allowed = is_allowed(table, steps, b, q)
        own = tl.where(usable & ~broken, own, INF)
        asked = tl.where(allowed, own, INF)
        asked_seen, most_seen = tl.where(asked < asked_grades, seen, asked_seen), tl.maximum(most_seen, seen)
        grades, witnesses = lower(grades, witnesses, own, q)
        asked_grades, asked_witnesses = lower(asked_grades, asked_witnesses, asked, q)
        repairs = tl.minimum(repairs, tl.where(asked < INF, over, roles))
        some_allowed, some_usable = some_allowed | allowed, some_usable | usable
    grade, witness = first_least(grades, witnesses)
    requested, chosen = first_least(asked_grades, asked_witnesses)

    reason = tl.zeros((BB, 1, 1), tl.int32)
    if extras.reasons is not None:
        reason = tl.load(extras.reasons + b * extra_steps.reasons[0]).to(tl.int32)
    reason = _first_reason(reason, ~any_of(some_allowed, 1), UNKNOWN_ACTION)
    reason = _first_reason(reason, any_of(any_of(lowest < 0, 2), 1), OUT_OF_RANGE)
    if source is not None:
        reason = _first_reason(reason, is_miniature(source, picture, b, MINIATURE, BS), RANGE_TOO_WIDE)
    reason = _first_reason(reason, ~any_of(some_usable, 1), NOTHING_TO_AUDIT)
    reason = _first_reason(reason, grade == INF, NOT_FINITE)
    valid = reason == VALID
    grade, witness = tl.where(valid, grade, INF), tl.where(valid, witness, 0)
    requested, chosen = tl.where(valid, requested, INF), tl.where(valid, chosen, 0)
    solved = requested < INF

    audited = tl.full((BB, 1, 1), 1, real)
    if table.pixels is not None:
        shown = tl.where(solved, tl.where(asked_witnesses == chosen, asked_seen, 0), most_seen)
        audited = (tl.max(shown, 1, keep_dims=True).to(tl.float64) / area).to(real)  # float32 division is inexact
    _store(block, at.grade, b, grade, exists)
    _store(block, at.witness, b, witness.to(tl.int64), exists)
    _store(block, at.requested, b, requested, exists)
    _store(block, at.requested_witness, b, chosen.to(tl.int64), exists)
    _store(block, at.accepted, b, solved & (requested <= limit), exists)
    _store(block, at.valid, b, valid, exists)
    _store(block, at.reason, b, reason.to(tl.uint8), exists)
    _store(block, at.audited, b, audited, exists)
    if DIAGNOSTICS:
        if not SUMMARISED:
            local = tolerant(tl.min(floors, 1, keep_dims=True), exceptions)
        else:
            local = tl.load(summary.local + b)
        local, repair = tl.where(valid, local, INF), tl.where(valid, tl.min(repairs, 1, keep_dims=True), roles)
        _store(block, at.local, b, local, exists)
        _store(block, at.repair, b, repair.to(tl.int64), exists)

    if not SUMMARISED:
        places, inside = b * roles + role, exists & (role < roles)
        proof = _certificate(table, steps, b, role, requested, count, roles, bands, exceptions, BQ)
        _store(block, at.certificate, places, proof, inside)
        if LOCATE:
            _store(block, at.cell, b, _cell(table, steps, b, witness, role, roles, grade), exists)
            _store(block, at.requested_cell, b, _cell(table, steps, b, chosen, role, roles, requested), exists)
        if DIAGNOSTICS:
            blocked = solved & (read_cells(table, steps, b, chosen, role, roles)[0] > limit)
            _store(block, at.blocked, places, blocked, inside)
            if extras.totals is not None:
                added = is_counted(extras.counted, extra_steps.counted, b, exists)
                add_results(extras.totals, extra_steps.totals, added, (reason, grade, requested, local, repair), limit)
                add_blocked(extras.totals, extra_steps.totals, added & blocked, role, roles)


@triton.jit
def _certificate(
    table: tl.tuple,
    steps: tl.tuple,
    b: tl.tensor,
    role: tl.tensor,
    requested: tl.tensor,
    count: int,
    roles: int,
    bands: int,
    exceptions: tl.tensor,
    BQ: tl.constexpr,
) -> tl.tensor:
    proof = tl.zeros((b.shape[0], BQ, role.shape[2]), tl.int1)
    for first in range(0, count, BQ):
        q = witnesses_from(first, count, BQ)[0]
        costs, active = read_cells(table, steps, b, q, role, roles)
        usable = usable_witnesses(table, steps, b, q, count_roles(active), exceptions, bands)[0]
        sizes = magnitudes(costs)
        broken = tl.max(sizes, 2, keep_dims=True) == INF
        against = evidence_against(sizes, active, broken, requested, exceptions, 0)[0]
        proof |= against & usable & is_allowed(table, steps, b, q)
    return any_of(proof, 1)
