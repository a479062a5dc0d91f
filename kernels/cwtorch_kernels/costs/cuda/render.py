"""The Triton kernel that writes warped images, with the taps that the cost kernels read."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.costs.cuda.pixels import blended, warp_taps
from cwtorch_kernels.launch import Launcher, allocator

BLOCK = 256
"""The pixels of one program, which takes all their channels."""


@triton.jit(do_not_specialize=["count", "channels", "height", "width"])
def warp_pixels(
    source: tl.tensor,
    warps: tl.tensor,
    out: tl.tensor,
    steps: tl.tuple,
    count: int,
    channels: int,
    height: int,
    width: int,
    LOW: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    area = height * width
    image, tile = tl.program_id(0) // tl.cdiv(area, BP), tl.program_id(0) % tl.cdiv(area, BP)
    pixel = tile * BP + tl.arange(0, BP)
    taps = warp_taps(warps + 6 * (image % count), height, width, pixel // width, pixel % width)
    at = source + (image // count).to(tl.int64) * steps[0]
    at += taps[0].to(tl.int64) * steps[2] + taps[1].to(tl.int64) * steps[3]
    to = out + (image.to(tl.int64) * channels * area + pixel)
    for _ in range(channels):
        tl.store(to, blended(at, steps[2], steps[3], taps, LOW), pixel < area)
        at, to = at + steps[1], to + area


def prepare(source: Tensor, warps: Tensor, *, low: float) -> Callable[..., Tensor]:
    (pairs, channels, height, width), count = source.shape, len(warps)
    new_out = allocator(warps, (pairs, count, channels, height, width))
    run = Launcher(
        warp_pixels,
        (pairs * count * triton.cdiv(height * width, BLOCK),),
        steps=source.stride(),
        count=count,
        channels=channels,
        height=height,
        width=width,
        LOW=float(low),
        BP=BLOCK,
    )

    def launch(source: Tensor, warps: Tensor) -> Tensor:
        out = new_out()
        run(source, warps, out)
        return out

    return launch
