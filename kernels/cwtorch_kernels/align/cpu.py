"""The Numba kernels of an alignment. `reference.py` describes the ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from numba import float32, int32
from torch import Tensor

from cwtorch_kernels.align import reference
from cwtorch_kernels.align.reference import (
    DAMPING,
    FAINT,
    PATCH,
    PULL,
    QUIET,
    STIFFNESS,
    TINY,
    TONE_SCALES,
    Refined,
    Tones,
)
from cwtorch_kernels.buffers import View, buffer, fetch, load, neighbours, store
from cwtorch_kernels.cells.cpu import FLOATS, flat, padded, summed_across, whole_vectors
from cwtorch_kernels.cells.reference import KEPT, MEANS
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.resample.cpu import toned
from cwtorch_kernels.resample.reference import KNOTS
from cwtorch_kernels.simd import LANES, absolute, floor, fma, maximum, minimum, ramp, splat, sqrt, to_int, total, where

_DOUBLES, _BY_PATCH = "float64:float64:1", f"float32:float32:{PATCH}"
_ROW, _SYSTEM = 7, 42
"""Six equations are stored row by row, each with its right side at the end."""


@inlined
def _solve(system: Any) -> None:
    """Leave the solution in the right sides."""
    for k in range(6):
        inverse = 1 / system[_ROW * k + k]
        for j in range(k, _ROW):
            system[_ROW * k + j] *= inverse
        for i in range(6):
            factor = system[_ROW * i + k] if i != k else 0.0
            for j in range(k, _ROW):
                system[_ROW * i + j] -= factor * system[_ROW * k + j]


@specialised
def _contrast_kernel() -> Callable[..., None]:
    def contrast_rows(start: int, stop: int, scratch: View, sizes: View, c: View, o: View) -> None:
        (channels, height, width, pitch, least), zero = sizes, splat(float32(0))
        cells, out, lines = buffer(c, FLOATS), buffer(o, FLOATS), buffer((scratch[0], 0), FLOATS)
        area = height * width
        for row in range(start, stop):
            image, y = row // height, row % height
            first = image // 2 * (MEANS + 2 * channels) * area
            kept, means = first + KEPT * area, first + (MEANS + image % 2 * channels) * area
            for x in range(-2, width + 2, LANES):
                count = sums = squares = near_count = near_sums = zero
                for dy in range(-2, 3):
                    live, grey = padded(cells, kept, y + dy, x, height, width) > 0, zero
                    for channel in range(channels):
                        grey = grey + fetch(cells, means + channel * area + (y + dy) * width + x)
                    one, grey = where(live, 1, zero), where(live, fma(grey, 1 / channels, -0.5), 0)
                    count, sums, squares = count + one, sums + grey, fma(grey, grey, squares)
                    near_count, near_sums = fma(one, 2 - abs(dy), near_count), fma(grey, 2 - abs(dy), near_sums)
                for line, value in enumerate((count, sums, squares, near_count, near_sums)):
                    store(lines, line * pitch + x + 2, value, LANES)
            for x in range(0, width, LANES):
                count, sums = summed_across(lines, x, 5), summed_across(lines, pitch + x, 5)
                near_count = summed_across(lines, 3 * pitch + x + 1, 3) + load(lines, 3 * pitch + x + 2)
                near_sums = summed_across(lines, 4 * pitch + x + 1, 3) + load(lines, 4 * pitch + x + 2)
                mean = sums / count
                variance = summed_across(lines, 2 * pitch + x, 5) / count - mean * mean
                contrast = (near_sums / near_count - mean) / sqrt(variance + FAINT**2)
                contrast = where((fetch(cells, kept + y * width + x) > 0) & (count >= least), contrast, math.nan)
                store(out, row * width + x, contrast, width - x)

    return contrast_rows


def local_contrast(cells: Tensor, *, least: int) -> Tensor:
    out, cells = reference.allocate_contrast(cells), cells.contiguous()
    (pairs, planes, height, width), pitch = cells.shape, whole_vectors(cells.shape[3]) + LANES
    sizes = (planes - MEANS) // 2, height, width, pitch, least
    run_with_scratch(
        _contrast_kernel(), 2 * pairs * height, 16 * out.numel(), (3 * pitch,), sizes, flat(cells), flat(out)
    )
    return out


@inlined
def _patch_row(contrast: Any, at: int, top: int, sizes: Any, moves: Any, lines: Any) -> None:
    """Sum nine products down a row of patches. `moves` gives the move at pixel (0, 0), by column and by row."""
    (height, width, pitch), zero = sizes, splat(float32(0))
    for x in range(0, pitch, LANES):
        count = ee = ss = es = xx = xy = yy = xr = yr = zero
        columns = ramp(float32(x))
        inner = (columns >= 1) & (columns < width - 1)
        for y in range(max(top, 1), min(top + PATCH, height - 1 if x < width else 0)):
            to_x = fma(columns, 1 + moves[1], moves[0] + moves[2] * y)
            to_y = fma(columns, moves[4], moves[3] + (1 + moves[5]) * y)
            live = inner & (to_x >= 1) & (to_x < width - 2) & (to_y >= 1) & (to_y < height - 2)
            to_x, to_y = where(live, to_x, 0), where(live, to_y, 0)
            left, upper = floor(to_x), floor(to_y)
            corner = to_int(upper) * int32(width) + to_int(left)
            a, b = neighbours(contrast, at + height * width, corner)
            c, d = neighbours(contrast, at + height * width + width, corner)
            a, c = fma(b - a, to_x - left, a), fma(d - c, to_x - left, c)
            s, here = fma(c - a, to_y - upper, a), at + y * width + x
            e, gx = fetch(contrast, here), (fetch(contrast, here + 1) - fetch(contrast, here - 1)) * 0.5
            gy = (fetch(contrast, here + width) - fetch(contrast, here - width)) * 0.5
            live = live & (absolute(e + s + gx + gy) < math.inf)
            e, s, gx, gy = where(live, e, 0), where(live, s, 0), where(live, gx, 0), where(live, gy, 0)
            count, ee, ss, es = where(live, count + 1, count), fma(e, e, ee), fma(s, s, ss), fma(e, s, es)
            xx, xy, yy = fma(gx, gx, xx), fma(gx, gy, xy), fma(gy, gy, yy)
            xr, yr = fma(gx, e - s, xr), fma(gy, e - s, yr)
        for line, value in enumerate((count, ee, ss, es, xx, xy, yy, xr, yr)):
            store(lines, line * pitch + x, value, LANES)


@inlined
def _add_patches(system: Any, patches: Any, at: int, pitch: int, weight: Any, across: Any, lever: Any) -> None:
    """Add a vector of patches to the normal equations. Their levers are `lever`, with `across` for its 1."""
    for line, (i, j) in enumerate(((0, 0), (0, 3), (3, 3), (0, 6), (3, 6))):
        product = weight * summed_across(patches, (4 + line) * pitch + at, PATCH)
        moments = total(product), total(product * across), total(product * across * across)
        for m in range(3):
            if j == 6:
                system[_ROW * (i + m) + 6] += lever[m] * moments[m % 2]
            for n in range(3 if j < 6 else 0):
                system[_ROW * (i + m) + j + n] += lever[m] * lever[n] * moments[m % 2 + n % 2]


@specialised
def _refine_kernel() -> Callable[..., None]:
    def refined_starts(
        start: int, stop: int, scratch: View, sizes: View, centre: tuple[float, ...], views: tuple[View, ...]
    ) -> None:
        (starts, steps, height, width, pitch), radius = sizes, math.sqrt(centre[0] * centre[1])
        contrast, warps, scores = buffer(views[0], FLOATS), buffer(views[1], FLOATS), buffer(views[2], FLOATS)
        lines, patches = buffer((scratch[0], 0), FLOATS), buffer((scratch[0], 0), _BY_PATCH)
        system, first_x, first_y = buffer((scratch[1], 0), _DOUBLES), 0.5 - centre[0], 0.5 - centre[1]
        for fit in range(start, stop if min(height, width) > 3 else start):
            w = 6 * fit
            for step in range(steps + 1):
                move_x = warps[w] * radius + warps[w + 1] * first_x + warps[w + 2] * first_y
                move_y = warps[w + 3] * radius + warps[w + 4] * first_x + warps[w + 5] * first_y
                moves = move_x, warps[w + 1], warps[w + 2], move_y, warps[w + 4], warps[w + 5]
                score = perfect = splat(float32(0))
                for at in range(_SYSTEM):
                    system[at] = 0.0
                for top in range(0, height, PATCH):
                    _patch_row(contrast, fit // starts * 2 * height * width, top, (height, width, pitch), moves, lines)
                    for x in range(0, pitch, PATCH * LANES):
                        count, ee = summed_across(patches, x, PATCH), summed_across(patches, pitch + x, PATCH)
                        ss, es = (
                            summed_across(patches, 2 * pitch + x, PATCH),
                            summed_across(patches, 3 * pitch + x, PATCH),
                        )
                        quiet = fma(count, QUIET, TINY)
                        agreement, best = maximum(2 * es / (ee + ss + quiet), 0), 2 * ss / (2 * ss + quiet)
                        weight = (agreement * agreement) * (agreement * agreement)
                        score, perfect = fma(weight, count, score), fma((best * best) * (best * best), count, perfect)
                        if step < steps:
                            across = fma(ramp(float32(0)), PATCH, x + PATCH / 2 - centre[0])
                            _add_patches(
                                system, patches, x, pitch, weight, across, (radius, 1.0, top + PATCH / 2 - centre[1])
                            )
                if step == steps:
                    scores[2 * fit], scores[2 * fit + 1] = total(score), total(perfect)
                    break
                pull = 0.0
                for i in range(6):
                    pull += PULL / 6 * system[_ROW * i + i]
                    for j in range(3 if i >= 3 else 0):
                        system[_ROW * i + j] = system[_ROW * j + i]
                for i in range(6):
                    system[_ROW * i + i] += pull + DAMPING * radius**2
                    system[_ROW * i + 6] -= pull * warps[w + i]
                _solve(system)
                for i in range(6):
                    warps[w + i] += system[_ROW * i + 6]

    return refined_starts


def refine_warps(contrast: Tensor, starts: Tensor, *, centre: Sequence[float], steps: int) -> Refined:
    out, contrast = reference.allocate_refined(contrast, starts), contrast.contiguous()
    out.warps.copy_(starts)
    out.scores.zero_()
    (pairs, count, _), (height, width) = starts.shape, contrast.shape[2:]
    pitch = PATCH * whole_vectors(-(-width // PATCH))
    run_with_scratch(
        _refine_kernel(),
        pairs * count,
        8 * count * (steps + 1) * contrast.numel(),
        (5 * pitch, _SYSTEM),
        (count, steps, height, width, pitch),
        tuple(map(float, centre)),
        (flat(contrast), *map(flat, out)),
    )
    return out


@specialised
def _tone_kernel() -> Callable[..., None]:
    def tone_curves(start: int, stop: int, scratch: View, channels: int, area: int, views: tuple[View, ...]) -> None:
        cells, curves, shares = buffer(views[0], FLOATS), buffer(views[1], FLOATS), buffer(views[2], FLOATS)
        weights, system, zero = buffer((scratch[0], 0), FLOATS), buffer((scratch[1], 0), _DOUBLES), splat(float32(0))
        for b in range(start, stop):
            first = b * (MEANS + 2 * channels) * area
            edit, witness = first + MEANS * area, first + (MEANS + channels) * area
            for at in range(6 * channels):
                curves[6 * b * channels + at] = 0.0
            for scale in TONE_SCALES:
                mass = zero
                for at in range(0, area, LANES):
                    squares = zero
                    for c in range(channels):
                        predicted = toned(fetch(cells, witness + c * area + at), curves, 6 * (b * channels + c))
                        error = fetch(cells, edit + c * area + at) - predicted
                        squares = fma(error, error, squares)
                    spread = fma(squares, 1 / (channels * scale * scale), 1)
                    weight = padded(cells, first + KEPT * area, 0, at, 1, area) / (spread * spread)
                    weight = where(weight > 0, weight, 0)
                    store(weights, at, weight, LANES)
                    mass = mass + weight
                total_mass = total(mass) + TINY
                for c in range(channels):
                    for at in range(_SYSTEM):
                        system[at] = 0.0
                    for k in range(5):
                        low, high = KNOTS[k] if k else -math.inf, KNOTS[k + 1] if k < 4 else math.inf
                        inverse, lower, both, upper, on_lower, on_upper = (
                            1 / (KNOTS[k + 1] - KNOTS[k]),
                            zero,
                            zero,
                            zero,
                            zero,
                            zero,
                        )
                        for at in range(0, area, LANES):
                            value, weight = fetch(cells, witness + c * area + at), load(weights, at)
                            live = (value >= low) & (value < high) & (weight > 0)
                            change = where(live, fetch(cells, edit + c * area + at) - value, 0)
                            along = minimum(maximum((value - KNOTS[k]) * inverse, 0), 1)
                            before, after = where(live, weight * (1 - along), 0), where(live, weight * along, 0)
                            lower, both, upper = (
                                fma(before, 1 - along, lower),
                                fma(before, along, both),
                                fma(after, along, upper),
                            )
                            on_lower, on_upper = fma(before, change, on_lower), fma(after, change, on_upper)
                        at, stiff = (_ROW + 1) * k, STIFFNESS * total_mass
                        system[at] += total(lower) + stiff
                        system[at + 1] = system[at + _ROW] = total(both) - stiff
                        system[at + _ROW + 1] = total(upper) + stiff
                        system[_ROW * k + 6] += total(on_lower)
                        system[_ROW * (k + 1) + 6] = total(on_upper)
                    for k in range(6):
                        share = 0.0  # the two hats of a cell add up to 1, and the stiffness cancels
                        for j in range(6):
                            share += system[_ROW * k + j]
                        shares[6 * (b * channels + c) + k] = share / total_mass
                        system[_ROW * k + k] += TINY
                    _solve(system)
                    for k in range(6):
                        curves[6 * (b * channels + c) + k] = system[_ROW * k + 6]

    return tone_curves


def fit_tones(cells: Tensor) -> Tones:
    out, cells = reference.allocate_tones(cells), cells.contiguous()
    (pairs, channels, _), area = out.curves.shape, cells.shape[2] * cells.shape[3]
    scratch, views = (whole_vectors(area) // 2, _SYSTEM), (flat(cells), *map(flat, out))
    run_with_scratch(_tone_kernel(), pairs, 16 * cells.numel(), scratch, channels, area, views)
    return out
