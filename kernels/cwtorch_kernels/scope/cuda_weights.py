"""The Triton kernel that weighs roles and counts audited pixels. Counts are integers until they are stored."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.dispatch import member_strides
from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides
from cwtorch_kernels.scope import reference
from cwtorch_kernels.scope.cuda_tiles import WARP_PIXELS, pixel_at, pixel_tile
from cwtorch_kernels.scope.reference import Weights

BAND = tl.constexpr(reference.BAND)


class Inputs(NamedTuple):
    """The tensors of `reference.weigh_roles`, or their strides."""

    full: Any
    members: Any
    boxes: Any
    keep: Any
    known: Any


@triton.jit
def _weights(
    given: tl.tuple,
    steps: tl.tuple,
    b: tl.tensor,
    role: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    inside: tl.tensor,
    MEMBERS: tl.constexpr,
) -> tl.tensor:
    """The role's weight on kept pixels: int32, unless it is soft."""
    weight = inside.to(tl.int32)
    if MEMBERS != "all":
        plane = given.members + b * steps.members[0] + role * steps.members[1]
        member = tl.load(pixel_at(plane, steps.members[2], steps.members[3], y, x), inside, other=0)
        if MEMBERS == "labels":
            weight = (inside & (member == role)).to(tl.int32)
        elif MEMBERS == "masks":
            weight = (member != 0).to(tl.int32)
        else:
            weight = tl.where(member > 0, member, 0).to(given.full.dtype.element_ty)
    if given.keep is not None:
        kept = tl.load(pixel_at(given.keep + b * steps.keep[0], steps.keep[1], steps.keep[2], y, x), inside, other=0)
        weight = tl.where(kept != 0, weight, 0)
    return weight


@triton.jit
def _bits_before(column: tl.tensor) -> tl.tensor:
    """A word with the bits below `column` set. The column may lie outside the word."""
    ones = tl.full(column.shape, 0xFFFFFFFF, tl.uint32)
    return tl.where(column > 0, ones >> (32 - tl.minimum(tl.maximum(column, 1), 32)).to(tl.uint32), 0)


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _weight_in_box(
    given: tl.tuple,
    steps: tl.tuple,
    b: tl.tensor,
    role: tl.tensor,
    k: tl.tensor,
    box: tl.tuple,
    MEMBERS: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
) -> tl.tensor:
    """For witnesses `k` (1,BK). Several can share a tile of flags: each of its rows is packed into one word."""
    top, bottom, left, right = box
    dtype: tl.constexpr = given.full.dtype.element_ty if MEMBERS == "weights" else tl.int32
    total = tl.zeros((BH, BW if k.shape[1] == 1 else k.shape[1]), dtype)
    for row in range(top, bottom, BH):
        y = row + tl.arange(0, BH)[:, None]
        if given.known is not None:
            span = given.known + k.to(tl.int64) * steps.known[0] + y.to(tl.int64) * steps.known[1]
            first = tl.load(span, y < bottom, other=0)
            last = tl.maximum(tl.load(span + steps.known[2], y < bottom, other=0), first)
        for column in range(left, right, BW):
            x = column + tl.arange(0, BW)[None, :]
            weight = _weights(given, steps, b, role, y, x, (y < bottom) & (x < right), MEMBERS)
            if given.known is None:
                total += weight
            elif k.shape[1] == 1:
                total += tl.where((x >= first) & (x < last), weight, 0)
            else:
                word = tl.sum(weight.to(tl.uint32) << (x - column).to(tl.uint32), 1, keep_dims=True)
                total += _count_bits(word & (_bits_before(last - column) ^ _bits_before(first - column)))
    total = tl.sum(total, 0, keep_dims=True)
    if k.shape[1] == 1:
        total = tl.sum(total, 1, keep_dims=True)
    return total


