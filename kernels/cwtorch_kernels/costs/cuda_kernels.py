"""The Triton kernels for regional costs. `cuda.py` chooses their tiles and launches them.

Strides come in tuples, with 0 along the batch for a shared tensor. Offsets are 64-bit; an argument
that is annotated `int` is 32-bit.
"""

import triton
import triton.language as tl


@triton.jit
def _worse(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _worst(values: tl.tensor) -> tl.tensor:
    """The maximum of each (row, ·, ·) of magnitudes. On bit patterns NaN is above infinity, so it survives."""
    word: tl.constexpr = tl.int64 if values.dtype == tl.float64 else tl.int32
    return tl.max(tl.max(tl.abs(values).to(word, bitcast=True), 2), 1).to(values.dtype, bitcast=True)


@triton.jit
def _point(warp: tl.tensor, y: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The source row and column that the edit's pixel shows."""
    y, x = y.to(warp.dtype.element_ty), x.to(warp.dtype.element_ty)
    v = tl.load(warp + 3) * x + (tl.load(warp + 4) * y + tl.load(warp + 5))
    return v, tl.load(warp) * x + (tl.load(warp + 1) * y + tl.load(warp + 2))


@triton.jit
def _tap(position: tl.tensor, size: int, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The index and weight of one of the two pixels around `position`. Outside the source the weight is 0."""
    index = tl.minimum(tl.maximum(tl.floor(position), 0), size - 2) + SIDE
    return index.to(tl.int64), tl.maximum(1 - tl.abs(position - index), 0)


@triton.jit
def _sample(
    plane: tl.tensor,
    w: tl.tuple,
    source: tl.tuple,
    warps: tl.tensor,
    q: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    low: tl.tensor,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Witness `q` at the `live` pixels (y, x), from one channel of one pair."""
    if warps is None:
        value = tl.load(plane + q * w[1] + y * w[3] + x * w[4], live, other=0).to(low.dtype)
    elif WHOLE:
        i = y * tl.load(warps + 6 * q + 4).to(tl.int64) + tl.load(warps + 6 * q + 5).to(tl.int64)
        j = x + tl.load(warps + 6 * q + 2).to(tl.int64)
        inside = live & (i >= 0) & (i < source[0]) & (j >= 0) & (j < source[1])
        value = tl.where(inside, tl.load(plane + i * w[3] + j * w[4], inside, other=0).to(low.dtype), low)
    else:
        v, u = _point(warps + 6 * q, y, x)
        value, seen = tl.zeros_like(u), tl.zeros_like(u)
        for corner in tl.static_range(4):
            i, down = _tap(v, source[0], corner // 2)
            j, across = _tap(u, source[1], corner % 2)
            weight = down * across
            value += weight * tl.load(plane + i * w[3] + j * w[4], live & (weight > 0), other=0).to(low.dtype)
            seen += weight
        value += (1 - seen) * low
    return value


@triton.jit
def forward(
    edited: tl.tensor,
    e: tl.tuple,
    witnesses: tl.tensor,
    w: tl.tuple,
    source: tl.tuple,
    warps: tl.tensor,
    members: tl.tensor,
    r: tl.tuple,
    boxes: tl.tensor,
    box_stride: int,
    keep: tl.tensor,
    k: tl.tuple,
    wanted: tl.tensor,
    pooled: tl.tensor,
    stray: tl.tensor,
    peaks: tl.tensor,
    count: int,
    roles: int,
    width: int,
    splits: int,
    CHANNELS: tl.constexpr,
    LOSS: tl.constexpr,
    WHOLE: tl.constexpr,
    MASKS: tl.constexpr,
    GAIN: tl.constexpr,
    BIAS: tl.constexpr,
    LOW: tl.constexpr,
    MIDDLE: tl.constexpr,
    REACH: tl.constexpr,
    ALIGN: tl.constexpr,
    BQ: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """One program pools BQ witnesses over a share of one role's box, into `pooled` (B,Q,M,splits).

    Loads cover the box widened to multiples of ALIGN, so that they can be wide; a select then trims it.
    """
    real: tl.constexpr = pooled.dtype.element_ty
    largest: tl.constexpr = LOSS == "max" or LOSS == "peak"
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(count, BQ)
    role, split, b = (
        program // groups % roles,
        program // groups // roles % splits,
        program // groups // roles // splits,
    )
    witness = program % groups * BQ + tl.arange(0, BQ)
    cell = (b * count + witness) * roles + role
    asked = witness < count
    if wanted is not None:
        asked = asked & (tl.load(wanted + cell, asked, other=0) != 0)
    box = boxes + b * box_stride + 4 * role
    top, bottom, left, right = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    bottom = tl.where(tl.max(asked.to(tl.int32)) > 0, bottom, top)
    first, last = left // ALIGN * ALIGN, tl.cdiv(right, ALIGN) * ALIGN
    gain, bias, low, middle = (
        tl.full((), GAIN, real),
        tl.full((), BIAS, real),
        tl.full((), LOW, real),
        tl.full((), MIDDLE, real),
    )
    q = tl.minimum(witness, count - 1)[:, None, None]

    total, reach = tl.zeros((BQ, BH, BW), real), tl.zeros((BQ, BH, BW), real)
    place = tl.zeros((BQ, BH, BW), tl.int32)
    for y0 in range(top + split.to(tl.int32) * BH, bottom, splits * BH):
        for x0 in range(first, last, BW):
            row, column = (
                y0 + tl.arange(0, BH)[None, :, None],
                tl.multiple_of(x0, ALIGN) + tl.arange(0, BW)[None, None, :],
            )
            y, x = row.to(tl.int64), column.to(tl.int64)
            covered = (row < bottom) & (column < last)
            inside = covered & (column >= left) & (column < right)
            if members is not None:
                member = tl.load(members + b * r[0] + role * r[1] + y * r[2] + x * r[3], covered, other=0)
                inside = inside & (member > 0 if MASKS else member == role)
            if keep is not None:
                inside = inside & (tl.load(keep + b * k[0] + y * k[1] + x * k[2], covered, other=0) != 0)
            if members is None or tl.max(inside.to(tl.int32)) > 0:
                error, far = tl.zeros((BQ, BH, BW), real), tl.zeros((BQ, BH, BW), real)
                ours_at, theirs_at = edited + b * e[0], witnesses + b * w[0]
                for _ in range(CHANNELS):
                    ours = tl.load(ours_at + y * e[2] + x * e[3], covered, other=0).to(real) * gain + bias
                    theirs = _sample(theirs_at, w, source, warps, q, y, x, covered & asked[:, None, None], low, WHOLE)
                    far = _worse(far, _worse(tl.abs(ours - middle), tl.abs(theirs - middle)))
                    gap = tl.abs(ours - theirs)
                    error = _worse(error, gap) if largest else error + (gap * gap if LOSS == "rmse" else gap)
                    ours_at, theirs_at = ours_at + e[1], theirs_at + w[2]
                if MASKS and not largest:
                    error = error * member.to(real)
                error = tl.where(inside & asked[:, None, None], error, 0)
                reach = _worse(reach, tl.where(inside, far, 0))
                if peaks is not None:
                    pixel = row * width + column
                    place = tl.where((error > total) | ((error == total) & (pixel < place)), pixel, place)
                total = _worse(total, error) if largest else total + error

    result = _worst(total) if largest else tl.sum(tl.sum(total, 2), 1)
    tl.store(pooled + cell * splits + split, result, witness < count)
    if peaks is not None:
        place = tl.where(total == result[:, None, None], place, 2**31 - 1)
        tl.store(peaks + cell * splits + split, tl.min(tl.min(place, 2), 1), witness < count)
    farthest = _worst(reach)
    beyond = asked & (farthest > tl.full((), REACH, real)) & (farthest < float("inf"))
    tl.store(stray + b, True, tl.max(beyond.to(tl.int32)) > 0)


@triton.jit
def backward(
    edited: tl.tensor,
    e: tl.tuple,
    witnesses: tl.tensor,
    w: tl.tuple,
    source: tl.tuple,
    warps: tl.tensor,
    members: tl.tensor,
    r: tl.tuple,
    boxes: tl.tensor,
    box_stride: int,
    keep: tl.tensor,
    k: tl.tuple,
    slopes: tl.tensor,
    to_edit: tl.tensor,
    to_witnesses: tl.tensor,
    count: int,
    roles: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    LOSS: tl.constexpr,
    WHOLE: tl.constexpr,
    MASKS: tl.constexpr,
    GAIN: tl.constexpr,
    BIAS: tl.constexpr,
    LOW: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """One program owns a tile of one channel of one edit. Only a warped source's gradient needs atomics."""
    real: tl.constexpr = slopes.dtype.element_ty
    program, across, down = tl.program_id(0), tl.cdiv(width, BW), tl.cdiv(height, BH)
    x0, y0, plane = program % across * BW, program // across % down * BH, (program // across // down).to(tl.int64)
    b, c = plane // CHANNELS, plane % CHANNELS
    row, column = y0 + tl.arange(0, BH)[:, None], x0 + tl.arange(0, BW)[None, :]
    y, x = row.to(tl.int64), column.to(tl.int64)
    live = (row < height) & (column < width)
    gain, bias, low = tl.full((), GAIN, real), tl.full((), BIAS, real), tl.full((), LOW, real)
    ours = tl.load(edited + b * e[0] + c * e[1] + y * e[2] + x * e[3], live, other=0).to(real) * gain + bias
    kept = live
    if keep is not None:
        kept = live & (tl.load(keep + b * k[0] + y * k[1] + x * k[2], live, other=0) != 0)
    member_at = members + b * r[0] + y * r[2] + x * r[3]
    if not MASKS:
        label = tl.load(member_at, live, other=-1)

    total = tl.zeros((BH, BW), real)
    for witness in range(count):
        q = tl.cast(witness, tl.int64)
        cells = slopes + (b * count + q) * roles
        if MASKS:
            slope = tl.zeros((BH, BW), real)
            for role in range(roles):
                box, own = boxes + b * box_stride + 4 * role, tl.load(cells + role)
                meets = (
                    (tl.load(box) < y0 + BH)
                    & (tl.load(box + 1) > y0)
                    & (tl.load(box + 2) < x0 + BW)
                    & (tl.load(box + 3) > x0)
                )
                if meets & (own != 0):
                    slope += own * tl.load(member_at + tl.cast(role, tl.int64) * r[1], live, other=0).to(real)
        else:
            slope = tl.load(cells + label, label >= 0, other=0)
        slope = tl.where(kept, slope, 0)
        pull = tl.zeros((BH, BW), real)
        if tl.max((slope != 0).to(tl.int32)) > 0:
            gap = ours - _sample(witnesses + b * w[0] + c * w[2], w, source, warps, q, y, x, live, low, WHOLE)
            pull = slope * gap if LOSS == "rmse" else tl.where(gap > 0, slope, tl.where(gap < 0, -slope, 0))
            pull = tl.where(tl.abs(gap) < float("inf"), pull, 0)
            total += pull
            if to_witnesses is not None and warps is not None:
                v, u = _point(warps + 6 * q, y, x)
                for corner in tl.static_range(4):
                    i, vertical = _tap(v, source[0], corner // 2)
                    j, horizontal = _tap(u, source[1], corner % 2)
                    share = -pull * vertical * horizontal
                    tl.atomic_add(
                        to_witnesses + (plane * source[0] + i) * source[1] + j, share, share != 0, sem="relaxed"
                    )
        if to_witnesses is not None and warps is None:
            tl.store(to_witnesses + (((b * count + q) * CHANNELS + c) * height + y) * width + x, -pull, live)
    if to_edit is not None:
        tl.store(to_edit + (plane * height + y) * width + x, total * gain, live)
