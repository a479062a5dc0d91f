"""The Numba kernel for every cost on a grid. `cpu_routes.py` says in which order it reads the rows.

A piece's errors are summed down each column, and the column sums are then pooled cell by cell. `cpu_runs.py` adds in
the same order, so a cell has the same bits from either kernel.
"""

from typing import Any

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, load, load_block, prefetch, registers, store
from cwtorch_kernels.costs.cpu_blocks import (
    INDICES,
    MAX,
    STORED,
    Form,
    Pair,
    Plan,
    Specs,
    errors_at,
    finished,
    join,
    next_tile,
    opener,
    out_of_range,
    pair_of,
)
from cwtorch_kernels.costs.cpu_routes import BLOCK, SEGMENT
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses
from cwtorch_kernels.simd import LANES, ramp_like, splat_like, total_of_each, where, worse, worst_of_each


@inlined
def clear(memory: Any, start: int, stop: int, lanes: int, zero: Any) -> None:
    for at in range(start, stop, lanes):
        store(memory, at, splat_like(memory, zero), lanes)


@inlined
def add_rows(form: Form, pair: Pair, region: Any, plane: Any, slot: int, hints: Any, reach: Any) -> Any:
    """Add a region's errors to the column sums at `slot + x` of the plane. Give `reach`, raised to its farthest value.

    `hints` is (turn, ahead, beyond, next_edit): how far on to prefetch the witness in the rows before `turn` and in
    the others; and the edit, unless that is 0.
    """
    (top, bottom, left, right), (turn, ahead, beyond, next_edit), lanes = region, hints, form.lanes
    last, end = right - lanes if right > lanes else 0, form.vectors * lanes if form.vectors else right
    held = registers(plane)
    sums, origin = (held, 0) if form.vectors else (plane, slot)
    for x in range(0, form.vectors * lanes, lanes):
        store(held, x, load(plane, slot + x), lanes)
    for y in range(top, bottom):
        x = left
        while x < end:
            inner = x + lanes < end
            if form.sampler == STORED and next_edit:
                prefetch(pair.edit[0], pair.edit[1] + y * pair.edit[3] + x * form.edit_step + next_edit)
            error, seen = errors_at(form, pair, y, x if inner else last, ahead if y < turn else beyond)
            store(sums, origin + x, join(form, load(sums, origin + x), error), lanes)
            reach, x = worse(reach, seen), x + lanes
    for x in range(0, form.vectors * lanes, lanes):
        store(plane, slot + x, load(held, x), lanes)
    return reach


@inlined
def settle(plane: Any, slot: int, left: int, right: int, lanes: int) -> None:
    """Move a row's last vector of sums to the columns that it was read from."""
    summed = load(plane, slot + left + ((right - left - 1) & -lanes))
    store(plane, slot + (right - lanes if right > lanes else 0), summed, lanes)


@inlined
def pool(
    form: Form, scratch: Any, edges: Any, first: int, last: int, cells: int, slot: int, pitch: int, at: int
) -> None:
    """Add `cells` cells to the sums from `at` on: those from column `first` to `last` in each row of the plane.

    The first row is at `slot`.
    """
    (plane, partial, sums), column = scratch, first
    for group in range(0, cells, LANES):
        for k in range(cells - group if cells - group < LANES else LANES):
            x, right = edges[column], edges[column + 1]
            part = where(ramp_like(plane, int32(0)) < right - x, load(plane, slot + x), 0)
            while x + form.lanes < right:
                x += form.lanes
                part = join(form, part, where(ramp_like(plane, int32(0)) < right - x, load(plane, slot + x), 0))
            store(partial, k * form.lanes, part, form.lanes)
            column += 1
            if column == last:
                column, slot = first, slot + pitch
        pooled = worst_of_each(load_block(partial)) if form.loss >= MAX else total_of_each(load_block(partial))
        pooled = where(ramp_like(pooled, int32(0)) < cells - group, pooled, 0)
        store(sums, at + group, join(form, load(sums, at + group), pooled), LANES)


@specialised
def grid_kernel(form: Form, specs: Specs) -> Kernel:
    """After the common nine addresses come the result, the columns' edges, the blocks, their segments, and a list of
    the pairs to read, or 0 for all."""
    opened, (table_spec, plane_spec, *_) = opener(specs), specs
    real = getattr(np, table_spec.split(":")[0])

    def grid_costs(
        start: int, stop: int, scratch: View, plan: Plan, columns: int, block_count: int, at: Addresses
    ) -> None:
        tensors, out, edges = opened(plan, at), buffer((at[9], 0), table_spec), buffer((at[10], 0), INDICES)
        blocks, route = buffer((at[11], 0), INDICES), buffer((at[12], 0), INDICES)
        plane, partial = buffer((scratch[0], 0), plane_spec), buffer((scratch[1], 0), plane_spec)
        sums, marks = buffer((scratch[2], 0), table_spec), buffer((scratch[3], 0), INDICES)
        roles, pitch, zero = plan.roles, plan.pitch, real(0)
        padded = (roles + 2 * LANES - 1) // LANES * LANES
        while start < stop:
            b, first, last = next_tile(plan, start, stop)
            b = buffer((at[13], 0), INDICES)[b] if at[13] else b
            clear(sums, 0, (last - first) * padded, LANES, zero)
            for block in range(0, BLOCK * block_count, BLOCK):
                role, bands = blocks[block + 2] * columns, blocks[block + 3]
                for k in range(last - first):
                    reach = splat_like(plane, zero)
                    next_edit = plan.edit[1] if block_count == 1 and first + k == plan.count - 1 else 0
                    clear(plane, 0, bands * pitch, form.lanes, zero)
                    for entry in range(blocks[block], blocks[block + 1], SEGMENT):
                        pair = pair_of(form, plan, tensors, b, first + k, route[entry], zero)
                        region = route[entry + 1], route[entry + 2], 0, plan.width
                        hints = route[entry + 4], route[entry + 5], route[entry + 6], next_edit
                        reach = add_rows(form, pair, region, plane, route[entry + 3] * pitch, hints, reach)
                    for band in range(bands if plan.width < pitch else 0):
                        settle(plane, band * pitch, 0, plan.width, form.lanes)
                    marks[k] = out_of_range(form, reach, plan.pixel_scale[3]) | (marks[k] if block else 0)
                    pool(form, (plane, partial, sums), edges, 0, columns, bands * columns, 0, pitch, k * padded + role)
            for k in range(last - first):
                for role in range(0, roles, LANES):
                    pooled = load(sums, k * padded + role)
                    costs = finished(form, plan, tensors, b, first + k, role, pooled, 1.0, marks[k])
                    store(out, (b * plan.count + first + k) * roles + role, costs, roles - role)
            start += last - first

    return grid_costs
