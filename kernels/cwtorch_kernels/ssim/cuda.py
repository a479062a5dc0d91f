"""The Triton kernels for structural dissimilarity.

The window is separable. One kernel blurs four planes (B,C,4,H,W) of one witness along rows, and the next blurs them
along columns as it reads them.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.dispatch import strides
from cwtorch_kernels.launch import Launcher, allocator
from cwtorch_kernels.ssim import reference

BLOCK, RADIUS, TAPS = tl.constexpr(256), tl.constexpr(reference.RADIUS), tl.constexpr(reference.TAPS)

# The reference's own formulas, with their constants in the form that Triton can read.
_GLOBALS = {"tl": tl, "Any": tl.tensor, "C1": tl.constexpr(reference.C1), "C2": tl.constexpr(reference.C2)}
_terms, _pulls = (
    triton.jit(FunctionType(each.__code__, {**_GLOBALS, "__name__": __name__}))
    for each in (reference.terms, reference.pulls)
)


@triton.jit
def _pixels(height: int, width: int) -> tuple[tl.tensor, ...]:
    """This program's pair, rows and columns, and which of them exist."""
    blocks = tl.cdiv(height * width, BLOCK)
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (
        (tl.program_id(0) // blocks).to(tl.int64),
        (pixel // width).to(tl.int64),
        (pixel % width).to(tl.int64),
        pixel < height * width,
    )


@triton.jit
def _blurred(at: tl.tensor, stride: int, place: tl.tensor, size: int, live: tl.tensor) -> tl.tensor:
    """The window along one axis, on which the values `at` lie at `place`."""
    total = tl.zeros(at.shape, at.dtype.element_ty)
    for tap in tl.static_range(2 * RADIUS + 1):
        inside = live & (place + (tap - RADIUS) >= 0) & (place + (tap - RADIUS) < size)
        total += tl.load(at + (tap - RADIUS) * stride, inside, other=0) * TAPS[tap]
    return total


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < float("inf"), values, 0)


@triton.jit
def _sum_and_gap(
    images: tl.tuple,
    steps: tl.tuple,
    b: tl.tensor,
    q: int,
    c: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    RANGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """x + y − 1 and x − y at the audited pixels, and 0 elsewhere; and which those are."""
    e, w, n = steps
    norm = tl.load(images[2] + b * n[0] + y * n[1] + x * n[2], live, other=0)
    ours = tl.load(images[0] + b * e[0] + c * e[1] + y * e[2] + x * e[3], live, other=0).to(norm.dtype)
    theirs = tl.load(images[1] + b * w[0] + q * w[1] + c * w[2] + y * w[3] + x * w[4], live, other=0).to(norm.dtype)
    ours, theirs = (ours - RANGES[0]) * (1 / RANGES[1]), (theirs - RANGES[2]) * (1 / RANGES[3])
    return tl.where(norm > 0, ours + theirs - 1, 0), tl.where(norm > 0, ours - theirs, 0), norm


@triton.jit(do_not_specialize=["q", "count"])
def along_rows(
    images: tl.tuple,
    pulls: tl.tensor,
    planes: tl.tensor,
    steps: tl.tuple,
    q: tl.int64,
    count: int,
    channels: int,
    height: int,
    width: int,
    RANGES: tl.constexpr,
) -> None:
    """Blur `pulls` or, without them, the sum, the gap and their squares."""
    b, y, x, live = _pixels(height, width)
    size = tl.cast(height, tl.int64) * width
    for channel in range(channels):
        c = tl.cast(channel, tl.int64)
        at = (b * channels + c) * 4 * size + y * width + x
        if pulls is not None:
            for moment in range(4):
                tl.store(planes + at + moment * size, _blurred(pulls + at + moment * size, 1, x, width, live), live)
        else:
            mean = tl.zeros((BLOCK,), planes.dtype.element_ty)
            shift, spread, noise = mean, mean, mean
            for tap in tl.static_range(2 * RADIUS + 1):
                column = x + (tap - RADIUS)
                both, gap, _ = _sum_and_gap(
                    images, steps, b, q, c, y, column, live & (column >= 0) & (column < width), RANGES
                )
                mean, shift = mean + both * TAPS[tap], shift + gap * TAPS[tap]
                spread, noise = spread + both * both * TAPS[tap], noise + gap * gap * TAPS[tap]
            moments = mean, shift, spread, noise
            for moment in tl.static_range(4):
                tl.store(planes + at + moment * size, moments[moment], live)


@triton.jit(do_not_specialize=["q", "count"])
def along_columns(
    images: tl.tuple,
    planes: tl.tensor,
    maps: tl.tensor,
    pulls: tl.tensor,
    to_edit: tl.tensor,
    to_witness: tl.tensor,
    steps: tl.tuple,
    q: tl.int64,
    count: int,
    channels: int,
    height: int,
    width: int,
    RANGES: tl.constexpr,
) -> None:
    """Finish the blur. From moments, write `maps`; or read their slopes there and write the `pulls` on the moments.
    From pulls, add to the edit's gradient and write the witness's.
    """
    b, y, x, live = _pixels(height, width)
    size, pixel = tl.cast(height, tl.int64) * width, y * width + x
    total = tl.zeros((BLOCK,), planes.dtype.element_ty)
    for channel in range(channels):
        c = tl.cast(channel, tl.int64)
        at = (b * channels + c) * 4 * size + pixel
        first, second = (
            _blurred(planes + at, width, y, height, live),
            _blurred(planes + at + size, width, y, height, live),
        )
        third, fourth = (
            _blurred(planes + at + 2 * size, width, y, height, live),
            _blurred(planes + at + 3 * size, width, y, height, live),
        )
        both, gap, norm = _sum_and_gap(images, steps, b, q, c, y, x, live, RANGES)
        if to_edit is not None:
            on_both, on_gap = (
                tl.where(norm > 0, _finite(first + 2 * both * third), 0),
                tl.where(norm > 0, _finite(second + 2 * gap * fourth), 0),
            )
            own = to_edit + (b * channels + c) * size + pixel
            tl.store(own, tl.load(own, live) + (on_both + on_gap) * (1 / RANGES[1]), live)
            if to_witness is not None:
                theirs = to_witness + ((b * count + q) * channels + c) * size + pixel
                tl.store(theirs, (on_both - on_gap) * (1 / RANGES[3]), live)
        else:
            mean, shift = first * norm, second * norm
            spread, noise = tl.maximum(third * norm - mean * mean, 0), tl.maximum(fourth * norm - shift * shift, 0)
            light, structure, bright, busy = _terms(mean, shift, spread, noise)
            total += light + structure - light * structure
            if pulls is not None:
                slope = tl.load(maps + (b * count + q) * size + pixel, live, other=0) * norm / (2 * channels)
                found = _pulls(slope, mean, shift, light, structure, bright, busy)
                for moment in tl.static_range(4):
                    tl.store(pulls + at + moment * size, _finite(found[moment]), live)
    if pulls is None and to_edit is None:
        tl.store(maps + (b * count + q) * size + pixel, total / (2 * channels), live)


def _launchers(kernel: Any, images: tuple[Tensor, Tensor, Tensor], ranges: Sequence[float]) -> list[Launcher]:
    """One for each witness."""
    pairs, count, channels, height, width = images[1].shape
    return [
        Launcher(
            kernel,
            (pairs * triton.cdiv(height * width, BLOCK.value),),
            steps=tuple(map(strides, images)),
            q=q,
            count=count,
            channels=channels,
            height=height,
            width=width,
            RANGES=tuple(map(float, ranges)),
            num_warps=8,
            enable_fp_fusion=False,  # it would round the edit and the witness differently, and equal images not give 0
        )
        for q in range(count)
    ]


def prepare_dissimilarity(
    edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: Sequence[float]
) -> Callable[..., Tensor]:
    passes = [_launchers(kernel, (edited, witnesses, norms), ranges) for kernel in (along_rows, along_columns)]
    new_planes = allocator(norms, (4 * edited.numel(),))

    def launch(edited: Tensor, witnesses: Tensor, norms: Tensor, *_: object) -> Tensor:
        images = edited, witnesses, norms
        out, planes = reference.allocate(*images), new_planes()
        for rows, columns in zip(*passes, strict=True):
            rows(images, None, planes)
            columns(images, planes, out, None, None, None)
        return out

    return launch


def prepare_dissimilarity_backward(
    slopes: Tensor, edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: Sequence[float], both_sides: bool
) -> Callable[..., tuple[Tensor, Tensor]]:
    passes = [_launchers(kernel, (edited, witnesses, norms), ranges) for kernel in (along_rows, along_columns) * 2]
    new_planes = allocator(norms, (4 * edited.numel(),))

    def launch(slopes: Tensor, edited: Tensor, witnesses: Tensor, norms: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        images = edited, witnesses, norms
        to_edit, to_witnesses = reference.allocate_backward(slopes, edited, witnesses, both_sides)
        slopes, planes, pulls = slopes.contiguous(), new_planes(), new_planes()
        for rows, columns, pulled_rows, pulled_columns in zip(*passes, strict=True):
            rows(images, None, planes)
            columns(images, planes, slopes, pulls, None, None)
            pulled_rows(images, pulls, planes)
            pulled_columns(images, planes, None, None, to_edit, to_witnesses if both_sides else None)
        return to_edit, to_witnesses

    return launch
