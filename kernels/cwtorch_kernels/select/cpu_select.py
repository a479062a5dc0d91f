"""The Numba kernel that decides each pair. One pass counts; only a witness that beats the best so far is ranked."""

from typing import Any, NamedTuple

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, fetch, load, prefetch, store
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses, Steps
from cwtorch_kernels.select.cpu_ranks import FLAGS, INDICES, active, active_roles, audited_pixels, largest
from cwtorch_kernels.select.fields import (
    NOT_FINITE,
    NOTHING_TO_AUDIT,
    OUT_OF_RANGE,
    RANGE_TOO_WIDE,
    UNKNOWN_ACTION,
    VALID,
)
from cwtorch_kernels.simd import better, bits, count, greatest, lowest, maximum, splat_like, total, where, worse, worst

AHEAD = 512
"""How many costs ahead of the reads the table is prefetched."""
SOUND, IGNORED = -1, -2
"""A witness's part in the certificate, unless that is its first broken role."""


class Offsets(NamedTuple):
    """Of the fields of a `Selection`, in their block."""

    grade: int
    witness: int
    requested: int
    requested_witness: int
    accepted: int
    valid: int
    reason: int
    audited: int
    certificate: int
    local: int
    repair: int
    blocked: int
    cell: int
    requested_cell: int


class Table(NamedTuple):
    count: int  # type: ignore[assignment]
    roles: int
    rank: int
    """One more than the exceptions."""
    bands: int
    area: int
    threshold: float
    diagnostics: bool
    locate: bool
    screened: bool
    """Whether the reasons' place holds flags on the miniatures."""
    costs: Steps
    support: Steps
    pixels: Steps
    least_pixels: Steps
    allowed: Steps


@inlined
def _costs(row: Any, role: int) -> Any:
    """Costs from a row, (table, offset, support, its offset, M); 0 for roles that are inactive or past the end."""
    return where(active(row[2], row[3], role, row[4]), fetch(row[0], row[1] + role), 0)


@inlined
def _faults(row: Any) -> Any:
    """The first active role whose cost is not finite, or SOUND; and whether a finite one is negative."""
    (table, at, support, support_at, roles), broken, negative = row, SOUND, False
    for role in range(roles - 1, -1, -1):
        if support_at < 0 or support[support_at + role] > 0:
            broken = broken if -np.inf < table[at + role] < np.inf else role
            negative |= -np.inf < table[at + role] < 0
    return broken, negative


@inlined
def _mark(row: Any, lanes: int, grade: Any, missing: int, proof: Any, at: int) -> None:
    """Flag the first `missing` active roles that cost `grade` or more. Hits are gathered to spare branches."""
    (table, origin, support, support_at, roles), first = row, 0
    while missing and first < roles:
        hits = 0
        for role in range(first, first + 64 if first + 64 < roles else roles, lanes):
            costly = active(support, support_at, role, roles) & (fetch(table, origin + role) >= grade)
            hits |= bits(costly) << (role - first)
        while missing and hits:
            proof[at + first + lowest(hits)] = 1
            missing, hits = missing - 1, hits & (hits - 1)
        first += 64


@inlined
def _holder(row: Any, lanes: int, value: Any) -> int:
    """The first active role that costs `value`."""
    for role in range(0, row[4], lanes):
        hits = bits(active(row[2], row[3], role, row[4]) & (fetch(row[0], row[1] + role) == value))
        if hits:
            return role + lowest(hits)  # type: ignore[no-any-return]
    return 0


