"""How the search reads chosen cells of a grid. `cpu_search.py` chooses them.

What it reads is scattered, so its time is memory's latency. It lists its reads first, and a cursor runs ahead of them
and prefetches every cache line.
"""

from typing import Any, NamedTuple

from cwtorch_kernels.buffers import prefetch
from cwtorch_kernels.costs.cpu_blocks import STORED, Form, Plan, Tensors, out_of_range, pair_of
from cwtorch_kernels.costs.cpu_grid import add_rows, clear, pool, settle
from cwtorch_kernels.costs.cpu_routes import STAGE_SEGMENT
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.simd import lowest, splat_like

WITNESS, BAND, FIRST, LAST, BEFORE, STAGE, SEGMENTS, SEGMENTS_END, RUN = range(9)
"""The words of a run: a band's cells from column FIRST up to LAST, which go from the stage BEFORE to STAGE."""
PREFETCHED, LONG = 64, 96
"""In cache lines: how far the cursor runs ahead, and the size above which a segment prefetches its own later rows."""


class Walk(NamedTuple):
    columns: int
    line: int
    """A witness's elements in a cache line."""


class Reads(NamedTuple):
    """The first `length` words of `runs`, the table of `stages`, and the edges of the grid's columns."""

    runs: Any
    length: int
    segments: Any
    edges: Any


@inlined
def _lines(walk: Walk, rows: int, size: int) -> Any:
    return rows * (1 + (size >> lowest(walk.line)))


@inlined
def _advance(form: Form, plan: Plan, walk: Walk, reads: Reads, witnesses: Any, cursor: Any, goal: int) -> Any:
    """Move the cursor, (run, segment, cache lines passed), on to `goal` lines."""
    (runs, length, segments, edges), (run, segment, passed) = reads, cursor
    (images, origin), w = witnesses, plan.witness
    while run < length and passed < goal:
        left, y, bottom = edges[runs[run + FIRST]] * form.witness_step, segments[segment + 1], segments[segment + 2]
        size = edges[runs[run + LAST]] * form.witness_step - left
        at = origin + runs[run + WITNESS] * w[2] + segments[segment] * w[3] + left
        lines = _lines(walk, bottom - y, size)
        for row in range(y, y + plan.lead if lines > LONG and y + plan.lead < bottom else bottom):
            x = 0
            while x < size:
                prefetch(images, at + row * w[4] + x)
                x += walk.line
            prefetch(images, at + row * w[4] + size - 1)
        passed, segment = passed + lines, segment + STAGE_SEGMENT
        if segment == runs[run + SEGMENTS_END]:
            run += RUN
            segment = runs[run + SEGMENTS]
    return run, segment, passed


@inlined
def add_runs(
    form: Form, plan: Plan, walk: Walk, tensors: Tensors, b: int, reads: Reads, scratch: Any, zero: Any
) -> Any:
    """Add pair b's runs to its sums (Q,M), the last of `scratch`. Give whether a value is out of range."""
    (runs, length, segments, edges), witnesses, plane = reads, (tensors.images, b * plan.witness[1]), scratch[0]
    cursor, done, marked = (0, runs[SEGMENTS], 0), 0, False
    for run in range(0, length, RUN):
        q, first, last, end = runs[run + WITNESS], runs[run + FIRST], runs[run + LAST], runs[run + SEGMENTS_END]
        left, right, reach = edges[first], edges[last], splat_like(plane, zero)
        cell = q * plan.roles + runs[run + BAND] * walk.columns + first
        slot = form.lanes - left  # so that no vector of sums straddles two cache lines
        clear(plane, form.lanes, slot + right, form.lanes, zero)
        for segment in range(runs[run + SEGMENTS], end, STAGE_SEGMENT):
            top, bottom = segments[segment + 1], segments[segment + 2]
            lines = _lines(walk, bottom - top, (right - left) * form.witness_step)
            done += lines
            if form.sampler == STORED:
                cursor = _advance(form, plan, walk, reads, witnesses, cursor, done + PREFETCHED)
            hints = bottom - plan.lead if lines > LONG else top, plan.ahead, 0, 0
            pair = pair_of(form, plan, tensors, b, q, segments[segment], zero)
            reach = add_rows(form, pair, (top, bottom, left, right), plane, slot, hints, reach)
            if segments[segment + 3] or segment + STAGE_SEGMENT == end:
                settle(plane, slot, left, right, form.lanes)
                pool(form, scratch, edges, first, last, last - first, slot, 0, cell)
                clear(plane, form.lanes, slot + right if segment + STAGE_SEGMENT < end else 0, form.lanes, zero)
        marked |= out_of_range(form, reach, plan.pixel_scale[3])
    return marked
