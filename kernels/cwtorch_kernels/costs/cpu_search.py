"""The Numba kernel for `reference.search_costs` on a grid: branch and bound, one pair at a time.

A cell is read in stages (`cpu_routes.stages`). Each adds rows to its sum, which gives a lower bound and an estimate,
and the last reads it afresh in the grid kernel's order, which gives the same bits. A probe takes every cell to the
first stage. Rounds then read what `cpu_questions.py` asks for, until the bounds prove every field.

A pair is given up, for the grid kernel to read in full, if it is out of range, looks like noise or costs too much.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, load, store
from cwtorch_kernels.costs.cpu_blocks import INDICES, STORED, Form, Plan, Specs, Tensors, finished, opener
from cwtorch_kernels.costs.cpu_grid import clear
from cwtorch_kernels.costs.cpu_questions import (
    ALLOWED,
    COMPLETE,
    SETTLED,
    SOUND,
    USABLE,
    Search,
    Shape,
    ask,
    ask_local,
    ask_rivals,
)
from cwtorch_kernels.costs.cpu_runs import (
    BAND,
    BEFORE,
    FIRST,
    LAST,
    RUN,
    SEGMENTS,
    SEGMENTS_END,
    STAGE,
    WITNESS,
    Reads,
    Walk,
    add_runs,
)
from cwtorch_kernels.costs.reference import ROUNDING
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses, Steps
from cwtorch_kernels.select.cpu_ranks import FLAGS, active_roles, audited_pixels, ranked
from cwtorch_kernels.simd import LANES, bits, minimum, ramp, splat, total, where
from cwtorch_kernels.threads import interrupted

PROBE, GRADE, REQUESTED, REPAIR, LOCAL, DONE = range(6)
"""The questions, in the order in which they are settled."""
BUDGET = 0.7
"""The share of a full evaluation's time after which a pair is given up."""
SCATTERED = 2.5
"""How many times longer scattered rows of stored witnesses take than whole bands."""
PLANNING = 1 / 4096
"""The time that a round takes to plan a cell, as a share of that to read it."""
NEAR_BEST, NEAR_MEAN = 1.5, 1.8
"""A pair is like noise if every witness's worst cost is within these factors of the best such, and of its own mean."""


class Query(NamedTuple):
    rank: int
    """One more than the exceptions."""
    threshold: float
    diagnostics: bool
    pixel_bands: int
    pixels: Steps
    least_pixels: Steps
    allowed: Steps


@inlined
def _like_noise(shape: Shape, known: Search, zero: Any) -> Any:
    """Whether no few cells can tell the witnesses apart."""
    best, worst = np.inf, 0.0
    for row in range(0, shape.witnesses * shape.pitch, shape.pitch):
        summed, top = splat(zero), ranked(known.estimates, row, shape.pitch, LANES, 1)
        for role in range(0, shape.pitch, LANES):
            summed = summed + load(known.estimates, row + role)
        if not top * shape.roles < NEAR_MEAN * total(summed):
            return False
        best, worst = top if top < best else best, top if top > worst else worst
    return worst < NEAR_BEST * best


@inlined
def _schedule(form: Form, shape: Shape, reads: Reads, shares: Any, sums: Any, zero: Any) -> Any:
    """Give each run its segments, and clear the sums of exact ones. Give their cost, in cells of a full evaluation."""
    (runs, length, segments, _), cost = reads, 0.0
    for run in range(0, length, RUN):
        band, cells, stage = runs[run + BAND], runs[run + LAST] - runs[run + FIRST], runs[run + STAGE]
        starts, exact = band * (shape.exact + 1), stage == shape.exact
        runs[run + SEGMENTS] = segments[starts + (stage - 1 if exact else runs[run + BEFORE])]
        runs[run + SEGMENTS_END] = segments[starts + stage]
        first = runs[run + WITNESS] * shape.roles + band * shape.columns + runs[run + FIRST]
        for cell in range(first, first + cells if exact else first):
            sums[cell] = zero
        streams = form.sampler != STORED or (exact and cells == shape.columns)
        cost += (shares[stage] - shares[runs[run + BEFORE]]) * cells * (1 if streams else SCATTERED)
    return cost


