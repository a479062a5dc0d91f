"""The kernel for grids. It reads long rows across several cells, and tells the cells apart only at the end.

A band is one row of cells under one witness. A large image gives a program a few cells of one band; small images give
it whole bands of many pairs.
"""

import itertools
import math

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda import pixels, table
from cwtorch_kernels.costs.cuda.job import LARGEST_INDEX, Data, Job, Plan, Sizes, power

SHARE = 1 << 15
"""Pixels of a band that one program takes, at most."""
SHORT = 12
"""A thread walks down all of a band that has no more rows than this."""


@triton.jit
def _by_cell(
    lanes: tl.tensor, start: tl.tensor, edges: tl.tuple, FORM: tl.constexpr, GROUP: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """From the sums (N,BH,BW) of a tile at column `start` to the cells' (N,CELLS,1). No edge cuts a GROUP."""
    N: tl.constexpr = lanes.shape[0]
    BH: tl.constexpr = lanes.shape[1]
    GROUPS: tl.constexpr = lanes.shape[2] // GROUP
    groups = table.fold(tl.reshape(lanes, N, BH * GROUPS, GROUP), 2, FORM)
    groups = table.fold(tl.reshape(groups, N, BH, GROUPS), 1, FORM)
    if WHOLE:
        sums = tl.reshape(groups, N, GROUPS, 1)
    else:
        column = start + GROUP * tl.arange(0, GROUPS)[None, None, :]
        sums = table.fold(tl.where((column >= edges[0]) & (column < edges[1]), groups, 0), 2, FORM)
    return sums


@triton.jit
def _dealt_out(values: tl.tensor) -> tl.tensor:
    """The same values, with a thread for each. Otherwise every thread would divide and take the root of them all."""
    COUNT: tl.constexpr = values.numel
    return tl.reshape(tl.gather(tl.reshape(values, COUNT), tl.arange(0, COUNT), 0), values.shape)


@triton.jit(do_not_specialize=["count"])
def bands(
    data: Data,
    out: tl.tensor,
    row_steps: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    WITNESSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    BANDS: tl.constexpr,
    CELLS: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUP: tl.constexpr,
    UNROLLED: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
    WHOLE_COLUMNS: tl.constexpr,
    WHOLE_CELLS: tl.constexpr,
) -> None:
    """One program takes a split of CELLS neighbouring cells, in each of BANDS of the `count` bands.

    It walks down tiles of BH × BW, UNROLLED at a time. WHOLE_ROWS and WHOLE_COLUMNS say that no tile overhangs;
    WHOLE_CELLS that the cells are equal and one tile spans them exactly.
    """
    spans: tl.constexpr = (COLUMNS + CELLS - 1) // CELLS
    program = pixels.program_index(FORM)
    span, split = (program % spans).to(tl.int32), (program // spans % SPLITS).to(tl.int32)
    index = program // (spans * SPLITS) * BANDS + tl.arange(0, BANDS)[:, None, None]
    held = tl.minimum(index, count - 1)
    q, band, b = held % WITNESSES, (held // WITNESSES % ROWS).to(tl.int32), held // (WITNESSES * ROWS)
    across = span * CELLS + tl.arange(0, CELLS)[None, :, None]
    role = band * COLUMNS + tl.minimum(across, COLUMNS - 1)
    steps = table.step_of(row_steps, table.cell_index(sizes, b, q, role), (index < count) & (across < COLUMNS), FORM)
    if row_steps is not None and tl.max(steps) == 0:
        return

    width = sizes.picture.width // FORM.interleaved
    left, right = across * width // COLUMNS * FORM.interleaved, (across + 1) * width // COLUMNS * FORM.interleaved
    first = span * CELLS * width // COLUMNS * FORM.interleaved // VECTOR * VECTOR
    end = tl.cdiv(tl.minimum(span * CELLS + CELLS, COLUMNS) * width // COLUMNS * FORM.interleaved, VECTOR) * VECTOR
    top, bottom = band * sizes.picture.height // ROWS, (band + 1) * sizes.picture.height // ROWS
    if row_steps is None:
        step = FORM.probe_step
        rows = tl.cdiv(tl.cdiv(sizes.picture.height, ROWS), FORM.probe_step)
    else:  # the cells of a band are read together, as closely as any of them asks
        step = tl.min(tl.where(steps > 0, steps, 128), 1, keep_dims=True)
        rows = tl.max(tl.cdiv(bottom - top, step))

    nothing = tl.zeros((BANDS, BH, BW), data.support.dtype.element_ty)
    sums, extremes = tl.zeros((BANDS, CELLS, 1), nothing.dtype), pixels.no_extremes(nothing)
    for start in range(0, BW if WHOLE_CELLS else end - first, BW):
        column = first + start + tl.arange(0, BW)[None, None, :]
        x = column if WHOLE_COLUMNS else pixels.columns_before(column, end, VECTOR, FORM)
        total = nothing
        for down in range(split * (UNROLLED * BH), rows, SPLITS * UNROLLED * BH):
            for tile in tl.static_range(UNROLLED):
                y = top + (down + tile * BH + tl.arange(0, BH)[None, :, None]) * step
                live = tl.full((1, 1, 1), True, tl.int1)
                if not WHOLE_ROWS or row_steps is not None:
                    live, y = y < bottom, tl.minimum(y, bottom - 1)
                live = pixels.audited(data, sizes, FORM, b, q, y, x, live)
                added, wider = pixels.compare(data, sizes, FORM, b, q, y, x, total, extremes)
                total = tl.where(live, added, total)
                extremes = wider if data.keep is None and data.known is None else pixels.choose(live, wider, extremes)
        sums = table.join(sums, _by_cell(total, first + start, (left, right), FORM, GROUP, WHOLE_CELLS), FORM)
    if CELLS > 2 and not WHOLE_CELLS:
        sums = _dealt_out(sums)
    marked = table.anywhere(pixels.out_of_range(extremes, FORM))
    team = program // (spans * SPLITS) * spans + span
    table.write(data, out, scratch, sizes, FORM, (b, q, role), sums, marked, steps, team, split, SPLITS)


def serves(job: Job) -> bool:
    """Grids with no empty cell, whose edges can be found in 32 bits."""
    sides = zip(job.grid, job.sizes.picture, strict=False)
    small = job.sizes.picture.width * job.form.channels < LARGEST_INDEX
    return bool(job.grid) and small and all(parts <= size < LARGEST_INDEX // (parts + 32) for parts, size in sides)


def _spans(job: Job, cells: int, vector: int) -> list[int]:
    """The width that each program along a band reads."""
    columns, values = job.grid[1], job.form.interleaved
    width = job.sizes.picture.width // values
    edges = [min(cell, columns) * width // columns * values for cell in range(0, columns + cells, cells)]
    return [triton.cdiv(right, vector) * vector - left // vector * vector for left, right in itertools.pairwise(edges)]


def _cells_at_once(job: Job, across: int, vector: int) -> int:
    """The fewest that waste few lanes of tiles `across` wide."""
    choices = [cells for cells in (1, 2, 4, 8, 16, 32) if cells <= power(job.grid[1])]
    tiles = {cells: sum(triton.cdiv(span, across) for span in _spans(job, cells, vector)) for cells in choices}
    return min(cells for cells in choices if tiles[cells] <= 1.15 * min(tiles.values()))


def _unrolled(job: Job, walked: int, pixels_held: int, vector: int) -> int:
    """How many of its `walked` rows a thread loads at once: what its registers hold, and with few rows to spare."""
    values = {"stored": 56 if vector > 1 else 24, "shifted": 12, "warped": 6}[job.form.witness] * 4 // job.sum_bytes
    most = max(min(values // (pixels_held * min(job.form.channels, 4)), 8), 1)
    return min(range(most, most // 2, -1), key=lambda rows: -walked % rows) if walked > most else walked


def plan(job: Job) -> Plan:
    job = job.interleaved()
    (height, width), (rows, columns), witnesses = job.sizes.picture, job.grid, job.sizes.table.witnesses
    tall, vector, stored = triton.cdiv(height, rows), job.vector(width), job.form.witness == "stored"
    across = power(width, vector, 256 if vector > 4 else 128 if stored else 32)
    cells, threads = _cells_at_once(job, across, vector), min(across // vector, 32)
    spans = _spans(job, cells, vector)
    area = tall * max(spans) // job.form.interleaved
    splits = power(area / SHARE, 1, min(power(tall / 16), 64))
    if tall <= SHORT:
        warps, down, at_once = 4, 1, 128 // threads
    else:  # with few witnesses a batch has few programs, so each needs more threads
        warps = power(area / splits / (1024 if witnesses <= 2 else 4096), 2 if stored else 1, 8)
        down = min(32 * warps // threads, power(tall / 4))
        at_once = 32 * warps // threads // down
    unrolled = _unrolled(job, triton.cdiv(tall, down * splits), at_once * down * across // (32 * warps), vector)

    even = width // job.form.interleaved % columns == 0
    count = job.pairs * rows * witnesses
    shape = {"count": count, "WITNESSES": witnesses, "ROWS": rows, "COLUMNS": columns, "SPLITS": splits}
    tile = {"BANDS": at_once, "CELLS": cells, "BH": down, "BW": across, "VECTOR": vector, "UNROLLED": unrolled}
    fits = {
        "GROUP": math.gcd(width // columns, across) if even else 1,
        "WHOLE_ROWS": height % (rows * splits * unrolled * down * job.form.probe_step) == 0,
        "WHOLE_COLUMNS": job.form.adjacent and all(span % across == 0 for span in spans),
        "WHOLE_CELLS": even and width // columns * cells == across,
    }
    programs = triton.cdiv(count, at_once) * len(spans) * splits
    arguments = {**job.arguments, **shape, **tile, **fits, "num_warps": warps}
    return Plan(bands, programs, splits, arguments, tile_cells=at_once * cells)