@specialised
def select_kernel(reals: str, support_spec: str, plain: bool) -> Kernel:
    """`plain` is for the default options, with all pixels audited. Testing for them costs small tables a sixth."""
    real, lanes = getattr(np, reals.split(":")[0]), int(reals.split(":")[3])

    def select(start: int, stop: int, scratch: View, given: Table, to: Offsets, at: Addresses, out: int) -> None:
        roles, rank, c, s, p, a = given.roles, given.rank, given.costs, given.support, given.pixels, given.allowed
        zero, infinity, threshold = real(0), real(np.inf), real(given.threshold)
        table, support = buffer((at[0], c[0]), reals), buffer((at[1], s[0]), support_spec)
        pixels, least_pixels = buffer((at[2], 0), "int32:int64:1"), buffer((at[3], 0), "int32:int64:1")
        allowed, known_reasons = buffer((at[4], 0), FLAGS), buffer((at[5], 0), FLAGS)
        copy, floor = buffer((scratch[0], 0), reals), buffer((scratch[1], 0), reals)
        parts, reasons = buffer((scratch[2], 0), INDICES), buffer((out + to.reason, 0), FLAGS)
        proof, blocked = buffer((out + to.certificate, 0), FLAGS), buffer((out + to.blocked, 0), FLAGS)
        supported, counted = not plain and at[1] != 0, not plain and at[2] != 0
        scoped, diagnostics = supported or counted, plain or given.diagnostics
        strict, rank = plain or rank == 1, 1 if plain else rank  # if strict, a witness's grade is its largest cost
        for role in range(start * roles, stop * roles):
            proof[role] = 0

        for b in range(start, stop):
            for role in range(0, roles if diagnostics else 0, lanes):
                store(floor, role, splat_like(floor, infinity), lanes)
            grade, requested, witness, choice, repair = infinity, infinity, 0, 0, roles
            seen, most_seen, any_allowed, any_usable, negative = given.area, 0, False, False, False
            usable, least = roles >= rank, least_pixels[b * given.least_pixels[1]] if counted and at[3] else 0

            for q in range(given.count):
                row = table, b * c[1] + q * c[2], support, b * s[1] + q * s[2] if supported else -1, roles
                if scoped and (q == 0 or s[2] or p[2]):
                    seen = audited_pixels(pixels, b * p[1] + q * p[2], given.bands) if counted else given.area
                    usable = seen >= least and active_roles(support, row[3], roles, lanes) >= rank
                asked = at[4] == 0 or allowed[b * a[1] + q] != 0
                most_seen = seen if seen > most_seen else most_seen
                any_allowed, any_usable = any_allowed | asked, any_usable | usable
                rival, top, over = requested if asked else grade, splat_like(table, zero), 0
                reached = splat_like(table, int32(0))
                for role in range(0, roles, lanes):
                    prefetch(table, row[1] + role + AHEAD)
                    cost = _costs(row, role) + 0  # which turns -0 into 0
                    top = worse(top, cost)
                    if not strict:
                        reached = reached - where(cost >= rival, splat_like(table, int32(-1)), 0)
                    if diagnostics and usable:
                        over += count(cost > threshold)
                        store(floor, role, better(cost, load(floor, role)), lanes)
                tolerant, parts[q] = worst(top), SOUND if asked & usable else IGNORED
                if not 0 <= tolerant < infinity:
                    broken, below = _faults(row)
                    parts[q], negative = broken if asked & usable else IGNORED, negative | below
                    continue
                if not usable:
                    continue
                repair = over if asked & (over < repair) else repair
                if not strict:
                    if total(reached) >= rank:
                        continue
                    for role in range(0, roles, lanes):
                        store(copy, role, _costs(row, role), lanes)
                    tolerant = largest(copy, 0, roles, lanes, rank, tolerant)
                witness, grade = q if tolerant < grade else witness, tolerant if tolerant < grade else grade
                if asked:
                    choice = q if tolerant < requested else choice
                    requested = tolerant if tolerant < requested else requested

            reason = VALID if grade < infinity else NOT_FINITE if any_usable else NOTHING_TO_AUDIT
            reason = RANGE_TOO_WIDE if given.screened and reasons[b] else reason
            reason = UNKNOWN_ACTION if not any_allowed else OUT_OF_RANGE if negative else reason
            reason = known_reasons[b] if at[5] and known_reasons[b] else reason
            if reason != VALID:
                grade, requested, witness, choice, repair = infinity, infinity, 0, 0, roles
            solved = requested < infinity
            if counted and solved:
                most_seen = audited_pixels(pixels, b * p[1] + choice * p[2], given.bands)
            reasons[b] = reason
            buffer((out + to.grade, 0), reals)[b] = grade
            buffer((out + to.witness, 0), INDICES)[b] = witness
            buffer((out + to.requested, 0), reals)[b] = requested
            buffer((out + to.requested_witness, 0), INDICES)[b] = choice
            buffer((out + to.accepted, 0), FLAGS)[b] = solved & (requested <= threshold)
            buffer((out + to.valid, 0), FLAGS)[b] = reason == VALID
            buffer((out + to.audited, 0), reals)[b] = real(most_seen) / real(given.area)

            for q in range(given.count):
                if parts[q] >= 0:
                    proof[b * roles + parts[q]] = 1
                elif parts[q] == SOUND and solved:
                    row = table, b * c[1] + q * c[2], support, b * s[1] + q * s[2] if supported else -1, roles
                    _mark(row, lanes, requested, rank, proof, b * roles)

            for k in range(2 if given.locate else 0):
                q, value, cells = (choice, requested, to.requested_cell) if k else (witness, grade, to.cell)
                row = table, b * c[1] + q * c[2], support, b * s[1] + q * s[2] if supported else -1, roles
                buffer((out + cells, 0), INDICES)[b] = q * roles + _holder(row, lanes, value) if value < infinity else 0

            if diagnostics:
                row = table, b * c[1] + choice * c[2], support, b * s[1] + choice * s[2] if supported else -1, roles
                top, limit = splat_like(table, zero), threshold if solved else infinity
                for role in range(0, roles, lanes):
                    top = maximum(top, load(floor, role))
                    store(blocked, b * roles + role, _costs(row, role) > limit, (stop - b) * roles - role)
                local = largest(floor, 0, roles, lanes, rank, greatest(top)) if reason == VALID else infinity
                buffer((out + to.local, 0), reals)[b] = local
                buffer((out + to.repair, 0), INDICES)[b] = repair

    return select
