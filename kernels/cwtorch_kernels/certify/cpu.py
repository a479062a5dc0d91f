"""The Numba kernel for `certify`. One pass counts; only a witness that beats the best so far is ranked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, prefetch, store, view
from cwtorch_kernels.certify.reference import Fields, allocate
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.simd import (
    LANES,
    absolute,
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
    where,
    worse,
    worst,
)


@inlined
def _live(masked: bool, active: Any, at: int, role: int, roles: int) -> Any:
    live = ramp(int32(role)) < roles
    return live & (fetch(active, at + role) != 0) if masked else live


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


@specialised
def _kernel(working: str, masked: bool, diagnostics: bool) -> Callable[..., None]:
    real, real_spec, flag_spec = getattr(np, working), f"{working}:{working}:1", "uint8:int32:1"

    def select(
        start: int,
        stop: int,
        scratch: View,
        sizes: View,
        bar: float,
        c: View,
        a: View,
        m: View,
        v: View,
        out: View,
    ) -> None:
        witnesses, roles, rank = sizes
        zero, infinity, threshold = real(0), real(np.inf), real(bar)
        costs, allowed, active, veto = (
            buffer(c, real_spec),
            buffer(a, flag_spec),
            buffer(m, flag_spec),
            buffer(v, flag_spec),
        )
        row, floor = buffer(scratch, real_spec), buffer((scratch[1], 0), real_spec)
        broken = buffer((scratch[2], 0), "int64:int64:1")
        grades, best = buffer((out[0], 0), real_spec), buffer((out[1], 0), "int64:int64:1")
        requests, chosen = buffer((out[2], 0), real_spec), buffer((out[3], 0), "int64:int64:1")
        accepted, proof, valids = (
            buffer((out[4], 0), flag_spec),
            buffer((out[5], 0), flag_spec),
            buffer((out[6], 0), flag_spec),
        )
        locals_, repairs = buffer((out[7], 0), real_spec), buffer((out[8], 0), "int64:int64:1")
        blocked = buffer((out[9], 0), flag_spec)

        for b in range(start, stop):
            grade = requested = infinity
            witness = choice = present = 0
            repair = roles
            for role in range(0, roles, LANES):
                live = _live(masked, active, b * m[2], role, roles)
                present += count(live)
                store(floor, role, where(live, splat(infinity), 0), LANES)
            valid = present >= rank and not (v[0] and veto[b * v[2]])

            for q in range(witnesses):
                at, asked = b * c[2] + q * c[3], a[0] == 0 or allowed[b * a[2] + q] != 0
                rival = requested if asked else grade
                over = reached = 0
                top = splat(zero)
                for role in range(0, roles, LANES):
                    prefetch(costs, at + role + 512)
                    cost = where(_live(masked, active, b * m[2], role, roles), fetch(costs, at + role), 0) + 0  # no -0
                    store(row, role, cost, LANES)
                    top = worse(top, cost)
                    reached += count(cost >= rival)
                    if diagnostics:
                        over += count(cost > threshold)
                        store(floor, role, minimum(absolute(cost), load(floor, role)), LANES)
                high = worst(top)
                broken[q] = -1
                if not 0 <= high < infinity:
                    for role in range(roles - 1, -1, -1):
                        if not -infinity < row[role] < infinity:
                            broken[q] = role
                        elif row[role] < 0:
                            valid = False
                    continue
                repair = over if asked and over < repair else repair
                if rank == 1 or reached < rank:
                    tolerant = _largest(row, roles, rank, zero, high)
                    witness, grade = (q, tolerant) if tolerant < grade else (witness, grade)
                    choice, requested = (q, tolerant) if asked and tolerant < requested else (choice, requested)

            if not (valid and grade < infinity):
                valid, grade, requested, witness, choice, repair = False, infinity, infinity, 0, 0, roles
            grades[b], best[b], requests[b], chosen[b], valids[b] = grade, witness, requested, choice, valid
            accepted[b] = requested <= threshold and requested < infinity

            for role in range(b * roles, (b + 1) * roles):
                proof[role] = 0
            for q in range(witnesses):
                if a[0] and not allowed[b * a[2] + q]:
                    continue
                if broken[q] >= 0:
                    proof[b * roles + broken[q]] = 1
                    continue
                missing, role = rank, 0
                while missing and role < roles:
                    cost = fetch(costs, b * c[2] + q * c[3] + role)
                    hits = bits(_live(masked, active, b * m[2], role, roles) & (cost >= requested))
                    while missing and hits:
                        proof[b * roles + role + lowest(hits)] = 1
                        missing, hits = missing - 1, hits & (hits - 1)
                    role += LANES

            if diagnostics:
                top, limit = splat(zero), threshold if requested < infinity else real(np.nan)
                for role in range(0, roles, LANES):
                    top = maximum(top, load(floor, role))
                    cost = fetch(costs, b * c[2] + choice * c[3] + role)
                    above = _live(masked, active, b * m[2], role, roles) & (cost > limit)
                    store(blocked, b * roles + role, above, roles - role)
                locals_[b] = _largest(floor, roles, rank, zero, greatest(top)) if valid else infinity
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
    fields = allocate(costs, diagnostics)
    costs = costs.contiguous()
    allowed, active = (None if flags is None else flags.contiguous() for flags in (allowed, active))
    kernel = _kernel(str(costs.dtype)[6:], active is not None, diagnostics)
    views = view(costs), view(allowed, 2), view(active, 2), view(veto)
    outputs, padded = tuple([field.data_ptr() for field in fields]), roles + 2 * LANES
    sizes, work = (witnesses, roles, exceptions + 1), 2 * pairs * witnesses * (roles + 64)
    run_with_scratch(kernel, pairs, work, (padded, padded, witnesses), sizes, float(threshold), *views, outputs)
    return fields
