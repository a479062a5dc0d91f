"""The Triton kernel for resampling. A thread weighs a pixel's sixteen taps once, and then gathers each channel."""

import math
from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides
from cwtorch_kernels.resample import reference
from cwtorch_kernels.resample.reference import Resampled

KNOTS, LEAST_COVER = tl.constexpr(reference.KNOTS), tl.constexpr(reference.LEAST_COVER)
PIXELS = 128


@triton.jit
def _cubic(fraction: tl.tensor, TAP: tl.constexpr) -> tl.tensor:
    """The weight of a tap, from 0 to 3, for a point that lies `fraction` past tap 1."""
    distance = tl.abs(fraction + (1 - TAP))
    if TAP == 1 or TAP == 2:
        weight = (1.25 * distance - 2.25) * distance * distance + 1
    else:
        weight = -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
    return weight


@triton.jit
def resampled_pixels(
    source: tl.tensor,
    keep: tl.tensor,
    warps: tl.tensor,
    tones: tl.tensor,
    image: tl.tensor,
    known_pixels: tl.tensor,
    s: tl.tuple,
    k: tl.tuple,
    channels: int,
    height: int,
    width: int,
    centre_x: float,
    centre_y: float,
    radius: float,
    RANGES: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    area, program = height * width, tl.program_id(0)
    b, pixel = (program // tl.cdiv(area, BP)).to(tl.int64), program % tl.cdiv(area, BP) * BP + tl.arange(0, BP)
    y, x, w = pixel // width, pixel % width, warps + 6 * b
    across, down, known = x + 0.5 - centre_x, y + 0.5 - centre_y, pixel < area
    move_x = tl.load(w) * radius + tl.load(w + 1) * across + tl.load(w + 2) * down
    move_y = tl.load(w + 3) * radius + tl.load(w + 4) * across + tl.load(w + 5) * down
    left, top = x + tl.floor(move_x).to(tl.int64) - 1, y + tl.floor(move_y).to(tl.int64) - 1
    past_x, past_y = move_x - tl.floor(move_x), move_y - tl.floor(move_y)
    if keep is not None:
        known = known & (tl.load(keep + b * k[0] + y.to(tl.int64) * k[1] + x.to(tl.int64) * k[2], known, other=0) != 0)
    cover, taps = tl.zeros((BP,), tl.float32), tl.zeros((BP,), tl.int32)  # a bit for each tap that may be read
    for tap in tl.static_range(16):
        row, column = top + tap // 4, left + tap % 4
        live = known & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        if keep is not None:
            live = live & (tl.load(keep + b * k[0] + row * k[1] + column * k[2], live, other=0) != 0)
        cover += tl.where(live, _cubic(past_y, tap // 4) * _cubic(past_x, tap % 4), 0)
        taps |= live.to(tl.int32) << tap
    known = known & (cover > LEAST_COVER)
    tl.store(known_pixels + b * area + pixel, known, pixel < area)
    source += b * s[0]
    for c in range(channels):
        total, corner, plane = tl.zeros((BP,), tl.float32), source + top * s[2] + left * s[3], b * channels + c
        for tap in tl.static_range(16):
            read = tl.load(corner + tap // 4 * s[2] + tap % 4 * s[3], (taps >> tap & 1) != 0, other=0)
            total += read.to(tl.float32) * (_cubic(past_y, tap // 4) * _cubic(past_x, tap % 4))
        plain = (total / tl.where(known, cover, 1) - RANGES[0]) * (1 / RANGES[1])
        value = plain
        if tones is not None:
            curve = tones + 6 * plane
            value += tl.load(curve)
            for knot in tl.static_range(5):
                along = tl.clamp((plain - KNOTS[knot]) * (1 / (KNOTS[knot + 1] - KNOTS[knot])), 0.0, 1.0)
                value += along * (tl.load(curve + knot + 1) - tl.load(curve + knot))
        value = tl.where(tl.abs(value) < float("inf"), tl.clamp(value, 0.0, 1.0), float("nan"))
        tl.store(image + plane * area + pixel, tl.where(known, value, 0), pixel < area)
        source += s[1]


def prepare_resample(
    source: Tensor, keep: Tensor | None, *_: Tensor | None, centre: Sequence[float], ranges: Sequence[float]
) -> Callable[..., Resampled]:
    pairs, channels, height, width = source.shape
    new_image, new_known = (allocator(like, like.shape) for like in reference.allocate(source))
    launcher = Launcher(
        resampled_pixels,
        (pairs * triton.cdiv(height * width, PIXELS),),
        s=broadcast_strides(source),
        k=broadcast_strides(keep),
        channels=channels,
        height=height,
        width=width,
        centre_x=float(centre[0]),
        centre_y=float(centre[1]),
        radius=math.sqrt(centre[0] * centre[1]),
        RANGES=tuple(map(float, ranges)),
        BP=PIXELS,
    )

    def launch(source: Tensor, keep: Tensor | None, warps: Tensor, tones: Tensor | None) -> Resampled:
        out = Resampled(new_image(), new_known())
        launcher(source, keep, warps.contiguous(), None if tones is None else tones.contiguous(), *out)
        return out

    return launch
