"""The Numba kernel for regional costs.

It walks each pair in blocks of rows. For each witness it streams the block into a small plane of errors, summed
over channels, and then pools that plane role by role. On a grid, the rows of one band share a row of the plane.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, fetch, load, prefetch, store
from cwtorch_kernels.costs.cpu_sampling import (
    GRID,
    LABELS,
    MASKS,
    STORED,
    WARPED,
    locate,
    roles_in_rows,
    sample,
    warp_of,
)
from cwtorch_kernels.costs.reference import SLACK
from cwtorch_kernels.jit import inlined, specialised
from cwtorch_kernels.simd import (
    LANES,
    absolute,
    bits,
    fma,
    lowest,
    ramp,
    splat,
    sqrt,
    total,
    where,
    worse,
    worst,
)

SCATTERED = 24
"""Labels whose boxes cover a block more often than this are pooled pixel by pixel instead."""


@inlined
def _inside(layout: int, members: Any, at: int, role: int, x: int, right: int) -> Any:
    live = ramp(int32(x)) < right
    if layout == LABELS:
        return live & (fetch(members, at + x) == role)
    if layout == MASKS:
        return live & (fetch(members, at + x) > 0)
    return live


@specialised
def forward_kernel(
    working: str,
    edit_spec: str,
    witness_spec: str,
    member_spec: str,
    channels: int,
    sampler: int,
    layout: int,
    loss: str,
    masked: bool,
    ranged: bool,
    sparse: bool,
) -> Callable[..., None]:
    real, real_spec = getattr(np, working), f"{working}:{working}:1"
    edit_step, witness_step = int(edit_spec.split(":")[2]), int(witness_spec.split(":")[2])
    squared, largest, peaked = loss == "rmse", loss in ("max", "peak"), loss == "peak"
    weighted = layout == MASKS and not largest and member_spec.startswith("float")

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
        count, roles, height, width, source_height, source_width, block, pitch = sizes
        gain, bias, low, span = real(levels[0]), real(levels[1]), real(levels[2]), real(levels[3])
        zero, middle = real(0), real(levels[2] + levels[3] / 2)
        edit, images, warps = buffer(e, edit_spec), buffer(w, witness_spec), buffer(warp_view, real_spec)
        members, boxes = buffer(r, member_spec), buffer(box_view, "int32:int64:1")
        keep, wanted = buffer(k, "uint8:int32:1"), buffer(wanted_view, "uint8:int64:1")
        support, out = buffer(s, real_spec), buffer(outputs, real_spec)
        stray, peaks = buffer((outputs[2], 0), "uint8:uint8:1"), buffer((outputs[3], 0), "int64:int64:1")
        plane, found = buffer(scratch, real_spec), buffer((scratch[1], 0), "int64:int64:1")
        slots, reaches = buffer((scratch[2], 0), "int64:int64:1"), buffer((scratch[3], 0), real_spec)
        source = source_height, source_width, w[5], witness_step
        listed = -1  # the block that `found` and `slots` describe, where pairs share their roles
        active = covered = 0

        for b in range(start // count, (stop - 1) // count + 1):
            first, last = (
                start - b * count if start > b * count else 0,
                stop - b * count if stop < (b + 1) * count else count,
            )
            for cell in range((b * count + first) * roles, (b * count + last) * roles):
                out[cell] = 0
            for q in range(first, last):
                store(reaches, q * LANES, splat(zero), LANES)

            for top in range(0, height, block):
                bottom = top + block if top + block < height else height
                if listed != top or box_view[2]:
                    listed = top
                    active, covered = roles_in_rows(boxes, b * box_view[2], roles, top, bottom, found)
                    for y in range(top, bottom):
                        slots[y - top] = (y - top) * pitch
                    for entry in range(active if layout == GRID else 0):
                        for y in range(
                            found[5 * entry + 1] if found[5 * entry + 3] == 0 else bottom,
                            found[5 * entry + 2],
                        ):
                            slots[y - top] = (found[5 * entry + 1] - top) * pitch
                scattered = layout == LABELS and not peaked and covered > SCATTERED * (bottom - top) * width

                for q in range(first, last):
                    cells = (b * count + q) * roles
                    dense = True
                    if sparse and not scattered:
                        area = 0
                        for at in range(0, 5 * active, 5):
                            area += (
                                wanted[cells + found[at]]
                                * (found[at + 2] - found[at + 1])
                                * (found[at + 4] - found[at + 3])
                            )
                        if area == 0:
                            continue
                        dense = 2 * area > (bottom - top) * width
                    warp = warp_of(sampler, warps, q, zero)
                    image = b * w[2] + (q * w[3] if sampler == STORED else 0)
                    ready = False

                    for at in range(0, 5 * active, 5):
                        role, upper, lower, left, right = (
                            found[at],
                            found[at + 1],
                            found[at + 2],
                            found[at + 3],
                            found[at + 4],
                        )
                        if sparse and not wanted[cells + role]:
                            continue
                        if not ready:
                            ready = dense
                            y0, y1, x0, x1 = (top, bottom, 0, width) if dense else (upper, lower, left, right)
                            ahead = (1 + AHEAD // (channels * (x1 - x0))) * w[5]
                            reach = load(reaches, q * LANES)
                            for y in range(y0, y1):
                                slot = slots[y - top]
                                fresh = layout != GRID or slot == (y - top) * pitch
                                for x in range(x0, x1, LANES):
                                    live = ramp(int32(x)) < x1
                                    if masked:
                                        live = live & (fetch(keep, b * k[2] + y * k[3] + x) != 0)
                                    place = locate(sampler, warp, y, x, real(y), real(x), source)
                                    error = far = splat(zero)
                                    for c in range(channels):
                                        if sampler != WARPED:
                                            prefetch(images, image + c * w[4] + place[0] + ahead)
                                        ours = fma(
                                            fetch(edit, b * e[2] + c * e[3] + y * e[4] + x * edit_step),
                                            gain,
                                            bias,
                                        )
                                        theirs = sample(sampler, images, image + c * w[4], w[5], place, low)
                                        far = worse(far, worse(absolute(ours - middle), absolute(theirs - middle)))
                                        gap = ours - theirs
                                        if squared:
                                            error = fma(gap, gap, error) if c else gap * gap
                                        else:
                                            error = worse(error, absolute(gap)) if largest else error + absolute(gap)
                                    if ranged:
                                        reach = worse(reach, where(live, far, 0))
                                    if masked:
                                        error = where(live, error, 0)
                                    if not fresh:
                                        error = (
                                            worse(error, load(plane, slot + x))
                                            if largest
                                            else error + load(plane, slot + x)
                                        )
                                    store(plane, slot + x, error, LANES)
                            store(reaches, q * LANES, reach, LANES)

                        if scattered:
                            for y in range(top, bottom):
                                for x in range(width):
                                    label = int32(members[b * r[2] + y * r[4] + x])
                                    if label >= 0:
                                        one, old = plane[(y - top) * pitch + x], out[cells + label]
                                        out[cells + label] = worst(worse(splat(old), one)) if largest else old + one
                            break

                        origin = b * r[2] + role * r[3]
                        pooled = splat(zero)
                        for y in range(upper, upper + 1 if layout == GRID else lower):
                            part = splat(zero)
                            for x in range(left, right, LANES):
                                live = _inside(layout, members, origin + y * r[4], role, x, right)
                                error = load(plane, (y - top) * pitch + x)
                                if weighted:
                                    error = error * fetch(members, origin + y * r[4] + x)
                                part = worse(part, where(live, error, 0)) if largest else part + where(live, error, 0)
                            pooled = worse(pooled, part) if largest else pooled + part
                        if peaked and worst(pooled) > out[cells + role]:
                            for y in range(lower - 1, upper - 1, -1):
                                for x in range(left + (right - 1 - left) // LANES * LANES, left - 1, -LANES):
                                    live = _inside(layout, members, origin + y * r[4], role, x, right)
                                    hits = bits(live & (load(plane, (y - top) * pitch + x) == worst(pooled)))
                                    if hits:
                                        peaks[cells + role] = y * width + x + lowest(hits)
                        out[cells + role] = (
                            worst(worse(pooled, out[cells + role])) if largest else out[cells + role] + total(pooled)
                        )

            for q in range(first, last):
                if ranged and (0.5 + SLACK) * span < worst(load(reaches, q * LANES)) < np.inf:
                    stray[b] = 1
                cells = (b * count + q) * roles
                for role in range(0, roles, LANES):
                    cost = fetch(out, cells + role)
                    if not largest:
                        cost = cost / (fetch(support, b * s[2] + role) * channels)
                    if sparse:
                        cost = where(fetch(wanted, cells + role) != 0, cost, 0)
                    store(out, cells + role, (sqrt(cost) if squared else cost) / span, roles - role)

    return forward


import os

AHEAD = int(os.environ.get("AHEAD", 512))
