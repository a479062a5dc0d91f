"""From sums over pixels to the table of costs: the device functions that end every forward kernel."""

import triton
import triton.language as tl

from cwtorch_kernels.costs import reference
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes

OUT_OF_RANGE = tl.constexpr(reference.OUT_OF_RANGE)
ROUNDING = tl.constexpr(reference.ROUNDING)
COUNTING = tl.constexpr(0x7FF4_C3A9_7F91_5E00)
"""A counter in use holds this and its count. As floats these bits are NaNs that no arithmetic makes, and random bytes
match them once in 2⁵⁶."""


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
def _arrives_last(counter: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Whether all SPLITS programs that share `counter` have now come here. The last one sees what the others stored.

    Clearing counters beforehand would cost a launch. So one that does not hold COUNTING is taken for fresh memory and
    set to that, and the last program wipes it, since the same memory may serve the next launch.
    """
    tl.debug_barrier()
    held = tl.atomic_add(counter, 0, sem="relaxed")
    tl.atomic_cas(counter, held, tl.where(held >> 8 == COUNTING >> 8, held, COUNTING), sem="relaxed")
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == COUNTING + SPLITS - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def write(
    data: Data,
    table: tl.tensor,
    scratch: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    place: tl.tuple,
    total: tl.tensor,
    marked: tl.tensor,
    step: tl.tensor,
    team: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """Write costs. Where a `team` of programs shares cells, the last to finish joins their sums, in a fixed order.

    `scratch` holds each program's tile of sums, whose signs mark values out of range, and then a counter for each team.
    """
    if SPLITS == 1:
        write_costs(data, table, sizes, FORM, place, total, marked, step)
    else:
        tl.static_assert(SPLITS < 256)
        TILE: tl.constexpr = total.numel
        parts = scratch.to(table.dtype) + team.to(tl.int64) * (SPLITS * TILE)
        lanes = tl.arange(0, TILE)
        tl.store(parts + split * TILE + lanes, tl.reshape(tl.where(marked, total * -1.0, total), TILE))
        counters = (scratch.to(table.dtype) + tl.num_programs(0).to(tl.int64) * TILE).to(scratch.dtype)
        if _arrives_last(counters + team, SPLITS):
            word: tl.constexpr = tl.int64 if total.dtype == tl.float64 else tl.int32
            joined, signs = tl.zeros((TILE,), total.dtype), tl.zeros((TILE,), word)
            for each in tl.range(SPLITS, loop_unroll_factor=min(SPLITS, 4)):
                part = tl.load(parts + each * TILE + lanes, cache_modifier=".cg")
                joined, signs = join(joined, tl.abs(part), FORM), signs | part.to(word, bitcast=True)
            joined, signs = tl.reshape(joined, total.shape), tl.reshape(signs, total.shape)
            write_costs(data, table, sizes, FORM, place, joined, signs < 0, step)


def scratch_words(job: Job, plan: Plan) -> int:
    """The size of `write`'s scratch, in int64. Splits times tile cells is even, so the counters are aligned."""
    return plan.programs * plan.tile_cells * job.sum_bytes // 8 + plan.programs // plan.splits
