"""The Numba kernels for structural dissimilarity. `reference.py` describes the arguments.

Four quantities are blurred at once. Each row is blurred across into a ring of eleven rows, which is blurred down, so
no whole plane of moments exists.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, spec, store, view
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.operands import readable
from cwtorch_kernels.simd import LANES, absolute, bits, fma, maximum, splat, where
from cwtorch_kernels.ssim import reference
from cwtorch_kernels.ssim.reference import RADIUS, TAPS

SPAN = 2 * RADIUS + 1
_terms, _pulls = inlined(reference.terms), inlined(reference.pulls)


@inlined
def _clear(memory: Any, size: int, zero: Any) -> None:
    for at in range(0, size, LANES):
        store(memory, at, zero, LANES)


@inlined
def _put(lines: Any, at: int, pitch: int, values: Any, lanes: int) -> None:
    for line in range(4):
        store(lines, at + line * pitch, values[line], lanes)


@inlined
def _across(lines: Any, first: int, ring: Any, y: int, width: int, pitch: int, taps: Any, zero: Any) -> None:
    """Blur the four lines at `first`, which have a vector of zeros on each side, into the ring's row for y."""
    for x in range(0, width, LANES):
        for line in range(4):
            blurred, at = zero, first + line * pitch + LANES - RADIUS + x
            for tap in range(SPAN):
                blurred = fma(load(lines, at + tap), taps[tap], blurred)
            store(ring, 4 * (x * SPAN + y % SPAN * LANES) + line * LANES, blurred, LANES)


@inlined
def _down(ring: Any, y: int, x: int, taps: Any, zero: Any) -> Any:
    """The four blurred vectors of row y, once the ring holds row y + RADIUS."""
    first = second = third = fourth = zero
    oldest = (y + RADIUS + 1) % SPAN
    for tap in range(SPAN):
        at, weight = 4 * (x * SPAN + (oldest + tap - (SPAN if oldest + tap >= SPAN else 0)) * LANES), taps[tap]
        first, second = fma(load(ring, at), weight, first), fma(load(ring, at + LANES), weight, second)
        third, fourth = fma(load(ring, at + 2 * LANES), weight, third), fma(load(ring, at + 3 * LANES), weight, fourth)
    return first, second, third, fourth


@inlined
def _pixels(edit: Any, witness: Any, norm: Any, y: int, x: int, zero: Any) -> Any:
    """x + y − 1 and x − y. Each image is (buffer, offset, row stride, step, low, span)."""
    one = (fetch(edit[0], edit[1] + y * edit[2] + x * edit[3]) - edit[4]) / edit[5]
    other = (fetch(witness[0], witness[1] + y * witness[2] + x * witness[3]) - witness[4]) / witness[5]
    return where(norm > 0, one + other - 1, zero), where(norm > 0, one - other, zero)


@inlined
def _finite(vector: Any) -> Any:
    return where(absolute(vector) < math.inf, vector, 0)


@inlined
def _any(memory: Any, start: int, size: int) -> bool:
    found = 0
    for at in range(start, start + size, LANES):
        found |= bits(fetch(memory, at) != 0)
    return found != 0


