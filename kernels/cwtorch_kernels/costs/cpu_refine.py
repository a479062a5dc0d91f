"""The Numba kernel for chosen cells of a grid, and for lower bounds on them.

What it reads is scattered, so its time is memory's latency. It lists its reads first, and keeps two cursors ahead of
them. One prefetches every cache line. The other touches many pages in a row, so that their addresses are translated
side by side and not each in its turn.
"""

from typing import Any, NamedTuple

import numpy as np

from cwtorch_kernels.buffers import View, buffer, fetch, load, prefetch, store
from cwtorch_kernels.costs.cpu_blocks import (
    INDICES,
    STEPS,
    STORED,
    Form,
    Plan,
    Specs,
    finished,
    opener,
    out_of_range,
    pair_of,
)
from cwtorch_kernels.costs.cpu_grid import add_rows, clear, pool, settle
from cwtorch_kernels.costs.cpu_routes import CHOICE, POWERS
from cwtorch_kernels.costs.reference import ROUNDING
from cwtorch_kernels.jit import Kernel, inlined, specialised
from cwtorch_kernels.operands import Addresses
from cwtorch_kernels.simd import LANES, bits, lowest, splat_like

RUN = 7
"""Neighbouring cells with one step: (witness, band, first column, their end, step, first segment, their end)."""
PREFETCHED, TOUCHED, LONG = 64, 1024, 96
"""In cache lines: how far each cursor runs ahead, and the size above which a segment prefetches its own later rows."""


class Walk(NamedTuple):
    bands: int
    columns: int
    together: int
    """Bands in an item."""
    lead: int
    """How many rows ahead of the reads a long segment is prefetched."""
    line: int
    """A witness's elements in a cache line."""
    page_rows: int


class Reads(NamedTuple):
    """What one item reads. Its pair's witnesses begin at `origin` in `images`."""

    runs: Any
    length: int
    segments: Any
    edges: Any
    images: Any
    origin: int


@inlined
def _list_runs(plan: Plan, walk: Walk, steps: Any, b: int, first: int, last: int, segments: Any, runs: Any) -> int:
    """List the runs in some of a pair's bands, and give the list's length."""
    length = 0
    for q in range(plan.count):
        for band in range(first, last):
            before, cell = 0, (b * plan.count + q) * plan.roles + band * walk.columns
            if walk.columns <= LANES and not bits(fetch(steps, cell) != 0):
                continue
            for column in range(walk.columns):
                step = steps[cell + column]
                if step and step != before:
                    choice = band * POWERS + lowest(step)
                    runs[length], runs[length + 1], runs[length + 2], runs[length + 4] = q, band, column, step
                    runs[length + 5], runs[length + 6] = segments[choice], segments[choice + 1]
                    length += RUN
                if step:
                    runs[length - RUN + 3] = column + 1
                before = step
    return length


@inlined
def _lines(walk: Walk, rows: int, size: int) -> Any:
    return rows * (1 + (size >> lowest(walk.line)))


@inlined
def _advance(form: Form, w: Any, walk: Walk, reads: Reads, cursor: Any, goal: int, pages: int) -> Any:
    """Move a cursor, (run, segment, cache lines passed), on to `goal` lines. It asks for lines, or else for `pages`."""
    (runs, length, segments, edges, images, origin), (run, segment, passed) = reads, cursor
    while run < length and passed < goal:
        left, y, bottom = edges[runs[run + 2]] * form.witness_step, segments[segment + 1], segments[segment + 2]
        size = edges[runs[run + 3]] * form.witness_step - left
        at, lines = origin + runs[run] * w[2] + segments[segment] * w[3] + left, _lines(walk, bottom - y, size)
        if pages:
            prefetch(images, at + (bottom - 1) * w[4] + size - 1)
        elif lines > LONG and y + walk.lead < bottom:
            bottom = y + walk.lead
        while y < bottom:
            x = 0
            while x < size and not pages:
                prefetch(images, at + y * w[4] + x)
                x += walk.line
            prefetch(images, at + y * w[4] + (0 if pages else size - 1))
            y += walk.page_rows if pages else 1
        passed, segment = passed + lines, segment + CHOICE
        if segment == runs[run + 6]:
            run += RUN
            segment = runs[run + 5]
    return run, segment, passed


@specialised
def refine_kernel(form: Form, specs: Specs) -> Kernel:
    """An item is some bands of a pair. The addresses after the common nine are of table, steps, edges and `choices`."""
    opened, (table_spec, plane_spec, *_) = opener(specs), specs
    real = getattr(np, table_spec.split(":")[0])

    def refine(start: int, stop: int, scratch: View, plan: Plan, walk: Walk, at: Addresses) -> None:
        tensors, out, w, zero = opened(plan, at), buffer((at[9], 0), table_spec), plan.witness, real(0)
        plane, partial = buffer((scratch[0], 0), plane_spec), buffer((scratch[1], 0), plane_spec)
        sums, runs = buffer((scratch[2], 0), table_spec), buffer((scratch[3], 0), INDICES)
        edges, segments = buffer((at[11], 0), INDICES), buffer((at[12], 0), INDICES)
        shares = (walk.bands + walk.together - 1) // walk.together
        for item in range(start, stop):
            b, band = item // shares, item % shares * walk.together
            steps = buffer((at[10], (b + 1) * plan.count * plan.roles), STEPS)
            end = band + walk.together if band + walk.together < walk.bands else walk.bands
            length = _list_runs(plan, walk, steps, b, band, end, segments, runs)
            reads, done = Reads(runs, length, segments, edges, tensors.images, b * w[1]), 0
            touched = asked = 0, runs[5], 0
            for run in range(0, length, RUN):
                q, first, last = runs[run], runs[run + 2], runs[run + 3]
                left, right, reach = edges[first], edges[last], splat_like(plane, zero)
                clear(sums, 0, last - first, LANES, zero)
                clear(plane, left, right, form.lanes, zero)
                for segment in range(runs[run + 5], runs[run + 6], CHOICE):
                    top, bottom = segments[segment + 1], segments[segment + 2]
                    lines = _lines(walk, bottom - top, (right - left) * form.witness_step)
                    done += lines
                    if form.sampler == STORED:
                        if touched[2] < done + 2 * PREFETCHED:
                            touched = _advance(form, w, walk, reads, touched, done + TOUCHED, 1)
                        asked = _advance(form, w, walk, reads, asked, done + PREFETCHED, 0)
                    hints = bottom - walk.lead if lines > LONG else top, plan.ahead, 0
                    pair = pair_of(form, plan, tensors, b, q, segments[segment], zero)
                    reach = add_rows(form, pair, (top, bottom, left, right), plane, 0, hints, reach)
                    if segments[segment + 3]:
                        settle(plane, 0, left, right, form.lanes)
                        pool(form, (plane, partial, sums), edges, first, last, last - first, 0, 0)
                        clear(plane, left, right, form.lanes, zero)
                marked, share = out_of_range(form, reach, plan.levels[3]), 1.0 if runs[run + 4] == 1 else 1 - ROUNDING
                for column in range(first, last, LANES):
                    role = runs[run + 1] * walk.columns + column
                    costs = finished(form, plan, tensors, b, q, role, load(sums, column - first), share, marked)
                    store(out, (b * plan.count + q) * plan.roles + role, costs, last - column)

    return refine