@triton.jit
def _edge(index: tl.tensor, size: int, parts: int) -> tl.tensor:
    return (index * size // parts).to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def weigh_boxes(
    given: tl.tuple,
    support: tl.tensor,
    pixels: tl.tensor,
    steps: tl.tuple,
    rows: int,
    columns: int,
    count: int,
    roles: int,
    height: int,
    width: int,
    min_support: tl.float64,
    MEMBERS: tl.constexpr,
    BK: tl.constexpr,
    ROLE_BH: tl.constexpr,
    ROLE_BW: tl.constexpr,
    BAND_BH: tl.constexpr,
    BAND_BW: tl.constexpr,
) -> None:
    """A program takes BK witnesses of one pair, and either one band of rows or one role."""
    program, bands, groups = tl.program_id(0).to(tl.int64), tl.cdiv(height, BAND), tl.cdiv(count, BK)
    job, group, b = program % (bands + roles), program // (bands + roles) % groups, program // (bands + roles) // groups
    witness = group * BK + tl.arange(0, BK)[None, :]
    k = tl.minimum(witness, count - 1)
    if job < bands:
        start = job.to(tl.int32) * BAND
        band = start, tl.minimum(start + BAND, height), tl.zeros((), tl.int32), width
        audited = _weight_in_box(given, steps, b, job, k, band, "all", BAND_BH, BAND_BW)
        tl.store(pixels + (b * count + k) * bands + job, audited, witness < count)
    else:
        role = job - bands
        if MEMBERS == "all":  # a grid
            row, column = role // columns, role % columns
            top, bottom = _edge(row, height, rows), _edge(row + 1, height, rows)
            left, right = _edge(column, width, columns), _edge(column + 1, width, columns)
        else:
            edges, step = given.boxes + b * steps.boxes[0] + role * steps.boxes[1], steps.boxes[2]
            top, bottom = tl.maximum(tl.load(edges), 0), tl.minimum(tl.load(edges + step), height)
            left, right = tl.maximum(tl.load(edges + 2 * step), 0), tl.minimum(tl.load(edges + 3 * step), width)
        full = tl.load(given.full + b * steps.full[0] + role * steps.full[1])
        box = top, bottom, left, right
        weight = _weight_in_box(given, steps, b, role, k, box, MEMBERS, ROLE_BH, ROLE_BW).to(full.dtype)
        divisor = tl.where(weight > 0, tl.maximum(weight, tl.full((), min_support, full.dtype) * full), 0)
        tl.store(support + (b * count + k) * roles + role, divisor, witness < count)


def prepare_weigh_roles(
    full: Tensor,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    known: Tensor | None,
    *,
    grid: Sequence[int],
    min_support: float,
) -> Callable[..., Weights]:
    shapes = reference.allocate_weights(full, members, boxes, keep, known)
    (pairs, count, roles), bands, (height, width) = shapes.support.shape, shapes.pixels.shape[2], members.shape[-2:]
    kind = "labels" if members.dim() == 3 else "weights" if members.is_floating_point() else "masks"
    parts = grid or [math.isqrt(roles)] * 2
    box = triton.cdiv(height, parts[0]), triton.cdiv(width, parts[1])
    # A band may take many more tiles than a role, since there are few bands.
    busiest = max(math.prod(box) // 4, min(height, reference.BAND) * width // 16, 1)
    warps = min(triton.next_power_of_2(triton.cdiv(busiest, WARP_PIXELS)), 8)
    packed = count > 1 and kind != "weights"
    limits = warps * WARP_PIXELS, 32 if packed else 128
    role_tile, band_tile = pixel_tile(*box, *limits), pixel_tile(min(height, reference.BAND), width, *limits)
    together = min(triton.next_power_of_2(count), role_tile[1]) if packed else 1
    steps = Inputs(*map(broadcast_strides, (full, members, boxes, keep, known)))
    weigh = Launcher(
        weigh_boxes,
        (pairs * triton.cdiv(count, together) * (bands + roles),),
        steps=steps._replace(members=member_strides(members)),
        rows=parts[0],
        columns=parts[1],
        count=count,
        roles=roles,
        height=height,
        width=width,
        min_support=float(min_support),
        MEMBERS="all" if grid else kind,
        BK=together,
        ROLE_BH=role_tile[0],
        ROLE_BW=role_tile[1],
        BAND_BH=band_tile[0],
        BAND_BW=band_tile[1],
        num_warps=warps,
    )
    new_support, new_pixels = (allocator(each, each.shape) for each in shapes)

    def launch(*tensors: Tensor | None) -> Weights:
        support, pixels = new_support(), new_pixels()
        weigh(Inputs(*tensors), support, pixels)
        return Weights(support, pixels)

    return launch
