"""The kernel for small whole-pixel shifts, which reads both images once for all of them.

A lane walks down one column of the source. It keeps the last few rows of the edit in registers, and a sum for each
shift. For uint8 its column is four pixels wide.
"""
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.costs.cuda import boxes, pixels, table, words
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes, Strides, power, target

REACH = 4
"""The farthest shift. Its 81 sums about fill a thread's registers."""
SHARE = 1 << 15
"""Pixels of a role that one program takes, about."""
MOST_PACKED_CHANNELS = 8
"""With more, the sum over a piece of 64 rows and 128 columns could overflow 32 bits."""


@dataclass(frozen=True)
class Window:
    """The rectangle of source pixels that the shifts show for one pixel of the edit."""

    top: int
    left: int
    """Its corner, from the edit's pixel."""
    height: int
    width: int
    count: int
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """The place in it of each of the `count` shifts."""
    unrolled: int
    packed: bool
    ptx: bool
    aligned: bool
    """Whether the edit, the source and `keep` can all be read as words."""


@triton.jit
def _repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    return (value,) * COUNT


@triton.jit
def _walk(
    data: Data, sizes: Sizes, FORM: tl.constexpr, WINDOW: tl.constexpr, piece: tl.tuple, tallest: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Each shift's error in each lane, and whether the lane saw a value that may be out of range."""
    SHIFTS: tl.constexpr = WINDOW.count
    TAPS: tl.constexpr = WINDOW.width
    b, role, top, bottom, right, x = piece
    nothing = tl.zeros(x.shape, data.support.dtype.element_ty)
    own = pixels.columns_before(x, sizes.picture.width, 1, FORM)
    totals, extremes = _repeated(nothing, SHIFTS), pixels.no_extremes(nothing)
    for c in range(FORM.channels):
        edits, flags = _repeated(nothing, WINDOW.height), _repeated(nothing != 0, WINDOW.height)
        for down in tl.range(0, tallest + WINDOW.height - 1, loop_unroll_factor=WINDOW.unrolled):
            y, i = tl.minimum(top + down, sizes.picture.height - 1), top + down + WINDOW.top
            live = pixels.kept(data, sizes, FORM, b, y, own, (top + down < bottom) & (x < right))
            if FORM.roles != "grid":
                live &= pixels.in_role(pixels.member_at(data, sizes, FORM, b, role, y, own), role, FORM)
            edits = (pixels.edit_at(data, sizes, FORM, b, c, y, own),) + edits[: WINDOW.height - 1]
            flags = (live,) + flags[: WINDOW.height - 1]
            in_source = pixels.below(i, sizes.source.height)
            seen: tl.tuple = ()
            for tap in tl.static_range(TAPS):
                taps = i, x, in_source & pixels.below(x + WINDOW.left + tap, sizes.source.width)
                seen += (pixels.witness_at(data, sizes, FORM, b, 0, c, taps, WINDOW.left + tap),)
            # Between them, the lanes' outermost taps cover all the others.
            extremes = pixels.widen(pixels.widen(extremes, seen[0], FORM), seen[TAPS - 1], FORM)
            extremes = pixels.widen(extremes, edits[0], FORM)
            for q in tl.static_range(SHIFTS):
                counts = flags[WINDOW.rows[q]] if data.known is None else flags[WINDOW.rows[q]] & in_source
                added = pixels.add_gap(totals[0], edits[WINDOW.rows[q]] - seen[WINDOW.columns[q]], FORM)
                totals = totals[1:] + (tl.where(counts, added, totals[0]),)  # a full turn puts each back in its place
    if data.known is not None:
        for q in tl.static_range(SHIFTS):
            counts = pixels.below(x + WINDOW.left + WINDOW.columns[q], sizes.source.width)
            totals = totals[1:] + (tl.where(counts, totals[0], 0),)
    return totals, pixels.suspect(extremes, FORM)


@triton.jit
def _walk_words(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    WINDOW: tl.constexpr,
    piece: tl.tuple,
    left: tl.tensor,
    tallest: tl.tensor,
) -> tl.tuple:
    """As `_walk`, for four columns from each `x`, in exact integers."""
    SHIFTS: tl.constexpr = WINDOW.count
    TAPS: tl.constexpr = WINDOW.width
    ROWS: tl.constexpr = WINDOW.height
    ALIGNED: tl.constexpr = WINDOW.aligned
    b, _, top, bottom, right, x = piece
    nothing, own, width = tl.zeros(x.shape, tl.uint32), words.between(x, left, right), sizes.picture.width
    totals = _repeated(nothing, SHIFTS)
    known: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        known += (words.between(x + WINDOW.left + tap, 0, width),)
    for c in range(FORM.channels):
        edit = pixels.plane(data.edited, sizes.edited, FORM.edited_align, b, 0, c)
        source = pixels.plane(data.images, sizes.images, FORM.images_align, b, 0, c)
        edits, masks = _repeated(nothing, ROWS), _repeated(nothing, ROWS)
        for down in tl.range(0, tallest + WINDOW.height - 1, loop_unroll_factor=WINDOW.unrolled):
            y, i = top + down, top + down + WINDOW.top
            live, in_source = y < bottom, pixels.below(i, sizes.source.height)
            mask = tl.where(live, own, 0)
            if data.keep is not None:
                keep = pixels.plane(data.keep, sizes.keep, FORM.keep_align, b, 0, 0)
                mask &= words.load(keep, sizes.keep, width, FORM, y, x, live, ALIGNED) * 255
            ours = words.load(edit, sizes.edited, width, FORM, y, x, live, ALIGNED)
            edits, masks = (ours,) + edits[: ROWS - 1], (mask,) + masks[: ROWS - 1]
            before = words.load(source, sizes.images, width, FORM, i, x - 4, in_source, ALIGNED, 4 + WINDOW.left, 4)
            here = words.load(source, sizes.images, width, FORM, i, x, in_source, ALIGNED)
            after = words.load(
                source, sizes.images, width, FORM, i, x + 4, in_source, ALIGNED, 0, WINDOW.left + TAPS - 1
            )
            for q in tl.static_range(SHIFTS):
                counts = masks[WINDOW.rows[q]]
                if data.known is not None:
                    # Outside the source `here` is 0. With a literal 0, Triton 3.6 would move masks between threads.
                    counts = tl.where(in_source, counts, here) & known[WINDOW.columns[q]]
                ours, theirs = edits[WINDOW.rows[q]], words.moved(before, here, after, WINDOW.left + WINDOW.columns[q])
                totals = totals[1:] + (words.add_gaps(totals[0], ours, theirs, counts, FORM, WINDOW.ptx),)
    return totals


@triton.jit(do_not_specialize=["count"])
def windows(
    data: Data,
    out: tl.tensor,
    row_steps: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    ROLES: tl.constexpr,
    PIECES: tl.constexpr,
    BQ: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """One program takes a split of ROLES of the batch's `count` roles, under every shift, and reads every row.

    A role's box is cut into pieces of BH rows and BW lanes, of which PIECES are walked side by side.
    """
    real: tl.constexpr = data.support.dtype.element_ty
    SHIFTS: tl.constexpr = WINDOW.count
    lane: tl.constexpr = 4 if WINDOW.packed else 1
    program = pixels.program_index(FORM)
    index, split = program // SPLITS * ROLES + tl.arange(0, ROLES)[:, None, None], (program % SPLITS).to(tl.int32)
    held, witness = tl.minimum(index, count - 1), tl.arange(0, BQ)[None, None, :]
    b, role, q = held // sizes.table.roles, held % sizes.table.roles, tl.minimum(witness, WINDOW.count - 1)
    steps = table.step_of(row_steps, table.cell_index(sizes, b, q, role), (index < count) & (witness == q), FORM)
    if row_steps is not None and tl.max(steps) == 0:
        return

    top, bottom, left, right = pixels.box_of(data, sizes, b, role)
    first = left // lane * lane
    strips = tl.maximum(tl.cdiv(right - first, lane * BW), 1)
    pieces = tl.where((top < bottom) & (left < right), strips * tl.cdiv(bottom - top, BH), 0)
    sums, doubts = tl.zeros((ROLES, PIECES, BQ), real), tl.zeros((ROLES, PIECES, BW), tl.int1)
    for start in range(split * PIECES, tl.max(pieces), SPLITS * PIECES):
        each = start + tl.arange(0, PIECES)[None, :, None]
        upper = tl.where(each < pieces, top + each // strips * BH, 0)
        lower = tl.where(each < pieces, tl.minimum(upper + BH, bottom), 0)
        x = first + (each % strips * BW + tl.arange(0, BW)[None, None, :]) * lane
        piece, tallest = (b, role, upper, lower, right, x), tl.max(lower - upper)
        if WINDOW.packed:
            totals = _walk_words(data, sizes, FORM, WINDOW, piece, left, tallest)
        else:
            totals, suspect = _walk(data, sizes, FORM, WINDOW, piece, tallest)
            doubts |= suspect
        found = tl.zeros_like(sums)
        for shift in tl.static_range(SHIFTS):
            # With one value a thread, the layout and so the order of a sum is always the same.
            total = (
                table.fold(totals[shift], 2, FORM) if FORM.loss == "max" else tl.sum(totals[shift], 2, keep_dims=True)
            )
            found = tl.where(witness == shift, total.to(real), found)
        sums = table.join(sums, found, FORM)

    # The walk saw values that some shifts do not audit. So where it has doubts, each shift is checked by itself.
    marked = tl.zeros((ROLES, 1, BQ), tl.int1)
    if FORM.checks and tl.max(doubts.to(tl.int32)) > 0:
        every_row = tl.full((ROLES, 1, 1), 1, tl.int32)
        for doubted in range(SHIFTS):
            place = b, tl.zeros_like(role) + doubted, role
            _, _, outside = boxes.scan(data, sizes, FORM, place, every_row, split * 0, 1, PIECES, BW, 1)
            marked |= outside & (witness == doubted)
    total, team = table.fold(sums, 1, FORM), program // SPLITS
    table.write(data, out, scratch, sizes, FORM, (b, q, role), total, marked, steps, team, split, SPLITS)


def serves(job: Job) -> bool:
    near = 0 < len(job.shifts) // 2 <= (2 * REACH + 1) ** 2 and max(map(abs, job.shifts)) <= REACH
    return near and job.form.roles != "weights" and job.sum_bytes == 4 and job.sizes.picture == job.sizes.source


def _holds_words(tensor: Tensor | None, strides: Strides) -> bool:
    """Sums of words are exact, so this may depend on an address."""
    if tensor is None:
        return True
    return strides.column == 1 and math.gcd(4, *strides[:4], tensor.shape[-1], tensor.data_ptr()) == 4


def _window(job: Job, data: Data) -> Window:
    form, gpu = job.form, target()
    as_they_are = (form.gain, form.bias, form.low) == (1, 0, 0) and not form.checks
    packed = data.edited.dtype == data.images.dtype == torch.uint8 and as_they_are
    packed &= form.roles == "grid" and form.loss != "max" and form.channels <= MOST_PACKED_CHANNELS
    aligned = packed and all(map(_holds_words, (data.edited, data.images, data.keep), job.sizes[:3]))
    down, right = job.shifts[::2], job.shifts[1::2]
    height = max(down) - min(down) + 1
    return Window(
        top=min(down),
        left=min(right),
        height=height,
        width=max(right) - min(right) + 1,
        count=len(down),
        rows=tuple(each - min(down) for each in down),
        columns=tuple(each - min(right) for each in right),
        unrolled=height if height <= 5 else 1,  # a whole turn moves no register, but a large one is too much code
        packed=packed,
        ptx=gpu is not None and gpu.backend == "cuda",
        aligned=aligned,
    )


def plan(job: Job, data: Data) -> Plan:
    window, (tall, wide) = _window(job, data), boxes.typical_box(job)
    lanes = wide / 4 if window.packed else wide
    across = power(lanes, 2 if window.packed else 8, 32)
    if across > 8 and lanes < 4 * across and -lanes % across >= across / 2:  # half of the last strip would be idle
        across //= 2
    down = 32 if window.height <= 5 else 64  # a piece walks `window.height` - 1 rows more than its own
    splits = power(tall * wide / SHARE, 1, 64)
    needed = math.ceil(lanes / across) * math.ceil(tall / down) / splits
    pieces = power((needed + 1) / 2, 1, 128 // across)  # the most that all have work, or nearly
    roles = max(32 // (pieces * across), 1)
    count = job.pairs * job.sizes.table.roles
    tile = {"SPLITS": splits, "ROLES": roles, "PIECES": pieces, "BQ": power(window.count), "BH": down, "BW": across}
    options = {"count": count, "WINDOW": window, "num_warps": roles * pieces * across // 32}
    if window.ptx and window.count > 9 and not window.packed:  # with no limit, ptxas spills to fit more programs
        options["maxnreg"] = 128 if window.count <= 25 and job.form.roles == "grid" else 255
    programs = triton.cdiv(count, roles) * splits
    return Plan(windows, programs, splits, {**job.arguments, **tile, **options}, tile_cells=roles * tile["BQ"])
