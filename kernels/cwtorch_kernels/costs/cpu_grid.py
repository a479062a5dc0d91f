"""The Numba kernels for costs on a grid.

A band of cells is cut into pieces of rows. A piece's errors are summed down each column, and the column sums are then
pooled cell by cell. Both kernels add in that order, so a cell has the same bits whichever of them evaluates it.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int32

from cwtorch_kernels.buffers import View, buffer, load, load_block, prefetch, store
from cwtorch_kernels.costs.cpu_blocks import (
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
from cwtorch_kernels.costs.reference import ROUNDING
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses
from cwtorch_kernels.simd import LANES, ramp_like, splat, splat_like, total_of_each, where, worse, worst_of_each

INDICES = "int64:int64:1"
ALL_ROWS = 1 << 30
RUN = 4
"""Neighbouring cells that are read at one step are listed as (witness, first column, last column, step)."""
LONGEST_BURST, LEAD = 512, 64
"""In cache lines: the largest run that is prefetched whole, and how far prefetches stay ahead of the reads."""


class Grid(NamedTuple):
    bands: int
    columns: int
    pieces: int
    """Of a band."""
    together: int
    """Pieces in a block. If there are several, each is a whole band."""
    line: int
    """A witness's elements in a cache line."""


@inlined
def _sum_columns(form: Form, pair: Pair, rows: Any, left: int, right: int, plane: Any, slot: int, ahead: int) -> Any:
    """Put the sums of some rows' errors at `slot + x` of the plane, and give the farthest of their values.

    `rows` is (top, bottom, step, depth). `depth` rows are read down each column of vectors before the next: long rows
    stream best alone, and short ones cost loops.
    """
    (top, bottom, step, depth), last = rows, right - form.lanes if right > form.lanes else 0
    reach = zero = splat_like(plane, type(pair.levels[0])(0))
    first, x = top, left
    while first < bottom:
        stop, x = first + depth * step if first + depth * step < bottom else bottom, left
        while x < right:
            summed, y = zero if first == top else load(plane, slot + x), first
            while True:
                error, seen = errors_at(form, pair, y, x if x < last else last, ahead)
                summed, reach, y = join(form, summed, error), worse(reach, seen), y + step
                if depth == 1 or y >= stop:
                    break
            store(plane, slot + x, summed, form.lanes)
            x += form.lanes
        first = stop
    store(plane, slot + last, load(plane, slot + x - form.lanes), form.lanes)  # the last vector was read further left
    return reach


