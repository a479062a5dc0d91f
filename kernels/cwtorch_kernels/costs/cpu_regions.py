"""The Numba kernel for the costs of roles that are label maps, masks or weights, and for the worst pixels of any.

It walks each pair in blocks of rows. For each witness it streams the block into a small plane of errors, joined
over channels, and then pools that plane role by role.
"""

from typing import Any

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, fetch, load, store
from cwtorch_kernels.costs.cpu_blocks import (
    ENTRY,
    INDICES,
    LABELS,
    MAX,
    PEAK,
    STEPS,
    WEIGHTS,
    Form,
    Pair,
    Plan,
    Specs,
    errors_at,
    finished,
    join,
    list_roles,
    next_tile,
    opener,
    out_of_range,
    pair_of,
)
from cwtorch_kernels.costs.reference import ROUNDING
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses
from cwtorch_kernels.simd import LANES, bits, lowest, ramp_like, splat, splat_like, total, where, worse, worst

SCATTERED = 24
"""Labels whose boxes cover a block more often than this are pooled pixel by pixel instead."""


@inlined
def _add(form: Form, sums: Any, cell: int, value: Any) -> None:
    old = sums[cell]
    sums[cell] = old + value if form.loss < MAX else old if old != old or old >= value else value


@inlined
def _next_row(y: int, step: int) -> int:
    """The first multiple of `step`, a power of two, from y on."""
    return (y + step - 1) & -step


@inlined
def _errors(form: Form, pair: Pair, region: Any, block: Any, ahead: int) -> Any:
    """Write the errors of a region into the block's plane, and give the farthest of its values."""
    (upper, lower, left, right), (plane, top, pitch, step) = region, block
    reach, last = splat_like(plane, type(pair.pixel_scale[0])(0)), right - form.lanes if right > form.lanes else 0
    y = _next_row(upper, step)
    while y < lower:
        for column in range(left, right, form.lanes):
            x = column if column < last else last
            error, seen = errors_at(form, pair, y, x, ahead * step)
            store(plane, (y - top) * pitch + x, error, form.lanes)
            reach = worse(reach, seen)
        y += step
    return reach


@inlined
def _share(form: Form, members: Any, block: Any, role: int, y: int, x: int, right: int, edge: bool) -> Any:
    """The role's weighted errors at (y, x), 0 outside it. Unless it is at the `edge`, the vector ends by `right`."""
    (memory, origin, role_stride, row), (plane, top, pitch, _) = members, block
    error, at = load(plane, (y - top) * pitch + x), origin + role * role_stride + y * row + x
    member = fetch(memory, at) if edge else load(memory, at)
    error = error * member if form.layout == WEIGHTS and form.loss < MAX else error
    error = where(member == role if form.layout == LABELS else member > 0, error, 0)
    return where(ramp_like(plane, int32(0)) < right - x, error, 0) if edge else error


@inlined
def _pool(form: Form, members: Any, found: Any, at: int, block: Any, zero: Any) -> Any:
    """The sum or maximum of the plane over one listed role."""
    role, lower, left, right, lanes = found[at], found[at + 2], found[at + 3], found[at + 4], form.lanes
    pooled, y = splat_like(block[0], zero), _next_row(found[at + 1], block[3])
    while y < lower:
        part, x = splat_like(block[0], zero), left
        while x + 4 * lanes <= right:
            a = _share(form, members, block, role, y, x, right, False)
            b = _share(form, members, block, role, y, x + lanes, right, False)
            c = _share(form, members, block, role, y, x + 2 * lanes, right, False)
            d = _share(form, members, block, role, y, x + 3 * lanes, right, False)
            part, x = join(form, part, join(form, join(form, a, b), join(form, c, d))), x + 4 * lanes
        while x < right:
            part, x = join(form, part, _share(form, members, block, role, y, x, right, True)), x + lanes
        pooled, y = join(form, pooled, part), y + block[3]
    return worst(pooled) if form.loss >= MAX else total(pooled)


@inlined
def _scatter(form: Form, members: Any, region: Any, block: Any, sums: Any, cells: int) -> None:
    """Pool the plane into the cells of its labels, pixel by pixel."""
    (memory, origin, _, row), (plane, top, pitch, step) = members, block
    for y in range(_next_row(region[0], step), region[1], step):
        for x in range(region[3]):
            label = int32(memory[origin + y * row + x])
            if label >= 0:
                _add(form, sums, cells + label, plane[(y - top) * pitch + x])


