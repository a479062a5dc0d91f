"""The Triton kernels of an alignment. One program takes every step of a fit, and solves its equations itself."""

import math
from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.align import reference
from cwtorch_kernels.align.reference import Refined, Tones
from cwtorch_kernels.cells.cuda import KEPT, MEANS
from cwtorch_kernels.launch import Launcher, allocator
from cwtorch_kernels.resample.cuda import KNOTS

FAINT, PATCH, QUIET, PULL, TINY = map(
    tl.constexpr, (reference.FAINT, reference.PATCH, reference.QUIET, reference.PULL, reference.TINY)
)
STIFFNESS, TONE_SCALES = tl.constexpr(reference.STIFFNESS), tl.constexpr(reference.TONE_SCALES)
DAMPING, TONE_ROUNDS = tl.constexpr(reference.DAMPING), tl.constexpr(len(reference.TONE_SCALES))
CELLS, PATCHES = 256, 64
"""That a program takes at a time."""


@triton.jit
def _solve(system: tl.tensor) -> tl.tensor:
    """(N,8) from N systems (N,8,8) of six equations, with their right sides in column 6 and zeros elsewhere."""
    i, j = tl.arange(0, 8)[None, :, None], tl.arange(0, 8)[None, None, :]
    for k in range(6):
        row, column = tl.sum(tl.where(i == k, system, 0), 1, True), tl.sum(tl.where(j == k, system, 0), 2, True)
        row = row / tl.sum(tl.where(j == k, row, 0), 2, True)
        system = tl.where(i == k, row, system - column * row)
    return tl.sum(tl.where(j == 6, system, 0), 2)


@triton.jit
def contrast_cells(
    cells: tl.tensor, out: tl.tensor, channels: int, height: int, width: int, least: int, BP: tl.constexpr
) -> None:
    area, program = height * width, tl.program_id(0)
    image, cell = (program // tl.cdiv(area, BP)).to(tl.int64), program % tl.cdiv(area, BP) * BP + tl.arange(0, BP)
    first = cells + image // 2 * (MEANS + 2 * channels) * area
    kept, means = first + KEPT * area, first + (MEANS + image % 2 * channels) * area
    zero = tl.zeros((BP,), tl.float32)
    count, sums, squares, near_count, near_sums = zero, zero, zero, zero, zero
    for dy in range(-2, 3):
        for dx in tl.static_range(-2, 3):
            y, x = cell // width + dy, cell % width + dx
            live = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            live, grey = tl.load(kept + y * width + x, live, other=0) > 0, zero
            for c in range(channels):
                grey += tl.load(means + c * area + y * width + x, live, other=0)
            grey, tent = tl.where(live, grey / channels - 0.5, 0), (2 - tl.abs(dy)) * (2 - dx if dx > 0 else 2 + dx)
            count, sums, squares = count + live.to(tl.float32), sums + grey, squares + grey * grey
            near_count, near_sums = near_count + live.to(tl.float32) * tent, near_sums + grey * tent
    mean = sums / tl.maximum(count, 1)
    variance = squares / tl.maximum(count, 1) - mean * mean
    contrast = (near_sums / tl.maximum(near_count, 1) - mean) / tl.sqrt(variance + FAINT * FAINT)
    own = (tl.load(kept + cell, cell < area, other=0) > 0) & (count >= least)
    tl.store(out + image * area + cell, tl.where(own, contrast, float("nan")), cell < area)


def prepare_local_contrast(cells: Tensor, *, least: int) -> Callable[..., Tensor]:
    (pairs, planes, height, width), new = cells.shape, allocator(cells, reference.allocate_contrast(cells).shape)
    grid, channels = (2 * pairs * triton.cdiv(height * width, CELLS),), (planes - MEANS.value) // 2
    launcher = Launcher(contrast_cells, grid, channels=channels, height=height, width=width, least=least, BP=CELLS)

    def launch(cells: Tensor) -> Tensor:
        launcher(cells.contiguous(), out := new())
        return out

    return launch


@triton.jit
def entry(vector: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0), 0)


@triton.jit
def _compared(edit: tl.tensor, y: tl.tensor, x: tl.tensor, to_y: tl.tensor, to_x: tl.tensor, height: int, width: int):  # type: ignore[no-untyped-def]
    """Which cells count; the edit there, the source at the points that they show, and the edit's two slopes."""
    live = (y >= 1) & (y < height - 1) & (x >= 1) & (x < width - 1)
    live = live & (to_x >= 1) & (to_x < width - 2) & (to_y >= 1) & (to_y < height - 2)
    to_x, to_y = tl.where(live, to_x, 0), tl.where(live, to_y, 0)
    here, corner = edit + y * width + x, edit + (height + to_y.to(tl.int32)) * width + to_x.to(tl.int32)
    upper, lower = tl.load(corner, live, other=0), tl.load(corner + width, live, other=0)
    upper += (tl.load(corner + 1, live, other=0) - upper) * (to_x - tl.floor(to_x))
    lower += (tl.load(corner + width + 1, live, other=0) - lower) * (to_x - tl.floor(to_x))
    e, s = tl.load(here, live, other=0), upper + (lower - upper) * (to_y - tl.floor(to_y))
    gx = (tl.load(here + 1, live, other=0) - tl.load(here - 1, live, other=0)) / 2
    gy = (tl.load(here + width, live, other=0) - tl.load(here - width, live, other=0)) / 2
    live = live & (tl.abs(e + s + gx + gy) < float("inf"))
    return live, tl.where(live, e, 0), tl.where(live, s, 0), tl.where(live, gx, 0), tl.where(live, gy, 0)


