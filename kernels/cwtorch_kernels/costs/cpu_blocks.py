"""What the Numba cost kernels share: their constants and tensors, reading a witness, and finishing a cost."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import int32, int64

from cwtorch_kernels.buffers import buffer, fetch, load, neighbours, prefetch
from cwtorch_kernels.costs.reference import OUT_OF_RANGE, SLACK
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.operands import Addresses, Steps
from cwtorch_kernels.simd import (
    absolute,
    bits,
    floor,
    fma,
    maximum,
    minimum,
    ramp_like,
    splat_like,
    sqrt,
    to_int,
    where,
    worse,
)

STORED, SHIFTED, WARPED = range(3)
GRID, LABELS, MASKS, WEIGHTS = range(4)
RMSE, MAE, MAX, PEAK = range(4)
ENTRY = 5
"""A block's roles are listed as (role, top, bottom, left, right), clipped to its rows."""
INDICES, STEPS = "int64:int64:1", "uint8:int32:1"


class Form(NamedTuple):
    """What one compiled kernel holds constant. Flags are integers."""

    channels: int
    """That are read together. Memory streams fastest in its own order, so a grid takes stored channels one by one."""
    sampler: int
    layout: int
    loss: int
    masked: int
    bordered: int
    """Whether each warp knows only some columns."""
    mixed: int
    """Whether the edit's numbers differ in scale from the witnesses'."""
    fills: int
    """Whether a warp fills with a value other than 0."""
    ranged: int
    edit_step: int
    witness_step: int
    lanes: int
    narrow: int
    """Whether a row is shorter than a vector. Otherwise a row's last vector is moved left, so as not to overhang."""
    vectors: int
    """Of a row so short that a loop over it would cost more than its pixels; or else 0."""


class Specs(NamedTuple):
    """Of buffers. `table` has LANES lanes of the working type, and the others those of the form."""

    table: str
    plane: str
    edit: str
    witness: str
    members: str
    keep: str


class Plan(NamedTuple):
    """What follows from the tensors' signatures."""

    count: int  # type: ignore[assignment]
    roles: int
    height: int
    width: int
    source_size: tuple[int, int]
    rows: int
    """Of a block, which all witnesses visit before a kernel moves on, so that the edit stays in the cache."""
    pitch: int
    """From row to row of a plane in scratch."""
    tile: int
    """The most witnesses whose sums are held at once."""
    lead: int
    ahead: int
    """How many rows, and how many elements, ahead of the reads a witness is prefetched."""
    channels: int
    """Of the images as they were given."""
    pixel_scale: tuple[float, ...]
    edit: Steps
    witness: Steps
    members: Steps
    boxes: Steps
    keep: Steps
    support: Steps


class Tensors(NamedTuple):
    """Buffers."""

    edit: Any
    images: Any
    warps: Any
    known: Any
    members: Any
    boxes: Any
    keep: Any
    support: Any
    scales: Any
    scaled: bool


class Pair(NamedTuple):
    """One edit and one of its witnesses. Each tensor is (buffer, offset of this pair, channel stride, row stride)."""

    edit: Any
    witness: Any
    keep: Any
    known: Any
    warp: Any
    source_size: Any
    pixel_scale: Any


@cache
def opener(specs: Specs) -> Callable[[Plan, Addresses], Tensors]:
    """A kernel's piece that makes buffers of the nine tensors that every cost op begins with."""
    table, _, edit, witness, members, keep = specs

    @inlined
    def opened(plan: Plan, at: Addresses) -> Tensors:
        return Tensors(
            buffer((at[0], plan.edit[0]), edit),
            buffer((at[1], plan.witness[0]), witness),
            buffer((at[2], 0), table),
            buffer((at[3], 0), "int32:int32:1"),
            buffer((at[4], plan.members[0]), members),
            buffer((at[5], 0), "int32:int64:1"),
            buffer((at[6], plan.keep[0]), keep),
            buffer((at[7], plan.support[0]), table),
            buffer((at[8], 0), table),
            at[8] != 0,
        )

    return opened


