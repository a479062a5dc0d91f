"""The Numba kernel for resampling. `reference.py` describes the op.

A warp is close to no move at all, so a vector of pixels reads nearly the same taps one column further on in each lane.
The kernel loads whole vectors at every offset that some lane needs, and gives the other lanes a weight of 0 there. That
takes a few more taps than sixteen, and no gather.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba import float32, int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, fetch, load, spec, store, view
from cwtorch_kernels.cells.cpu import FLAGS, FLOATS, flat
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.operands import readable
from cwtorch_kernels.resample import reference
from cwtorch_kernels.resample.reference import KNOTS, LEAST_COVER, Resampled
from cwtorch_kernels.simd import WIDE, absolute, bits, fma, maximum, minimum, ramp_like, splat_like, where

_near, _far = inlined(reference.cubic_near), inlined(reference.cubic_far)


@inlined
def _cubic(distance: Any) -> Any:
    distance = minimum(absolute(distance), 2)
    return where(distance < 1, _near(distance), _far(distance))


@inlined
def _taps(move: float, slope: float, first: int, last: int) -> tuple[int, int]:
    """The range of offsets from `first` to `last` that reach the lanes, which move by `move`, `move + slope`, ..."""
    other = move + slope * (WIDE - 1)
    return math.floor(max(min(move, other) - 1, first)), math.floor(min(max(move, other) + 2, last)) + 1


@inlined
def toned(value: Any, tones: Any, at: int) -> Any:
    """A vector under the tone curve at `at`."""
    result = value + tones[at]
    for k in range(5):
        along = minimum(maximum((value - KNOTS[k]) * (1 / (KNOTS[k + 1] - KNOTS[k])), 0), 1)
        result = fma(along, tones[at + k + 1] - tones[at + k], result)
    return result


@inlined
def _all_kept(keep: Any, at: int, pitch: int, taps: Any) -> bool:
    """Whether the mask holds every pixel that the taps of the vector at `at` read."""
    (top, bottom, left, right), holes = taps, 0
    for dy in range(top, bottom):
        for dx in range(left, right - 1 + WIDE, WIDE):
            holes |= bits(load(keep, at + dy * pitch + min(dx, right - 1)) == 0)
    return holes == 0


@specialised
def _kernel(source_spec: str, colour: bool) -> Callable[..., None]:
    """With `colour`, three channels share each weight."""
    floats, flags = f"{FLOATS}:{WIDE}", f"{FLAGS}:{WIDE}"

    def resampled_rows(
        start: int, stop: int, scratch: View, sizes: View, numbers: tuple[float, ...], s: View, k: View,
        views: tuple[View, ...],
    ) -> None:  # fmt: skip
        (channels, height, width), (centre_x, centre_y, radius, low, gain) = sizes, numbers
        source, keep, weights = buffer(s, source_spec), buffer(k, flags), buffer((scratch[0], 0), floats)
        warps, tones = buffer(views[0], "float32:float64:1"), buffer(views[1], FLOATS)
        image, known_pixels = buffer(views[2], floats), buffer(views[3], flags)
        zero, lanes = splat_like(image, float32(0)), ramp_like(image, float32(0))
        for row in range(start, stop):
            b, y = row // height, row % height
            w, down = 6 * b, y + 0.5 - centre_y
            for x in range(0, width, WIDE):
                across, own = x + 0.5 - centre_x, b * k[2] + y * k[3] + x
                move_x = warps[w] * radius + warps[w + 1] * across + warps[w + 2] * down
                move_y = warps[w + 3] * radius + warps[w + 4] * across + warps[w + 5] * down
                left, right = _taps(move_x, warps[w + 1], 1 - WIDE - x, width - 1 - x)
                top, bottom = _taps(move_y, warps[w + 4], -y, height - 1 - y)
                plain = x + left >= 0 and x + right - 1 + WIDE <= width
                plain = plain and (not k[0] or _all_kept(keep, own, k[3], (top, bottom, left, right)))
                across_cover = zero
                for dx in range(left, right):
                    columns, weight = ramp_like(image, int32(x + dx)), _cubic(fma(lanes, warps[w + 1], move_x - dx))
                    store(weights, (dx - left) * WIDE, where((columns >= 0) & (columns < width), weight, 0), WIDE)
                    across_cover = across_cover + weight
                for c in range(0, channels, 3 if colour else 1):
                    cover = first = second = third = zero
                    for dy in range(top, bottom):
                        row_weight = _cubic(fma(lanes, warps[w + 4], move_y - dy))
                        at = b * s[2] + c * s[3] + (y + dy) * s[4] + x
                        if plain:
                            cover = fma(row_weight, across_cover, cover)
                            for dx in range(left, right):
                                weight, tap = load(weights, (dx - left) * WIDE) * row_weight, at + dx
                                first = fma(load(source, tap), weight, first)
                                if colour:
                                    second = fma(load(source, tap + s[3]), weight, second)
                                    third = fma(load(source, tap + 2 * s[3]), weight, third)
                            continue
                        for dx in range(left, right):
                            weight, tap = load(weights, (dx - left) * WIDE) * row_weight, at + dx
                            if k[0]:
                                weight = where(fetch(keep, own + dy * k[3] + dx) != 0, weight, 0)
                            live, cover = weight != 0, cover + weight
                            first = where(live, fma(fetch(source, tap), weight, first), first)
                            if colour:
                                second = where(live, fma(fetch(source, tap + s[3]), weight, second), second)
                                third = where(live, fma(fetch(source, tap + 2 * s[3]), weight, third), third)
                    known = (cover > LEAST_COVER) & (fetch(keep, own) != 0) if k[0] else cover > LEAST_COVER
                    store(known_pixels, row * width + x, known, width - x)
                    each, sums = gain / cover, (first, second, third)
                    for offset in range(3 if colour else 1):
                        plane, value = b * channels + c + offset, fma(sums[offset], each, -low * gain)
                        if views[1][0]:
                            value = toned(value, tones, 6 * plane)
                        value = where(known, fma(value, 0, minimum(maximum(value, 0), 1)), 0)
                        store(image, (plane * height + y) * width + x, value, width - x)

    return resampled_rows


def resample(
    source: Tensor,
    keep: Tensor | None,
    warps: Tensor,
    tones: Tensor | None,
    *,
    centre: Sequence[float],
    ranges: Sequence[float],
) -> Resampled:
    source, warps = readable(source, 1), warps.contiguous()  # each pixel is read twenty times, so a copy pays
    keep, tones = None if keep is None else readable(keep, 1), None if tones is None else tones.contiguous()
    pairs, channels, height, width = source.shape
    out = Resampled(empty(source.shape, torch.float32), empty((pairs, height, width), torch.bool))
    run_with_scratch(
        _kernel(spec(source.dtype, torch.float32, lanes=WIDE), channels % 3 == 0),
        pairs * height,
        16 * source.numel(),
        ((width + WIDE) * WIDE // 2,),
        (channels, height, width),
        (*map(float, centre), math.sqrt(centre[0] * centre[1]), float(ranges[0]), 1 / ranges[1]),
        *(view(source), view(keep, 3), (flat(warps), (0, 0) if tones is None else flat(tones), *map(flat, out))),
    )
    return out
