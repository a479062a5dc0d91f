"""The Numba kernel for the gradients of regional costs: the forward pass, transposed.

For each block of rows and each witness, it spreads the cells' slopes over a plane and then streams the block.
A witness with no slope in a block is not read, which is nearly always so when the loss is a grade.
"""

from typing import Any

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, fetch, length, load, store
from cwtorch_kernels.costs.cpu_blocks import (
    ENTRY,
    GRID,
    INDICES,
    LABELS,
    MASKS,
    RMSE,
    STORED,
    Form,
    Pair,
    Plan,
    Specs,
    Tensors,
    audited,
    list_roles,
    locate,
    opener,
    pair_of,
    read,
)
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses, Steps
from cwtorch_kernels.simd import LANES, absolute, bits, lane, ramp, splat, where


@inlined
def _slope(form: Form, plan: Plan, tensors: Tensors, b: int, q: int, role: int, cost: Any, grad: Any) -> Any:
    """The derivative of grad · cost by the role's weighted sum of d²/2, or of |d|."""
    if not (0 < cost < np.inf and grad != 0):
        return 0.0
    unit = plan.pixel_scale[3] * tensors.scales[q] if tensors.scaled else plan.pixel_scale[3]
    support = tensors.support[b * plan.support[1] + q * plan.support[2] + role]
    return grad / (plan.channels * support * unit * (unit * cost if form.loss == RMSE else 1.0))


@inlined
def _near_end(form: Form, pair: Pair, bottom: int, width: int) -> Any:
    """Whether a vector that overhangs a row above `bottom` could leave a tensor's memory, so reads must be careful."""
    (edit, at, channel, row), last, reach = pair.edit, form.channels - 1, width + LANES
    near = at + last * channel + bottom * row + reach * form.edit_step > length(edit)
    images, at, channel, row = pair.witness
    near |= form.sampler == STORED and at + last * channel + bottom * row + reach * form.witness_step > length(images)
    return near


@inlined
def _spread(form: Form, members: Any, found: Any, listed: int, block: Any, slopes: Any, zero: Any) -> None:
    """Write each pixel's slope into the block's plane. On a grid, only a band's first row is written."""
    (memory, origin, role_stride, row), (plane, top, bottom, pitch, width) = members, block
    if form.layout == LABELS:
        for y in range(top, bottom):
            for x in range(0, width, LANES):
                at, slot = origin + y * row + x, (y - top) * pitch + x
                label = int32(memory[at])
                store(plane, slot, splat(slopes[label] if label >= 0 else zero), LANES)
                if bits(fetch(memory, at) != label):
                    for j in range(LANES if x + LANES < width else width - x):
                        label = int32(memory[at + j])
                        plane[slot + j] = slopes[label] if label >= 0 else zero
        return
    for at in range(0, (bottom - top) * pitch if form.layout >= MASKS else 0, LANES):
        store(plane, at, splat(zero), LANES)
    for at in range(0, listed, ENTRY):
        role, upper, lower, left, right = found[at], found[at + 1], found[at + 2], found[at + 3], found[at + 4]
        for y in range(upper, upper + 1 if form.layout == GRID else lower if slopes[role] else upper):
            for x in range(left, right, LANES):
                slope, slot = splat(slopes[role]), (y - top) * pitch + x
                if form.layout != GRID:  # on a grid, the next role overwrites the excess
                    slope = slope * fetch(memory, origin + role * role_stride + y * row + x)
                    slope = where(ramp(int32(x)) < right, slope, 0) + load(plane, slot)
                store(plane, slot, slope, LANES)


