"""The Numba kernels for the adaptive measures. `reference.py` describes the ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
from numba import float32, int32
from torch import Tensor

from cwtorch_kernels.adaptive import reference as op
from cwtorch_kernels.buffers import View, buffer, fetch, load, spec, store, view
from cwtorch_kernels.cells.cpu import FLAGS, FLOATS, flat, padded, summed_across, whole_vectors
from cwtorch_kernels.cells.reference import EDIT_VARIANCE, ERROR_VARIANCE, KEPT, MEANS, WITNESS_VARIANCE
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.operands import readable
from cwtorch_kernels.simd import LANES, fma, ramp, splat, total, where

_SHARE, _TEXTURE, _EDIT_TEXTURE, _NOISE, _GRAM, _CHANGE = op.SUMS
_best_shift = inlined(op.best_shift)


@inlined
def _difference(cells: Any, at: int, reach: int, channels: int, area: int, live: Any) -> Any:
    """The slope of the grey of the image whose first channel has this cell at `at`."""
    result = splat(float32(0))
    for c in range(channels):
        result = result + (fetch(cells, at + c * area + reach) - fetch(cells, at + c * area - reach))
    return where(live, result * (0.5 / channels), 0)


@inlined
def _add_cells(cells: Any, first: int, y: int, x: int, sizes: Any, lines: Any, pitch: int) -> None:
    """Add a vector of cells to the lines of sums."""
    channels, height, width = sizes
    area, here = height * width, first + y * width + x
    kept, edit, witness = first + KEPT * area, here + MEANS * area, here + (MEANS + channels) * area
    share, r = padded(cells, kept, y, x, height, width) * 0.25, splat(float32(0))
    across = (padded(cells, kept, y, x - 1, height, width) > 0) & (padded(cells, kept, y, x + 1, height, width) > 0)
    down = (padded(cells, kept, y - 1, x, height, width) > 0) & (padded(cells, kept, y + 1, x, height, width) > 0)
    gx, ex = _difference(cells, witness, 1, channels, area, across), _difference(cells, edit, 1, channels, area, across)
    gy = _difference(cells, witness, width, channels, area, down)
    ey = _difference(cells, edit, width, channels, area, down)
    for c in range(channels):
        change, at = fetch(cells, edit + c * area) - fetch(cells, witness + c * area), (_CHANGE + c) * pitch + x
        store(lines, at, load(lines, at) + where(share > 0, change * share, 0), LANES)
        r = fma(change, 1 / channels, r)
    texture = fma(gx * gx + gy * gy, op.SLOPE_SHARE, fetch(cells, here + WITNESS_VARIANCE * area))
    edit_texture = fma(ex * ex + ey * ey, op.SLOPE_SHARE, fetch(cells, here + EDIT_VARIANCE * area))
    noise = fma(
        (ex - gx) * (ex - gx) + (ey - gy) * (ey - gy), op.SLOPE_SHARE, fetch(cells, here + ERROR_VARIANCE * area)
    )
    values = splat(float32(1)), texture, edit_texture, noise, gx * gx, gx * gy, gy * gy, gx * r, gy * r
    for line, value in enumerate(values):
        store(lines, line * pitch + x, load(lines, line * pitch + x) + where(share > 0, value * share, 0), LANES)


@inlined
def _window(sums: Any, at: int, pitch: int) -> Any:
    result = splat(float32(0))
    for dy in range(-1, 2):
        middle = at + dy * pitch
        result = fma(summed_across(sums, middle - 1, 3) + load(sums, middle), (2 - abs(dy)) / 16, result)
    return result


@specialised
def _tile_kernel() -> Callable[..., None]:
    def tile_planes(start: int, stop: int, scratch: View, sizes: View, c: View, o: View) -> None:
        (channels, height, width, rows, columns, padded_columns), zero = sizes, splat(float32(0))
        cells, out, sums = buffer(c, FLOATS), buffer(o, FLOATS), buffer((scratch[1], 0), FLOATS)
        lines, in_twos = buffer((scratch[0], 0), FLOATS), buffer((scratch[0], 0), "float32:float32:2")
        pitch, line_pitch, area = padded_columns + LANES, 2 * padded_columns, rows * columns
        size = (rows + 2) * pitch  # each plane of sums has a border of zeros
        for at in range(0, (_CHANGE + channels) * size, LANES):
            store(sums, at, zero, LANES)
        for b in range(start, stop):
            first, out_first = b * (MEANS + 2 * channels) * height * width, b * (op.TILE_CHANGE + channels) * area
            for row in range(rows):
                for at in range(0, (_CHANGE + channels) * line_pitch, LANES):
                    store(lines, at, zero, LANES)
                for y in range(2 * row, min(2 * row + 2, height)):
                    for x in range(0, width, LANES):
                        _add_cells(cells, first, y, x, (channels, height, width), lines, line_pitch)
                for plane in range(_CHANGE + channels):
                    for column in range(0, columns, LANES):
                        both = summed_across(in_twos, plane * line_pitch + 2 * column, 2)
                        store(sums, plane * size + (row + 1) * pitch + column + 1, both, LANES)
            for row in range(rows):
                for column in range(0, columns, LANES):
                    at, to, left = (row + 1) * pitch + column + 1, out_first + row * columns + column, columns - column
                    share = load(sums, _SHARE * size + at)
                    own, light, squares = 1 / where(share > 0, share, 1), zero, zero
                    for channel in range(channels):
                        plane = (_CHANGE + channel) * size + at
                        store(out, to + (op.TILE_CHANGE + channel) * area, load(sums, plane) * own, left)
                        light = fma(_window(sums, plane, pitch), 1 / channels, light)
                    for channel in range(channels):
                        tint = _window(sums, (_CHANGE + channel) * size + at, pitch) - light
                        squares = fma(tint, tint, squares)
                    texture = _window(sums, _TEXTURE * size + at, pitch)
                    edit_texture = _window(sums, _EDIT_TEXTURE * size + at, pitch)
                    fine = _window(sums, _NOISE * size + at, pitch) / (texture + op.FINE_FLOOR)
                    roughness = 1 / (texture + op.COARSE_FLOOR)
                    coarse = light * light * roughness
                    store(out, to + op.FINE * area, (fine * fine) * (fine * fine), left)
                    store(out, to + op.COARSE * area, coarse * coarse, left)
                    store(out, to + op.COLOUR * area, squares * (1 / channels) / (texture + op.COLOUR_FLOOR), left)
                    store(out, to + op.LOST * area, (texture + op.LOST_FLOOR) / (edit_texture + op.LOST_FLOOR), left)
                    invented = (edit_texture + op.INVENTED_FLOOR) / (texture + op.INVENTED_FLOOR)
                    store(out, to + op.INVENTED * area, invented, left)
                    store(out, to + op.TILE_TEXTURE * area, texture, left)
                    for entry in range(5):
                        product = load(sums, (_GRAM + entry) * size + at)
                        store(out, to + (op.GRAM + entry) * area, product * own * roughness, left)
            for at in range(out_first + op.LOST * area, out_first + (op.INVENTED + 1) * area):
                out[at] = math.log(float32(1) if out[at] < 1 else out[at]) ** 4

    return tile_planes


def tile_errors(cells: Tensor) -> Tensor:
    out, cells = op.allocate_tiles(cells), cells.contiguous()
    (pairs, planes, rows, columns), padded_columns = out.shape, whole_vectors(out.shape[3])
    channels = planes - op.TILE_CHANGE
    lines, sums = (
        (_CHANGE + channels) * padded_columns,
        (_CHANGE + channels) * (rows + 2) * (padded_columns + LANES) // 2,
    )
    sizes = channels, *cells.shape[2:], rows, columns, padded_columns
    run_with_scratch(_tile_kernel(), pairs, 8 * cells.numel(), (lines + 1, sums), sizes, flat(cells), flat(out))
    return out


@inlined
def _shift(sums: Any, divisor: float, damping: float) -> Any:
    xx, xy, yy = sums[op.GRAM] / divisor, sums[op.GRAM + 1] / divisor, sums[op.GRAM + 2] / divisor
    return _best_shift((xx, xy, yy, sums[op.GRAM + 3] / divisor, sums[op.GRAM + 4] / divisor), damping)


@specialised
def _role_kernel(member_spec: str, soft: bool) -> Callable[..., None]:
    def role_sums(
        start: int, stop: int, scratch: View, sizes: View, t: View, r: View, box_view: View, k: View, s: View, o: View
    ) -> None:
        (roles, planes, rows, columns, side), zero = sizes, splat(float32(0))
        channels = planes - op.TILE_CHANGE
        tiles, members, boxes = buffer(t, FLOATS), buffer(r, member_spec), buffer(box_view, "int32:int32:1")
        keep, support, out = buffer(k, FLAGS), buffer(s, "float32:float64:1"), buffer(o, FLOATS)
        line, sums = buffer((scratch[0], 0), FLOATS), buffer((scratch[1], 0), "float64:float64:1")
        for item in range(start, stop):
            b, role, weight, full = item // roles, item % roles, 0.0, 0.0
            box = b * box_view[2] + 4 * role
            top, bottom, left, right = boxes[box], boxes[box + 1], boxes[box + 2], boxes[box + 3]
            for plane in range(planes):
                sums[plane] = 0.0
            for row in range(top // side, (bottom + side - 1) // side):
                for x in range(left, right, LANES):
                    kept = every = zero
                    for y in range(max(row * side, top), min(row * side + side, bottom)):
                        member = fetch(members, b * r[2] + role * r[3] + y * r[4] + x)
                        if soft:
                            own = member
                        if not soft:
                            own = where(member == role, 1, zero)
                        every = every + own
                        kept = kept + (where(fetch(keep, b * k[2] + y * k[3] + x) != 0, own, 0) if k[0] else own)
                    store(line, x, kept, LANES)
                    full += total(where(ramp(int32(x)) < right, every, 0))
                for column in range(left // side, (right + side - 1) // side):
                    covered = 0.0
                    for x in range(max(column * side, left), min(column * side + side, right)):
                        covered += line[x]
                    weight += covered
                    for plane in range(planes if covered else 0):
                        sums[plane] += covered * tiles[((b * planes + plane) * rows + row) * columns + column]
            at, divisor = item * (op.CHANGE + channels), support[b * s[2] + role * s[3]]
            share, light, tint = weight / full if full > 0 else 0.0, 0.0, 0.0
            divisor, weight = divisor if divisor > 0 else 1.0, weight if weight > 0 else 1.0
            for c in range(channels):
                out[at + op.CHANGE + c] = sums[op.TILE_CHANGE + c] / weight
                light += sums[op.TILE_CHANGE + c] / channels
            for c in range(channels):
                tint += ((sums[op.TILE_CHANGE + c] - light) / divisor) ** 2 / channels
            for kind in (op.FINE, op.COARSE, op.LOST, op.INVENTED):
                out[at + kind] = math.sqrt(math.sqrt(sums[kind] / divisor))
            out[at + op.COLOUR] = math.sqrt(sums[op.COLOUR] / divisor + op.TINT_WEIGHT * share * tint)
            out[at + op.TEXTURE] = sums[op.TILE_TEXTURE] / weight
            across, downward = _shift(sums, divisor, op.DAMPING)
            out[at + op.POSITION] = math.sqrt(share * (across * across + downward * downward))
            out[at + op.RIGHT], out[at + op.DOWN] = _shift(sums, weight, op.LIGHT_DAMPING)

    return role_sums


def role_measures(
    tiles: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, support: Tensor, *, side: int
) -> Tensor:
    out, soft = op.allocate_measures(tiles, members, boxes), members.dim() == 4
    tiles, members, boxes = tiles.contiguous(), readable(members, 1), boxes.contiguous()
    keep, r = None if keep is None else readable(keep, 1), view(members)
    (pairs, roles, _), (height, width) = out.shape, members.shape[-2:]
    run_with_scratch(
        _role_kernel(spec(members.dtype, torch.float32 if soft else torch.int32), soft),
        pairs * roles,
        pairs * height * width + tiles.numel(),
        (width // 2 + LANES, tiles.shape[1]),
        (roles, *tiles.shape[1:], side),
        *(flat(tiles), r[:5] if soft else (*r[:3], 0, r[3]), view(boxes), view(keep, 3), view(support), flat(out)),
    )
    return out