@triton.jit
def refined_starts(
    contrast: tl.tensor,
    starts: tl.tensor,
    warps: tl.tensor,
    scores: tl.tensor,
    w: tl.tuple,
    count: int,
    steps: int,
    height: int,
    width: int,
    centre_x: float,
    centre_y: float,
    radius: float,
    BP: tl.constexpr,
) -> None:
    """Cells lie by patch and then within it. The equations' terms lie by patch, row and column."""
    fit, slot, within = tl.program_id(0).to(tl.int64), tl.arange(0, 8), tl.arange(0, PATCH * PATCH)[None, :]
    edit, columns = contrast + fit // count * 2 * height * width, tl.cdiv(width, PATCH)
    warp = tl.load(starts + fit // count * w[0] + fit % count * w[1] + slot * w[2], slot < 6, other=0)
    i, j = slot[None, :, None], slot[None, None, :]
    for step in range(steps + 1):
        terms, score, perfect = (
            tl.zeros((BP, 8, 8), tl.float32),
            tl.zeros((BP,), tl.float32),
            tl.zeros((BP,), tl.float32),
        )
        w0, w1, w2 = entry(warp, 0), entry(warp, 1), entry(warp, 2)
        w3, w4, w5 = entry(warp, 3), entry(warp, 4), entry(warp, 5)
        for first in range(0, tl.cdiv(height, PATCH) * columns, BP):
            top, left = (first + tl.arange(0, BP)) // columns * PATCH, (first + tl.arange(0, BP)) % columns * PATCH
            y, x = top[:, None] + within // PATCH, left[:, None] + within % PATCH
            across, down = x + 0.5 - centre_x, y + 0.5 - centre_y
            to_x, to_y = x + (w0 * radius + w1 * across + w2 * down), y + (w3 * radius + w4 * across + w5 * down)
            live, e, s, gx, gy = _compared(edit, y, x, to_y, to_x, height, width)
            size, ss = tl.sum(live.to(tl.float32), 1), tl.sum(s * s, 1)
            agreement = tl.maximum(2 * tl.sum(e * s, 1) / (tl.sum(e * e, 1) + ss + QUIET * size + TINY), 0)
            weight, best = agreement * agreement * agreement * agreement, 2 * ss / (2 * ss + QUIET * size + TINY)
            score, perfect = score + weight * size, perfect + best * best * best * best * size
            xx, xy = tl.sum(gx * gx, 1)[:, None, None], tl.sum(gx * gy, 1)[:, None, None]
            xr, yr = tl.sum(gx * (e - s), 1)[:, None, None], tl.sum(gy * (e - s), 1)[:, None, None]
            with_x = tl.where(j < 3, xx, tl.where(j < 6, xy, xr))
            with_y = tl.where(j < 3, xy, tl.where(j < 6, tl.sum(gy * gy, 1)[:, None, None], yr))
            u, v = (left + PATCH / 2 - centre_x)[:, None, None], (top + PATCH / 2 - centre_y)[:, None, None]
            lever = tl.where(i % 3 == 0, radius, tl.where(i % 3 == 1, u, v)) * weight[:, None, None]
            other = tl.where(j >= 6, 1, tl.where(j % 3 == 0, radius, tl.where(j % 3 == 1, u, v)))
            terms += tl.where(i < 3, with_x, with_y) * lever * other
        if step < steps:
            system = tl.where((i < 6) & (j < 7), tl.sum(terms, 0, True), 0)
            pull = PULL / 6 * tl.sum(tl.where(i == j, system, 0))
            system += tl.where((i == j) & (i < 6), pull + DAMPING * radius * radius, 0)
            system -= tl.where(j == 6, pull * warp[None, :, None], 0)
            warp += tl.sum(_solve(system), 0)
        else:
            tl.store(scores + 2 * fit, tl.sum(score, 0))
            tl.store(scores + 2 * fit + 1, tl.sum(perfect, 0))
    tl.store(warps + 6 * fit + slot, warp, slot < 6)


def prepare_refine_warps(
    contrast: Tensor, starts: Tensor, *, centre: Sequence[float], steps: int
) -> Callable[..., Refined]:
    (pairs, count, _), (height, width) = starts.shape, contrast.shape[2:]
    new_warps, new_scores = (allocator(like, like.shape) for like in reference.allocate_refined(contrast, starts))
    launcher = Launcher(
        refined_starts,
        (pairs * count,),
        w=starts.stride(),
        count=count,
        steps=steps,
        height=height,
        width=width,
        centre_x=float(centre[0]),
        centre_y=float(centre[1]),
        radius=math.sqrt(centre[0] * centre[1]),
        BP=PATCHES,
        num_warps=8,
    )

    def launch(contrast: Tensor, starts: Tensor) -> Refined:
        out = Refined(new_warps(), new_scores())
        launcher(contrast.contiguous(), starts, *out)
        return out

    return launch


@triton.jit
def _ramp(values: tl.tensor, knot: tl.tensor) -> tl.tensor:
    """From 0 at the knot before `knot` to 1 at it. It is 1 for the first knot, and 0 past the last."""
    low, slope = tl.zeros(knot.shape, tl.float32), tl.zeros(knot.shape, tl.float32)
    for k in tl.static_range(5):
        low = tl.where(knot == k + 1, KNOTS[k], low)
        slope = tl.where(knot == k + 1, 1 / (KNOTS[k + 1] - KNOTS[k]), slope)
    return tl.where(knot == 0, 1, tl.clamp((values - low) * slope, 0.0, 1.0))


@triton.jit
def tone_curves(
    cells: tl.tensor, curves: tl.tensor, shares: tl.tensor, channels: int, area: int, BC: tl.constexpr, BP: tl.constexpr
) -> None:
    """Terms lie by channel, knot and cell. A cell touches two neighbouring knots, so the matrices are tridiagonal."""
    b, c = tl.program_id(0).to(tl.int64), tl.arange(0, BC)[:, None, None]
    first, knot = cells + b * (MEANS + 2 * channels) * area, tl.arange(0, 8)[None, :, None]
    curve, j = tl.zeros((BC, 8), tl.float32), tl.arange(0, 8)[None, None, :]
    slot, there = 6 * (b * channels + c) + knot, (c < channels) & (knot < 6)
    for fit in range(TONE_ROUNDS):
        scale = 0.0
        for index in tl.static_range(TONE_ROUNDS):
            scale = tl.where(fit == index, TONE_SCALES[index], scale)
        own, shared = tl.zeros((BC, 8, BP), tl.float32), tl.zeros((BC, 8, BP), tl.float32)
        right = tl.zeros((BC, 8, BP), tl.float32)
        for start in range(0, area, BP):
            cell = start + tl.arange(0, BP)[None, None, :]
            live = (cell < area) & (c < channels)
            witness = tl.load(first + (MEANS + channels + c) * area + cell, live, other=0)
            change = tl.load(first + (MEANS + c) * area + cell, live, other=0) - witness
            usable = tl.abs(tl.sum(change, 0, True)) < float("inf")
            witness, change = tl.where(usable, witness, 0), tl.where(usable, change, 0)
            hat = _ramp(witness, knot) - _ramp(witness, knot + 1)
            error = change - tl.sum(curve[:, :, None] * hat, 1, True)
            spread = 1 + tl.sum(error * error, 0, True) / (channels * scale * scale)
            weighted = hat * (tl.load(first + KEPT * area + cell, (cell < area) & usable, other=0) / (spread * spread))
            own, right = own + weighted, right + weighted * change
            shared += weighted * (_ramp(witness, knot + 1) - _ramp(witness, knot + 2))
        mass = tl.sum(own, 2, True)
        whole = tl.sum(mass, 1, True) + TINY
        beside = tl.where((j == knot + 1) & (j < 6), tl.sum(shared, 2, True) - STIFFNESS * whole, 0)
        beside += tl.permute(beside, 0, 2, 1)
        diagonal = mass - tl.sum(beside, 2, True) + TINY  # a cell's two hats add up to 1, and the stiffness to 0
        curve = _solve(
            tl.where(knot >= 6, 0, tl.where(j == 6, tl.sum(right, 2, True), tl.where(j == knot, diagonal, beside)))
        )
        if fit == TONE_ROUNDS - 1:
            tl.store(shares + slot, mass / whole, there)
    tl.store(curves + slot, curve[:, :, None], there)


def prepare_fit_tones(cells: Tensor) -> Callable[..., Tones]:
    shape, area = reference.allocate_tones(cells).curves.shape, cells.shape[2] * cells.shape[3]
    new, block = allocator(cells, shape), triton.next_power_of_2(shape[1])
    launcher = Launcher(
        tone_curves, (shape[0],), channels=shape[1], area=area, BC=block, BP=max(2 * CELLS // block, 1), num_warps=8
    )

    def launch(cells: Tensor) -> Tones:
        out = Tones(new(), new())
        launcher(cells.contiguous(), *out)
        return out

    return launch