@inlined
def pair_of(form: Form, plan: Plan, tensors: Tensors, b: int, q: int, c: int, zero: Any) -> Pair:
    """Edit b and its witness q, from channel c on."""
    e, w, k, real, warps, at = plan.edit, plan.witness, plan.keep, type(zero), tensors.warps, 6 * q
    warp = zero, zero, zero, zero, zero, zero
    if form.sampler != STORED:
        warp = warps[at], warps[at + 1], warps[at + 2], warps[at + 3], warps[at + 4], warps[at + 5]
    return Pair(
        (tensors.edit, b * e[1] + c * e[2], e[2], e[3]),
        (tensors.images, b * w[1] + q * w[2] + c * w[3], w[3], w[4]),
        (tensors.keep, b * k[1], k[2]),
        (tensors.known, 2 * q * plan.height),
        warp,
        plan.source_size,
        (real(plan.pixel_scale[0]), real(plan.pixel_scale[1]), real(plan.pixel_scale[2]), real(plan.pixel_scale[3])),
    )


@inlined
def warp_taps(images: Any, warp: Any, size: Any, row_stride: int, y: Any, x: Any) -> Any:
    """For the pixels from (y, x) on: the offset of the first of four source pixels, and weights across and down."""
    (height, width), real = size, type(warp[0])
    u = fma(ramp_like(images, real(x)), warp[0], warp[1] * real(y) + warp[2])
    v = fma(ramp_like(images, real(x)), warp[3], warp[4] * real(y) + warp[5])
    left, top = minimum(maximum(floor(u), 0), width - 2), minimum(maximum(floor(v), 0), height - 2)
    u, v = u - left, v - top
    across = maximum(1 - absolute(u), 0), maximum(1 - absolute(u - 1), 0)
    down = maximum(1 - absolute(v), 0), maximum(1 - absolute(v - 1), 0)
    return to_int(top) * row_stride + to_int(left), across, down


@inlined
def locate(form: Form, pair: Pair, y: Any, x: Any) -> Any:
    """Where the witness's pixels (y, x), (y, x + 1), ... come from. What a sampler leaves unused is not computed."""
    (height, width), (images, _, _, row_stride), warp = pair.source_size, pair.witness, pair.warp
    taps = warp_taps(images, warp, pair.source_size, row_stride, y, x)
    if form.sampler == SHIFTED:
        y, x = y + int64(warp[5]), x + int64(warp[2])
    columns = ramp_like(images, int32(x))
    inside = (columns >= 0) & (columns < (width if 0 <= y < height else 0))
    return y * row_stride + x * form.witness_step, inside, taps


@inlined
def _blend(first: Any, second: Any, weights: Any) -> Any:
    """A value with no weight has no effect, even NaN."""
    return fma(where(weights[0] > 0, first, 0), weights[0], where(weights[1] > 0, second * weights[1], 0))


@inlined
def blended(images: Any, at: int, row_stride: int, taps: Any, low: Any, fills: int) -> Any:
    """The plane at `at` under `warp_taps`. If the warp `fills`, the weight that falls outside goes to `low`."""
    corner, across, down = taps
    (a, b), (d, e) = neighbours(images, at, corner), neighbours(images, at + row_stride, corner)
    value = _blend(_blend(a, b, across), _blend(d, e, across), down)
    return fma(1 - (across[0] + across[1]) * (down[0] + down[1]), low, value) if fills else value


@inlined
def read(form: Form, pair: Pair, c: int, y: int, x: int, place: Any, ahead: int, careful: int) -> Any:
    """The edit's and the witness's values in channel `c`. The value `ahead` further on is asked for meanwhile."""
    (edit, edit_at, edit_channel, edit_row), (images, at, channel, row) = pair.edit, pair.witness
    (offset, inside, taps), (gain, bias, low, _) = place, pair.pixel_scale
    edit_at += c * edit_channel + y * edit_row + x * form.edit_step
    ours = fetch(edit, edit_at) if careful else load(edit, edit_at)
    ours = fma(ours, gain, bias) if form.mixed else ours
    at += c * channel
    if form.sampler != WARPED:
        if form.sampler == STORED or c == 0:
            prefetch(images, at + offset + ahead + (c * form.lanes if form.witness_step > 1 else 0))
        theirs = fetch(images, at + offset) if careful or form.sampler == SHIFTED else load(images, at + offset)
        return ours, where(inside, theirs, low) if form.sampler == SHIFTED else theirs
    return ours, blended(images, at, row, taps, low, form.fills)