@inlined
def _push(to_source: Any, origin: int, row: int, place: Any, pull: Any, lanes: int) -> None:
    """Take `pull` from the four source pixels behind each lane."""
    _, _, (corners, across, down) = place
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
    ahead: int,
    careful: int,
) -> None:
    """Stream a block of one witness. Add to the edit's `pulls`, and write the gradient of image number `image`."""
    (plane, top, bottom, pitch, width), (pulls, to_witness, to_source, image, height) = block, targets
    source_height, source_width = pair.source_size
    band = top
    for y in range(top, bottom):
        band = y if form.layout != GRID or y == ends[band - top] else band
        for x in range(0, width, LANES):
            slope, place = load(plane, (band - top) * pitch + x), locate(form, pair, y, x)
            slope = where(audited(form, pair, y, x, 1), slope, 0)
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
def backward_kernel(form: Form, specs: Specs, written: tuple[str, str], needs: tuple[bool, bool]) -> Kernel:
    """After the common nine addresses come costs, grad, cells and the two gradients, which are `written`."""
    opened, real_spec, (to_edit_spec, to_witness_spec) = opener(specs), specs.table, written
    real, channels, for_edit = getattr(np, real_spec.split(":")[0]), form.channels, needs[0]
    for_witness, for_source = needs[1] and form.sampler == STORED, needs[1] and form.sampler != STORED

    def backward(start: int, stop: int, scratch: View, plan: Plan, g: Steps, share_rows: int, at: Addresses) -> None:
        tensors, count, roles, height, width = opened(plan, at), plan.count, plan.roles, plan.height, plan.width
        costs, grad, cells = buffer((at[9], 0), real_spec), buffer((at[10], 0), real_spec), buffer((at[11], 0), INDICES)
        to_edit, to_witness = buffer((at[12], 0), to_edit_spec), buffer((at[13], 0), to_witness_spec)
        plane, found = buffer((scratch[0], 0), real_spec), buffer((scratch[1], 0), INDICES)
        ends, pulls = buffer((scratch[2], 0), INDICES), buffer((scratch[3], 0), real_spec)
        slopes, zero, pitch, r = buffer((scratch[4], 0), real_spec), real(0), plan.pitch, plan.members
        shares, known_top, listed = (height + share_rows - 1) // share_rows, -1, 0

        for share in range(start, stop):  # a share is some rows of one pair
            b, first = share // shares, share % shares * share_rows
            last, only = first + share_rows if first + share_rows < height else height, cells[b] if at[11] else -1
            for top in range(first, last, plan.rows):
                bottom = top + plan.rows if top + plan.rows < last else last
                if known_top != top or plan.boxes[1]:
                    listed, _ = list_roles(tensors.boxes, b * plan.boxes[1], roles, top, bottom, found)
                    known_top = top
                    for entry in range(0, listed if form.layout == GRID else 0, ENTRY):
                        ends[found[entry + 1] - top] = found[entry + 2]  # of the band that begins in this row
                for slot in range(0, channels * (bottom - top) * pitch, LANES):
                    store(pulls, slot, splat(zero), LANES)

                for q in range(count):
                    if only >= 0 and not for_witness and not q * roles <= only < (q + 1) * roles:
                        continue
                    idle = not for_witness
                    for entry in range(0, listed, ENTRY):
                        role = found[entry]
                        if only < 0:
                            cost, weight = (
                                costs[(b * count + q) * roles + role],
                                grad[b * g[1] + q * g[2] + role * g[3]],
                            )
                        else:
                            cost, weight = costs[b], grad[b * g[1]] if only == q * roles + role else zero
                        slopes[role] = _slope(form, plan, tensors, b, q, role, cost, weight)
                        idle = idle and slopes[role] == 0
                    if idle:
                        continue
                    block, pair = (plane, top, bottom, pitch, width), pair_of(form, plan, tensors, b, q, 0, zero)
                    _spread(form, (tensors.members, b * r[1], r[2], r[3]), found, listed, block, slopes, zero)
                    image = b * count + q if form.sampler == STORED else b
                    targets = pulls, to_witness, buffer((at[13], 0), real_spec), image, height
                    if _near_end(form, pair, bottom, width):  # two calls, so that each is compiled on its own
                        _pull(form, pair, block, ends, targets, for_edit, for_witness, for_source, plan.ahead, 1)
                    else:
                        _pull(form, pair, block, ends, targets, for_edit, for_witness, for_source, plan.ahead, 0)

                for c in range(channels if for_edit else 0):
                    for y in range(top, bottom):
                        for x in range(0, width, LANES):
                            pull = load(pulls, ((y - top) * channels + c) * pitch + x) * plan.pixel_scale[0]
                            store(to_edit, ((b * channels + c) * height + y) * width + x, pull, width - x)

    return backward
