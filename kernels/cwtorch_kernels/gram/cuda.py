"""The Triton kernel for regional Gram matrices. One program sums a block of one matrix over its role's box."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.dispatch import member_strides, strides
from cwtorch_kernels.gram.reference import allocate
from cwtorch_kernels.launch import Launcher, allocator

PRODUCTS = 2048
"""float64 sums that a program holds: planes × planes × pixels."""


@triton.jit
def _planes(
    edit: tl.tensor,
    basis: tl.tensor,
    plane_stride: tl.tensor,
    plane: tl.tensor,
    live: tl.tensor,
    count: int,
    planes: int,
    RANGES: tl.constexpr,
) -> tl.tensor:
    """(planes, pixels) as shares of the range: the `count` basis images, ones if there is room, and the edit."""
    ours = (tl.load(edit, live, other=0).to(tl.float64) - tl.full((), RANGES[0], tl.float64)) * tl.full(
        (), 1 / RANGES[1], tl.float64
    )
    theirs = tl.load(basis[None, :] + plane.to(tl.int64) * plane_stride, live[None, :] & (plane < count), other=0).to(
        tl.float64
    )
    theirs = (theirs - tl.full((), RANGES[2], tl.float64)) * tl.full((), 1 / RANGES[3], tl.float64)
    return tl.where(live[None, :], tl.where(plane < count, theirs, tl.where(plane == planes - 1, ours[None, :], 1)), 0)


@triton.jit
def products(
    edited: tl.tensor,
    basis: tl.tensor,
    members: tl.tensor,
    boxes: tl.tensor,
    keep: tl.tensor,
    out: tl.tensor,
    e: tl.tuple,
    w: tl.tuple,
    r: tl.tuple,
    box_stride: int,
    k: tl.tuple,
    count: int,
    planes: int,
    roles: int,
    groups: int,
    depth: int,
    RANGES: tl.constexpr,
    MASKS: tl.constexpr,
    BK: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    """A matrix sums over `depth` channels."""
    matrix = tl.program_id(0).to(tl.int64)
    b, role, group = matrix // groups // roles, matrix // groups % roles, matrix % groups
    i, j = (tl.program_id(1) * BK + tl.arange(0, BK))[:, None], (tl.program_id(2) * BK + tl.arange(0, BK))[:, None]
    box = boxes + b * box_stride + 4 * role
    top, left = tl.load(box), tl.load(box + 2)
    across = tl.maximum(tl.load(box + 3) - left, 0)
    area = tl.maximum(tl.load(box + 1) - top, 0) * across
    total = tl.zeros((BK, BK, BP), tl.float64)
    for first in range(0, area, BP):
        place = first + tl.arange(0, BP)
        y, x = (top + place // across).to(tl.int64), (left + place % across).to(tl.int64)
        member = tl.load(members + b * r[0] + role * r[1] + y * r[2] + x * r[3], place < area, other=0)
        live = (place < area) & (member > 0 if MASKS else member == role)
        if keep is not None:
            live = live & (tl.load(keep + b * k[0] + y * k[1] + x * k[2], live, other=0) != 0)
        for c in range(depth):
            edit = edited + b * e[0] + (group + c) * e[1] + y * e[2] + x * e[3]
            images = basis + b * w[0] + (group + c) * w[2] + y * w[3] + x * w[4]
            rows = _planes(edit, images, w[1], i, live, count, planes, RANGES)
            columns = _planes(edit, images, w[1], j, live, count, planes, RANGES)
            product = rows[:, None, :] * columns[None, :, :]  # before the weight, so that the matrix is symmetric
            total += product * member.to(tl.float64)[None, None, :] if MASKS else product
    tl.store(
        out + (matrix * planes + i) * planes + tl.trans(j), tl.sum(total, 2), (i < planes) & (tl.trans(j) < planes)
    )


def prepare_gram(
    edited: Tensor,
    basis: Tensor,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    split: bool,
    ranges: Sequence[float],
) -> Callable[..., Tensor]:
    like = allocate(edited, basis, members, boxes, keep, split)
    (pairs, roles, groups, planes, _), new_out = like.shape, allocator(like, like.shape)
    block = min(triton.next_power_of_2(planes), 8)
    run = Launcher(
        products,
        (pairs * roles * groups, *[triton.cdiv(planes, block)] * 2),
        e=strides(edited),
        w=strides(basis),
        r=member_strides(members),
        box_stride=strides(boxes.contiguous())[0],
        k=strides(keep, 3),
        count=basis.shape[1],
        planes=planes,
        roles=roles,
        groups=groups,
        depth=edited.shape[1] // groups,
        RANGES=tuple(map(float, ranges)),
        MASKS=members.dim() == 4,
        BK=block,
        BP=PRODUCTS // block**2,
        num_warps=8,
    )

    def launch(
        edited: Tensor, basis: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, *_: object
    ) -> Tensor:
        out = new_out()
        run(edited, basis, members, boxes.contiguous(), keep, out)
        return out

    return launch
