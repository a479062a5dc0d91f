"""The Triton kernel for feature distances. One program takes a block of places, and reads their channels twice."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.features.reference import QUIET
from cwtorch_kernels.launch import Launcher, allocator


@triton.jit
def _tile(
    maps: tl.tensor, s: tl.tuple, b: tl.tensor, c: tl.tensor, y: tl.tensor, x: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return tl.load(maps + c.to(tl.int64)[:, None] * s[1] + (b * s[0] + y * s[2] + x * s[3])[None, :], live, other=0)


@triton.jit
def directions(
    edit: tl.tensor,
    witness: tl.tensor,
    out: tl.tensor,
    e: tl.tuple,
    w: tl.tuple,
    size: tl.int64,
    channels: int,
    height: int,
    width: int,
    QUIET: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BP + tl.arange(0, BP)
    b, y, x = place // width // height, place // width % height, place % width
    one, other = tl.full((BP,), QUIET, out.dtype.element_ty), tl.full((BP,), QUIET, out.dtype.element_ty)
    for first in range(0, channels, BC):
        c = first + tl.arange(0, BC)
        live = (c < channels)[:, None] & (place < size)[None, :]
        ours, theirs = _tile(edit, e, b, c, y, x, live), _tile(witness, w, b, c, y, x, live)
        one, other = one + tl.sum(ours * ours, 0), other + tl.sum(theirs * theirs, 0)
    one, other = 1 / tl.sqrt(one), 1 / tl.sqrt(other)
    total = QUIET * (one - other) * (one - other)
    for first in range(0, channels, BC):
        c = first + tl.arange(0, BC)
        live = (c < channels)[:, None] & (place < size)[None, :]
        gap = _tile(edit, e, b, c, y, x, live) * one[None, :] - _tile(witness, w, b, c, y, x, live) * other[None, :]
        total += tl.sum(gap * gap, 0)
    tl.store(out + place, total / 4, place < size)


def prepare_feature_distance(edit: Tensor, witness: Tensor) -> Callable[..., Tensor]:
    pairs, channels, height, width = edit.shape
    size, new_out = pairs * height * width, allocator(edit, (pairs, height, width))
    run = Launcher(
        directions,
        (triton.cdiv(size, 64),),
        e=edit.stride(),
        w=witness.stride(),
        size=size,
        channels=channels,
        height=height,
        width=width,
        QUIET=QUIET,
        BC=16,
        BP=64,
        enable_fp_fusion=False,  # it would round the two products differently, and equal maps would not give 0
    )

    def launch(edit: Tensor, witness: Tensor) -> Tensor:
        out = new_out()
        run(edit, witness, out)
        return out

    return launch
