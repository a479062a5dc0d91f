"""The Numba kernel for the gradients of regional costs: the forward pass, transposed.

For each block of rows and each witness, it spreads the cells' slopes over a plane and then streams the block.
A witness with no slope in a block is not read, which is nearly always so when the loss is a grade.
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
    MASKS,
    RMSE,
    STORED,
    Form,
    Pair,
    kept,
    list_roles,
    locate,
    near_end,
    read,
    warp_of,
)
from cwtorch_kernels.jit import inlined, specialised
from cwtorch_kernels.simd import LANES, absolute, bits, lane, ramp, splat, where


@inlined
def _spread(form: Form, members: Any, found: Any, length: int, block: Any, slopes: Any, cells: int, zero: Any) -> None:
    """Write each pixel's slope into the block's plane. On a grid, only a band's first row is written."""
    (memory, origin, role_stride, row), (plane, top, bottom, pitch, width) = members, block
    if form.layout == LABELS:
        for y in range(top, bottom):
            for x in range(0, width, LANES):
                at, slot = origin + y * row + x, (y - top) * pitch + x
                label = int32(memory[at])
                store(plane, slot, splat(slopes[cells + label] if label >= 0 else zero), LANES)
                if bits(fetch(memory, at) != label):
                    for j in range(LANES if x + LANES < width else width - x):
                        label = int32(memory[at + j])
                        plane[slot + j] = slopes[cells + label] if label >= 0 else zero
        return
    for at in range(0, (bottom - top) * pitch if form.layout >= MASKS else 0, LANES):
        store(plane, at, splat(zero), LANES)
    for at in range(0, length, ENTRY):
        role, upper, lower, left, right = found[at], found[at + 1], found[at + 2], found[at + 3], found[at + 4]
        for y in range(upper, upper + 1 if form.layout == GRID else lower if slopes[cells + role] else upper):
            for x in range(left, right, LANES):
                slope, slot = splat(slopes[cells + role]), (y - top) * pitch + x
                if form.layout != GRID:  # on a grid, the next role overwrites the excess
                    slope = slope * fetch(memory, origin + role * role_stride + y * row + x)
                    slope = where(ramp(int32(x)) < right, slope, 0) + load(plane, slot)
                store(plane, slot, slope, LANES)


@inlined
def _push(to_source: Any, origin: int, row: int, place: Any, pull: Any, lanes: int) -> None:
    """Take `pull` from the four source pixels behind each lane."""
    _, _, corners, across, down = place
    for i in range(4):
        shares = down[i >> 1] * across[i & 1] * pull
        for j in range(lanes if lanes < LANES else LANES):
            to_source[origin + lane(corners, j) + (i >> 1) * row + (i & 1)] -= lane(shares, j)


