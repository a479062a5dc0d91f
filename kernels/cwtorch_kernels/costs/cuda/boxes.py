"""The general kernel: it walks over each role's bounding box, for any roles, atlas, loss, dtype and strides."""

import math

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda import pixels, table
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes, power

SHARE = 1 << 14
"""Pixels of a role that one program takes, about."""
NO_PIXEL = tl.constexpr(2**31 - 1)


@triton.jit
def scan(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    place: tl.tuple,
    step: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For cells (N,1,1): each lane's error (N,BH,BW), its first worst pixel, and if a cell's values leave the range.

    Tiles start from each cell's own box, so a cell's sum does not depend on the cells beside it.
    """
    b, q, role = place
    top, bottom, left, right = pixels.box_of(data, sizes, b, role)
    first = left // VECTOR * VECTOR
    rows = tl.where((step > 0) & (left < right), tl.cdiv(tl.maximum(bottom - top, 0), tl.maximum(step, 1)), 0)
    tallest, widest = tl.max(rows), tl.max(tl.where(rows > 0, right - first, 0))
    last_row, end = tl.maximum(bottom - 1, 0), tl.cdiv(tl.maximum(right, 1), VECTOR) * VECTOR

    total = tl.zeros((role.shape[0], BH, BW), data.support.dtype.element_ty)
    extremes, peak = pixels.no_extremes(total), tl.full(total.shape, NO_PIXEL, tl.int32)
    for down in range(split.to(tl.int32) * BH, tallest, SPLITS * BH):
        row = down + tl.arange(0, BH)[None, :, None]
        y = tl.minimum(top + tl.minimum(row, rows) * step, last_row)
        for across in range(0, widest, BW):
            column = first + across + tl.arange(0, BW)[None, None, :]
            x = pixels.columns_before(column, end, VECTOR, FORM)
            inside = pixels.audited(data, sizes, FORM, b, q, y, x, (row < rows) & (column >= left) & (column < right))
            present = True
            if FORM.roles != "grid":
                member = pixels.member_at(data, sizes, FORM, b, role, y, x)
                inside &= pixels.in_role(member, role, FORM)
                present = tl.max(inside.to(tl.int32)) > 0
            if present:
                error, wider = pixels.compare(data, sizes, FORM, b, q, y, x, tl.zeros_like(total), extremes)
                if FORM.loss == "max":
                    pixel = y * sizes.picture.width + x
                    peak = tl.where(inside & ((error > total) | ((error == total) & (pixel < peak))), pixel, peak)
                elif FORM.roles == "weights":
                    error *= member.to(error.dtype)
                total = tl.where(inside, table.join(total, error, FORM), total)
                extremes = pixels.choose(inside, wider, extremes)
    return total, peak, table.anywhere(pixels.out_of_range(extremes, FORM))


@triton.jit(do_not_specialize=["cells"])
def boxes(
    data: Data,
    out: tl.tensor,
    row_steps: tl.tensor,
    scratch: tl.tensor,
    cells: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    SPLITS: tl.constexpr,
    CELLS: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One program takes a split of CELLS cells, which mostly share a role. If `out` is int64, it gets worst pixels."""
    program = pixels.program_index(FORM)
    index = program // SPLITS * CELLS + tl.arange(0, CELLS)[:, None, None]
    cell, split = tl.minimum(index, cells - 1), program % SPLITS
    b, role = cell // sizes.table.witnesses // sizes.table.roles, cell // sizes.table.witnesses % sizes.table.roles
    place = b, cell % sizes.table.witnesses, role
    at = table.cell_index(sizes, b, place[1], role)
    step = table.step_of(row_steps, at, index < cells, FORM)
    if row_steps is not None and tl.max(step) == 0:
        return
    lanes, peak, marked = scan(data, sizes, FORM, place, step, split, SPLITS, BH, BW, VECTOR)
    total = table.fold(table.fold(lanes, 2, FORM), 1, FORM)
    if out.dtype.element_ty == tl.int64:
        peak = tl.min(tl.min(tl.where(lanes == total, peak, NO_PIXEL), 2, keep_dims=True), 1, keep_dims=True)
        tl.store(out + at, tl.where((total > 0) & (total < float("inf")), peak, -1), step > 0)
    else:
        table.write(data, out, scratch, sizes, FORM, place, total, marked, step, program // SPLITS, split, SPLITS)


def typical_box(job: Job) -> tuple[float, float]:
    """The height and width of a role's box. Only a grid's are known on the host."""
    rows, columns = job.grid or (math.sqrt(job.sizes.table.roles),) * 2
    return job.sizes.picture.height / rows, job.sizes.picture.width / columns


def plan(job: Job, *, may_split: bool = True) -> Plan:
    (tall, wide), vector = typical_box(job), min(job.vector(job.sizes.picture.width), 8)
    # Values that a thread holds. Those with an address or taps of their own, and float64, need more registers.
    held = max(vector, (4 if job.form.witness == "stored" else 2) * 4 // job.sum_bytes)
    across = power(wide, max(vector, 4), 32 if vector == 1 else 64)
    down = power(tall / 4, 1, 128 * held // across)
    cells = max(32 * held // (down * across), 1)
    splits = power(tall * wide / SHARE, 1, 64) if may_split else 1
    tile = {"SPLITS": splits, "CELLS": cells, "BH": down, "BW": across, "VECTOR": vector}
    options = {"cells": job.cells, "num_warps": cells * down * across // (32 * held)}
    programs = triton.cdiv(job.cells, cells) * splits
    return Plan(boxes, programs, splits, {**job.arguments, **tile, **options}, tile_cells=cells)
