"""The Triton kernels for cell moments. Forward, a program holds all pixels of a run of cells, and reads each once."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.cells import reference
from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides

KEPT, EDIT_VARIANCE, WITNESS_VARIANCE, ERROR_VARIANCE, MEANS = map(tl.constexpr, range(reference.MEANS + 1))
PIXELS = 512
"""That a program holds, unless one cell has more."""


@triton.jit
def _mean(pixels: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(pixels, 2), 0) / tl.maximum(count, 1)


@triton.jit
def _variance(pixels: tl.tensor, live: tl.tensor, count: tl.tensor) -> tl.tensor:
    centred = tl.where(live, pixels - _mean(pixels, count)[None, :, None], 0)
    return _mean(centred * centred, count)


@triton.jit
def cell_runs(
    edited: tl.tensor,
    witness: tl.tensor,
    keep: tl.tensor,
    out: tl.tensor,
    e: tl.tuple,
    w: tl.tuple,
    k: tl.tuple,
    channels: int,
    height: int,
    width: int,
    RANGES: tl.constexpr,
    SIDE: tl.constexpr,
    BS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Pixels lie by row in their cell, by cell, and by column in their cell."""
    rows, columns = tl.cdiv(height, SIDE), tl.cdiv(width, SIDE)
    runs, program = tl.cdiv(columns, BC), tl.program_id(0).to(tl.int64)
    b, row, column = program // runs // rows, program // runs % rows, program % runs * BC + tl.arange(0, BC)
    dy, dx = tl.arange(0, BS)[:, None, None], tl.arange(0, BS)[None, None, :]
    y, x = row * SIDE + dy, column[None, :, None] * SIDE + dx
    live = (dy < SIDE) & (dx < SIDE) & (y < height) & (x < width)
    if keep is not None:
        live = live & (tl.load(keep + b * k[0] + y * k[1] + x * k[2], live, other=0) != 0)
    count, area, there = tl.sum(tl.sum(live.to(tl.float32), 2), 0), rows * columns, column < columns
    cells = out + b * (MEANS + 2 * channels) * area + row * columns + column
    zero = tl.zeros((BC,), tl.float32)
    edit_variance, witness_variance, error = zero, zero, zero
    edited, witness = edited + b * e[0], witness + b * w[0]
    for c in range(channels):
        one = tl.load(edited + y * e[2] + x * e[3], live, other=0).to(tl.float32)
        other = tl.load(witness + y * w[2] + x * w[3], live, other=0).to(tl.float32)
        one = tl.where(live, (one - RANGES[0]) * (1 / RANGES[1]), 0)
        other = tl.where(live, (other - RANGES[2]) * (1 / RANGES[3]), 0)
        tl.store(cells + (MEANS + c) * area, _mean(one, count), there)
        tl.store(cells + (MEANS + channels + c) * area, _mean(other, count), there)
        error += _variance(one - other, live, count)
        edit_variance += _variance(one, live, count)
        witness_variance += _variance(other, live, count)
        edited, witness = edited + e[1], witness + w[1]
    tl.store(cells + KEPT * area, count / (SIDE * SIDE), there)
    tl.store(cells + EDIT_VARIANCE * area, edit_variance / channels, there)
    tl.store(cells + WITNESS_VARIANCE * area, witness_variance / channels, there)
    tl.store(cells + ERROR_VARIANCE * area, error / channels, there)


