"""Prepares and launches the Numba kernels for regional costs. `reference.py` describes the ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.buffers import empty, spec
from cwtorch_kernels.costs import cpu_blocks as blocks
from cwtorch_kernels.costs import cpu_bytes
from cwtorch_kernels.costs.bytewise import suits_byte_sums
from cwtorch_kernels.costs.cpu_backward import backward_kernel
from cwtorch_kernels.costs.cpu_blocks import ENTRY
from cwtorch_kernels.costs.cpu_grid import grid_kernel
from cwtorch_kernels.costs.cpu_questions import Shape
from cwtorch_kernels.costs.cpu_regions import regions_kernel
from cwtorch_kernels.costs.cpu_render import warp_images as warp_images
from cwtorch_kernels.costs.cpu_routes import route, stages
from cwtorch_kernels.costs.cpu_runs import RUN, Walk
from cwtorch_kernels.costs.cpu_search import Query, search_kernel
from cwtorch_kernels.costs.cpu_setup import Inputs, Setup, bands_of, setup_for
from cwtorch_kernels.costs.reference import ROUNDING, Gradients
from cwtorch_kernels.jit import Launch
from cwtorch_kernels.operands import ANY_STRIDES, addresses, reading, steps
from cwtorch_kernels.prune.reference import POWERS
from cwtorch_kernels.simd import LANES

LINE = 64
CLOSER_LOOK = 1 / 8
"""The share of a witness's rows that a search samples before it reads them all."""
_STRIDED: dict[str, Any] = {"edited": 4, "witnesses": 4, "members": 1, "keep": 1, "support": 1}


