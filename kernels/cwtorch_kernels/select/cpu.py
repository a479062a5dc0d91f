"""The Numba kernel for `certify`. One pass counts; only a witness that beats the best so far is ranked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, fetch, load, prefetch, store, view
from cwtorch_kernels.certify.reference import Fields, allocate
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.simd import (
    LANES,
    better,
    between,
    bits,
    count,
    greatest,
    least,
    lowest,
    maximum,
    minimum,
    ramp,
    splat,
    total,
    where,
    worse,
    worst,
)

FLAGS, INDICES = "uint8:int32:1", "int64:int64:1"
AHEAD = 512
"""How many costs ahead of the reads the table is prefetched."""


@inlined
def _costs(row: Any, role: int) -> Any:
    """Costs from a row, (table, offset, `live` lanes, M); 0 for roles that are inactive or past the end."""
    return where(load(row[2], role) < 0, fetch(row[0], row[1] + role), 0)


@inlined
def _largest(values: Any, size: int, rank: int, zero: Any, high: Any) -> Any:
    """The `rank`-th largest of `size` non-negative values, padded with zeros, whose maximum is `high`.

    Near the top it peels off one value a pass. Elsewhere it bisects on the bit patterns, so that the number of
    passes is bounded by the width of the type, whatever the rank.
    """
    low, above = zero, 0
    while rank > above + 1 and low < high:
        pivot = high if rank - above <= LANES else between(low, high)
        reached, under, over = 0, splat(zero), splat(high)
        for at in range(0, size, LANES):
            value = load(values, at)
            reached += count(value >= pivot)
            under = maximum(under, where(value >= pivot, 0, value))
            over = minimum(over, where(value >= pivot, value, high))
        if reached >= rank:
            low = least(over)
            if reached == rank:
                return low
        else:
            high, above = greatest(under), reached
    return high


@inlined
def _faults(row: Any) -> Any:
    """The first active role whose cost is not finite, or -1; and whether a finite one is negative."""
    (table, at, live, roles), broken, negative = row, -1, False
    for role in range(roles - 1, -1, -1):
        if live[role] and not -np.inf < table[at + role] < np.inf:
            broken = role
        elif live[role] and table[at + role] < 0:
            negative = True
    return broken, negative


@inlined
def _mark(row: Any, grade: Any, missing: int, proof: Any, at: int) -> None:
    """Flag the first `missing` active roles that cost `grade` or more. Hits are gathered to spare branches."""
    (table, origin, live, roles), first = row, 0
    while missing and first < roles:
        hits = 0
        for role in range(first, first + 64 if first + 64 < roles else roles, LANES):
            hits |= bits((load(live, role) < 0) & (fetch(table, origin + role) >= grade)) << (role - first)
        while missing and hits:
            proof[at + first + lowest(hits)] = 1
            missing, hits = missing - 1, hits & (hits - 1)
        first += 64


@specialised
def _kernel(working: str, diagnostics: bool, strict: bool) -> Callable[..., None]:
    """`strict` is for no exceptions, where a witness's grade is its largest cost."""
    real, reals = getattr(np, working), f"{working}:{working}:1"

    def select(
        start: int, stop: int, scratch: View, sizes: View, bar: float, c: View, a: View, m: View, v: View, out: View
    ) -> None:
        witnesses, roles, rank = sizes
        zero, infinity, threshold = real(0), real(np.inf), real(bar)
        table, allowed, active, veto = buffer(c, reals), buffer(a, FLAGS), buffer(m, FLAGS), buffer(v, FLAGS)
        copy, floor = buffer(scratch, reals), buffer((scratch[1], 0), reals)
        live, broken = buffer((scratch[2], 0), "int32:int32:1"), buffer((scratch[3], 0), INDICES)
        grades, best = buffer((out[0], 0), reals), buffer((out[1], 0), INDICES)
        requests, chosen = buffer((out[2], 0), reals), buffer((out[3], 0), INDICES)
        accepted, proof = buffer((out[4], 0), FLAGS), buffer((out[5], 0), FLAGS)
        valids, local = buffer((out[6], 0), FLAGS), buffer((out[7], 0), reals)
        repairs, blocked = buffer((out[8], 0), INDICES), buffer((out[9], 0), FLAGS)
        for role in range(start * roles, stop * roles):
            proof[role] = 0
        present = 0

        for b in range(start, stop):
            if b == start or m[2]:
                present = 0
                for role in range(0, roles, LANES):
                    flags = ramp(int32(role)) < roles
                    flags = flags & (fetch(active, b * m[2] + role) != 0) if m[0] else flags
                    store(live, role, where(flags, splat(int32(-1)), 0), LANES)
                    present += count(flags)
            for role in range(0, roles if diagnostics else 0, LANES):
                store(floor, role, splat(infinity), LANES)
            grade, requested, witness, choice, repair = infinity, infinity, 0, 0, roles
            valid = present >= rank and not (v[0] and veto[b * v[2]])

            for q in range(witnesses):
                row, asked = (table, b * c[2] + q * c[3], live, roles), a[0] == 0 or allowed[b * a[2] + q] != 0
                rival, top, over, reached = requested if asked else grade, splat(zero), 0, splat(int32(0))
                for role in range(0, roles, LANES):
                    prefetch(table, row[1] + role + AHEAD)
                    cost = _costs(row, role) + 0  # which turns -0 into 0
                    top = worse(top, cost)
                    if not strict:
                        reached = reached - where(cost >= rival, splat(int32(-1)), 0)
                    if diagnostics:
                        over += count(cost > threshold)
                        store(floor, role, better(cost, load(floor, role)), LANES)
                tolerant, broken[q] = worst(top), -1
                if not 0 <= tolerant < infinity:
                    broken[q], negative = _faults(row)
                    valid = valid and not negative
                    continue
                repair = over if asked & (over < repair) else repair
                if not strict:
                    if total(reached) >= rank:
                        continue
                    for role in range(0, roles, LANES):
                        store(copy, role, _costs(row, role), LANES)
                    tolerant = _largest(copy, roles, rank, zero, tolerant)
                witness, grade = q if tolerant < grade else witness, min(tolerant, grade)
                if asked:
                    choice, requested = q if tolerant < requested else choice, min(tolerant, requested)

            if not (valid and grade < infinity):
                valid, grade, requested, witness, choice, repair = False, infinity, infinity, 0, 0, roles
            grades[b], best[b], requests[b], chosen[b], valids[b] = grade, witness, requested, choice, valid
            accepted[b] = (requested <= threshold) & (requested < infinity)

            for q in range(witnesses):
                if a[0] == 0 or allowed[b * a[2] + q]:
                    if broken[q] >= 0:
                        proof[b * roles + broken[q]] = 1
                    else:
                        row = table, b * c[2] + q * c[3], live, roles
                        _mark(row, requested, 1 if strict else rank, proof, b * roles)

            if diagnostics:
                row, top = (table, b * c[2] + choice * c[3], live, roles), splat(zero)
                limit = threshold if requested < infinity else infinity
                for role in range(0, roles, LANES):
                    top = maximum(top, load(floor, role))
                    store(blocked, b * roles + role, _costs(row, role) > limit, roles - role)
                local[b] = _largest(floor, roles, 1 if strict else rank, zero, greatest(top)) if valid else infinity
                repairs[b] = repair

    return select


def certify(
    costs: Tensor,
    allowed: Tensor | None,
    active: Tensor | None,
    veto: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
) -> Fields:
    pairs, witnesses, roles = costs.shape
    fields, costs = allocate(costs, diagnostics, empty), costs.contiguous()
    allowed = None if allowed is None else allowed.contiguous()
    active = None if active is None else active.contiguous()
    kernel = _kernel("float64" if costs.element_size() == 8 else "float32", diagnostics, exceptions == 0)
    views, outputs = (view(costs), view(allowed, 2), view(active, 2), view(veto)), tuple(map(Tensor.data_ptr, fields))
    sizes, work, padded = (witnesses, roles, exceptions + 1), 2 * pairs * witnesses * (roles + 64), roles + LANES
    run_with_scratch(kernel, pairs, work, (padded, padded, padded, witnesses), sizes, float(threshold), *views, outputs)
    return fields
