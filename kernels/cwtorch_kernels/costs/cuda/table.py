"""From sums over pixels to the table of costs: the device functions that end every forward kernel, and `finish`."""

import triton
import triton.language as tl

from cwtorch_kernels.costs import reference
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes
from cwtorch_kernels.costs.cuda.pixels import program_index

OUT_OF_RANGE = tl.constexpr(reference.OUT_OF_RANGE)
ROUNDING = tl.constexpr(reference.ROUNDING)


@triton.jit
def join(first: tl.tensor, second: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL) if FORM.loss == "max" else first + second


@triton.jit
def fold(values: tl.tensor, AXIS: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """The sum, or for "max" the largest, of errors along axis 1 or 2 of three, which is kept.

    `tl.sum` adds in an order that follows the tensor's layout among threads, and that follows the alignment of
    pointers, which differs between batches. This adds neighbours, then neighbouring sums, whatever the layout.
    """
    if FORM.loss == "max":  # as an unsigned integer, NaN is above infinity
        bits = values.to(tl.uint64 if values.dtype == tl.float64 else tl.uint32, bitcast=True)
        values = tl.max(bits, AXIS, keep_dims=True).to(values.dtype, bitcast=True)
    else:
        for _ in tl.static_range(10):
            if values.shape[AXIS] > 1:
                if AXIS == 1:
                    values = tl.sum(tl.reshape(values, values.shape[0], values.shape[1] // 2, 2, values.shape[2]), 2)
                else:
                    values = tl.sum(tl.reshape(values, values.shape[0], values.shape[1], values.shape[2] // 2, 2), 3)
        tl.static_assert(values.shape[AXIS] == 1)
    return values


@triton.jit
def anywhere(flags: tl.tensor) -> tl.tensor:
    """From flags (N,·,·) to (N,1,1)."""
    return tl.max(tl.max(flags.to(tl.int32), 2, keep_dims=True), 1, keep_dims=True) > 0


@triton.jit
def cell_index(sizes: Sizes, b: tl.tensor, q: tl.tensor, role: tl.tensor) -> tl.tensor:
    return (b * sizes.table.witnesses + q) * sizes.table.roles + role


@triton.jit
def step_of(row_steps: tl.tensor, cell: tl.tensor, live: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """One row in this many is to be read, or 0 if the cell is not to be written."""
    if row_steps is None:
        step = tl.where(live, FORM.probe_step, 0)
    else:
        step = tl.load(row_steps + cell, live, other=0).to(tl.int32)
    return step


@triton.jit
def support_of(data: Data, sizes: Sizes, b: tl.tensor, q: tl.tensor, role: tl.tensor) -> tl.tensor:
    return tl.load(data.support + (b * sizes.table.support_by_pair + q * sizes.table.support_by_witness + role))


@triton.jit
def _divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """Rounded as torch does, so that a cost which should equal a threshold does."""
    return top / bottom if top.dtype == tl.float64 else tl.div_rn(top, bottom)


@triton.jit
def write_costs(
    data: Data,
    table: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    place: tl.tuple,
    total: tl.tensor,
    marked: tl.tensor,
    step: tl.tensor,
) -> None:
    """`place` is the cells' pair, witness and role, which are in bounds even where `step` is 0."""
    b, q, role = place
    if FORM.loss != "max":
        support = support_of(data, sizes, b, q, role)
        total = _divide(total, tl.where(support > 0, support, 1) * (FORM.channels * FORM.interleaved))
    if FORM.loss == "rmse":
        total = tl.sqrt(total) if total.dtype == tl.float64 else tl.sqrt_rn(total)
    if FORM.span != 1:
        total = _divide(total, tl.full((), FORM.span, total.dtype))
    if data.scales is not None:
        total = _divide(total, tl.load(data.scales + q))
    total = tl.where(step > 1, total * (1 - ROUNDING), total)
    if FORM.checks:
        total = tl.where(marked & (total < float("inf")), OUT_OF_RANGE, total)
    tl.store(table + cell_index(sizes, b, q, role), total, step > 0)


@triton.jit
def write(
    data: Data,
    out: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    place: tl.tuple,
    total: tl.tensor,
    marked: tl.tensor,
    step: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """Costs, or one split's part of the partial sums (B,SPLITS,Q,M), in which a sign bit marks a value out of range."""
    if SPLITS == 1:
        write_costs(data, out, sizes, FORM, place, total, marked, step)
    else:
        b, q, role = place
        part = tl.where(marked, total * -1.0, total)
        tl.store(out + cell_index(sizes, b.to(tl.int64) * SPLITS + split, q, role), part, step > 0)


@triton.jit(do_not_specialize=["cells"])
def finish(
    data: Data,
    table: tl.tensor,
    row_steps: tl.tensor,
    parts: tl.tensor,
    cells: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    SPLITS: tl.constexpr,
    CELLS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One program joins the partial sums of CELLS cells, PARTS of each at a time."""
    real: tl.constexpr = table.dtype.element_ty
    index = program_index(FORM) * CELLS + tl.arange(0, CELLS)[None, None, :]
    cell = tl.minimum(index, cells - 1)
    step = step_of(row_steps, cell, index < cells, FORM)
    b, q, role = (
        cell // sizes.table.roles // sizes.table.witnesses,
        cell // sizes.table.roles % sizes.table.witnesses,
        cell % sizes.table.roles,
    )
    total, signs = tl.zeros((1, PARTS, CELLS), real), tl.zeros((1, PARTS, CELLS), tl.int32)
    for first in range(0, SPLITS, PARTS):
        split = first + tl.arange(0, PARTS)[None, :, None]
        at = cell_index(sizes, b.to(tl.int64) * SPLITS + split, q, role)
        part = tl.load(parts + at, (step > 0) & (split < SPLITS), other=0)
        total = join(total, tl.abs(part), FORM)
        signs |= (part.to(tl.int64 if real == tl.float64 else tl.int32, bitcast=True) < 0).to(tl.int32)
    marked = tl.max(signs, 1, keep_dims=True) > 0
    write_costs(data, table, sizes, FORM, (b, q, role), fold(total, 1, FORM), marked, step)


def plan_finish(job: Job, splits: int) -> Plan:
    parts = 2 if splits <= 4 else 16
    tile = {"SPLITS": splits, "CELLS": 512 // parts, "PARTS": parts}
    return Plan(finish, triton.cdiv(job.cells, tile["CELLS"]), 1, {**job.arguments, "cells": job.cells, **tile})
