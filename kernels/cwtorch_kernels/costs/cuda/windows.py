"""The kernel for small whole-pixel shifts, which reads both images once for all of them.

A lane walks down one column of the source. It keeps the last few rows of the edit in registers, and a sum for each
shift. For uint8 its column is four pixels wide.
"""
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda import boxes, pixels, table, words
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes, power, target

REACH = 4
"""The farthest shift. Its 81 sums about fill a thread's registers."""
SHARE = 1 << 15
"""Pixels of a role that one program takes, about."""


@dataclass(frozen=True)
class Window:
    """Witness q shows the source `down[q]` rows and `right[q]` columns on from the edit's pixel."""

    down: tuple[int, ...]
    right: tuple[int, ...]
    packed: bool
    ptx: bool
    aligned: tuple[bool, ...]
    """Whether the edit, the source and `keep` can be read as words."""

    @property
    def count(self) -> int:
        return len(self.down)

    @property
    def top(self) -> int:
        return min(self.down)

    @property
    def left(self) -> int:
        return min(self.right)

    @property
    def height(self) -> int:
        return max(self.down) - self.top + 1

    @property
    def width(self) -> int:
        return max(self.right) - self.left + 1

    @property
    def unrolled(self) -> int:
        """A whole turn of the window moves no register, but is too much code for a large one."""
        return self.height if self.height <= 5 else 1


