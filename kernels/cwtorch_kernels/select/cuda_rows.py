"""Triton kernels for large tables. A program takes one witness of one pair, BM roles at a time."""

import triton
import triton.language as tl

from cwtorch_kernels.select.cuda_pairs import (
    BROKEN,
    NEGATIVE,
    NOTES,
    OVER,
    SEEN,
    USABLE,
    cell_number,
    evidence_against,
    field,
    first_role,
)
from cwtorch_kernels.select.cuda_tables import (
    INF,
    active_cells,
    any_of,
    count_roles,
    is_allowed,
    is_negative,
    magnitudes,
    read_cells,
    usable_witnesses,
)


@triton.jit
def _own_row(count: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its number, pair and witness, each (1,1,1)."""
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1, 1), tl.int64)
    return row, row // count, row % count


@triton.jit(do_not_specialize=["count", "bands", "exceptions"])
def summarise_rows(
    table: tl.tuple,
    cleaned: tl.tensor,
    notes: tl.tensor,
    block: tl.tensor,
    steps: tl.tuple,
    at: tl.tuple,
    count: int,
    roles: int,
    bands: int,
    exceptions: tl.tensor,
    threshold: tl.float64,
    BM: tl.constexpr,
) -> None:
    """Fill `Summary.notes`, clear the certificate, and copy the `magnitudes` to `cleaned`: infinite if unusable."""
    row, b, q = _own_row(count)
    lane, limit = tl.arange(0, BM)[None, None, :], tl.full((), threshold, cleaned.dtype.element_ty)
    active = tl.zeros((1, 1, BM), tl.int32)
    if table.support is not None:
        for first in range(0, roles, BM):
            active += active_cells(table, steps, b, q, first + lane, roles).to(tl.int32)
    usable, seen = usable_witnesses(table, steps, b, q, count_roles(active), exceptions, bands)

    over, broken, negative = (
        tl.zeros((1, 1, BM), tl.int32),
        tl.zeros((1, 1, BM), tl.int1),
        tl.zeros((1, 1, BM), tl.int1),
    )
    for first in range(0, roles, BM):
        role = first + lane
        costs = read_cells(table, steps, b, q, role, roles)[0]
        sizes = magnitudes(costs)
        over += (sizes > limit).to(tl.int32)
        broken, negative = broken | (sizes == INF), negative | is_negative(costs)
        tl.store(cleaned + row * roles + role, tl.where(usable, sizes, INF), role < roles)
        tl.store(block + at.certificate + b * roles + role, 0, (q == 0) & (role < roles))
    own = notes + row * NOTES
    tl.store(own + USABLE, usable.to(tl.int32))
    tl.store(own + SEEN, seen)
    tl.store(own + BROKEN, any_of(broken, 2).to(tl.int32))
    tl.store(own + NEGATIVE, any_of(negative, 2).to(tl.int32))
    tl.store(own + OVER, count_roles(over))


@triton.jit(do_not_specialize=["count", "bands", "exceptions"])
def name_roles(
    table: tl.tuple,
    notes: tl.tensor,
    block: tl.tensor,
    steps: tl.tuple,
    at: tl.tuple,
    count: int,
    roles: int,
    bands: int,
    exceptions: tl.tensor,
    threshold: tl.float64,
    DIAGNOSTICS: tl.constexpr,
    LOCATE: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """Once pairs are decided, fill the fields that name roles. Programs that mark one role all store the same 1."""
    real: tl.constexpr = table.costs.dtype.element_ty
    row, b, q = _own_row(count)
    lane, limit = tl.arange(0, BM)[None, None, :], tl.full((), threshold, real)
    grade, requested = tl.load(field(block, at.grade, real) + b), tl.load(field(block, at.requested, real) + b)
    is_best = q == tl.load(field(block, at.witness, tl.int64) + b)
    is_chosen = q == tl.load(field(block, at.requested_witness, tl.int64) + b)
    rival = (tl.load(notes + row * NOTES + USABLE) != 0) & is_allowed(table, steps, b, q)
    broken = tl.load(notes + row * NOTES + BROKEN) != 0

    before = tl.zeros((1, 1, 1), tl.int32)
    best_role, chosen_role = before + roles, before + roles
    for first in range(0, roles, BM):
        role = first + lane
        costs, active = read_cells(table, steps, b, q, role, roles)
        against, costly = evidence_against(magnitudes(costs), active, broken, requested, exceptions, before)
        before += count_roles(costly)
        tl.store(block + at.certificate + b * roles + role, 1, rival & against)
        if DIAGNOSTICS:
            blocked = (requested < INF) & (costs > limit)
            tl.store(block + at.blocked + b * roles + role, blocked.to(tl.uint8), is_chosen & (role < roles))
        if LOCATE:
            best_role = tl.minimum(best_role, first_role(active & (costs == grade), role, roles))
            chosen_role = tl.minimum(chosen_role, first_role(active & (costs == requested), role, roles))
    if LOCATE:
        tl.store(field(block, at.cell, tl.int64) + b, cell_number(q, best_role, roles, grade), is_best)
        tl.store(
            field(block, at.requested_cell, tl.int64) + b, cell_number(q, chosen_role, roles, requested), is_chosen
        )
