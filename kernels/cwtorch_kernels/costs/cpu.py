"""Prepares and launches the Numba kernels for regional costs. `reference.py` describes the ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import REGISTERS, empty, spec
from cwtorch_kernels.costs import cpu_blocks as blocks
from cwtorch_kernels.costs import cpu_bytes
from cwtorch_kernels.costs.bytewise import suits_byte_sums
from cwtorch_kernels.costs.cpu_backward import backward_kernel
from cwtorch_kernels.costs.cpu_blocks import ENTRY, Form, Plan, Specs
from cwtorch_kernels.costs.cpu_grid import grid_kernel
from cwtorch_kernels.costs.cpu_refine import RUN, Walk, refine_kernel
from cwtorch_kernels.costs.cpu_regions import regions_kernel
from cwtorch_kernels.costs.cpu_routes import Bands, choices, route
from cwtorch_kernels.costs.reference import ROUNDING, Gradients, witness_count
from cwtorch_kernels.jit import Launch
from cwtorch_kernels.operands import ANY_STRIDES, addresses, column_step, lanes_for, reading, steps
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
SAMPLE_SUMS = 1 << 11
"""Column sums that a probe holds at once."""
LINE, PAGE = 64, 4096
_LOSSES = {"rmse": blocks.RMSE, "mae": blocks.MAE, "max": blocks.MAX, "peak": blocks.PEAK}
_STRIDED: dict[str, Any] = {"edited": 4, "witnesses": 4, "members": 1, "keep": 1, "support": 1}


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
    itemsize: int
    """Of the witnesses."""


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
    bare_grid = layout == blocks.GRID and not backward and keep is None and warps is None
    if bare_grid and _interleaved(edited) and _interleaved(images):  # wider images of one channel need no shuffles
        edited, images = (each.movedim(-3, -1).flatten(-2).unsqueeze(-3) for each in (edited, images))

    (channels, height, width), working, (gain, bias, low, span) = edited.shape[1:], support.dtype, map(float, levels)
    lanes = LANES if backward else lanes_for(working, width)
    in_range = edited.dtype == images.dtype == torch.uint8 and (gain, bias, low, span) == (1, 0, 0, 255)
    planar = layout == blocks.GRID and sampler == blocks.STORED and column_step(images) == 1 and not backward
    together, vectors = 1 if planar else channels, -(-width // lanes)
    form = Form(
        channels=together,
        planes=channels // together,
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
        vectors=vectors if vectors <= REGISTERS and not backward else 0,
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
        levels=(gain, bias, low, span),
        edit=steps(edited),
        witness=steps(images),
        members=steps(members if members.dim() == 4 else members.unsqueeze(1)),
        boxes=steps(boxes),
        keep=steps(keep, 3),
        support=steps(support),
    )
    work = edited.numel() * count * (4 if sampler == blocks.WARPED else 1)
    return _Setup(form, specs, plan, (pairs, count, roles), work, images.element_size())


def _bands(setup: _Setup, grid: Sequence[int]) -> tuple[Bands, Tensor]:
    """The grid's bands, and the edges of its columns."""
    (form, _, plan, _, _, itemsize), (bands, columns) = setup, grid
    merged = plan.channels // (form.channels * form.planes)
    edges = np.arange(columns + 1, dtype=np.int64) * (plan.width // merged) // columns * merged
    group = max(PAGE // (plan.width * itemsize), 1) if form.sampler == blocks.STORED else 1
    pieces = max(round(plan.height // bands / plan.rows), 1)
    return Bands(plan.height, bands, pieces, form.planes, group), torch.from_numpy(edges)


def _every_cell(setup: _Setup, grid: Sequence[int], step: int) -> Callable[[Sequence[Tensor | None]], None]:
    """A launch that reads all cells at one step. It takes the common nine tensors and the table."""
    form, specs, plan, (pairs, count, roles), work, _ = setup
    if form.layout != blocks.GRID:
        run = _regions(setup, sparse=False, step=step)
        return lambda tensors: run(plan, step, addresses((*tensors, None)))
    bands, edges = _bands(setup, grid)
    together = plan.rows * bands.count // plan.height if step == 1 else SAMPLE_SUMS // plan.pitch
    together = 1 if step == 1 and bands.pieces > 1 else min(max(together, 1), bands.count)
    tables = edges, *route(bands, step, together, plan.lead, plan.witness)
    scratch = together * plan.pitch + form.lanes, LANES * form.lanes, plan.tile * (roles + 2 * LANES), plan.tile
    run = Launch(grid_kernel(form, specs), pairs * count, work // step, scratch)
    constants = plan, grid[1], len(tables[1]), 1.0 if step == 1 else 1 - ROUNDING
    return lambda tensors: run(*constants, addresses((*tensors, *tables)))


def _regions(setup: _Setup, *, sparse: bool, step: int = 1) -> Launch:
    (pairs, count, roles), plan = setup.shape, setup.plan
    scratch = plan.rows * plan.pitch, ENTRY * roles, plan.tile * roles + LANES, plan.tile
    kernel = regions_kernel(setup.form, setup.specs, sparse)
    return Launch(kernel, pairs * count, setup.work // step, scratch, chunk=count if sparse and pairs > 8 else None)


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
    grid, shifts = constants["grid"], (0, 0) if given.warps is None else constants["shifts"]
    in_levels = tuple(constants["levels"]) == (1, 0, 0, 255) and given.support.dtype == torch.float32
    if in_levels and suits_byte_sums(*given[:2], loss=constants["loss"], grid=grid, shifts=shifts):
        fills = given.warps is not None and given.known is None
        return cpu_bytes.prepare(
            *given[:2], keep=given.keep, support=given.support, fills=fills, grid=grid, shifts=shifts
        )
    setup, working = _setup(given, **constants), given.support.dtype
    run = _every_cell(setup, grid, step=1)

    def launch(*tensors: Tensor | None) -> Tensor:
        costs = empty(setup.shape, working)
        run((*tensors, costs))
        return costs

    return launch


@_with_dense_source
@reading((*_Inputs._fields, "table", "row_steps"), changes="table", **_STRIDED)
def prepare_refine_costs(*tensors: Any, probe_step: int, **constants: Any) -> Callable[..., None]:
    setup = _setup(_Inputs(*tensors[:9]), **constants)
    form, specs, plan, (pairs, count, _), work, itemsize = setup
    if tensors[10] is None:
        probe = _every_cell(setup, constants["grid"], probe_step)
        return lambda *tensors: probe(tensors[:10])
    if form.layout != blocks.GRID:
        run = _regions(setup, sparse=True)
        return lambda *tensors: run(plan, 0, addresses(tensors))
    (bands, edges), columns = _bands(setup, constants["grid"]), constants["grid"][1]
    together = min(max(min(plan.rows * bands.count // plan.height, pairs * bands.count // 16), 1), bands.count)
    walk, tables = (
        Walk(bands.count, columns, together, plan.lead, LINE // itemsize, bands.group),
        (edges, choices(bands)),
    )
    scratch = plan.pitch + form.lanes, LANES * form.lanes, columns + LANES, RUN * (count * together * columns + 1)
    kernel = refine_kernel(form._replace(vectors=0), specs)
    run = Launch(kernel, pairs * -(-bands.count // together), work, scratch, chunk=1)
    return lambda *tensors: run(plan, walk, addresses((*tensors, *tables)))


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
    form, specs, plan, (pairs, _, roles), work, _ = _setup(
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