@triton.jit
def _walk(
    data: Data, sizes: Sizes, FORM: tl.constexpr, WINDOW: tl.constexpr, piece: tl.tuple, tallest: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Each shift's error in each lane, and whether the lane saw a value that may be out of range."""
    b, role, top, bottom, right, x = piece
    height, width = sizes.picture.height, sizes.picture.width
    nothing = tl.zeros(x.shape, data.support.dtype.element_ty)
    totals, extremes, column = (nothing,) * WINDOW.count, pixels.no_extremes(nothing), tl.minimum(x, width - 1)
    for c in range(FORM.channels):
        edits, flags = (nothing,) * WINDOW.height, (tl.zeros(x.shape, tl.int1),) * WINDOW.height
        for down in tl.range(0, tallest + WINDOW.height - 1, loop_unroll_factor=WINDOW.unrolled):
            y, i = tl.minimum(top + down, height - 1), top + down + WINDOW.top
            live = pixels.kept(data, sizes, FORM, b, y, column, (top + down < bottom) & (x < right))
            if FORM.roles != "grid":
                live &= pixels.in_role(pixels.member_at(data, sizes, FORM, b, role, y, column), role, FORM)
            edits = (pixels.edit_at(data, sizes, FORM, b, c, y, column),) + edits[: WINDOW.height - 1]
            flags = (live,) + flags[: WINDOW.height - 1]
            in_source, seen = (i >= 0) & (i < height), ()
            for across in tl.static_range(WINDOW.left, WINDOW.left + WINDOW.width):
                taps = i, x + across, in_source & ((x + across >= 0) & (x + across < width))
                seen += (pixels.witness_at(data, sizes, FORM, b, 0, c, taps),)
            # Between them, the lanes' outermost taps cover all the others.
            extremes = pixels.widen(pixels.widen(extremes, seen[0], FORM), seen[WINDOW.width - 1], FORM)
            extremes = pixels.widen(extremes, edits[0], FORM)
            for q in tl.static_range(WINDOW.count):
                gap = edits[WINDOW.down[q] - WINDOW.top] - seen[WINDOW.right[q] - WINDOW.left]
                counts = flags[WINDOW.down[q] - WINDOW.top]
                if data.known is not None:
                    counts &= in_source
                totals = totals[1:] + (tl.where(counts, pixels.add_gap(totals[0], gap, FORM), totals[0]),)
    if data.known is not None:
        for q in tl.static_range(WINDOW.count):
            totals = totals[1:] + (tl.where((x + WINDOW.right[q] >= 0) & (x + WINDOW.right[q] < width), totals[0], 0),)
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
    b, _, top, bottom, right, x = piece
    height, width = sizes.picture.height, sizes.picture.width
    nothing = tl.zeros(x.shape, tl.uint32)
    totals, own, known = (nothing,) * WINDOW.count, words.between(x, left, right), ()
    for across in tl.static_range(WINDOW.left, WINDOW.left + WINDOW.width):
        known += (words.between(x + across, 0, width),)
    for c in range(FORM.channels):
        edit = pixels.plane(data.edited, sizes.edited, FORM.edited_align, b, 0, c)
        source = pixels.plane(data.images, sizes.images, FORM.images_align, b, 0, c)
        edits, masks = (nothing,) * WINDOW.height, (nothing,) * WINDOW.height
        for down in tl.range(0, tallest + WINDOW.height - 1, loop_unroll_factor=WINDOW.unrolled):
            y, i = top + down, top + down + WINDOW.top
            live, in_source = y < bottom, (i >= 0) & (i < height)
            mask = tl.where(live, own, 0)
            if data.keep is not None:
                keep = pixels.plane(data.keep, sizes.keep, FORM.keep_align, b, 0, 0) + y * sizes.keep.row
                mask &= words.load(keep, sizes.keep, x, width, live, WINDOW.aligned[2]) * 255
            ours = words.load(edit + y * sizes.edited.row, sizes.edited, x, width, live, WINDOW.aligned[0])
            edits, masks = (ours,) + edits[: WINDOW.height - 1], (mask,) + masks[: WINDOW.height - 1]
            row = source + i * sizes.images.row
            before = words.load(row, sizes.images, x - 4, width, in_source, WINDOW.aligned[1])
            here = words.load(row, sizes.images, x, width, in_source, WINDOW.aligned[1])
            after = words.load(row, sizes.images, x + 4, width, in_source, WINDOW.aligned[1])
            for q in tl.static_range(WINDOW.count):
                counts = masks[WINDOW.down[q] - WINDOW.top]
                if data.known is not None:
                    counts = tl.where(in_source, counts, 0) & known[WINDOW.right[q] - WINDOW.left]
                ours, theirs = edits[WINDOW.down[q] - WINDOW.top], words.moved(before, here, after, WINDOW.right[q])
                totals = totals[1:] + (words.add_gaps(totals[0], ours, theirs, counts, FORM, WINDOW.ptx),)
    return totals


@triton.jit(do_not_specialize=["count"])
def windows(
    data: Data,
    out: tl.tensor,
    row_steps: tl.tensor,
    count: int,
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
        for shift in tl.static_range(WINDOW.count):
            found = tl.where(witness == shift, table.fold(totals[shift].to(real), 2, FORM), found)
        sums = table.join(sums, found, FORM)

    # The walk saw values that some shifts do not audit. So where it has doubts, each shift is checked by itself.
    marked = tl.zeros((ROLES, 1, BQ), tl.int1)
    if FORM.checks and tl.max(doubts.to(tl.int32)) > 0:
        every_row = tl.full((ROLES, 1, 1), 1, tl.int32)
        for doubted in range(WINDOW.count):
            _, _, left_range = boxes.scan(data, sizes, FORM, (b, doubted, role), every_row, split * 0, 1, PIECES, BW, 1)
            marked |= left_range & (witness == doubted)
    table.write(data, out, sizes, FORM, (b, q, role), table.fold(sums, 1, FORM), marked, steps, split, SPLITS)


def serves(job: Job) -> bool:
    near = 0 < len(job.shifts) // 2 <= (2 * REACH + 1) ** 2 and max(map(abs, job.shifts)) <= REACH
    return near and job.form.roles != "weights" and job.sum_bytes == 4 and job.sizes.picture == job.sizes.source


def _window(job: Job, data: Data) -> Window:
    form, sizes, gpu = job.form, job.sizes, target()
    as_they_are = (form.gain, form.bias, form.low) == (1, 0, 0) and not form.checks
    packed = data.edited.dtype == data.images.dtype == torch.uint8 and as_they_are
    packed &= form.roles == "grid" and form.loss != "max" and form.channels <= 64  # or a lane's sum could overflow
    aligned = tuple(
        packed
        and tensor is not None
        and strides.column == 1
        and not any(each % 4 for each in (*strides[:4], tensor.data_ptr(), sizes.picture.width))
        for tensor, strides in zip((data.edited, data.images, data.keep), sizes, strict=False)
    )
    ptx = gpu is not None and gpu.backend == "cuda"
    return Window(job.shifts[::2], job.shifts[1::2], packed=packed, ptx=ptx, aligned=aligned)


def plan(job: Job, data: Data) -> Plan:
    window, (tall, wide) = _window(job, data), boxes.typical_box(job)
    lanes = wide / 4 if window.packed else wide
    across = power(lanes, 2 if window.packed else 8, 32)
    across //= 2 if across > 8 and -lanes % across >= across / 2 and lanes < 4 * across else 1
    down = 32 if window.height <= 5 else 64  # a piece walks `window.height` - 1 rows more than its own
    splits = power(tall * wide / SHARE, 1, 64)
    needed = -(-lanes // across) * -(-tall // down) / splits
    pieces = min(power(needed / 2 + 0.5), 128 // across)
    roles = max(32 // (pieces * across), 1)
    count = job.pairs * job.sizes.table.roles
    tile = {"SPLITS": splits, "ROLES": roles, "PIECES": pieces, "BQ": power(window.count), "BH": down, "BW": across}
    options = {"count": count, "WINDOW": window, "num_warps": roles * pieces * across // 32}
    return Plan(windows, triton.cdiv(count, roles) * splits, splits, {**job.arguments, **tile, **options})