def prepare_cell_moments(
    edited: Tensor, witness: Tensor, keep: Tensor | None, *, side: int, ranges: Sequence[float]
) -> Callable[..., Tensor]:
    like, block = reference.allocate(edited, witness, keep, side=side), triton.next_power_of_2(side)
    (pairs, _, rows, columns), run, new = like.shape, max(PIXELS // block**2, 1), allocator(like, like.shape)
    launcher = Launcher(
        cell_runs,
        (pairs * rows * triton.cdiv(columns, run),),
        e=broadcast_strides(edited),
        w=broadcast_strides(witness),
        k=broadcast_strides(keep),
        **dict(zip(("channels", "height", "width"), edited.shape[1:], strict=True)),
        RANGES=tuple(map(float, ranges)),
        SIDE=side,
        BS=block,
        BC=run,
        num_warps=4 if block**2 <= PIXELS else 16,
    )

    def launch(*tensors: Tensor | None) -> Tensor:
        launcher(*tensors, out := new())
        return out

    return launch


@triton.jit
def gradient_pixels(
    slopes: tl.tensor,
    cells: tl.tensor,
    image: tl.tensor,
    other: tl.tensor,
    keep: tl.tensor,
    out: tl.tensor,
    i: tl.tuple,
    o: tl.tuple,
    k: tl.tuple,
    channels: int,
    height: int,
    width: int,
    RANGES: tl.constexpr,
    SIDE: tl.constexpr,
    FIRST: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    runs, program, columns = tl.cdiv(width, BP), tl.program_id(0).to(tl.int64), tl.cdiv(width, SIDE)
    b, y, x = program // runs // height, program // runs % height, program % runs * BP + tl.arange(0, BP)
    area, live = tl.cdiv(height, SIDE) * columns, x < width
    at = b * (MEANS + 2 * channels) * area + y // SIDE * columns + x // SIDE
    if keep is not None:
        live = live & (tl.load(keep + b * k[0] + y * k[1] + x * k[2], live, other=0) != 0)
    each = 1 / (tl.maximum(tl.load(cells + at + KEPT * area, live, other=0) * (SIDE * SIDE), 1) * RANGES[1])
    on_own = 2 / channels * each * tl.load(slopes + at + (EDIT_VARIANCE + FIRST) * area, live, other=0)
    on_gap = 2 / channels * each * tl.load(slopes + at + ERROR_VARIANCE * area, live, other=0)
    image, other = image + b * i[0] + y * i[2], other + b * o[0] + y * o[2]
    for c in range(channels):
        own, others = at + (MEANS + FIRST * channels + c) * area, at + (MEANS + (1 - FIRST) * channels + c) * area
        one = (tl.load(image + x * i[3], live, other=0).to(tl.float32) - RANGES[0]) * (1 / RANGES[1])
        two = (tl.load(other + x * o[3], live, other=0).to(tl.float32) - RANGES[2]) * (1 / RANGES[3])
        one, two = one - tl.load(cells + own, live, other=0), two - tl.load(cells + others, live, other=0)
        gradient = each * tl.load(slopes + own, live, other=0) + on_own * one + on_gap * (one - two)
        gradient = tl.where(live & (tl.abs(gradient) < float("inf")), gradient, 0)
        tl.store(out + ((b * channels + c) * height + y) * width + x, gradient, x < width)
        image, other = image + i[1], other + o[1]


def prepare_cell_gradient(
    slopes: Tensor,
    cells: Tensor,
    image: Tensor,
    other: Tensor,
    keep: Tensor | None,
    *,
    side: int,
    ranges: Sequence[float],
    of_witness: bool,
) -> Callable[..., Tensor]:
    (pairs, channels, height, width), new = image.shape, allocator(cells, image.shape)
    block = min(triton.next_power_of_2(width), PIXELS)
    launcher = Launcher(
        gradient_pixels,
        (pairs * height * triton.cdiv(width, block),),
        i=broadcast_strides(image),
        o=broadcast_strides(other),
        k=broadcast_strides(keep),
        channels=channels,
        height=height,
        width=width,
        RANGES=tuple(map(float, ranges)),
        SIDE=side,
        FIRST=int(of_witness),
        BP=block,
    )

    def launch(slopes: Tensor, cells: Tensor, *images: Tensor | None) -> Tensor:
        launcher(slopes.contiguous(), cells.contiguous(), *images, out := new())
        return out

    return launch
