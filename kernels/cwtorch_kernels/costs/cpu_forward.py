"""The Numba kernel for regional costs.

It walks each pair in blocks of rows. For each witness it streams the block into a small plane of errors, summed
over channels, and then pools that plane role by role. On a grid, a band's rows are summed into its first row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, fetch, load, store
from cwtorch_kernels.costs.cpu_blocks import (
    AHEAD,
    ENTRY,
    GRID,
    LABELS,
    MAX,
    PEAK,
    RMSE,
    STORED,
    WEIGHTS,
    Form,
    Pair,
    kept,
    list_roles,
    locate,
    near_end,
    read,
    warp_of,
)
from cwtorch_kernels.costs.reference import SLACK
from cwtorch_kernels.jit import inlined, specialised
from cwtorch_kernels.simd import LANES, absolute, bits, fma, lowest, ramp, splat, sqrt, total, where, worse, worst

SCATTERED = 24
"""Labels whose boxes cover a block more often than this are pooled pixel by pixel instead."""


@inlined
def _join(form: Form, a: Any, b: Any) -> Any:
    return worse(a, b) if form.loss >= MAX else a + b


@inlined
def _add(form: Form, out: Any, cell: int, value: Any) -> None:
    old = out[cell]
    out[cell] = old + value if form.loss < MAX else old if old != old or old >= value else value


@inlined
def _errors(form: Form, pair: Pair, region: Any, block: Any, lowest_value: Any, reach: Any, careful: bool) -> Any:
    """Write the errors of a region into the block's plane. Give `reach`, raised to the farthest value seen.

    Values are measured from `lowest_value` and compared by their bits, so that those below it come out on top.
    """
    (y0, y1, x0, x1), (plane, top, pitch, ends) = region, block
    zero, band, depth = splat(type(lowest_value)(0)), y0, form.depth
    row = pair.witness[3]
    ahead = depth * (1 + AHEAD // (depth * form.channels * (x1 - x0))) * row
    while y0 < y1:
        end = ends[band - top] if ends[band - top] < y1 else y1
        stop = y0 + depth if depth == 1 or y0 + depth < end else end
        x = x0
        while x < x1:
            slot = (band - top) * pitch + x
            summed = load(plane, slot) if form.layout == GRID and y0 != band else zero
            far, y = zero, y0
            while True:
                place, error, seen = locate(form, pair, y, x), zero, zero
                # Reads go down columns, but memory is asked for in order.
                sweep = (
                    0
                    if depth == 1
                    else ((x - x0) * (stop - y0 - 1) + (y - y0) * LANES) * form.witness_step - (y - y0) * row
                )
                for c in range(form.channels):
                    ours, theirs = read(form, pair, c, y, x, place, ahead + sweep, careful)
                    seen = worse(seen, worse(ours - lowest_value, theirs - lowest_value))
                    gap = ours - theirs
                    if form.loss == RMSE:
                        error = fma(gap, gap, error) if c else gap * gap
                    else:
                        error = _join(form, error, absolute(gap)) if c else absolute(gap)
                if form.masked:
                    error, seen = where(kept(pair, y, x), error, 0), where(kept(pair, y, x), seen, 0)
                far, summed = worse(far, seen), _join(form, summed, error)
                if form.layout != GRID:
                    store(plane, (y - top) * pitch + x, error, LANES)
                y += 1
                if depth == 1 or y == stop:
                    break
            if form.layout == GRID:
                store(plane, slot, summed, LANES)
            reach = worse(reach, where(ramp(int32(x)) < x1, far, 0))
            x += LANES
        y0, band = stop, stop if stop == end else band
    return reach


@inlined
def _share(form: Form, members: Any, block: Any, role: int, y: int, x: int, right: int, edge: bool) -> Any:
    """The role's weighted errors at (y, x), 0 outside it. Unless it is at the `edge`, the vector ends by `right`."""
    (memory, origin, role_stride, row), (plane, top, pitch, _) = members, block
    error = load(plane, (y - top) * pitch + x)
    if form.layout != GRID:
        at = origin + role * role_stride + y * row + x
        member = fetch(memory, at) if edge else load(memory, at)
        error = error * member if form.layout == WEIGHTS and form.loss < MAX else error
        error = where(member == role if form.layout == LABELS else member > 0, error, 0)
    return where(ramp(int32(0)) < right - x, error, 0) if edge else error


@inlined
def _pool(form: Form, members: Any, found: Any, at: int, block: Any, zero: Any) -> Any:
    """The sum or maximum of the plane over one listed role."""
    role, y, lower, left, right = found[at], found[at + 1], found[at + 2], found[at + 3], found[at + 4]
    pooled = splat(zero)
    while True:
        part, x = splat(zero), left
        while form.depth == 1 and x + 4 * LANES <= right:
            a = _share(form, members, block, role, y, x, right, False)
            b = _share(form, members, block, role, y, x + LANES, right, False)
            c = _share(form, members, block, role, y, x + 2 * LANES, right, False)
            d = _share(form, members, block, role, y, x + 3 * LANES, right, False)
            part, x = _join(form, part, _join(form, _join(form, a, b), _join(form, c, d))), x + 4 * LANES
        while x < right:
            part, x = _join(form, part, _share(form, members, block, role, y, x, right, True)), x + LANES
        pooled, y = part if form.layout == GRID else _join(form, pooled, part), y + 1
        if form.layout == GRID or y == lower:
            return worst(pooled) if form.loss >= MAX else total(pooled)


@inlined
def _scatter(form: Form, members: Any, region: Any, block: Any, out: Any, cells: int) -> None:
    """Pool the plane into the cells of its labels, pixel by pixel."""
    (memory, origin, _, row), (plane, top, pitch, _) = members, block
    for y in range(region[0], region[1]):
        for x in range(region[3]):
            label = int32(memory[origin + y * row + x])
            if label >= 0:
                _add(form, out, cells + label, plane[(y - top) * pitch + x])