@specialised
def _kernel(working: str, edit_spec: str, witness_spec: str, backward: bool) -> Callable[..., None]:
    """Forward, a thread takes a witness and sums its channels. Backward, it takes a channel and sums witnesses."""
    real, real_spec = getattr(np, working), f"{working}:{working}:1"
    taps = np.array(TAPS, real)

    def dissimilarity_maps(
        start: int, stop: int, scratch: View, sizes: View, ranges: tuple[float, ...], views: tuple[View, ...],
        e: View, w: View, n: View,
    ) -> None:  # fmt: skip
        count, channels, height, width, pitch = sizes
        maps, to_edit, to_witnesses = (
            buffer(views[0], real_spec),
            buffer(views[1], real_spec),
            buffer(views[2], real_spec),
        )
        lines, ring = buffer((scratch[0], 0), real_spec), buffer((scratch[1], 0), real_spec)
        norms, zero, area = buffer(n, real_spec), splat(real(0)), height * width
        outer, inner = (channels, count) if backward else (count, channels)
        _clear(lines, 4 * pitch * (1 + height if backward else 1), zero)  # backward, each row's pulls follow
        for plane in range(start * inner, stop * inner):
            b, major, minor = plane // inner // outer, plane // inner % outer, plane % inner
            q, c = (minor, major) if backward else (major, minor)
            own = (b * count + q) * area
            if backward and not _any(maps, own, area):
                continue
            edit = buffer(e, edit_spec), b * e[2] + c * e[3], e[4], e[5], real(ranges[0]), real(ranges[1])
            witness = (
                buffer(w, witness_spec),
                b * w[2] + q * w[3] + c * w[4],
                w[5],
                w[6],
                real(ranges[2]),
                real(ranges[3]),
            )
            _clear(ring, 4 * SPAN * pitch, zero)
            for y in range(-RADIUS, height):
                for x in range(0, width, LANES):
                    both = gap = zero
                    if y + RADIUS < height:
                        norm = fetch(norms, b * n[2] + (y + RADIUS) * width + x)
                        both, gap = _pixels(edit, witness, norm, y + RADIUS, x, zero)
                    _put(lines, LANES + x, pitch, (both, gap, both * both, gap * gap), width - x)
                _across(lines, 0, ring, y + RADIUS, width, pitch, taps, zero)
                for x in range(0, width if y >= 0 else 0, LANES):
                    norm, sums, at = (
                        fetch(norms, b * n[2] + y * width + x),
                        _down(ring, y, x, taps, zero),
                        y * width + x,
                    )
                    mean, shift = sums[0] * norm, sums[1] * norm
                    spread, noise = maximum(0, sums[2] * norm - mean * mean), maximum(0, sums[3] * norm - shift * shift)
                    light, structure, bright, busy = _terms(mean, shift, spread, noise)
                    if backward:
                        slope = fetch(maps, own + at) * norm * (0.5 / channels)
                        pulls = _pulls(slope, mean, shift, light, structure, bright, busy)
                        pulls = _finite(pulls[0]), _finite(pulls[1]), _finite(pulls[2]), _finite(pulls[3])
                        _put(lines, 4 * pitch * (1 + y) + LANES + x, pitch, pulls, width - x)
                    else:
                        earlier = fetch(maps, own + at) if c else zero
                        store(
                            maps,
                            own + at,
                            fma(light + structure - light * structure, 0.5 / channels, earlier),
                            width - x,
                        )
            if not backward:
                continue
            _clear(ring, 4 * SPAN * pitch, zero)
            for y in range(-RADIUS, height):  # the first four lines are all 0 by now, and stand for rows past the end
                _across(
                    lines,
                    4 * pitch * (1 + y + RADIUS) if y + RADIUS < height else 0,
                    ring,
                    y + RADIUS,
                    width,
                    pitch,
                    taps,
                    zero,
                )
                for x in range(0, width if y >= 0 else 0, LANES):
                    norm, sums, at = (
                        fetch(norms, b * n[2] + y * width + x),
                        _down(ring, y, x, taps, zero),
                        y * width + x,
                    )
                    both, gap = _pixels(edit, witness, norm, y, x, zero)
                    on_both = _finite(where(norm > 0, sums[0] + 2 * both * sums[2], zero))
                    on_gap = _finite(where(norm > 0, sums[1] + 2 * gap * sums[3], zero))
                    place = (b * channels + c) * area + at
                    store(to_edit, place, fetch(to_edit, place) + (on_both + on_gap) / edit[5], width - x)
                    if views[2][1]:
                        store(to_witnesses, channels * own + c * area + at, (on_both - on_gap) / witness[5], width - x)

    return dissimilarity_maps


def _launch(edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: list[float], *dense: Tensor) -> None:
    """`dense` holds the maps; or their slopes, and the two gradients."""
    edited, witnesses, norms, backward = readable(edited, 4), readable(witnesses, 4), norms.contiguous(), len(dense) > 1
    specs = [spec(images.dtype, norms.dtype, images.stride(-1)) for images in (edited, witnesses)]
    pairs, count, channels, height, width = witnesses.shape
    pitch = (width + 3 * LANES - 1) // LANES * LANES
    run_with_scratch(
        _kernel(str(norms.dtype)[6:], *specs, backward),
        pairs * (channels if backward else count),
        8 * witnesses.numel(),
        (4 * pitch * (1 + height * backward), 4 * SPAN * pitch),
        (count, channels, height, width, pitch),
        tuple(map(float, ranges)),
        tuple((each.data_ptr(), each.numel()) for each in (3 * dense)[:3]),
        view(edited),
        view(witnesses),
        view(norms),
    )


def dissimilarity(edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: list[float]) -> Tensor:
    maps = reference.allocate(edited, witnesses, norms)
    _launch(edited, witnesses, norms, ranges, maps)
    return maps


def dissimilarity_backward(
    slopes: Tensor, edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: list[float], both_sides: bool
) -> tuple[Tensor, Tensor]:
    gradients = reference.allocate_backward(slopes, edited, witnesses, both_sides)
    _launch(edited, witnesses, norms, ranges, slopes.contiguous(), *gradients)
    return gradients