@inlined
def _record(
    form: Form, plan: Plan, tensors: Tensors, b: int, shape: Shape, known: Search, length: int, sums: Any
) -> None:
    """Turn the sums of the runs into bounds and estimates."""
    runs, exact_cells = known.runs, 0
    for run in range(0, length, RUN):
        q, stage, origin = runs[run + WITNESS], runs[run + STAGE], runs[run + BAND] * shape.columns
        end, exact = origin + runs[run + LAST], stage == shape.exact
        for role in range(origin + runs[run + FIRST], end, LANES):
            cell, pooled = q * shape.pitch + role, load(sums, q * shape.roles + role)
            costs = finished(form, plan, tensors, b, q, role, pooled, 1.0 if exact else 1 - ROUNDING, False)
            costs, inside = where(costs < np.inf, costs, np.inf), ramp(int32(role)) < end
            if bits(inside & (costs == np.inf)):
                known.flags[q] &= ~SOUND
            store(known.bounds, cell, costs, end - role)
            store(known.estimates, cell, costs * known.gains[stage], end - role)
            store(known.stages, cell, splat(int32(stage)), end - role)
            if exact and known.flags[q] & USABLE:
                store(known.ceilings, role, minimum(costs, load(known.ceilings, role)), end - role)
        exact_cells = exact_cells if run and runs[run - RUN + WITNESS] == q else 0
        exact_cells += runs[run + LAST] - runs[run + FIRST] if exact else 0
        known.flags[q] |= COMPLETE if exact_cells == shape.roles else 0


@specialised
def search_kernel(form: Form, specs: Specs) -> Kernel:
    """After the common nine addresses come pixels, least pixels, allowed, the result, flags on the pairs that are
    given up, the columns' edges, and the stages' segments, shares and gains."""
    opened, (table_spec, plane_spec, *_) = opener(specs), specs
    real = getattr(np, table_spec.split(":")[0])

    def search(
        start: int, stop: int, scratch: View, plan: Plan, walk: Walk, shape: Shape, query: Query, at: Addresses
    ) -> None:
        tensors, zero, threshold, s, p = opened(plan, at), real(0), real(query.threshold), plan.support, query.pixels
        pixels, least_pixels = buffer((at[9], 0), "int32:int64:1"), buffer((at[10], 0), "int32:int64:1")
        allowed, out, given_up = buffer((at[11], 0), FLAGS), buffer((at[12], 0), table_spec), buffer((at[13], 0), FLAGS)
        edges, segments = buffer((at[14], 0), INDICES), buffer((at[15], 0), INDICES)
        shares, sums = buffer((at[16], 0), table_spec), buffer((scratch[2], 0), table_spec)
        summing = buffer((scratch[0], 0), plane_spec), buffer((scratch[1], 0), plane_spec), sums
        known = Search(
            buffer((scratch[3], 0), table_spec),
            buffer((scratch[4], 0), table_spec),
            buffer((scratch[5], 0), "int32:int32:1"),
            buffer((scratch[6], 0), table_spec),
            buffer((scratch[7], 0), INDICES),
            buffer((at[17], 0), table_spec),
            buffer((scratch[8], 0), INDICES),
            buffer((scratch[9], 0), table_spec),
        )
        count, roles, pitch = shape.witnesses, shape.roles, shape.pitch

        for b in range(start, stop):
            clear(sums, 0, count * roles + LANES, LANES, zero)
            clear(known.bounds, 0, count * pitch, LANES, zero)
            clear(known.estimates, 0, count * pitch, LANES, zero)
            for role in range(pitch):
                known.ceilings[role] = np.inf if role < roles else 0
            length, least = 0, least_pixels[b * query.least_pixels[1]] if at[9] and at[10] else 0
            for q in range(count):
                usable = audited_pixels(pixels, b * p[1] + q * p[2], query.pixel_bands) >= least
                usable &= (
                    active_roles(tensors.support, b * s[1] + q * s[2] if at[9] else -1, roles, LANES) >= query.rank
                )
                asked = at[11] == 0 or allowed[b * query.allowed[1] + q] != 0
                known.flags[q] = SOUND | (USABLE if usable else 0) | (ALLOWED if asked else 0)
                for band in range(roles // shape.columns):
                    known.stages[q * pitch + band * shape.columns] = 0
                    length = ask(shape, known, length, q, band, 0, shape.columns, 1)

            question, spent, gives_up = PROBE, 0.0, False
            while question < (DONE if query.diagnostics else REPAIR) and not gives_up:
                if question == LOCAL:
                    length = ask_local(shape, known, query.rank)
                elif question != PROBE:
                    among = USABLE | SOUND | (0 if question == GRADE else ALLOWED)
                    length = ask_rivals(shape, known, among, query.rank, threshold, question == REPAIR)
                if length == SETTLED:
                    question += 1
                    continue
                reads = Reads(known.runs, length, segments, edges)
                spent += _schedule(form, shape, reads, shares, sums, zero) + PLANNING * count * roles
                gives_up = spent > BUDGET * count * roles or interrupted()
                gives_up = gives_up or add_runs(form, plan, walk, tensors, b, reads, summing, zero)
                _record(form, plan, tensors, b, shape, known, 0 if gives_up else length, sums)
                if question == PROBE:
                    question, gives_up = GRADE, gives_up or _like_noise(shape, known, zero)

            given_up[b] = gives_up
            for q in range(count):
                for role in range(0, roles, LANES):
                    store(out, (b * count + q) * roles + role, load(known.bounds, q * pitch + role), roles - role)

    return search
