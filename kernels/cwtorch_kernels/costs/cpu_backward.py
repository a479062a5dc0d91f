"""The Numba kernel for the gradients of regional costs: the forward pass, transposed.

For each block of rows and each witness, it spreads the cells' slopes over a plane and then streams the block.
A witness with no slope in a block is not read, which is nearly always so when the loss is a grade.
"""

from collections.abc import Callable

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
from cwtorch_kernels.jit import specialised
from cwtorch_kernels.simd import LANES, absolute, fma, lane, ramp, splat, where


@specialised
def backward_kernel(
    working: str,
    edit_spec: str,
    witness_spec: str,
    member_spec: str,
    channels: int,
    sampler: int,
    layout: int,
    loss: str,
    masked: bool,
    to_edit_spec: str,
    to_witness_spec: str,
) -> Callable[..., None]:
    real, real_spec = getattr(np, working), f"{working}:{working}:1"
    edit_step, witness_step = int(edit_spec.split(":")[2]), int(witness_spec.split(":")[2])
    squared, for_edit, for_witness = loss == "rmse", bool(to_edit_spec), bool(to_witness_spec)
    to_edit_spec, to_witness_spec = to_edit_spec or real_spec, to_witness_spec or real_spec
    to_source_spec = real_spec

    def backward(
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
        slope_view: View,
        outputs: View,
        rows: int,
    ) -> None:
        count, roles, height, width, source_height, source_width, block, pitch = sizes
        gain, bias, low, zero = real(levels[0]), real(levels[1]), real(levels[2]), real(0)
        edit, images, warps = buffer(e, edit_spec), buffer(w, witness_spec), buffer(warp_view, real_spec)
        members, boxes = buffer(r, member_spec), buffer(box_view, "int32:int64:1")
        keep, slopes = buffer(k, "uint8:int32:1"), buffer(slope_view, real_spec)
        to_edit, to_witness = buffer(outputs, to_edit_spec), buffer((outputs[1], 0), to_witness_spec)
        to_source = buffer((outputs[1], 0), to_source_spec)
        plane, found = buffer(scratch, real_spec), buffer((scratch[1], 0), "int64:int64:1")
        slots, pulls = buffer((scratch[2], 0), "int64:int64:1"), buffer((scratch[3], 0), real_spec)
        source = source_height, source_width, w[5], witness_step
        shares = (height + rows - 1) // rows

        for share in range(start, stop):  # a share is `rows` rows of one pair
            b, first = share // shares, share % shares * rows
            last = first + rows if first + rows < height else height
            for top in range(first, last, block):
                bottom = top + block if top + block < last else last
                active, _ = roles_in_rows(boxes, b * box_view[2], roles, top, bottom, found)
                for y in range(top, bottom):
                    slots[y - top] = (y - top) * pitch
                for at in range(0, 5 * active if layout == GRID else 0, 5):
                    for y in range(found[at + 1] if found[at + 3] == 0 else bottom, found[at + 2]):
                        slots[y - top] = (found[at + 1] - top) * pitch
                for at in range(0, channels * (bottom - top) * pitch, LANES):
                    store(pulls, at, splat(zero), LANES)

                for q in range(count):
                    cells, idle = (b * count + q) * roles, True
                    for at in range(0, 5 * active, 5):
                        idle = idle and slopes[cells + found[at]] == 0
                    if idle and not (for_witness and sampler == STORED):
                        continue

                    if layout == LABELS:
                        for y in range(top, bottom):
                            for x in range(width):
                                label = int32(members[b * r[2] + y * r[4] + x])
                                plane[(y - top) * pitch + x] = slopes[cells + label] if label >= 0 else zero
                    for at in range(0, (bottom - top) * pitch if layout == MASKS else 0, LANES):
                        store(plane, at, splat(zero), LANES)
                    for at in range(0, 0 if layout == LABELS else 5 * active, 5):
                        role, upper, lower, left, right = (
                            found[at],
                            found[at + 1],
                            found[at + 2],
                            found[at + 3],
                            found[at + 4],
                        )
                        for y in range(upper, upper + 1 if layout == GRID else lower):
                            for x in range(left, right, LANES):
                                slope = splat(slopes[cells + role])  # on a grid, the next role overwrites the excess
                                if layout == MASKS:
                                    slope = slope * fetch(members, b * r[2] + role * r[3] + y * r[4] + x)
                                    slope = where(ramp(int32(x)) < right, slope, 0) + load(plane, (y - top) * pitch + x)
                                store(plane, (y - top) * pitch + x, slope, LANES)

                    warp = warp_of(sampler, warps, q, zero)
                    image = b * w[2] + (q * w[3] if sampler == STORED else 0)
                    ahead = (1 + 512 // (channels * width)) * w[5]
                    for y in range(top, bottom):
                        for x in range(0, width, LANES):
                            slope = load(plane, slots[y - top] + x)
                            if masked:
                                slope = where(fetch(keep, b * k[2] + y * k[3] + x) != 0, slope, 0)
                            place = locate(sampler, warp, y, x, real(y), real(x), source)
                            for c in range(channels):
                                if sampler != WARPED:
                                    prefetch(images, image + c * w[4] + place[0] + ahead)
                                ours = fma(fetch(edit, b * e[2] + c * e[3] + y * e[4] + x * edit_step), gain, bias)
                                gap = ours - sample(sampler, images, image + c * w[4], w[5], place, low)
                                pull = slope * gap if squared else where(gap != 0, where(gap > 0, slope, 0 - slope), 0)
                                pull = where(absolute(gap) < np.inf, pull, 0)
                                at = ((y - top) * channels + c) * pitch + x
                                if for_edit:
                                    store(pulls, at, load(pulls, at) + pull, LANES)
                                if for_witness and sampler == STORED:
                                    at = (((b * count + q) * channels + c) * height + y) * width + x
                                    store(to_witness, at, 0 - pull, width - x)
                                elif for_witness:
                                    _, _, corners, across, down = place
                                    for j in range(LANES if width - x > LANES else width - x):
                                        at = (b * channels + c) * source_height * source_width + lane(corners, j)
                                        for i in range(4):
                                            share_of = lane(down[i >> 1] * across[i & 1] * pull, j)
                                            to_source[at + (i >> 1) * source_width + (i & 1)] -= share_of

                for c in range(channels if for_edit else 0):
                    for y in range(top, bottom):
                        for x in range(0, width, LANES):
                            pull = load(pulls, ((y - top) * channels + c) * pitch + x) * gain
                            store(to_edit, ((b * channels + c) * height + y) * width + x, pull, width - x)

    return backward
