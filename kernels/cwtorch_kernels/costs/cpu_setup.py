"""From the signatures of a cost op's tensors to the form of its Numba kernel and the plan that it follows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import spec
from cwtorch_kernels.costs import cpu_blocks as blocks
from cwtorch_kernels.costs.cpu_blocks import Form, Plan, Specs
from cwtorch_kernels.costs.cpu_routes import Bands
from cwtorch_kernels.costs.reference import witness_count
from cwtorch_kernels.operands import column_step, lanes_for, steps
from cwtorch_kernels.simd import LANES

BLOCK, PLANAR_BLOCK = 1 << 14, 1 << 16
"""Values of the edit that all witnesses visit before a kernel moves on; and those where it needs no plane of errors."""
LONGEST_SUM = 256
"""Rows in a block, whose errors are added one by one."""
TILE = 1 << 15
"""Cells whose sums are held at once."""
AHEAD = 8192
"""How many bytes ahead of the reads a witness is prefetched, over all its channels. Other roles than a grid's
have smaller blocks, and take a quarter."""
UNROLLED = (2, 4)
"""The rows, in vectors, that get a kernel of their own: those of digits and thumbnails, which come in thousands."""
_LOSSES = {"rmse": blocks.RMSE, "mae": blocks.MAE, "max": blocks.MAX, "peak": blocks.PEAK}


class Inputs(NamedTuple):
    """The tensors that every cost op begins with."""

    edited: Tensor
    witnesses: Tensor
    warps: Tensor | None
    known: Tensor | None
    members: Tensor
    boxes: Tensor
    keep: Tensor | None
    support: Tensor
    scales: Tensor | None = None


class Setup(NamedTuple):
    form: Form
    specs: Specs
    plan: Plan
    shape: tuple[int, int, int]
    """Of the table."""
    work: int
    itemsize: int
    """Of the witnesses."""
    planes: int
    """The groups of channels that are read in turn."""


def _interleaved(images: Tensor) -> bool:
    return 1 < images.stride(-1) == images.shape[-3] and images.stride(-3) == 1


def setup_for(
    given: Inputs,
    *,
    loss: str,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    check_range: bool = False,
    backward: bool = False,
) -> Setup:
    edited, images, warps, known, members, boxes, keep, support, _ = given
    (pairs, colours, *size), count, roles = edited.shape, witness_count(images, warps), boxes.shape[1]
    images = images if images.dim() == 5 else images.unsqueeze(1)
    sampler = blocks.STORED if warps is None else blocks.SHIFTED if shifts else blocks.WARPED
    layout = blocks.LABELS if members.dim() == 3 else blocks.MASKS if members.dtype == torch.bool else blocks.WEIGHTS
    if grid and grid[0] <= size[0] and grid[1] <= size[1]:
        layout = blocks.GRID
    bare_grid = layout == blocks.GRID and not backward and keep is None and warps is None
    if bare_grid and _interleaved(edited) and _interleaved(images):  # wider images of one channel need no shuffles
        edited, images = (each.movedim(-3, -1).flatten(-2).unsqueeze(-3) for each in (edited, images))

    (channels, height, width), working, (gain, bias, low, span) = (
        edited.shape[1:],
        support.dtype,
        map(float, pixel_scale),
    )
    lanes = LANES if backward else lanes_for(working)
    in_range = edited.dtype == images.dtype == torch.uint8 and (gain, bias, low, span) == (1, 0, 0, 255)
    planar = layout == blocks.GRID and sampler == blocks.STORED and column_step(images) == 1 and not backward
    together, vectors = 1 if planar else channels, -(-width // lanes)
    form = Form(
        channels=together,
        sampler=sampler,
        layout=layout,
        loss=_LOSSES[loss],
        masked=int(keep is not None),
        bordered=int(known is not None),
        mixed=int(gain != 1 or bias != 0),
        fills=int(sampler == blocks.WARPED and low != 0),
        ranged=int(check_range and not in_range),
        edit_step=column_step(edited),
        witness_step=column_step(images),
        lanes=lanes,
        narrow=int(width < lanes and not backward),
        vectors=vectors if layout == blocks.GRID and vectors in UNROLLED and not backward else 0,
    )
    specs = Specs(
        table=spec(working),
        plane=spec(working, lanes=lanes),
        edit=spec(edited.dtype, working, form.edit_step, lanes),
        witness=spec(images.dtype, working, form.witness_step, lanes),
        members=spec(members.dtype, working, lanes=lanes),
        keep=spec(torch.bool, torch.int32, lanes=lanes),
    )
    lead = -(-(AHEAD if layout == blocks.GRID else AHEAD // 4) // (together * width * images.element_size()))
    ahead = lead * images.stride(-2)
    if lead >= height and together > 1 and sampler == blocks.STORED:  # the same pixel of the next witness
        ahead = images.stride(int(count > 1))
    plan = Plan(
        count=count,
        roles=roles,
        height=height,
        width=width,
        source_size=(images.shape[-2], images.shape[-1]),
        rows=min(max((PLANAR_BLOCK if planar else BLOCK) // (channels * width), 4), height, LONGEST_SUM),
        pitch=vectors * lanes if layout == blocks.GRID and not backward else (vectors + 2) * lanes,
        tile=min(max(TILE // roles, 8), count),
        lead=lead,
        ahead=ahead,
        channels=colours,
        pixel_scale=(gain, bias, low, span),
        edit=steps(edited),
        witness=steps(images),
        members=steps(members if members.dim() == 4 else members.unsqueeze(1)),
        boxes=steps(boxes),
        keep=steps(keep, 3),
        support=steps(support),
    )
    work = edited.numel() * count * (4 if sampler == blocks.WARPED else 1)
    return Setup(form, specs, plan, (pairs, count, roles), work, images.element_size(), channels // together)


def bands_of(setup: Setup, grid: Sequence[int]) -> tuple[Bands, Tensor]:
    """The grid's bands, and the edges of its columns."""
    form, plan, (bands, columns) = setup.form, setup.plan, grid
    merged = plan.channels // (form.channels * setup.planes)
    edges = np.arange(columns + 1, dtype=np.int64) * (plan.width // merged) // columns * merged
    pieces = max(round(plan.height // bands / plan.rows), 1)
    return Bands(plan.height, bands, pieces, setup.planes), torch.from_numpy(edges)
