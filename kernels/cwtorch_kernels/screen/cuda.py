"""The Triton kernel for the all-pairs screen. One program takes a source and a tile of candidates."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator

TILE = 32


@triton.jit
def compare(
    witnesses: tl.tensor,
    images: tl.tensor,
    members: tl.tensor,
    boxes: tl.tensor,
    keep: tl.tensor,
    limits: tl.tensor,
    order: tl.tensor,
    states: tl.tensor,
    member_stride: tl.int64,
    box_stride: int,
    keep_stride: int,
    count: int,
    channels: int,
    pixels: int,
    width: int,
    candidates: int,
    roles: int,
    exceptions: int,
    MASKS: tl.constexpr,
    LOSS: tl.constexpr,
    BN: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    real: tl.constexpr = images.dtype.element_ty
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(candidates, BN)
    source, j = program // tiles, program % tiles * BN + tl.arange(0, BN)
    state = tl.zeros((BN,), tl.int32)
    for q in range(count):
        alive = (j < candidates) & (state < 2)
        misses, doubts, turn = tl.zeros((BN,), tl.int32), tl.zeros((BN,), tl.int32), 0
        while (turn < roles) & (tl.max(alive.to(tl.int32)) > 0):
            role = tl.load(order + source * roles + turn)
            box = boxes + source * box_stride + 4 * role
            top, left = tl.load(box), tl.load(box + 2)
            across = tl.maximum(tl.load(box + 3) - left, 0)
            area = tl.maximum(tl.load(box + 1) - top, 0) * across
            pooled = tl.zeros((BN, BP), real)
            for first in range(0, area, BP):
                place = first + tl.arange(0, BP)
                pixel = (top + place // across) * width + left + place % across
                member_at = members + source * member_stride + (role * pixels if MASKS else 0)
                member = tl.load(member_at + pixel, place < area, other=0)
                live = (place < area) & (member > 0 if MASKS else member == role)
                if keep is not None:
                    live = live & (tl.load(keep + source * keep_stride + pixel, live, other=0) != 0)
                both = alive[:, None] & live[None, :]
                for c in range(channels):
                    ours = tl.load(images + (j[:, None] * channels + c) * pixels + pixel[None, :], both, other=0)
                    theirs = tl.load(witnesses + ((source * count + q) * channels + c) * pixels + pixel, live, other=0)
                    gap = tl.abs(ours - theirs[None, :])
                    gap = tl.where(gap == gap, gap * gap if LOSS == "rmse" else gap, float("inf"))
                    if MASKS and LOSS != "max":
                        gap = gap * tl.where(live, member.to(real), 0)[None, :]
                    pooled = tl.maximum(pooled, gap) if LOSS == "max" else pooled + gap
            error = tl.max(pooled, 1) if LOSS == "max" else tl.sum(pooled, 1)
            cell = limits + 2 * ((source * count + q) * roles + role)
            doubts += (error > tl.load(cell)).to(tl.int32)
            misses += (error > tl.load(cell + 1)).to(tl.int32)
            alive = alive & (misses <= exceptions) & (error < float("inf"))
            turn += 1
        state = tl.where(alive, 1 + (doubts <= exceptions).to(tl.int32), state)
    tl.store(states + source * candidates + j, state.to(tl.uint8), j < candidates)


def prepare_screen(
    witnesses: Tensor,
    candidates: Tensor,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    limits: Tensor,
    order: Tensor,
    loss: str,
    exceptions: int,
) -> Callable[..., Tensor]:
    sources, count, channels, height, width = witnesses.shape
    member_stride, box_stride, keep_stride = (
        0 if each is None or len(each) == 1 else each[0].numel() for each in (members, boxes, keep)
    )
    run = Launcher(
        compare,
        (sources * triton.cdiv(len(candidates), TILE),),
        member_stride=member_stride,
        box_stride=box_stride,
        keep_stride=keep_stride,
        count=count,
        channels=channels,
        pixels=height * width,
        width=width,
        candidates=len(candidates),
        roles=boxes.shape[1],
        exceptions=exceptions,
        MASKS=members.dim() == 4,
        LOSS=loss,
        BN=TILE,
        BP=32 if witnesses.dtype == torch.float64 or loss == "max" else 64,  # more would spill registers
        num_warps=8,
    )
    new_states = allocator(witnesses, (sources, len(candidates)), torch.uint8)

    def launch(*arguments: Any) -> Tensor:
        states = new_states()
        run(*(None if each is None else each.contiguous() for each in arguments[:7]), states)
        return states

    return launch
