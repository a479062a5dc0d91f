"""What the two Numba cost kernels share: their constants, their tensors, blocks of rows, and reading a witness."""

from typing import Any, NamedTuple

from numba import int32, int64

from cwtorch_kernels.buffers import fetch, length, load, neighbours, prefetch
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.simd import LANES, absolute, floor, fma, maximum, minimum, ramp, to_int, where

STORED, SHIFTED, WARPED = range(3)
GRID, LABELS, MASKS, WEIGHTS = range(4)
RMSE, MAE, MAX, PEAK = range(4)
AHEAD = 512
"""How many values ahead of the reads a witness is prefetched."""
ENTRY = 5
"""A block's roles are listed as (role, top, bottom, left, right), clipped to its rows."""


class Form(NamedTuple):
    """What one compiled kernel holds constant."""

    channels: int
    sampler: int
    layout: int
    loss: int
    masked: int
    mixed: int
    """Whether the edit's numbers differ in scale from the witnesses'."""
    fills: int
    """Whether a warp fills with a value other than 0."""
    edit_step: int
    witness_step: int
    depth: int
    """Rows read down each column of vectors before the next. Long rows stream best alone; short ones cost loops."""


class Pair(NamedTuple):
    """One edit and one of its witnesses. Each tensor is (buffer, offset of this pair, channel stride, row stride)."""

    edit: Any
    witness: Any
    keep: Any
    warp: Any
    source_size: Any
    levels: Any


@inlined
def warp_of(form: Form, warps: Any, q: int, zero: Any) -> Any:
    if form.sampler == STORED:
        return zero, zero, zero, zero, zero, zero
    return warps[6 * q], warps[6 * q + 1], warps[6 * q + 2], warps[6 * q + 3], warps[6 * q + 4], warps[6 * q + 5]


@inlined
def locate(form: Form, pair: Pair, y: Any, x: Any) -> Any:
    """Where the witness's pixels (y, x), (y, x + 1), ... come from. What a sampler leaves unused is not computed."""
    (height, width), row_stride, warp = pair.source_size, pair.witness[3], pair.warp
    real = type(warp[0])
    u = fma(ramp(real(x)), warp[0], warp[1] * real(y) + warp[2])
    v = fma(ramp(real(x)), warp[3], warp[4] * real(y) + warp[5])
    left, top = minimum(maximum(floor(u), 0), width - 2), minimum(maximum(floor(v), 0), height - 2)
    u, v = u - left, v - top
    across = maximum(1 - absolute(u), 0), maximum(1 - absolute(u - 1), 0)
    down = maximum(1 - absolute(v), 0), maximum(1 - absolute(v - 1), 0)

    if form.sampler == SHIFTED:
        y, x = int64(warp[4]) * y + int64(warp[5]), x + int64(warp[2])
    columns = ramp(int32(x))
    inside = (columns >= 0) & (columns < (width if 0 <= y < height else 0))
    return y * row_stride + x * form.witness_step, inside, to_int(top) * row_stride + to_int(left), across, down


@inlined
def read(form: Form, pair: Pair, c: int, y: int, x: int, place: Any, ahead: int, careful: bool) -> Any:
    """The edit's and the witness's values in channel `c`. The value `ahead` further on is asked for meanwhile."""
    (edit, edit_at, edit_channel, edit_row), (images, at, channel, row) = pair.edit, pair.witness
    (offset, inside, corner, across, down), (gain, bias, low) = place, pair.levels
    edit_at += c * edit_channel + y * edit_row + x * form.edit_step
    ours = fetch(edit, edit_at) if careful else load(edit, edit_at)
    ours = fma(ours, gain, bias) if form.mixed else ours
    at += c * channel
    if form.sampler != WARPED:
        if form.sampler == STORED or c == 0:
            prefetch(images, at + offset + ahead + (c * LANES if form.witness_step > 1 else 0))
        theirs = fetch(images, at + offset) if careful or form.sampler == SHIFTED else load(images, at + offset)
        return ours, where(inside, theirs, low) if form.sampler == SHIFTED else theirs
    (a, b), (d, e) = neighbours(images, at, corner), neighbours(images, at + row, corner)
    upper, lower = fma(a, across[0], b * across[1]), fma(d, across[0], e * across[1])
    theirs = fma(upper, down[0], lower * down[1])
    return ours, fma(1 - (across[0] + across[1]) * (down[0] + down[1]), low, theirs) if form.fills else theirs


@inlined
def near_end(form: Form, pair: Pair, bottom: int, width: int) -> Any:
    """Whether a vector that overhangs a row above `bottom` could leave a tensor's memory, so reads must be careful."""
    (edit, at, channel, row), last, reach = pair.edit, form.channels - 1, width + LANES
    near = at + last * channel + bottom * row + reach * form.edit_step > length(edit)
    images, at, channel, row = pair.witness
    near |= form.sampler == STORED and at + last * channel + bottom * row + reach * form.witness_step > length(images)
    return near


@inlined
def kept(pair: Pair, y: int, x: int) -> Any:
    keep, at, _, row = pair.keep
    return fetch(keep, at + y * row + x) != 0


@inlined
def list_roles(form: Form, boxes: Any, first: int, roles: int, top: int, bottom: int, found: Any, ends: Any) -> Any:
    """List in `found` the roles that meet these rows; give the list's length, and their area.

    `ends[y - top]` gets the end of the band of rows that y begins. On a grid, a band's rows have the same roles.
    """
    at = area = 0
    for y in range(top, bottom):
        ends[y - top] = bottom
    for role in range(roles):
        box = first + 4 * role
        upper, lower = boxes[box] if boxes[box] > top else top, boxes[box + 1] if boxes[box + 1] < bottom else bottom
        left, right = boxes[box + 2], boxes[box + 3]
        if upper < lower and left < right:
            found[at], found[at + 1], found[at + 2], found[at + 3], found[at + 4] = role, upper, lower, left, right
            at, area = at + ENTRY, area + (lower - upper) * (right - left)
            if form.layout == GRID:
                ends[upper - top] = lower
    return at, area
