"""The gradient kernel. Each value of a gradient belongs to one thread, so only a warped source's needs atomics."""
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda import pixels, table
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes, power


@triton.jit
def _slope(
    data: Data, upstream: tl.tuple, strides: tl.tuple, sizes: Sizes, FORM: tl.constexpr, place: tl.tuple
) -> tl.tensor:
    """What a cell passes to a pixel of weight 1, for each unit of its gap ("rmse") or of the gap's sign ("mae")."""
    b, q, role = place
    cost = tl.load(upstream[0] + (b * strides[0][0] + q * strides[0][1]) + role * strides[0][2])
    grad = tl.load(upstream[1] + (b * strides[1][0] + q * strides[1][1]) + role * strides[1][2])
    unit = tl.full((), FORM.span, cost.dtype)
    if data.scales is not None:
        unit *= tl.load(data.scales + q)
    divisor = table.support_of(data, sizes, b, q, role) * (unit * FORM.channels)
    if FORM.loss == "rmse":
        divisor *= unit * cost
    regular = (cost > 0) & (cost < float("inf"))
    return tl.where(regular, grad / tl.where(regular, divisor, 1), 0)


@triton.jit
def _meets(data: Data, sizes: Sizes, b: tl.tensor, role: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Whether the rows of a role's box hold any of the pixels from `start` to `end`."""
    top, bottom, _, _ = pixels.box_of(data, sizes, b, role)
    return (top * sizes.picture.width < end) & (bottom * sizes.picture.width > start)


@triton.jit
def _weight(
    data: Data, sizes: Sizes, FORM: tl.constexpr, b: tl.tensor, role: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    member = pixels.member_at(data, sizes, FORM, b, role, y, x)
    return (member if FORM.roles == "weights" else pixels.in_role(member, role, FORM)).to(data.support.dtype.element_ty)


@triton.jit
def _spread(source: tl.tensor, sizes: Sizes, FORM: tl.constexpr, taps: tl.tuple, pull: tl.tensor) -> None:
    """Add to one plane of a source's gradient, behind each pixel's taps."""
    at = source + (taps[0].to(tl.int64) * sizes.source.width + taps[1])
    for corner in tl.static_range(4 if FORM.witness == "warped" else 1):
        weight = taps[2 + corner].to(pull.dtype)
        tap = at + corner // 2 * sizes.source.width + corner % 2
        tl.atomic_add(tap, pull * weight, (weight > 0) & (pull != 0), sem="relaxed")


@triton.jit
def gradients(
    data: Data,
    upstream: tl.tuple,
    cells: tl.tensor,
    to_edit: tl.tensor,
    to_images: tl.tensor,
    strides: tl.tuple,
    sizes: Sizes,
    FORM: tl.constexpr,
    FLAT: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROLES: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One program takes BLOCK pixels, in reading order, of CHANNELS channels of one pair.

    `upstream` is the costs and their gradient, and `strides` are theirs by pair, witness and role. If ROLES is not
    0, it is at least the number of labels, and each one's slope is found once and looked up.
    """
    real: tl.constexpr = data.support.dtype.element_ty
    groups: tl.constexpr = FORM.channels // CHANNELS
    area = tl.cast(sizes.picture.height * sizes.picture.width, tl.int32) // VECTOR * VECTOR
    program, blocks = tl.program_id(0), tl.cdiv(area, BLOCK)
    start, channel = program % blocks * BLOCK, program // blocks % groups * CHANNELS
    b = (program // blocks // groups).to(tl.int64)
    pixel = start + tl.arange(0, BLOCK)
    live = pixel < area
    counts = live
    y, x = pixels.locate(sizes, pixels.columns_before(pixel, area, VECTOR, FORM), FLAT)

    first, last = tl.cast(0, tl.int32), tl.cast(sizes.table.witnesses, tl.int32)
    if cells is not None:
        cell = tl.load(cells + b)
        first, role = (cell // sizes.table.roles).to(tl.int32), cell % sizes.table.roles
        last = first + _meets(data, sizes, b, role, start, start + BLOCK).to(tl.int32)
    elif FORM.roles == "grid" or FORM.roles == "labels":
        label = pixels.member_at(data, sizes, FORM, b, 0, y, x)
        counts, label = live & (label >= 0), tl.maximum(label, 0)

    totals = (tl.zeros((BLOCK,), real),) * CHANNELS
    for witness in range(first, last):
        q = tl.cast(witness, tl.int64)
        if cells is not None:
            slope = _slope(data, upstream, strides, sizes, FORM, (b, q, role)) * _weight(
                data, sizes, FORM, b, role, y, x
            )
        elif FORM.roles == "grid" or FORM.roles == "labels":
            if ROLES > 0:
                every_role = tl.minimum(tl.arange(0, ROLES), sizes.table.roles - 1)
                slope = tl.gather(_slope(data, upstream, strides, sizes, FORM, (b, q, every_role)), label, 0)
            else:
                slope = _slope(data, upstream, strides, sizes, FORM, (b, q, label))
        else:
            slope = tl.zeros((BLOCK,), real)
            for each in range(sizes.table.roles):
                mask = tl.cast(each, tl.int64)
                own = _slope(data, upstream, strides, sizes, FORM, (b, q, mask))
                if (own != 0) & _meets(data, sizes, b, mask, start, start + BLOCK):
                    slope += own * _weight(data, sizes, FORM, b, mask, y, x)
        slope = tl.where(pixels.audited(data, sizes, FORM, b, q, y, x, counts), slope, 0)
        needed = True
        if FORM.witness != "stored":  # a maximum over the table leaves most warps with no gradient
            needed = tl.max((slope != 0).to(tl.int32)) > 0
        if needed:
            taps = pixels.find_taps(data, sizes, FORM, q, y, x)
            for c in tl.static_range(CHANNELS):
                gap = pixels.edit_at(data, sizes, FORM, b, channel + c, y, x)
                gap -= pixels.witness_at(data, sizes, FORM, b, q, channel + c, taps)
                pull = slope * gap if FORM.loss == "rmse" else tl.where(gap > 0, slope, tl.where(gap < 0, -slope, 0))
                pull = tl.where(tl.abs(gap) < float("inf"), pull, 0)
                totals = totals[1:] + (totals[0] + pull,)  # a full turn puts each back
                if to_images is not None and FORM.witness == "stored":
                    layer = (b * sizes.table.witnesses + q) * FORM.channels + channel + c
                    tl.store(to_images + layer * area + pixel, -pull, live)
                elif to_images is not None:
                    layer = b * FORM.channels + channel + c
                    _spread(to_images + layer * sizes.source.height * sizes.source.width, sizes, FORM, taps, -pull)

    if to_edit is not None:
        for c in tl.static_range(CHANNELS):
            at = to_edit + (b * FORM.channels + channel + c) * area + pixel
            tl.store(at, totals[c] * tl.full((), FORM.gain, real), live)
    if to_images is not None and FORM.witness == "stored" and cells is not None:
        for other in range(sizes.table.witnesses):
            for c in tl.static_range(CHANNELS):
                at = to_images + ((b * sizes.table.witnesses + other) * FORM.channels + channel + c) * area + pixel
                tl.store(at, 0, live & ((other < first) | (other >= last)))


def plan(job: Job) -> Plan:
    area, flat = job.sizes.picture.height * job.sizes.picture.width, job.flattened()
    vector = min(job.vector(area), 8) if flat else 1
    channels = max(each for each in (1, 2, 3, 4) if job.form.channels % each == 0)
    held = max(vector, (4 if job.form.witness == "stored" else 2) * (2 if channels == 1 else 1) * 4 // job.sum_bytes)
    warps = power(area / (32 * held * 2), 1, 4)
    block, roles = 32 * held * warps, power(job.sizes.table.roles, 32)
    looked_up = job.form.roles in ("grid", "labels") and roles <= block // 2
    tile = {
        "FLAT": bool(flat),
        "CHANNELS": channels,
        "ROLES": roles if looked_up else 0,
        "BLOCK": block,
        "VECTOR": vector,
    }
    programs = job.pairs * (job.form.channels // channels) * triton.cdiv(area, block)
    return Plan(gradients, programs, 1, {**(flat or job).arguments, **tile, "num_warps": warps})
