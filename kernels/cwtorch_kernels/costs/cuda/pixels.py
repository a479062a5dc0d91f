"""Device functions that read pixels and compare them. Every kernel is built from these.

`b`, `q`, `y` and `x` are tensors that broadcast, and are always in bounds: a tile that overhangs repeats its last row
or columns, and drops them from its sums. So loads need no masks. A plane's address is found in 64 bits, and offsets
within it in 32 unless `FORM.wide`.
"""
# Triton compiles what follows a return, so a choice between returns needs its `else`.
# ruff: noqa: RET505, SIM108

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda.job import Data, Sizes, Strides


@triton.jit
def program_index(FORM: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64 if FORM.wide else tl.int32)


@triton.jit
def below(index: tl.tensor, size: int) -> tl.tensor:
    """Whether 0 ≤ `index` < `size`, in one comparison."""
    return index.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def columns_before(x: tl.tensor, end: tl.tensor, VECTOR: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Consecutive columns `x`, with those from `end` on moved back before it. VECTOR divides `end` and the first."""
    if VECTOR == 1:
        inside = tl.minimum(x, end - 1)
        # Triton 3.6 lays threads along the first axis unless another is known to be contiguous. The hint is untrue of
        # repeated columns, but with no promise of alignment it cannot widen a load, and only turns the threads.
        if FORM.adjacent and x.shape[len(x.shape) - 1] > 1:
            if len(x.shape) == 1:
                inside = tl.max_contiguous(inside, 2)
            else:
                inside = tl.max_contiguous(inside, [1, 1, 2])
    else:
        inside = tl.minimum(x // VECTOR * VECTOR, end - VECTOR) + x % VECTOR
        if len(x.shape) == 1:
            inside = tl.max_contiguous(tl.multiple_of(inside, VECTOR), VECTOR)
        else:
            inside = tl.max_contiguous(tl.multiple_of(inside, [1, 1, VECTOR]), [1, 1, VECTOR])
    return inside


@triton.jit
def locate(sizes: Sizes, pixel: tl.tensor, FLAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of pixels that are counted in reading order. A flattened job has one row."""
    if FLAT:
        y, x = tl.zeros_like(pixel), pixel
    else:
        y, x = pixel // sizes.picture.width, pixel % sizes.picture.width
    return y, x


@triton.jit
def plane(pointer: tl.tensor, strides: Strides, ALIGN: tl.constexpr, b: tl.tensor, layer: int, c: int) -> tl.tensor:
    """Dividing and multiplying a stride changes nothing, but proves to the compiler that wide loads are aligned."""
    offset = tl.cast(b, tl.int64) * (strides.pair // ALIGN * ALIGN)
    offset += tl.cast(layer, tl.int64) * (strides.layer // ALIGN * ALIGN)
    return pointer + (offset + tl.cast(c, tl.int64) * (strides.channel // ALIGN * ALIGN))


@triton.jit
def within(
    plane: tl.tensor, strides: Strides, ALIGN: tl.constexpr, FORM: tl.constexpr, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    if FORM.wide:
        y, x = y.to(tl.int64), x.to(tl.int64)
    return plane + (y * (strides.row // ALIGN * ALIGN) + x * strides.column)


@triton.jit
def box_of(data: Data, sizes: Sizes, b: tl.tensor, role: tl.tensor) -> tuple[tl.tensor, ...]:
    """Top, bottom, left and right."""
    box = data.boxes + (b.to(tl.int64) * sizes.table.boxes_by_pair + 4 * role)
    return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)


@triton.jit
def member_at(
    data: Data, sizes: Sizes, FORM: tl.constexpr, b: tl.tensor, role: int, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """The label, flag or weight."""
    members = plane(data.members, sizes.members, FORM.members_align, b, role, 0)
    return tl.load(within(members, sizes.members, FORM.members_align, FORM, y, x))


@triton.jit
def in_role(member: tl.tensor, role: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return member == role if FORM.roles == "grid" or FORM.roles == "labels" else member != 0


@triton.jit
def kept(
    data: Data, sizes: Sizes, FORM: tl.constexpr, b: tl.tensor, y: tl.tensor, x: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Those of the `live` pixels that are in `keep`."""
    if data.keep is not None:
        keep, column = plane(data.keep, sizes.keep, FORM.keep_align, b, 0, 0), x // FORM.interleaved
        live = live & (tl.load(within(keep, sizes.keep, FORM.keep_align, FORM, y, column)) != 0)
    return live


@triton.jit
def audited(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    b: tl.tensor,
    q: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Those of the `live` pixels on which witness `q` is judged."""
    if data.known is not None:
        ends = data.known + 2 * (q * sizes.picture.height + y)
        live = live & (x >= tl.load(ends)) & (x < tl.load(ends + 1))
    return kept(data, sizes, FORM, b, y, x, live)


@triton.jit
def edit_at(
    data: Data, sizes: Sizes, FORM: tl.constexpr, b: tl.tensor, c: int, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """The edit, in the witnesses' numbers."""
    real: tl.constexpr = data.support.dtype.element_ty
    edit = plane(data.edited, sizes.edited, FORM.edited_align, b, 0, c)
    value = tl.load(within(edit, sizes.edited, FORM.edited_align, FORM, y, x)).to(real)
    if FORM.gain != 1:
        value *= tl.full((), FORM.gain, real)
    if FORM.bias != 0:
        value += tl.full((), FORM.bias, real)
    return value


@triton.jit
def _either_side(position: tl.tensor, size: int) -> tuple[tl.tensor, ...]:
    """The first of the two pixels around `position`, and the weights of both. Outside the source, weights are 0."""
    first = tl.maximum(tl.minimum(tl.floor(position), size - 2), 0)
    beyond = position - first
    return first.to(tl.int32), tl.maximum(1 - tl.abs(beyond), 0), tl.maximum(1 - tl.abs(beyond - 1), 0)


@triton.jit
def warp_taps(warp: tl.tensor, height: int, width: int, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """The row and column of the first of the four source pixels behind (y, x), and their weights in reading order."""
    row, column = y.to(warp.dtype.element_ty), x.to(warp.dtype.element_ty)
    u = tl.load(warp) * column + (tl.load(warp + 1) * row + tl.load(warp + 2))
    v = tl.load(warp + 3) * column + (tl.load(warp + 4) * row + tl.load(warp + 5))
    i, upper, lower = _either_side(v, height)
    j, left, right = _either_side(u, width)
    return i, j, upper * left, upper * right, lower * left, lower * right


@triton.jit
def blended(first: tl.tensor, row_step: int, column_step: int, taps: tl.tuple, LOW: tl.constexpr) -> tl.tensor:
    """The four pixels from `first` on, under `warp_taps`. The weight that falls outside goes to LOW."""
    real: tl.constexpr = taps[2].dtype
    value = tl.zeros_like(taps[2])
    if LOW != 0:
        value = (1 - (taps[2] + taps[3] + taps[4] + taps[5])) * tl.full((), LOW, real)
    for corner in tl.static_range(4):
        tap = first + corner // 2 * row_step + corner % 2 * column_step
        value = tl.fma(tl.load(tap, taps[2 + corner] > 0, other=0).to(real), taps[2 + corner], value)
    return value


@triton.jit
def find_taps(data: Data, sizes: Sizes, FORM: tl.constexpr, q: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Where witness `q` takes (y, x) from, for all channels: a row, a column, and the weights of the pixels from there.

    A warp has four weights, and a shift has one. A pixel of weight 0 may be out of bounds.
    """
    if FORM.witness == "stored":
        return y, x
    elif FORM.witness == "shifted":
        i, j = y + tl.load(data.warps + 6 * q + 5).to(tl.int32), x + tl.load(data.warps + 6 * q + 2).to(tl.int32)
        return i, j, below(i, sizes.source.height) & below(j, sizes.source.width)
    else:
        return warp_taps(data.warps + 6 * q, sizes.source.height, sizes.source.width, y, x)


@triton.jit
def witness_at(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    b: tl.tensor,
    q: tl.tensor,
    c: int,
    taps: tl.tuple,
    RIGHT: tl.constexpr = 0,
) -> tl.tensor:
    """RIGHT moves the taps by some columns, as a constant in the load that needs no address of its own."""
    real: tl.constexpr = data.support.dtype.element_ty
    at = plane(data.images, sizes.images, FORM.images_align, b, q if FORM.witness == "stored" else 0, c)
    if FORM.alike:
        at = within(at, sizes.edited, FORM.edited_align, FORM, taps[0], taps[1])
    else:
        at = within(at, sizes.images, FORM.images_align, FORM, taps[0], taps[1])
    at += tl.cast(sizes.images.column, tl.int64) * RIGHT
    if FORM.witness == "stored":
        value = tl.load(at).to(real)
    elif FORM.witness == "shifted":
        value = tl.load(at, taps[2], other=0).to(real)
        if FORM.low != 0:
            value = tl.where(taps[2], value, tl.full((), FORM.low, real))
    else:
        value = blended(at, sizes.images.row, sizes.images.column, taps, FORM.low)
    return value


@triton.jit
def add_gap(error: tl.tensor, gap: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.loss == "rmse":
        error = tl.fma(gap, gap, error)
    elif FORM.loss == "mae":
        error += tl.abs(gap)
    else:
        error = tl.maximum(error, tl.abs(gap), propagate_nan=tl.PropagateNan.ALL)
    return error


@triton.jit
def no_extremes(like: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The extremes of some values are the largest of their bit patterns, taken as signed and as unsigned.

    Those are the largest positive value and the most negative one. Hopper compares three integers in one instruction.
    """
    double: tl.constexpr = like.dtype == tl.float64
    return tl.zeros(like.shape, tl.int64 if double else tl.int32), tl.zeros(
        like.shape, tl.uint64 if double else tl.uint32
    )


@triton.jit
def widen(extremes: tl.tuple, value: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    if FORM.checks:
        if FORM.centre != 0:
            value -= tl.full((), FORM.centre, value.dtype)
        signed, unsigned = extremes
        extremes = (
            tl.maximum(signed, value.to(signed.dtype, bitcast=True)),
            tl.maximum(unsigned, value.to(unsigned.dtype, bitcast=True)),
        )
    return extremes


@triton.jit
def choose(condition: tl.tensor, these: tl.tuple, those: tl.tuple) -> tl.tuple:
    return tl.where(condition, these[0], those[0]), tl.where(condition, these[1], those[1])


@triton.jit
def _as_floats(extremes: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    real: tl.constexpr = tl.float64 if extremes[0].dtype == tl.int64 else tl.float32
    return extremes[0].to(real, bitcast=True), extremes[1].to(real, bitcast=True)


@triton.jit
def suspect(extremes: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """Whether a value was out of range or not finite."""
    highest, lowest = _as_floats(extremes)
    return ~((highest <= tl.full((), FORM.most, highest.dtype)) & (lowest >= tl.full((), FORM.least, lowest.dtype)))


@triton.jit
def out_of_range(extremes: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """Whether a value was out of range, and all were finite."""
    highest, lowest = _as_floats(extremes)
    return suspect(extremes, FORM) & (highest < float("inf")) & (lowest > -float("inf"))


@triton.jit
def compare(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    b: tl.tensor,
    q: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    error: tl.tensor,
    extremes: tl.tuple,
) -> tuple[tl.tensor, tl.tuple]:
    """`error` and `extremes`, with every channel of these pixels added."""
    taps = find_taps(data, sizes, FORM, q, y, x)
    unrolled: tl.constexpr = FORM.channels if FORM.channels <= 4 else 2 - FORM.channels % 2
    for first in range(0, FORM.channels, unrolled):
        for c in tl.static_range(unrolled):
            ours = edit_at(data, sizes, FORM, b, first + c, y, x)
            theirs = witness_at(data, sizes, FORM, b, q, first + c, taps)
            error = add_gap(error, ours - theirs, FORM)
            extremes = widen(widen(extremes, ours, FORM), theirs, FORM)
    return error, extremes
