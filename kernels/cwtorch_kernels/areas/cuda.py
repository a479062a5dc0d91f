"""The Triton kernels for connected areas: a forest in which every pixel points to an earlier one of its area.

Trees are joined with integer minima, so the result does not depend on the order in which programs run.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator

PIXELS = 256


@triton.jit
def _block(mask: tl.tensor, area: int, width: int, BP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where the program's image begins; its pixels; their flags; and which have the flag of the pixel to their left."""
    program = tl.program_id(0)
    first, pixel = (
        (program // tl.cdiv(area, BP)).to(tl.int64) * area,
        program % tl.cdiv(area, BP) * BP + tl.arange(0, BP),
    )
    flag, inner = tl.load(mask + first + pixel, pixel < area, other=0), (pixel < area) & (pixel % width > 0)
    return first, pixel, flag, inner & (tl.load(mask + first + pixel - 1, inner, other=0) == flag)


@triton.jit
def _larger(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other)


@triton.jit
def point_along_rows(mask: tl.tensor, labels: tl.tensor, area: int, width: int, BP: tl.constexpr) -> None:
    """Each pixel points to the first of its run, or to the last pixel before the block if the run began earlier."""
    first, pixel, _, beside = _block(mask, area, width, BP)
    starts = tl.where(beside, tl.min(pixel, 0) - 1, pixel)
    tl.store(labels + first + pixel, tl.associative_scan(starts, 0, _larger), pixel < area)


@triton.jit
def join_rows(mask: tl.tensor, labels: tl.tensor, area: int, width: int, BP: tl.constexpr) -> None:
    first, pixel, flag, beside = _block(mask, area, width, BP)
    above = mask + first + pixel - width
    waiting = (pixel < area) & (pixel >= width)
    waiting = waiting & (tl.load(above, waiting, other=0) == flag)
    waiting = waiting & ~(beside & (tl.load(above - 1, waiting & beside, other=0) == flag))  # the left pixel joins them
    later, earlier = pixel, pixel - width
    while tl.max(waiting.to(tl.int32), 0) > 0:
        # If `later` was no root, then what it pointed to must be joined to `earlier` in its turn.
        old = tl.atomic_min(labels + first + later, earlier, waiting)
        waiting = waiting & (old != later) & (old != earlier)
        later, earlier = tl.where(waiting, tl.maximum(old, earlier), 0), tl.where(waiting, tl.minimum(old, earlier), 0)


@triton.jit
def find_roots(mask: tl.tensor, labels: tl.tensor, out: tl.tensor, area: int, width: int, BP: tl.constexpr) -> None:
    first, pixel, _, _ = _block(mask, area, width, BP)
    root, moving = pixel, pixel < area
    while tl.max(moving.to(tl.int32), 0) > 0:
        parent = tl.where(moving, tl.load(labels + first + root, moving, other=0), root)
        root, moving = parent, parent != root
    tl.store(out + first + pixel, root, pixel < area)


def prepare_label_areas(mask: Tensor) -> Callable[..., Tensor]:
    (pairs, height, width), new = mask.shape, allocator(mask, mask.shape, torch.int32)
    point, join, find = (
        Launcher(kernel, (pairs * triton.cdiv(height * width, PIXELS),), area=height * width, width=width, BP=PIXELS)
        for kernel in (point_along_rows, join_rows, find_roots)
    )

    def launch(mask: Tensor) -> Tensor:
        mask, forest, out = mask.contiguous(), new(), new()
        point(mask, forest)
        join(mask, forest)
        find(mask, forest, out)
        return out

    return launch
