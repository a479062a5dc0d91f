"""The Numba kernels for cell moments. `reference.py` describes the ops.

Each column of a band of rows gets its own moments, in a line for each plane, and those are merged into cells. Squares
are taken about a column's first pixel and then about the cell's mean, so that a variance does not cancel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba import float32, int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, fetch, load, spec, store, view
from cwtorch_kernels.cells.reference import EDIT_VARIANCE, ERROR_VARIANCE, KEPT, MEANS, WITNESS_VARIANCE, allocate
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.operands import readable
from cwtorch_kernels.simd import LANES, WIDE, absolute, fma, maximum, ramp, ramp_like, splat_like, where

FLOATS = "float32:float32:1"
FLAGS = "uint8:int32:1"


def flat(tensor: Tensor) -> tuple[int, int]:
    """The view of a contiguous tensor."""
    return tensor.data_ptr(), tensor.numel()


def whole_vectors(size: int) -> int:
    return -(-size // LANES) * LANES


@inlined
def padded(planes: Any, at: int, y: int, x: int, height: int, width: int) -> Any:
    """The vector at row y and column x of the plane that begins at `at`, with zeros outside that plane."""
    columns = ramp(int32(x))
    return where((columns >= 0) & (columns < (width if 0 <= y < height else 0)), fetch(planes, at + y * width + x), 0)


@inlined
def summed_across(lines: Any, at: int, side: int) -> Any:
    """The sums of `side` neighbours, from a buffer whose lanes lie `side` apart."""
    result = load(lines, at)
    for offset in range(1, side):
        result = result + load(lines, at + offset)
    return result


@inlined
def _columns(
    edit: Any, witness: Any, keep: Any, x: int, rows: Any, sizes: Any, ranges: Any, lines: Any, zero: Any
) -> None:
    """The moments of a vector of columns in a band. Each image is (buffer, offset, strides by channel and by row)."""
    (channels, width, pitch), inside = sizes, ramp_like(lines, int32(x)) < sizes[1]
    count = edit_squares = witness_squares = error_squares = zero
    for c in range(channels):
        count = edit_sum = witness_sum = edit_origin = witness_origin = zero
        for y in range(rows[0], rows[1] if x < width else 0):
            live = inside & (fetch(keep[0], keep[1] + y * keep[2]) != 0) if keep[3] else inside
            one = (fetch(edit[0], edit[1] + c * edit[2] + y * edit[3]) - ranges[0]) * ranges[1]
            other = (fetch(witness[0], witness[1] + c * witness[2] + y * witness[3]) - ranges[2]) * ranges[3]
            first = live & (count == 0)
            edit_origin, witness_origin = where(first, one, edit_origin), where(first, other, witness_origin)
            one, other = where(live, one - edit_origin, 0), where(live, other - witness_origin, 0)
            count, edit_sum, witness_sum = where(live, count + 1, count), edit_sum + one, witness_sum + other
            edit_squares, witness_squares = fma(one, one, edit_squares), fma(other, other, witness_squares)
            error_squares = fma(one - other, one - other, error_squares)
        each = 1 / maximum(count, 1)
        one, other = edit_sum * each, witness_sum * each
        edit_squares, witness_squares = edit_squares - one * edit_sum, witness_squares - other * witness_sum
        error_squares = error_squares - (one - other) * (edit_sum - witness_sum)
        store(lines, (MEANS + c) * pitch + x, edit_origin + one, WIDE)
        store(lines, (MEANS + channels + c) * pitch + x, witness_origin + other, WIDE)
    store(lines, KEPT * pitch + x, count, WIDE)
    store(lines, EDIT_VARIANCE * pitch + x, edit_squares, WIDE)
    store(lines, WITNESS_VARIANCE * pitch + x, witness_squares, WIDE)
    store(lines, ERROR_VARIANCE * pitch + x, error_squares, WIDE)


@specialised
def _kernel(edit_spec: str, witness_spec: str, side: int) -> Callable[..., None]:
    floats, flags, spread_spec = f"{FLOATS}:{WIDE}", f"{FLAGS}:{WIDE}", spec(torch.float32, step=side, lanes=WIDE)

    def cell_bands(
        start: int, stop: int, scratch: View, sizes: View, ranges: tuple[float, ...], e: View, w: View, k: View, o: View
    ) -> None:
        channels, height, width, rows, columns, pitch = sizes
        lines, spread, out = buffer((scratch[0], 0), floats), buffer((scratch[0], 0), spread_spec), buffer(o, floats)
        zero, area = splat_like(out, float32(0)), rows * columns
        for band in range(start, stop):
            b, row = band // rows, band % rows
            for x in range(0, pitch, WIDE):
                edit = buffer(e, edit_spec), b * e[2] + x * e[5], e[3], e[4]
                witness = buffer(w, witness_spec), b * w[2] + x * w[5], w[3], w[4]
                keep, span = (buffer(k, flags), b * k[2] + x, k[3], k[0]), (row * side, min(row * side + side, height))
                _columns(edit, witness, keep, x, span, (channels, width, pitch), ranges, lines, zero)
            for column in range(0, columns, WIDE):
                x, left, at = (
                    column * side,
                    columns - column,
                    (b * (MEANS + 2 * channels) * rows + row) * columns + column,
                )
                count = summed_across(spread, KEPT * pitch + x, side)
                each = 1 / maximum(count, 1)
                edit_squares = summed_across(spread, EDIT_VARIANCE * pitch + x, side)
                witness_squares = summed_across(spread, WITNESS_VARIANCE * pitch + x, side)
                error_squares = summed_across(spread, ERROR_VARIANCE * pitch + x, side)
                for c in range(channels):
                    edit_at, witness_at = (MEANS + c) * pitch + x, (MEANS + channels + c) * pitch + x
                    edit_mean = witness_mean = zero
                    for dx in range(side):
                        share = load(spread, KEPT * pitch + x + dx) * each
                        edit_mean = fma(load(spread, edit_at + dx), share, edit_mean)
                        witness_mean = fma(load(spread, witness_at + dx), share, witness_mean)
                    for dx in range(side):
                        size = load(spread, KEPT * pitch + x + dx)
                        one, other = (
                            load(spread, edit_at + dx) - edit_mean,
                            load(spread, witness_at + dx) - witness_mean,
                        )
                        edit_squares = fma(size * one, one, edit_squares)
                        witness_squares = fma(size * other, other, witness_squares)
                        error_squares = fma(size * (one - other), one - other, error_squares)
                    store(out, at + (MEANS + c) * area, edit_mean, left)
                    store(out, at + (MEANS + channels + c) * area, witness_mean, left)
                each = each * (1 / channels)
                store(out, at + KEPT * area, count / side**2, left)
                store(out, at + EDIT_VARIANCE * area, maximum(0, edit_squares * each), left)
                store(out, at + WITNESS_VARIANCE * area, maximum(0, witness_squares * each), left)
                store(out, at + ERROR_VARIANCE * area, maximum(0, error_squares * each), left)

    return cell_bands


def cell_moments(edited: Tensor, witness: Tensor, keep: Tensor | None, *, side: int, ranges: Sequence[float]) -> Tensor:
    out, edited, witness = allocate(edited, witness, keep, side=side), readable(edited, 4), readable(witness, 4)
    keep = None if keep is None else readable(keep, 1)
    (pairs, channels, height, width), (planes, rows, columns) = edited.shape, out.shape[1:]
    pitch = -(-columns // WIDE) * WIDE * side
    run_with_scratch(
        _kernel(*(spec(each.dtype, torch.float32, each.stride(3), WIDE) for each in (edited, witness)), side),
        pairs * rows,
        2 * edited.numel(),
        (planes * pitch // 2 + side,),
        (channels, height, width, rows, columns, pitch),
        (float(ranges[0]), 1 / ranges[1], float(ranges[2]), 1 / ranges[3]),
        *(view(edited), view(witness), view(keep, 3), flat(out)),
    )
    return out


@specialised
def _gradient_kernel(image_spec: str, other_spec: str) -> Callable[..., None]:
    """A cell's three coefficients are first spread over lines that are as long as a row of pixels."""

    def gradient_bands(
        start: int, stop: int, scratch: View, sizes: View, ranges: tuple[float, ...], i: View, o: View, k: View,
        views: tuple[View, ...],
    ) -> None:  # fmt: skip
        channels, height, width, rows, columns, side, first, pitch = sizes
        image, other, keep = buffer(i, image_spec), buffer(o, other_spec), buffer(k, FLAGS)
        slopes, cells, out = buffer(views[0], FLOATS), buffer(views[1], FLOATS), buffer(views[2], FLOATS)
        lines, area = buffer((scratch[0], 0), FLOATS), rows * columns
        for band in range(start, stop):
            b, c, row = band // channels // rows, band % channels, band // channels % rows
            own, others = (MEANS + first * channels + c) * area, (MEANS + (1 - first) * channels + c) * area
            for column in range(columns):
                at = b * (MEANS + 2 * channels) * area + row * columns + column
                each = ranges[1] / max(cells[at + KEPT * area] * side**2, 1)
                on_own = 2 / channels * each * slopes[at + (EDIT_VARIANCE + first) * area]
                on_gap = 2 / channels * each * slopes[at + ERROR_VARIANCE * area]
                mean = cells[at + own]
                constant = each * slopes[at + own] - on_own * mean - on_gap * (mean - cells[at + others])
                for x in range(column * side, column * side + side):
                    lines[x], lines[pitch + x], lines[2 * pitch + x] = constant, on_own, on_gap
            for y in range(row * side, min(row * side + side, height)):
                for x in range(0, width, LANES):
                    one = (fetch(image, b * i[2] + c * i[3] + y * i[4] + x * i[5]) - ranges[0]) * ranges[1]
                    gap = one - (fetch(other, b * o[2] + c * o[3] + y * o[4] + x * o[5]) - ranges[2]) * ranges[3]
                    gradient = fma(load(lines, pitch + x), one, fma(load(lines, 2 * pitch + x), gap, load(lines, x)))
                    live = absolute(gradient) < math.inf
                    if k[0]:
                        live = live & (fetch(keep, b * k[2] + y * k[3] + x) != 0)
                    store(out, ((b * channels + c) * height + y) * width + x, where(live, gradient, 0), width - x)

    return gradient_bands


def cell_gradient(
    slopes: Tensor,
    cells: Tensor,
    image: Tensor,
    other: Tensor,
    keep: Tensor | None,
    *,
    side: int,
    ranges: Sequence[float],
    of_witness: bool,
) -> Tensor:
    slopes, cells, out = slopes.contiguous(), cells.contiguous(), empty(image.shape, torch.float32)
    image, other, keep = readable(image, 4), readable(other, 4), None if keep is None else readable(keep, 1)
    (pairs, channels, height, width), (rows, columns) = image.shape, cells.shape[2:]
    pitch = whole_vectors(columns * side)
    run_with_scratch(
        _gradient_kernel(*(spec(each.dtype, torch.float32, each.stride(3)) for each in (image, other))),
        pairs * rows * channels,
        2 * image.numel(),
        (2 * pitch,),
        (channels, height, width, rows, columns, side, int(of_witness), pitch),
        (float(ranges[0]), 1 / ranges[1], float(ranges[2]), 1 / ranges[3]),
        *(view(image), view(other), view(keep, 3), (flat(slopes), flat(cells), flat(out))),
    )
    return out
