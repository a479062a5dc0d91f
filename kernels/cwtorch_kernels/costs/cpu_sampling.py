"""How the Numba cost kernels read a witness: stored, moved by whole pixels, or warped."""

from typing import Any

import torch
from numba import int32, int64
from torch import Tensor

from cwtorch_kernels.buffers import fetch, neighbours, spec
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.simd import absolute, floor, fma, maximum, minimum, ramp, to_int, where

STORED, SHIFTED, WARPED = range(3)
GRID, LABELS, MASKS = range(3)
BLOCK = 1 << 14
"""Values of the edit that all witnesses visit before the kernel moves on, so that they stay in the cache."""


def readable(images: Tensor, working: torch.dtype, widest_step: int = 4) -> tuple[Tensor, str]:
    """`images` and their spec. Rows must be dense or channels-last; anything else is copied."""
    if not 1 <= images.stride(-1) <= widest_step:
        images = images.clone(memory_format=torch.contiguous_format)
    return images, spec(images.dtype, working, images.stride(-1))


@inlined
def warp_of(sampler: int, warps: Any, q: int, zero: Any) -> Any:
    if sampler == STORED:
        return zero, zero, zero, zero, zero, zero
    return (
        warps[6 * q],
        warps[6 * q + 1],
        warps[6 * q + 2],
        warps[6 * q + 3],
        warps[6 * q + 4],
        warps[6 * q + 5],
    )


@inlined
def locate(sampler: int, warp: Any, y: Any, x: Any, real_y: Any, real_x: Any, source: Any) -> Any:
    """Where the witness's pixels (y, x), (y, x + 1), ... come from. What a sampler leaves unused is not computed."""
    height, width, row_stride, step = source
    if sampler == SHIFTED:
        y, x = int64(warp[4]) * y + int64(warp[5]), x + int64(warp[2])
    columns = ramp(int32(x))
    inside = (columns >= 0) & (columns < (width if 0 <= y < height else 0))

    u = fma(ramp(real_x), warp[0], warp[1] * real_y + warp[2])
    v = fma(ramp(real_x), warp[3], warp[4] * real_y + warp[5])
    left, top = minimum(maximum(floor(u), 0), width - 2), minimum(maximum(floor(v), 0), height - 2)
    u, v = u - left, v - top
    across = maximum(1 - absolute(u), 0), maximum(1 - absolute(u - 1), 0)
    down = maximum(1 - absolute(v), 0), maximum(1 - absolute(v - 1), 0)
    return y * row_stride + x * step, inside, to_int(top) * row_stride + to_int(left), across, down


@inlined
def sample(sampler: int, images: Any, plane: int, row_stride: int, place: Any, low: Any) -> Any:
    """The witness's values at `place`, in the channel that starts at `plane`."""
    offset, inside, corner, across, down = place
    if sampler == STORED:
        return fetch(images, plane + offset)
    if sampler == SHIFTED:
        return where(inside, fetch(images, plane + offset), low)
    a, b = neighbours(images, plane, corner)
    c, d = neighbours(images, plane + row_stride, corner)
    outside = (1 - (across[0] + across[1]) * (down[0] + down[1])) * low
    upper, lower = fma(a, across[0], b * across[1]), fma(c, across[0], d * across[1])
    return fma(upper, down[0], fma(lower, down[1], outside))


@inlined
def roles_in_rows(boxes: Any, first: int, roles: int, top: int, bottom: int, found: Any) -> Any:
    """List (role, top, bottom, left, right) for the boxes that meet these rows; give their number and area."""
    count = area = 0
    for role in range(roles):
        at = first + 4 * role
        upper, lower = (
            boxes[at] if boxes[at] > top else top,
            boxes[at + 1] if boxes[at + 1] < bottom else bottom,
        )
        if upper < lower:
            found[5 * count], found[5 * count + 1], found[5 * count + 2] = role, upper, lower
            found[5 * count + 3], found[5 * count + 4] = boxes[at + 2], boxes[at + 3]
            count += 1
            area += (lower - upper) * (boxes[at + 3] - boxes[at + 2])
    return count, area