@inlined
def _first(form: Form, members: Any, found: Any, at: int, block: Any, value: Any, width: int) -> Any:
    """The first pixel of a listed role whose error is `value`."""
    role, right = found[at], found[at + 4]
    for y in range(found[at + 1], found[at + 2]):
        for x in range(found[at + 3], right, LANES):
            hits = bits(_share(form, members, block, role, y, x, right, True) == value)
            if hits:
                return y * width + x + lowest(hits)
    return -1


@specialised
def forward_kernel(form: Form, specs: tuple[str, ...], ranged: bool, sparse: bool) -> Callable[..., None]:
    real_spec, edit_spec, witness_spec, member_spec = specs
    real, peaked, labelled = getattr(np, real_spec.split(":")[0]), form.loss == PEAK, form.layout == LABELS

    def forward(
        start: int,
        stop: int,
        scratch: View,
        sizes: View,
        levels: tuple[float, ...],
        e: View,
        w: View,
        warp_view: View,
        r: View,
        box_view: View,
        k: View,
        s: View,
        wanted_view: View,
        outputs: View,
    ) -> None:
        count, roles, height, width, source_height, source_width, rows, pitch = sizes
        scale, span, zero = (real(levels[0]), real(levels[1]), real(levels[2])), real(levels[3]), real(0)
        edit, images, warps = buffer(e, edit_spec), buffer(w, witness_spec), buffer(warp_view, real_spec)
        labels, boxes = buffer(r, member_spec), buffer(box_view, "int32:int64:1")
        keep, wanted = buffer(k, "uint8:int32:1"), buffer(wanted_view, "uint8:int64:1")
        support, out = buffer(s, real_spec), buffer(outputs, real_spec)
        stray, peaks = buffer((outputs[2], 0), "uint8:uint8:1"), buffer((outputs[3], 0), "int64:int64:1")
        plane, found = buffer(scratch, real_spec), buffer((scratch[1], 0), "int64:int64:1")
        ends, reaches = buffer((scratch[2], 0), "int64:int64:1"), buffer((scratch[3], 0), real_spec)
        lowest_value = real(levels[2] - SLACK * levels[3])
        listed, length, covered = -1, 0, 0  # the block that `found` describes; shared roles need one list

        for b in range(start // count, (stop - 1) // count + 1):
            first = start - b * count if start > b * count else 0
            last = stop - b * count if stop < (b + 1) * count else count
            members = labels, b * r[2], r[3], r[4]
            for cell in range((b * count + first) * roles, (b * count + last) * roles):
                out[cell] = 0
            for q in range(first, last):
                store(reaches, q * LANES, splat(zero), LANES)

            for top in range(0, height, rows):
                bottom, block = top + rows if top + rows < height else height, (plane, top, pitch, ends)
                if listed != top or box_view[2]:
                    length, covered = list_roles(form, boxes, b * box_view[2], roles, top, bottom, found, ends)
                    listed = top
                scattered = labelled and covered > SCATTERED * (bottom - top) * width and not peaked

                for q in range(first, last):
                    cells, whole = (b * count + q) * roles, True
                    if sparse:
                        area = 0
                        for at in range(0, length, ENTRY):
                            area += (
                                wanted[cells + found[at]]
                                * (found[at + 2] - found[at + 1])
                                * (found[at + 4] - found[at + 3])
                            )
                        if area == 0:
                            continue
                        whole = scattered or 4 * area > 3 * (bottom - top) * width
                    witness = images, b * w[2] + (q * w[3] if form.sampler == STORED else 0), w[4], w[5]
                    pair = Pair(
                        (edit, b * e[2], e[3], e[4]),
                        witness,
                        (keep, b * k[2], 0, k[3]),
                        warp_of(form, warps, q, zero),
                        (source_height, source_width),
                        scale,
                    )

                    at = 0
                    while at < length:  # one region for all the roles, or one for each that is wanted
                        region, until = (top, bottom, 0, width), length
                        if not whole:
                            region, until = (found[at + 1], found[at + 2], found[at + 3], found[at + 4]), at + ENTRY
                            if not wanted[cells + found[at]]:
                                at = until
                                continue
                        reach = load(reaches, q * LANES)
                        if near_end(form, pair, bottom, width):  # two calls, so that each is compiled on its own
                            reach = _errors(form, pair, region, block, lowest_value, reach, True)
                        else:
                            reach = _errors(form, pair, region, block, lowest_value, reach, False)
                        if ranged:
                            store(reaches, q * LANES, reach, LANES)
                        if labelled and scattered:
                            _scatter(form, members, region, block, out, cells)
                            break
                        while at < until:
                            cell, value = cells + found[at], _pool(form, members, found, at, block, zero)
                            if peaked and value > out[cell]:
                                peaks[cell] = _first(form, members, found, at, block, value, width)
                            _add(form, out, cell, value)
                            at += ENTRY

            for q in range(first, last):
                if ranged:
                    farthest = worst(load(reaches, q * LANES))
                    if -np.inf < farthest < 0 or (1 + 2 * SLACK) * span < farthest < np.inf:
                        stray[b] = 1
                cells = (b * count + q) * roles
                for role in range(0, roles, LANES):
                    cost = fetch(out, cells + role)
                    if form.loss < MAX:
                        cost = cost / (fetch(support, b * s[2] + role) * form.channels)
                    if sparse:
                        cost = where(fetch(wanted, cells + role) != 0, cost, 0)
                    store(out, cells + role, (sqrt(cost) if form.loss == RMSE else cost) / span, roles - role)

    return forward