@inlined
def audited(form: Form, pair: Pair, y: int, x: int, careful: int) -> Any:
    (keep, at, row), (known, first) = pair.keep, pair.known
    columns = ramp_like(keep, int32(x))
    flags = columns == columns
    if form.masked:
        flags = (fetch(keep, at + y * row + x) if careful else load(keep, at + y * row + x)) != 0
    if form.bordered:
        flags = flags & (columns >= known[first + 2 * y]) & (columns < known[first + 2 * y + 1])
    return flags


@inlined
def join(form: Form, a: Any, b: Any) -> Any:
    return worse(a, b) if form.loss >= MAX else a + b


@inlined
def errors_at(form: Form, pair: Pair, y: int, x: int, ahead: int) -> Any:
    """The errors of the pixels from (y, x) on, joined over channels; and the farthest of their values.

    Values are measured from the least that is in range and compared by their bits, so any below it come out on top.
    """
    low, span = pair.pixel_scale[2], pair.pixel_scale[3]
    place, lift = locate(form, pair, y, x), type(low)(SLACK) * span - low
    one = span / span  # which LLVM cannot fold, so that the idle multipliers do these additions
    error = reach = splat_like(pair.edit[0], type(low)(0))
    for c in range(form.channels):
        ours, theirs = read(form, pair, c, y, x, place, ahead, form.narrow)
        gap, reach = ours - theirs, worse(reach, worse(fma(ours, one, lift), fma(theirs, one, lift)))
        if form.loss == RMSE:
            error = fma(gap, gap, error) if c else gap * gap
        else:
            error = join(form, error, absolute(gap)) if c else absolute(gap)
    flags = audited(form, pair, y, x, form.narrow)
    if form.narrow:
        flags = flags & (ramp_like(error, int32(x)) < pair.source_size[1])
    return where(flags, error, 0), where(flags, reach, 0)


@inlined
def out_of_range(form: Form, reach: Any, span: float) -> Any:
    outside = ((reach < 0) | (reach > (1 + 2 * SLACK) * span)) & (absolute(reach) < np.inf)
    return (form.ranged != 0) & (bits(outside) != 0)


@inlined
def finished(
    form: Form, plan: Plan, tensors: Tensors, b: int, q: int, role: int, pooled: Any, share: Any, marked: Any
) -> Any:
    """A `share` of the costs of the roles from `role` on, from their pooled errors."""
    if form.loss < MAX:
        support = fetch(tensors.support, b * plan.support[1] + q * plan.support[2] + role)
        pooled = pooled / (where(support > 0, support, 1) * plan.channels)
    unit = plan.pixel_scale[3] * tensors.scales[q] if tensors.scaled else plan.pixel_scale[3]
    costs = (sqrt(pooled) if form.loss == RMSE else pooled) / unit * share
    return where(costs < np.inf, OUT_OF_RANGE, costs) if marked else costs


@inlined
def next_tile(plan: Plan, item: int, stop: int) -> Any:
    """The pair, and the range of its witnesses, to take next. Items count the witnesses of all pairs."""
    b = item // plan.count
    first = item - b * plan.count
    last = first + (stop - item if stop - item < plan.tile else plan.tile)
    return b, first, last if last < plan.count else plan.count


@inlined
def list_roles(boxes: Any, first: int, roles: int, top: int, bottom: int, found: Any) -> Any:
    """List in `found` the roles that meet these rows; give the list's length, and their area."""
    at = area = 0
    for role in range(roles):
        box = first + 4 * role
        upper, lower = boxes[box] if boxes[box] > top else top, boxes[box + 1] if boxes[box + 1] < bottom else bottom
        left, right = boxes[box + 2], boxes[box + 3]
        if upper < lower and left < right:
            found[at], found[at + 1], found[at + 2], found[at + 3], found[at + 4] = role, upper, lower, left, right
            at, area = at + ENTRY, area + (lower - upper) * (right - left)
    return at, area