@inlined
def _pool(form: Form, scratch: Any, edges: Any, first: int, last: int, cells: int, pitch: int, at: int) -> None:
    """Add `cells` cells to the sums from `at` on: those from column `first` to `last` in each row of the plane."""
    (plane, partial, sums), column, slot = scratch, first, 0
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
    """Every cost. The addresses after the common nine are those of the result and of the edges: columns', then pieces'."""
    opened, (table_spec, plane_spec, *_) = opener(specs), specs
    real, depth = getattr(np, table_spec.split(":")[0]), ALL_ROWS if form.small else 1

    def grid_costs(start: int, stop: int, scratch: View, plan: Plan, grid: Grid, at: Addresses) -> None:
        tensors, out, edges = opened(plan, at), buffer((at[9], 0), table_spec), buffer((at[10], 0), INDICES)
        plane, partial = buffer((scratch[0], 0), plane_spec), buffer((scratch[1], 0), plane_spec)
        sums, marks = buffer((scratch[2], 0), table_spec), buffer((scratch[3], 0), INDICES)
        roles, columns, pieces = plan.roles, grid.columns, grid.bands * grid.pieces
        padded = (roles + 2 * LANES - 1) // LANES * LANES
        while start < stop:
            b, first, last = next_tile(plan, start, stop)
            for k in range(last - first):
                marks[k] = 0
                for role in range(0, roles, LANES):
                    store(sums, k * padded + role, splat(real(0)), LANES)
            for piece in range(0, pieces, grid.together):
                together = grid.together if piece + grid.together < pieces else pieces - piece
                role = (piece // grid.pieces if grid.pieces > 1 else piece) * columns
                for k in range(last - first):
                    pair, reach = pair_of(form, plan, tensors, b, first + k, real(0)), splat_like(plane, real(0))
                    for row in range(together):
                        rows = edges[columns + 1 + piece + row], edges[columns + 2 + piece + row], 1, depth
                        seen = _sum_columns(form, pair, rows, 0, plan.width, plane, row * plan.pitch, plan.ahead)
                        reach = worse(reach, seen)
                    marks[k] |= out_of_range(form, reach, plan.levels[3])
                    cells = together * columns
                    _pool(form, (plane, partial, sums), edges, 0, columns, cells, plan.pitch, k * padded + role)
            for k in range(last - first):
                for role in range(0, roles, LANES):
                    costs = finished(form, plan, tensors, b, first + k, role, load(sums, k * padded + role), marks[k])
                    store(out, (start + k) * roles + role, costs, roles - role)
            start += last - first

    return grid_costs


@inlined
def _list_runs(steps: Any, every: int, first: int, count: int, roles: int, columns: int, runs: Any) -> int:
    """List one band's runs, from its first witness's cells at `first`. A step of `every` holds for all cells."""
    length = 0
    for q in range(count):
        before = 0
        for column in range(columns):
            step = every if every else steps[first + q * roles + column]
            if step and step != before:
                runs[length], runs[length + 1], runs[length + 3] = q, column, step
                length += RUN
            if step:
                runs[length - 2] = column + 1
            before = step
    return length


@inlined
def _first_row(top: int, bottom: int, step: int) -> int:
    """Where to start, so that one row in `step`, and at least one, lies evenly about the band's middle."""
    more = (bottom - top + step // 2) // step - 1
    return top + (bottom - top - 1 - (more * step if more > 0 else 0)) // 2


@inlined
def _ask_for(form: Form, plan: Plan, images: Any, origin: int, region: Any, step: int, line: int) -> int:
    """Prefetch a run of a stored witness, unless it is long enough to stream. Give its size in cache lines."""
    (top, bottom, left, right), w = region, plan.witness
    first, length = _first_row(top, bottom, step), (right - left) * form.witness_step
    planes = 1 if w[3] == 1 else form.channels
    lines = planes * ((bottom - first + step - 1) // step) * (length // line + 1)
    for c in range(planes if lines <= LONGEST_BURST else 0):
        for y in range(first, bottom, step):
            at = origin + c * w[3] + y * w[4] + left * form.witness_step
            for x in range(0, length, line):
                prefetch(images, at + x)
            prefetch(images, at + length - 1)
    return lines


@specialised
def refine_kernel(form: Form, specs: Specs) -> Kernel:
    """Some costs, or lower bounds. An item is one band of a pair. The addresses go on with table, steps and edges."""
    opened, (table_spec, plane_spec, *_) = opener(specs), specs
    real = getattr(np, table_spec.split(":")[0])

    def refine(start: int, stop: int, scratch: View, plan: Plan, grid: Grid, every: int, at: Addresses) -> None:
        tensors, out, steps = opened(plan, at), buffer((at[9], 0), table_spec), buffer((at[10], 0), "uint8:int64:1")
        plane, partial = buffer((scratch[0], 0), plane_spec), buffer((scratch[1], 0), plane_spec)
        sums, runs = buffer((scratch[2], 0), table_spec), buffer((scratch[3], 0), INDICES)
        edges, roles, columns, w = buffer((at[11], 0), INDICES), plan.roles, grid.columns, plan.witness
        for item in range(start, stop):
            b, band = item // grid.bands, item % grid.bands
            cuts, cell = columns + 1 + band * grid.pieces, b * plan.count * roles + band * columns
            top, bottom = edges[cuts], edges[cuts + grid.pieces]
            length, asked, lead = _list_runs(steps, every, cell, plan.count, roles, columns, runs), 0, 0
            for run in range(0, length, RUN):
                while form.sampler == STORED and asked < length and (asked <= run + RUN or lead < LEAD):
                    region = top, bottom, edges[runs[asked + 1]], edges[runs[asked + 2]]
                    origin = b * w[1] + runs[asked] * w[2]
                    lead += _ask_for(form, plan, tensors.images, origin, region, runs[asked + 3], grid.line)
                    asked += RUN
                lead = 0
                q, first, last, step = runs[run], runs[run + 1], runs[run + 2], runs[run + 3]
                pair, left, right, marked = (
                    pair_of(form, plan, tensors, b, q, real(0)),
                    edges[first],
                    edges[last],
                    False,
                )
                depth = ALL_ROWS if right - left <= 8 * form.lanes or step > 4 else 1
                for role in range(0, last - first, LANES):
                    store(sums, role, splat(real(0)), LANES)
                for piece in range(cuts, cuts + (grid.pieces if step == 1 else 1)):
                    upper = edges[piece] if step == 1 else _first_row(top, bottom, step)
                    rows = upper, edges[piece + 1] if step == 1 else bottom, step, depth
                    reach = _sum_columns(form, pair, rows, left, right, plane, 0, plan.ahead * step * (depth == 1))
                    marked |= out_of_range(form, reach, plan.levels[3])
                    _pool(form, (plane, partial, sums), edges, first, last, last - first, 0, 0)
                for role in range(first, last, LANES):
                    pooled = load(sums, role - first)
                    costs = finished(form, plan, tensors, b, q, band * columns + role, pooled, marked)
                    costs = costs if step == 1 or marked else costs * (1 - ROUNDING)
                    store(out, cell + q * roles + role, costs, last - role)

    return refine
