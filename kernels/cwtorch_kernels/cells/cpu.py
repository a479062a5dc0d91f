"""The Numba kernel for cell moments. `reference.py` describes the op.

A band of rows is summed down into a line for each plane, and the lines are summed across. Sums are float64, so that a
variance does not cancel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, spec, store, view
from cwtorch_kernels.cells.reference import EDIT_VARIANCE, ERROR_VARIANCE, KEPT, MEANS, WITNESS_VARIANCE, allocate
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.operands import readable
from cwtorch_kernels.simd import LANES, fma, maximum, ramp, splat, where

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


@specialised
def _kernel(edit_spec: str, witness_spec: str, channels: int, side: int) -> Callable[..., None]:
    planes, spread_spec = MEANS + 2 * channels, f"float64:float64:{side}"

    def cell_bands(
        start: int, stop: int, scratch: View, sizes: View, levels: tuple[float, ...], e: View, w: View, k: View, o: View
    ) -> None:
        height, width, rows, columns, pitch = sizes
        edit, witness, keep = buffer(e, edit_spec), buffer(w, witness_spec), buffer(k, FLAGS)
        lines, spread = buffer((scratch[0], 0), "float64:float64:1"), buffer((scratch[0], 0), spread_spec)
        out, zero = buffer(o, "float32:float64:1"), splat(0.0)
        for band in range(start, stop):
            b, row = band // rows, band % rows
            for x in range(0, pitch, LANES):
                count = edit_squares = witness_squares = error_squares = zero
                for plane in range(MEANS, planes):
                    store(lines, plane * pitch + x, zero, LANES)
                for y in range(row * side, min(row * side + side, height if x < width else 0)):
                    live = ramp(int32(x)) < width
                    if k[0]:
                        live = live & (fetch(keep, b * k[2] + y * k[3] + x) != 0)
                    for c in range(channels):
                        one = fetch(edit, b * e[2] + c * e[3] + y * e[4] + x * e[5])
                        other = fetch(witness, b * w[2] + c * w[3] + y * w[4] + x * w[5])
                        one = where(live, (one - levels[0]) * levels[1], 0)
                        other = where(live, (other - levels[2]) * levels[3], 0)
                        edit_squares, witness_squares = fma(one, one, edit_squares), fma(other, other, witness_squares)
                        error_squares = fma(one - other, one - other, error_squares)
                        at, other_at = (MEANS + c) * pitch + x, (MEANS + channels + c) * pitch + x
                        store(lines, at, load(lines, at) + one, LANES)
                        store(lines, other_at, load(lines, other_at) + other, LANES)
                    count = where(live, count + 1, count)
                store(lines, KEPT * pitch + x, count, LANES)
                store(lines, EDIT_VARIANCE * pitch + x, edit_squares, LANES)
                store(lines, WITNESS_VARIANCE * pitch + x, witness_squares, LANES)
                store(lines, ERROR_VARIANCE * pitch + x, error_squares, LANES)
            for column in range(0, columns, LANES):
                x, left, area = column * side, columns - column, rows * columns
                at, count = b * planes * area + row * columns + column, summed_across(spread, KEPT * pitch + x, side)
                each, edit_square, witness_square, error = 1 / maximum(count, 1), zero, zero, zero
                for c in range(channels):
                    one = summed_across(spread, (MEANS + c) * pitch + x, side) * each
                    other = summed_across(spread, (MEANS + channels + c) * pitch + x, side) * each
                    store(out, at + (MEANS + c) * area, one, left)
                    store(out, at + (MEANS + channels + c) * area, other, left)
                    edit_square, witness_square = fma(one, one, edit_square), fma(other, other, witness_square)
                    error = fma(one - other, one - other, error)
                store(out, at + KEPT * area, count * (1 / side**2), left)
                for plane, square in (
                    (EDIT_VARIANCE, edit_square),
                    (WITNESS_VARIANCE, witness_square),
                    (ERROR_VARIANCE, error),
                ):
                    variance = summed_across(spread, plane * pitch + x, side) * each - square
                    store(out, at + plane * area, maximum(0, variance * (1 / channels)), left)

    return cell_bands


def cell_moments(edited: Tensor, witness: Tensor, keep: Tensor | None, *, side: int, levels: Sequence[float]) -> Tensor:
    out, edited, witness = allocate(edited, witness, keep, side=side), readable(edited, 4), readable(witness, 4)
    keep = None if keep is None else readable(keep, 1)
    (pairs, channels, height, width), (planes, rows, columns) = edited.shape, out.shape[1:]
    pitch = whole_vectors(columns) * side
    run_with_scratch(
        _kernel(*(spec(each.dtype, torch.float64, each.stride(3)) for each in (edited, witness)), channels, side),
        pairs * rows,
        4 * edited.numel(),
        (planes * pitch + side,),
        (height, width, rows, columns, pitch),
        (float(levels[0]), 1 / levels[1], float(levels[2]), 1 / levels[3]),
        *(view(edited), view(witness), view(keep, 3), flat(out)),
    )
    return out
