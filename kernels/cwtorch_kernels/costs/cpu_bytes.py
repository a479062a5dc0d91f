"""The Numba kernel for the RMSE of 8-bit images on a grid, under a few whole-pixel shifts or none.

Decoded files come in this form. Their squared errors are summed exactly, as integers, 32 to an instruction. That is
quicker than pruning, whose kernels round differently, so what this one serves is never pruned.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import int16, types
from numba.extending import intrinsic
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, fetch, length, load, prefetch, spec
from cwtorch_kernels.costs.bytewise import COLUMNS
from cwtorch_kernels.jit import Kernel, Launch, inlined, specialised
from cwtorch_kernels.operands import Addresses, Steps, addresses, steps
from cwtorch_kernels.simd import Vector, ramp_like, shuffled, splat_like, total, where

ROWS = 16
"""With COLUMNS, of a tile, which all witnesses visit while it is in the cache. Its sum fits in 32 bits."""
_BYTES, _INTEGERS, _REALS = spec(torch.uint8, torch.int16, lanes=COLUMNS), spec(torch.int64), spec(torch.float32)


@intrinsic
def _squares(context: Any, gaps: Any) -> Any:
    """The sums of the squares of neighbouring 16-bit lanes, in 32 bits. LLVM makes one instruction of this."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = builder.sext(values[0], ir.VectorType(ir.IntType(32), gaps.lanes))
        squares = builder.mul(wide, wide)
        return builder.add(*(shuffled(builder, squares, squares, list(range(k, gaps.lanes, 2))) for k in (0, 1)))

    return Vector(types.int32, gaps.lanes // 2)(gaps), generate


@inlined
def _clamped(value: int, least: int, most: int) -> int:
    return least if value < least else most if value > most else value


@inlined
def _tile_sum(tile: Any, top: int, bottom: int, counted: Any, shown: Any, form: Any, careful: bool) -> Any:
    """Over the `counted` lanes of these rows. The witness is black in the lanes that are not `shown`.

    Each tensor of `tile` is (buffer, offset, row stride, channel stride). Unless `careful`, all reads are inside them.
    """
    (edit, witness, keep), (channels, masked, fills) = tile, form
    sums = _squares(splat_like(edit[0], int16(0)))
    for y in range(top, bottom):
        audited = counted & (fetch(keep[0], keep[1] + y * keep[2]) != 0) if masked else counted
        for c in range(channels):
            at, other = edit[1] + y * edit[2] + c * edit[3], witness[1] + y * witness[2] + c * witness[3]
            ours = fetch(edit[0], at) if careful else load(edit[0], at)
            theirs = fetch(witness[0], other) if careful else load(witness[0], other)
            sums = sums + _squares(where(audited, ours - (where(shown, theirs, 0) if fills else theirs), 0))
    return total(sums)


@inlined
def _is_inside(tensor: Any, top: int, bottom: int, channels: int) -> Any:
    memory, at, row, channel = tensor
    return at + top * row >= 0 and at + (bottom - 1) * row + (channels - 1) * channel + COLUMNS <= length(memory)


@specialised
def _kernel(channels: int, masked: int, fills: int) -> Kernel:
    def byte_costs(
        start: int, stop: int, scratch: View, sizes: View, e: Steps, w: Steps, k: Steps, s: Steps, at: Addresses
    ) -> None:
        """Each item is one row of cells of one pair."""
        count, height, width, bands, columns = sizes
        edits, images = buffer((at[0], e[0]), _BYTES), buffer((at[1], w[0]), _BYTES)
        keep, shifts = buffer((at[2], k[0]), _BYTES), buffer((at[3], 0), _INTEGERS)
        support, scales, out = buffer((at[4], 0), _REALS), buffer((at[5], 0), _REALS), buffer((at[6], 0), _REALS)
        sums, lanes, form = buffer((scratch[0], 0), _INTEGERS), ramp_like(edits, int16(0)), (channels, masked, fills)
        for item in range(start, stop):
            b, band = item // bands, item % bands
            for slot in range(count * columns):
                sums[slot] = 0
            end = (band + 1) * height // bands
            for top in range(band * height // bands, end, ROWS):
                bottom = _clamped(top + ROWS, top, end)
                for column in range(columns):
                    right = (column + 1) * width // columns
                    for x in range(column * width // columns, right, COLUMNS):
                        edit, in_cell = (edits, b * e[1] + x, e[3], e[2]), lanes < _clamped(right - x, 0, COLUMNS)
                        for y in range(bottom, bottom + ROWS):
                            for c in range(channels):
                                prefetch(edits, edit[1] + y * e[3] + c * e[2])
                                prefetch(images, b * w[1] + x + y * w[3] + c * w[2])
                        for q in range(count):
                            down, across = shifts[2 * q], shifts[2 * q + 1]
                            witness = images, b * w[1] + down * w[3] + x + across, w[3], w[2]
                            tile = edit, witness, (keep, b * k[1] + x, k[2], 0)
                            first, last = _clamped(-down, top, bottom), _clamped(height - down, top, bottom)
                            shown = lanes >= _clamped(-x - across, 0, COLUMNS)
                            shown = shown & (lanes < _clamped(width - x - across, 0, COLUMNS))
                            counted = in_cell if fills else in_cell & shown
                            if _is_inside(edit, first, last, channels) and _is_inside(witness, first, last, channels):
                                found = _tile_sum(tile, first, last, counted, shown, form, False)
                            else:
                                found = _tile_sum(tile, first, last, counted, shown, form, True)
                            if fills and last - first < bottom - top:  # rows that come from outside the picture
                                found += _tile_sum(tile, top, first, counted, lanes < 0, form, True)
                                found += _tile_sum(tile, last, bottom, counted, lanes < 0, form, True)
                            sums[q * columns + column] += found
            for q in range(count):
                for column in range(columns):
                    role = band * columns + column
                    divisor = support[b * s[1] + q * s[2] + role * s[3]]
                    cost = math.sqrt(sums[q * columns + column] / (channels * (divisor if divisor > 0 else 1))) / 255
                    out[(b * count + q) * bands * columns + role] = cost / scales[q] if at[5] else cost

    return byte_costs


def prepare(
    edited: Tensor,
    images: Tensor,
    *,
    keep: Tensor | None,
    support: Tensor,
    fills: bool,
    grid: Sequence[int],
    shifts: Sequence[int],
) -> Callable[..., Tensor]:
    """A launch of `role_costs`. With `fills`, what a shift brings in is black; otherwise it is not audited."""
    (pairs, channels, height, width), (bands, columns), count = edited.shape, grid, len(shifts) // 2
    kernel = _kernel(channels, int(keep is not None), int(fills))
    run = Launch(kernel, pairs * bands, edited.numel() * count // 4, (count * columns,))
    sizes, moves = (count, height, width, bands, columns), torch.tensor(shifts, dtype=torch.int64, device="cpu")
    layouts = steps(edited), steps(images if images.dim() == 4 else images[:, 0]), steps(keep, 3), steps(support)

    def launch(edited: Tensor, images: Tensor, *others: Tensor | None) -> Tensor:
        *_, keep, support, scales = others
        costs = empty((pairs, count, bands * columns), torch.float32)
        run(sizes, *layouts, addresses((edited, images, keep, moves, support, scales, costs)))
        return costs

    return launch