def _grid(setup: Setup, grid: Sequence[int], pairs: int) -> Callable[..., None]:
    """A launch that reads all cells of so many pairs. It takes the common nine tensors, the table, and those pairs."""
    form, plan, (bands, edges) = setup.form, setup.plan, bands_of(setup, grid)
    together = 1 if bands.pieces > 1 else min(max(plan.rows * bands.count // plan.height, 1), bands.count)
    tables = edges, *route(bands, together, plan.lead, plan.witness)
    scratch = together * plan.pitch + form.lanes, LANES * form.lanes, plan.tile * (plan.roles + 2 * LANES), plan.tile
    run = Launch(grid_kernel(form, setup.specs), pairs * plan.count, setup.work * pairs // setup.shape[0], scratch)
    constants = plan, grid[1], len(tables[1])
    return lambda tensors, chosen=None: run(*constants, addresses((*tensors, *tables, chosen)))


def _every_cell(setup: Setup, step: int = 1) -> Callable[..., None]:
    """For other roles than a grid's: a launch that reads all cells at one step. It takes the same tensors."""
    run = _regions(setup, sparse=False, step=step)
    return lambda tensors: run(setup.plan, step, addresses((*tensors, None)))


def _regions(setup: Setup, *, sparse: bool, step: int = 1) -> Launch:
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


def _sums_bytes(
    given: Inputs, *, loss: str, pixel_scale: Sequence[float], grid: Sequence[int], shifts: Sequence[int], **_: Any
) -> bool:
    in_bytes = tuple(pixel_scale) == (1, 0, 0, 255) and given.support.dtype == torch.float32
    return in_bytes and suits_byte_sums(
        *given[:2], loss=loss, grid=grid, shifts=(0, 0) if given.warps is None else shifts
    )


@_with_dense_source
@reading(Inputs._fields, **_STRIDED)
def prepare_role_costs(*tensors: Any, **constants: Any) -> Callable[..., Tensor]:
    given = Inputs(*tensors)
    grid, shifts = constants["grid"], (0, 0) if given.warps is None else constants["shifts"]
    if _sums_bytes(given, **constants):
        fills = given.warps is not None and given.known is None
        return cpu_bytes.prepare(
            *given[:2], keep=given.keep, support=given.support, fills=fills, grid=grid, shifts=shifts
        )
    setup, working = setup_for(given, **constants), given.support.dtype
    run = _grid(setup, grid, setup.shape[0]) if setup.form.layout == blocks.GRID else _every_cell(setup)

    def launch(*tensors: Tensor | None) -> Tensor:
        costs = empty(setup.shape, working)
        run((*tensors, costs))
        return costs

    return launch


@_with_dense_source
@reading((*Inputs._fields, "table", "row_steps"), changes="table", **_STRIDED)
def prepare_refine_costs(*tensors: Any, probe_step: int, **constants: Any) -> Callable[..., None]:
    setup = setup_for(Inputs(*tensors[:9]), **constants)
    if setup.form.layout == blocks.GRID:  # audits search a grid instead, so it has no kernel for this
        every_cost = prepare_role_costs(*tensors[:9], **constants)

        def from_every_cost(*tensors: Any) -> None:
            costs, (table, row_steps) = every_cost(*tensors[:9]), tensors[9:]
            row_steps = torch.full_like(table, probe_step) if row_steps is None else row_steps
            table.copy_(
                torch.where(row_steps > 0, costs * torch.where((row_steps > 1) & (costs > 0), 1 - ROUNDING, 1), table)
            )

        return from_every_cost
    if tensors[10] is None:
        probe = _every_cell(setup, probe_step)
        return lambda *tensors: probe(tensors[:10])
    run = _regions(setup, sparse=True)
    return lambda *tensors: run(setup.plan, 0, addresses(tensors))


@_with_dense_source
@reading((*Inputs._fields, "pixels", "least_pixels", "allowed"), allowed=1, **_STRIDED)
def prepare_search_costs(
    *tensors: Any, threshold: float, exceptions: int, diagnostics: bool, **constants: Any
) -> Callable[..., Tensor]:
    given, (pixels, least_pixels, allowed), grid = Inputs(*tensors[:9]), tensors[9:], constants["grid"]
    setup, working = setup_for(given, **constants), given.support.dtype
    form, plan, (pairs, count, roles) = setup.form, setup.plan, setup.shape
    if form.layout != blocks.GRID or _sums_bytes(given, **constants):
        every_cost = prepare_role_costs(*given, **constants)
        return lambda *tensors: every_cost(*tensors[:9])
    bands, edges = bands_of(setup, grid)
    segments, shares = stages(bands)
    read = torch.tensor(shares, dtype=working, device="cpu")
    tables = edges, segments, read, torch.constant_pad_nd(read ** (-1 / POWERS[constants["loss"]]), (0, LANES))
    pitch, room = -(-roles // LANES) * LANES, RUN * (count * bands.count + roles + 4096)
    shape = Shape(
        witnesses=count,
        roles=roles,
        pitch=pitch,
        columns=grid[1],
        exact=len(shares) - 1,
        closer=next(stage for stage, share in enumerate(shares) if share >= CLOSER_LOOK),
        room=room,
    )
    query = Query(
        rank=exceptions + 1,
        threshold=float(threshold),
        diagnostics=diagnostics,
        pixel_bands=0 if pixels is None else pixels.shape[2],
        pixels=steps(pixels, 3),
        least_pixels=steps(least_pixels),
        allowed=steps(allowed, 2),
    )
    walk = Walk(columns=grid[1], line=LINE // setup.itemsize)
    cells = count * pitch + 2 * LANES
    scratch = plan.pitch + 3 * form.lanes, LANES * form.lanes, *[cells] * 4, pitch + LANES, count, room + RUN, pitch
    run = Launch(search_kernel(form._replace(vectors=0), setup.specs), pairs, setup.work, scratch, chunk=1)

    def launch(*tensors: Tensor | None) -> Tensor:
        costs, given_up = empty(setup.shape, working), empty(pairs, torch.bool)
        run(plan, walk, shape, query, addresses((*tensors, costs, given_up, *tables)))
        if len(chosen := given_up.numpy().nonzero()[0]):
            _grid(setup, grid, len(chosen))((*tensors[:9], costs), torch.from_numpy(chosen))
        return costs

    return launch


@_with_dense_source
@reading(Inputs._fields, **_STRIDED)
def prepare_worst_pixels(
    *tensors: Any, pixel_scale: Sequence[float], shifts: Sequence[int], **_: Any
) -> Callable[..., Tensor]:
    setup = setup_for(Inputs(*tensors), loss="peak", pixel_scale=pixel_scale, grid=(), shifts=shifts)
    run = _regions(setup, sparse=False)

    def launch(*tensors: Tensor | None) -> Tensor:
        peaks = empty(setup.shape, torch.int64)
        run(setup.plan, 1, addresses((*tensors, None, peaks, None)))
        return peaks

    return launch


@_with_dense_source
@reading((*Inputs._fields, "costs", "grad", "cells"), grad=ANY_STRIDES, **_STRIDED)
def prepare_cost_gradients(
    *tensors: Any, for_edit: bool, for_witnesses: bool, shifts: Sequence[int], **constants: Any
) -> Callable[..., Gradients]:
    given, grad_steps = Inputs(*tensors[:9]), (*steps(tensors[10]), 0, 0)[:4]
    working, scatters = given.support.dtype, for_witnesses and given.warps is not None
    form, specs, plan, (pairs, _, roles), work, *_ = setup_for(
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
