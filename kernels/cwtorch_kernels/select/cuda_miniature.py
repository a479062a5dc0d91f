"""`reference.is_miniature` as a Triton function. Most pictures are cleared by a glance at their middle."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.select import reference

OFF_GRID = tl.constexpr(reference.OFF_GRID)


def describe_source(source: Tensor | None, miniature: Sequence[float]) -> dict[str, Any]:
    """`picture` is ((stride by pair, values), sizes, strides), with axes merged wherever memory allows."""
    if source is None:
        return {"picture": None, "MINIATURE": None}
    sizes: list[int] = []
    steps: list[int] = []
    for step, size in sorted(zip(source.stride()[1:], source.shape[1:], strict=True)):
        if size == 1 or step == 0:
            continue
        if sizes and step == steps[-1] * sizes[-1]:
            sizes[-1] *= size
        else:
            sizes.append(size)
            steps.append(step)
    origin, reach, step_size = map(float, miniature)
    return {
        "picture": ((source.stride(0), math.prod(sizes)), tuple(sizes or [1]), tuple(steps or [0])),
        "MINIATURE": (origin, reach, step_size, torch.finfo(source.dtype).eps / 2 / step_size),
    }


@triton.jit
def _values(source: tl.tensor, picture: tl.tuple, b: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Places count from the picture's middle and wrap around. Those past the last one repeat it."""
    pair_step, size, sizes, steps = picture[0][0], picture[0][1], picture[1], picture[2]
    place = tl.minimum(place.to(tl.int64), size - 1) + size // 2
    place = tl.where(place < size, place, place - size)
    at = source + b * pair_step
    for axis in tl.static_range(len(sizes) - 1):
        at += place % sizes[axis] * steps[axis]
        place //= sizes[axis]
    values = tl.load(at + place * steps[len(sizes) - 1])
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def _beyond_reach(values: tl.tensor, MINIATURE: tl.constexpr) -> tl.tensor:
    origin, reach = tl.full((), MINIATURE[0], values.dtype), tl.full((), MINIATURE[1], values.dtype)
    return tl.where(tl.abs(values - origin) <= reach, 0, 1)


@triton.jit
def _scan(source: tl.tensor, picture: tl.tuple, b: tl.tensor, MINIATURE: tl.constexpr, BS: tl.constexpr) -> tl.tensor:
    """Whether one picture is a miniature, from BS values at a time."""
    start, bright = tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    some = _values(source, picture, b, start)
    origin, step = tl.full((), MINIATURE[0], some.dtype), tl.full((), MINIATURE[2], some.dtype)
    varies, off_grid = tl.zeros((BS,), tl.int1), tl.zeros((BS,), tl.int1)
    while (start < picture[0][1]) & (bright == 0):
        values = _values(source, picture, b, start + tl.arange(0, BS))
        bright = tl.max(_beyond_reach(values, MINIATURE))
        steps = (values - origin) / step
        varies |= values != some
        off_grid |= tl.abs(steps - tl.floor(steps + 0.5)) > tl.abs(values) * MINIATURE[3] + OFF_GRID
        start += BS
    return (bright == 0) & (tl.max(varies.to(tl.int32)) > 0) & (tl.max(off_grid.to(tl.int32)) > 0)


@triton.jit
def is_miniature(
    source: tl.tensor, picture: tl.tuple, b: tl.tensor, MINIATURE: tl.constexpr, BS: tl.constexpr
) -> tl.tensor:
    """For pairs `b` (BB,1,1). The whole program scans each picture that the glance leaves in doubt."""
    glance = _values(source, picture, b, tl.arange(0, min(BS // b.shape[0], 32))[None, None, :])
    doubtful = tl.where(tl.max(_beyond_reach(glance, MINIATURE), 2, keep_dims=True) == 0, b, -1)
    found, pair = tl.zeros(b.shape, tl.int1), tl.max(doubtful)
    while pair >= 0:
        found |= (b == pair) & _scan(source, picture, pair, MINIATURE, BS)
        pair = tl.max(tl.where(doubtful < pair, doubtful, -1))
    return found
