"""Prepares and launches the Numba kernels for regional costs. `reference.py` describes the ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import empty, spec
from cwtorch_kernels.costs import cpu_blocks as blocks
from cwtorch_kernels.costs.cpu_backward import backward_kernel
from cwtorch_kernels.costs.cpu_blocks import ENTRY, Form, Plan, Specs
from cwtorch_kernels.costs.cpu_grid import RUN, Grid, grid_kernel, refine_kernel
from cwtorch_kernels.costs.cpu_regions import regions_kernel
from cwtorch_kernels.costs.reference import Gradients, witness_count
from cwtorch_kernels.jit import Launch
from cwtorch_kernels.operands import ANY_STRIDES, addresses, column_step, lanes_for, reading, steps
from cwtorch_kernels.simd import LANES

BLOCK = 1 << 14
"""Values of the edit that all witnesses visit before a kernel moves on."""
TILE = 1 << 15
"""Cells whose sums are held at once."""
AHEAD = 2048
"""How many bytes ahead of the reads a witness is prefetched, over all its channels."""
LINE = 64
_LOSSES = {"rmse": blocks.RMSE, "mae": blocks.MAE, "max": blocks.MAX, "peak": blocks.PEAK}
_STRIDED = {"edited": 4, "witnesses": 4, "members": 1, "keep": 1, "support": 1}


class _Inputs(NamedTuple):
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


class _Setup(NamedTuple):
    form: Form
    specs: Specs
    plan: Plan
    shape: tuple[int, int, int]
    """Of the table."""
    work: int


def _interleaved(images: Tensor) -> bool:
    return 1 < images.stride(-1) == images.shape[-3] and images.stride(-3) == 1


def _setup(
    given: _Inputs,
    *,
    loss: str,
    levels: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    check_range: bool = False,
    backward: bool = False,
) -> _Setup:
    edited, images, warps, known, members, boxes, keep, support, _ = given
    (pairs, colours, *size), count, roles = edited.shape, witness_count(images, warps), boxes.shape[1]
    images = images if images.dim() == 5 else images.unsqueeze(1)
    sampler = blocks.STORED if warps is None else blocks.SHIFTED if shifts else blocks.WARPED
    layout = blocks.LABELS if members.dim() == 3 else blocks.MASKS if members.dtype == torch.bool else blocks.WEIGHTS
    if grid and grid[0] <= size[0] and grid[1] <= size[1]:
        layout = blocks.GRID
    if layout == blocks.GRID and not backward and keep is None and warps is None:
        if _interleaved(edited) and _interleaved(images):  # then they are wider images of one channel, with no shuffles
            edited, images = (each.movedim(-3, -1).flatten(-2).unsqueeze(-3) for each in (edited, images))

    (channels, height, width), working, (gain, bias, low, span) = edited.shape[1:], support.dtype, map(float, levels)
    lanes = LANES if backward or sampler == blocks.WARPED else lanes_for(working, width)
    in_range = edited.dtype == images.dtype == torch.uint8 and (gain, bias, low, span) == (1, 0, 0, 255)
    form = Form(
        channels=channels,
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
        small=int(width <= 64 and height <= 128 and not backward),
    )
    specs = Specs(
        table=spec(working),
        plane=spec(working, lanes=lanes),
        edit=spec(edited.dtype, working, form.edit_step, lanes),
        witness=spec(images.dtype, working, form.witness_step, lanes),
        members=spec(members.dtype, working, lanes=lanes),
        keep=spec(torch.bool, torch.int32, lanes=lanes),
    )
    ahead = (1 + AHEAD // (channels * width * images.element_size())) * images.stride(-2)
    if form.small and sampler == blocks.STORED:  # the same pixel of a later witness
        ahead = (1 + AHEAD // (channels * height * width * images.element_size())) * images.stride(int(count > 1))
    plan = Plan(
        count=count,
        roles=roles,
        height=height,
        width=width,
        source_size=(images.shape[-2], images.shape[-1]),
        rows=min(max(BLOCK // (channels * width), 4), height),
        pitch=(width // lanes + 2) * lanes,
        tile=min(max(TILE // roles, 8), count),
        ahead=ahead,
        channels=colours,
        levels=(gain, bias, low, span),
        edit=steps(edited),
        witness=steps(images),
        members=steps(members if members.dim() == 4 else members.unsqueeze(1)),
        boxes=steps(boxes),
        keep=steps(keep, 3),
        support=steps(support),
    )
    work = edited.numel() * count * (4 if sampler == blocks.WARPED else 1)
    return _Setup(form, specs, plan, (pairs, count, roles), work)


def _cut(setup: _Setup, grid: Sequence[int], line: int) -> tuple[Grid, Tensor]:
    """How the grid is walked; and the edges of its columns, followed by those of the bands' pieces."""
    plan, (bands, columns), merged = setup.plan, grid, setup.plan.channels // setup.form.channels
    pieces = max(round(plan.height // bands / plan.rows), 1)
    across = np.arange(columns + 1) * (plan.width // merged) // columns * merged
    tops = np.arange(bands + 1) * plan.height // bands
    down = tops[:-1, None] + np.diff(tops)[:, None] * np.arange(pieces) // pieces
    together = min(max(plan.rows * bands // plan.height, 1), bands) if pieces == 1 else 1
    edges = np.concatenate([across, down.ravel(), [plan.height]]).astype(np.int64)
    return Grid(bands, columns, pieces, together, line), torch.from_numpy(edges)


def _regions(setup: _Setup, sparse: bool, every: int = 1) -> Launch:
    (pairs, count, roles), plan = setup.shape, setup.plan
    scratch = plan.rows * plan.pitch, ENTRY * roles, plan.tile * roles + LANES, plan.tile
    kernel = regions_kernel(setup.form, setup.specs, sparse)
    return Launch(kernel, pairs * count, setup.work // every, scratch, chunk=count if sparse and pairs > 8 else None)


def _with_dense_source(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """A warp that is no shift reads two neighbours in one load, so its source must be contiguous."""

    def prepare_dense(edited: Tensor, witnesses: Tensor, warps: Tensor | None, *rest: Any, **constants: Any) -> Any:
        scatters = constants.get("for_witnesses", False)
        if warps is None or (constants["shifts"] and not scatters) or witnesses.is_contiguous():
            return prepare(edited, witnesses, warps, *rest, **constants)
        launch = prepare(edited, witnesses.contiguous(), warps, *rest, **constants)
        return lambda edited, witnesses, *rest: launch(edited, witnesses.contiguous(), *rest)

    return prepare_dense


@_with_dense_source
@reading(_Inputs._fields, **_STRIDED)
def prepare_role_costs(*tensors: Any, **constants: Any) -> Callable[..., Tensor]:
    given = _Inputs(*tensors)
    setup, working = _setup(given, **constants), given.support.dtype
    form, specs, plan, shape, work = setup
    if form.layout == blocks.GRID:
        grid, edges = _cut(setup, constants["grid"], LINE // given.witnesses.element_size())
        scratch = grid.together * plan.pitch, LANES * form.lanes, plan.tile * (plan.roles + 2 * LANES), plan.tile
        run, walk = Launch(grid_kernel(form, specs), shape[0] * shape[1], work, scratch), grid
    else:
        run, walk, edges = _regions(setup, sparse=False), 1, None

    def launch(*tensors: Tensor | None) -> Tensor:
        costs = empty(shape, working)
        run(plan, walk, addresses((*tensors, costs, edges)))
        return costs

    return launch


@_with_dense_source
@reading((*_Inputs._fields, "table", "row_steps"), changes="table", **_STRIDED)
def prepare_refine_costs(*tensors: Any, probe_step: int, **constants: Any) -> Callable[..., None]:
    given, every = _Inputs(*tensors[:9]), probe_step if tensors[10] is None else 0
    setup = _setup(given, **constants)
    form, specs, plan, (pairs, count, _), work = setup
    if form.layout != blocks.GRID:
        run = _regions(setup, sparse=not every, every=every or 1)
        return lambda *tensors: run(plan, every, addresses(tensors))
    grid, edges = _cut(setup, constants["grid"], LINE // given.witnesses.element_size())
    scratch = plan.pitch, LANES * form.lanes, grid.columns + LANES, RUN * count * grid.columns
    chunk = grid.bands if pairs > 8 else 1  # pairs differ in how much is read
    run = Launch(refine_kernel(form, specs), pairs * grid.bands, work // (every or 1), scratch, chunk)
    return lambda *tensors: run(plan, grid, every, addresses((*tensors, edges)))


@_with_dense_source
@reading(_Inputs._fields, **_STRIDED)
def prepare_worst_pixels(
    *tensors: Any, levels: Sequence[float], shifts: Sequence[int], **_: Any
) -> Callable[..., Tensor]:
    setup = _setup(_Inputs(*tensors), loss="peak", levels=levels, grid=(), shifts=shifts)
    run = _regions(setup, sparse=False)

    def launch(*tensors: Tensor | None) -> Tensor:
        peaks = empty(setup.shape, torch.int64)
        run(setup.plan, 1, addresses((*tensors, None, peaks, None)))
        return peaks

    return launch


@_with_dense_source
@reading((*_Inputs._fields, "costs", "grad", "cells"), grad=ANY_STRIDES, **_STRIDED)
def prepare_cost_gradients(
    *tensors: Any, for_edit: bool, for_witnesses: bool, shifts: Sequence[int], **constants: Any
) -> Callable[..., Gradients]:
    given, grad_steps = _Inputs(*tensors[:9]), (*steps(tensors[10]), 0, 0)[:4]
    working, scatters = given.support.dtype, for_witnesses and given.warps is not None
    form, specs, plan, (pairs, _, roles), work = _setup(
        given, shifts=() if scatters else shifts, backward=True, **constants
    )
    shapes = given.edited.shape if for_edit else 0, given.witnesses.shape if for_witnesses else 0
    dtypes = given.edited.dtype, given.witnesses.dtype
    written = [
        dtype if dtype.is_floating_point else working for dtype in (dtypes[0], working if scatters else dtypes[1])
    ]
    kernel = backward_kernel(form, specs, tuple(spec(dtype, working) for dtype in written), (for_edit, for_witnesses))
    rows = plan.height if scatters else plan.rows  # the rows of one pair scatter into the same source
    scratch = plan.rows * plan.pitch, ENTRY * roles, plan.rows, form.channels * plan.rows * plan.pitch, roles
    run = Launch(kernel, pairs * -(-plan.height // rows), work, scratch)

    def launch(*tensors: Tensor | None) -> Gradients:
        to_edit, to_witnesses = empty(shapes[0], written[0]), empty(shapes[1], written[1])
        if scatters:
            to_witnesses.zero_()
        run(plan, grad_steps, rows, addresses((*tensors, to_edit, to_witnesses)))
        return Gradients(to_edit.to(dtypes[0]), to_witnesses.to(dtypes[1]))

    return launch