@inlined
def _pull(
    form: Form,
    pair: Pair,
    block: Any,
    ends: Any,
    targets: Any,
    for_edit: bool,
    for_witness: bool,
    for_source: bool,
    careful: bool,
) -> None:
    """Stream a block of one witness. Add to the edit's `pulls`, and write the gradient of image number `image`."""
    (plane, top, bottom, pitch, width), (pulls, to_witness, to_source, image, height) = block, targets
    source_height, source_width = pair.source_size
    band, ahead = top, (1 + AHEAD // (form.channels * width)) * pair.witness[3]
    for y in range(top, bottom):
        band = y if form.layout != GRID or y == ends[band - top] else band
        for x in range(0, width, LANES):
            slope, place = load(plane, (band - top) * pitch + x), locate(form, pair, y, x)
            slope = where(kept(pair, y, x), slope, 0) if form.masked else slope
            for c in range(form.channels):
                ours, theirs = read(form, pair, c, y, x, place, ahead, careful)
                gap, at = ours - theirs, ((y - top) * form.channels + c) * pitch + x
                pull = slope * gap if form.loss == RMSE else where(gap != 0, where(gap > 0, slope, 0 - slope), 0)
                pull = where(absolute(gap) < np.inf, pull, 0)
                if for_edit:
                    store(pulls, at, load(pulls, at) + pull, LANES)
                if for_witness:
                    store(to_witness, ((image * form.channels + c) * height + y) * width + x, 0 - pull, width - x)
                if for_source:
                    at = (image * form.channels + c) * source_height * source_width
                    _push(to_source, at, source_width, place, pull, width - x)


@specialised
def backward_kernel(form: Form, specs: tuple[str, ...], needs: tuple[bool, bool]) -> Callable[..., None]:
    real_spec, edit_spec, witness_spec, member_spec, to_edit_spec, to_witness_spec = specs
    real, channels, for_edit = getattr(np, real_spec.split(":")[0]), form.channels, needs[0]
    for_witness, for_source = needs[1] and form.sampler == STORED, needs[1] and form.sampler != STORED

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
        share_rows: int,
    ) -> None:
        count, roles, height, width, source_height, source_width, rows, pitch = sizes
        scale, zero = (real(levels[0]), real(levels[1]), real(levels[2])), real(0)
        edit, images, warps = buffer(e, edit_spec), buffer(w, witness_spec), buffer(warp_view, real_spec)
        labels, boxes = buffer(r, member_spec), buffer(box_view, "int32:int64:1")
        keep, slopes = buffer(k, "uint8:int32:1"), buffer(slope_view, real_spec)
        to_edit, to_witness = buffer(outputs, to_edit_spec), buffer((outputs[1], 0), to_witness_spec)
        plane, found = buffer(scratch, real_spec), buffer((scratch[1], 0), "int64:int64:1")
        ends, pulls = buffer((scratch[2], 0), "int64:int64:1"), buffer((scratch[3], 0), real_spec)
        shares = (height + share_rows - 1) // share_rows

        for share in range(start, stop):  # a share is some rows of one pair
            b, first = share // shares, share % shares * share_rows
            last = first + share_rows if first + share_rows < height else height
            for top in range(first, last, rows):
                bottom = top + rows if top + rows < last else last
                length, _ = list_roles(form, boxes, b * box_view[2], roles, top, bottom, found, ends)
                for at in range(0, channels * (bottom - top) * pitch, LANES):
                    store(pulls, at, splat(zero), LANES)

                for q in range(count):
                    cells, idle = (b * count + q) * roles, not for_witness
                    for at in range(0, length, ENTRY):
                        idle = idle and slopes[cells + found[at]] == 0
                    if idle:
                        continue
                    members, block = (labels, b * r[2], r[3], r[4]), (plane, top, bottom, pitch, width)
                    _spread(form, members, found, length, block, slopes, cells, zero)
                    witness = images, b * w[2] + (q * w[3] if form.sampler == STORED else 0), w[4], w[5]
                    pair = Pair(
                        (edit, b * e[2], e[3], e[4]),
                        witness,
                        (keep, b * k[2], 0, k[3]),
                        warp_of(form, warps, q, zero),
                        (source_height, source_width),
                        scale,
                    )
                    targets = (
                        pulls,
                        to_witness,
                        buffer((outputs[1], 0), real_spec),
                        b * count + q if form.sampler == STORED else b,
                        height,
                    )
                    if near_end(form, pair, bottom, width):  # two calls, so that each is compiled on its own
                        _pull(form, pair, block, ends, targets, for_edit, for_witness, for_source, True)
                    else:
                        _pull(form, pair, block, ends, targets, for_edit, for_witness, for_source, False)

                for c in range(channels if for_edit else 0):
                    for y in range(top, bottom):
                        for x in range(0, width, LANES):
                            pull = load(pulls, ((y - top) * channels + c) * pitch + x) * scale[0]
                            store(to_edit, ((b * channels + c) * height + y) * width + x, pull, width - x)

    return backward
