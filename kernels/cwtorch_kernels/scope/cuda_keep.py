"""The Triton kernel that grows a mask by its margin, by sliding counts along rows and down columns."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides
from cwtorch_kernels.scope import reference
from cwtorch_kernels.scope.cuda_tiles import WARP_PIXELS, pixel_at, pixel_tile

FAINTEST_MARK = tl.constexpr(reference.FAINTEST_MARK)


@triton.jit
def _marks(free: tl.tensor, steps: tl.tuple, y: tl.tensor, x: tl.tensor, height: int, width: int) -> tl.tensor:
    """1 at each free pixel, and 0 at others and outside the picture."""
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    values = tl.load(pixel_at(free, steps[1], steps[2], y, x), inside, other=0)
    marked = values.to(tl.float32) > FAINTEST_MARK if values.dtype.is_floating() else values != 0
    return marked.to(tl.int32)


@triton.jit
def _marks_across(
    free: tl.tensor, steps: tl.tuple, y: tl.tensor, left: int, height: int, width: int, margin: int, BW: tl.constexpr
) -> tl.tensor:
    """For BW pixels from `left` in rows `y`: how many marks in the same row are within the margin."""
    lane, end = tl.arange(0, BW)[None, :], tl.minimum(left + margin, width)
    before = tl.zeros((y.shape[0], BW), tl.int32)
    for first in range(tl.maximum(left - margin - 1, 0), end, BW):
        before += _marks(free, steps, y, first + lane, height, end)
    entering = _marks(free, steps, y, left + lane + margin, height, width)
    leaving = _marks(free, steps, y, left + lane - margin - 1, height, width)
    return tl.sum(before, 1, keep_dims=True) + tl.cumsum(entering - leaving, 1)


@triton.jit(do_not_specialize=["margin"])
def mark_kept(
    free: tl.tensor,
    covered: tl.tensor,
    keep: tl.tensor,
    steps: tl.tuple,
    covered_steps: tl.tuple,
    height: int,
    width: int,
    margin: int,
    rows: int,
    MARGIN: tl.constexpr,
    BH: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """A program slides down `rows` rows of BW columns. A square's count changes by what enters it, less what leaves."""
    program, strips, parts = tl.program_id(0), tl.cdiv(width, BW), tl.cdiv(height, rows)
    b, top, left = (program // strips // parts).to(tl.int64), program // strips % parts * rows, program % strips * BW
    row, x = tl.arange(0, BH)[:, None], left + tl.arange(0, BW)[None, :]
    free += b * steps[0]
    above = tl.zeros((1, BW), tl.int32)
    if MARGIN:
        end = tl.minimum(top + margin, height)
        for first in range(tl.maximum(top - margin - 1, 0), end, BH):
            above += tl.sum(_marks_across(free, steps, first + row, left, end, width, margin, BW), 0, keep_dims=True)
    for first in range(top, tl.minimum(top + rows, height), BH):
        y = first + row
        if MARGIN:
            change = _marks_across(free, steps, y + margin, left, height, width, margin, BW)
            change -= _marks_across(free, steps, y - margin - 1, left, height, width, margin, BW)
            kept = above + tl.cumsum(change, 0) == 0
            above += tl.sum(change, 0, keep_dims=True)
        else:
            kept = _marks(free, steps, y, x, height, width) == 0
        inside = (y < height) & (x < width)
        if covered is not None:
            place = pixel_at(covered + b * covered_steps[0], covered_steps[1], covered_steps[2], y, x)
            kept &= tl.load(place, inside, other=0) != 0
        tl.store(keep + (b * height + y) * width + x, kept, inside)


def prepare_keep_pixels(free: Tensor, covered: Tensor | None, *, margin: int) -> Callable[..., Tensor]:
    pairs, height, width = free.shape
    margin = min(margin, max(height, width))
    down, across = pixel_tile(height, width, 4 * WARP_PIXELS)
    rows = down * max(triton.cdiv(2 * margin, down), 2)  # so that reading the rows above is at most half of the work
    mark = Launcher(
        mark_kept,
        (pairs * triton.cdiv(height, rows) * triton.cdiv(width, across),),
        steps=broadcast_strides(free),
        covered_steps=broadcast_strides(covered),
        height=height,
        width=width,
        margin=margin,
        rows=rows,
        MARGIN=margin > 0,
        BH=down,
        BW=across,
        num_warps=max(down * across // WARP_PIXELS, 1),
    )
    new_keep = allocator(free, free.shape, torch.bool)

    def launch(free: Tensor, covered: Tensor | None) -> Tensor:
        keep = new_keep()
        mark(free, covered, keep)
        return keep

    return launch