@inlined
def _first(form: Form, members: Any, found: Any, at: int, block: Any, value: Any, width: int) -> Any:
    """The first pixel of a listed role whose error is `value`."""
    role, right = found[at], found[at + 4]
    for y in range(found[at + 1], found[at + 2]):
        for x in range(found[at + 3], right, form.lanes):
            hits = bits(_share(form, members, block, role, y, x, right, True) == value)
            if hits:
                return y * width + x + lowest(hits)
    return -1


@inlined
def _demand(steps: Any, cells: int, found: Any, length: int) -> Any:
    """The least step among the listed roles that are wanted, and their pixels' worth of reading, times 256."""
    least, work = 256, 0
    for at in range(0, length, ENTRY):
        step = steps[cells + found[at]]
        if step:
            least = step if step < least else least
            work += (found[at + 2] - found[at + 1]) * (found[at + 4] - found[at + 3]) * (256 >> lowest(step))
    return least, work


@specialised
def regions_kernel(form: Form, specs: Specs, sparse: bool) -> Kernel:
    """The addresses after the common nine are those of the result and, if `sparse`, of each cell's step.

    Without those, all cells are read at the step `every`.
    """
    opened, (table_spec, plane_spec, *_) = opener(specs), specs
    real, peaked, labelled = getattr(np, table_spec.split(":")[0]), form.loss == PEAK, form.layout == LABELS

    def region_costs(start: int, stop: int, scratch: View, plan: Plan, every: int, at: Addresses) -> None:
        tensors, out, peaks = (
            opened(plan, at),
            buffer((at[9], stop * plan.roles), table_spec),
            buffer((at[9], 0), INDICES),
        )
        steps = buffer((at[10], stop * plan.roles), STEPS)
        plane, found = buffer((scratch[0], 0), plane_spec), buffer((scratch[1], 0), INDICES)
        sums, marks = buffer((scratch[2], 0), table_spec), buffer((scratch[3], 0), INDICES)
        roles, height, width, r = plan.roles, plan.height, plan.width, plan.members
        listed, length, covered = -1, 0, 0  # the block that `found` describes; shared roles need one list

        while start < stop:
            b, first, last = next_tile(plan, start, stop)
            members = tensors.members, b * r[1], r[2], r[3]
            for cell in range(0, (last - first) * roles, LANES):
                store(sums, cell, splat(real(0)), LANES)
            for k in range(last - first):
                marks[k] = 0

            for top in range(0, height, plan.rows):
                bottom = top + plan.rows if top + plan.rows < height else height
                if listed != top or plan.boxes[1]:
                    length, covered = list_roles(tensors.boxes, b * plan.boxes[1], roles, top, bottom, found)
                    listed = top
                scattered = labelled and covered > SCATTERED * (bottom - top) * width and not peaked

                for k in range(last - first):
                    cells, all_roles, step = (start + k) * roles, True, every
                    if sparse:
                        step, work = _demand(steps, cells, found, length)
                        if work == 0:
                            continue
                        all_roles = scattered or 4 * work * step > 3 * 256 * (bottom - top) * width
                    pair, entry = pair_of(form, plan, tensors, b, first + k, 0, real(0)), 0
                    while entry < length:  # one region for all the roles, or one for each that is wanted
                        region, until = (top, bottom, 0, width), length
                        if not all_roles:
                            region = found[entry + 1], found[entry + 2], found[entry + 3], found[entry + 4]
                            until, step = entry + ENTRY, steps[cells + found[entry]]
                            if not step:
                                entry = until
                                continue
                        block = plane, top, plan.pitch, step
                        marks[k] |= out_of_range(
                            form, _errors(form, pair, region, block, plan.ahead), plan.pixel_scale[3]
                        )
                        if labelled and scattered:
                            _scatter(form, members, region, block, sums, k * roles)
                            break
                        while entry < until:
                            role, value = found[entry], _pool(form, members, found, entry, block, real(0))
                            if peaked and value > sums[k * roles + role]:
                                peaks[cells + role] = _first(form, members, found, entry, block, value, width)
                            _add(form, sums, k * roles + role, value)
                            entry += ENTRY

            for k in range(last - first):
                cells = (start + k) * roles
                for role in range(roles if peaked else 0):
                    if not 0 < sums[k * roles + role] < np.inf:
                        peaks[cells + role] = -1
                for role in range(0, 0 if peaked else roles, LANES):
                    costs = finished(
                        form, plan, tensors, b, first + k, role, load(sums, k * roles + role), 1.0, marks[k]
                    )
                    wanted = fetch(steps, cells + role) if sparse else splat(int32(every))
                    costs = where((wanted > 1) & (costs > 0), costs * (1 - ROUNDING), costs)
                    costs = where(wanted > 0, costs, fetch(out, cells + role)) if sparse else costs
                    store(out, cells + role, costs, roles - role)
            start += last - first

    return region_costs
