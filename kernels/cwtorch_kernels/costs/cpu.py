"""Launches the Numba kernels for regional costs. `reference.py` describes the arguments."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import empty, spec, view
from cwtorch_kernels.costs.cpu_backward import backward_kernel
from cwtorch_kernels.costs.cpu_blocks import (
    ENTRY,
    GRID,
    LABELS,
    MAE,
    MASKS,
    MAX,
    PEAK,
    RMSE,
    SHIFTED,
    STORED,
    WARPED,
    WEIGHTS,
    Form,
)
from cwtorch_kernels.costs.cpu_forward import forward_kernel
from cwtorch_kernels.jit import run_with_scratch
from cwtorch_kernels.simd import LANES

BLOCK = 1 << 14
"""Values of the edit that all witnesses visit before a kernel moves on, so that they stay in the cache."""
_LOSSES = {"rmse": RMSE, "mae": MAE, "max": MAX, "peak": PEAK}


def readable(tensor: Tensor, widest_step: int) -> Tensor:
    """`tensor`, copied if the pixels of a row lie further apart than a kernel can read."""
    return tensor if 1 <= tensor.stride()[-1] <= widest_step else tensor.clone(memory_format=torch.contiguous_format)


def _interleaved(images: Tensor) -> bool:
    return 1 < images.stride()[-1] == images.shape[-3] and images.stride()[-3] == 1


class _Plan(NamedTuple):
    """What follows from shapes and dtypes alone."""

    form: Form
    specs: tuple[str, ...]
    sizes: tuple[int, ...]
    cells: tuple[int, int, int]
    work: int
    rows: int
    """Of a block."""
    scratch: tuple[int, int, int]
    """Words for a plane, a list of roles, and the ends of bands."""


@lru_cache(256)
def _plan(
    shapes: tuple[Any, ...],
    dtypes: tuple[torch.dtype, ...],
    steps: tuple[int, int],
    sampler: int,
    layout: int,
    loss: str,
    masked: bool,
    levels: tuple[float, ...],
) -> _Plan:
    ((pairs, channels, height, width), source, count, roles), (gain, bias, low, _) = shapes, levels
    rows, pitch = min(max(BLOCK // (channels * width), 4), height), (width // LANES + 2) * LANES
    mixed, fills = int(gain != 1 or bias != 0), int(sampler == WARPED and low != 0)
    form = Form(
        channels, sampler, layout, _LOSSES[loss], int(masked), mixed, fills, *steps, 16 if width * channels <= 48 else 1
    )
    specs = tuple(spec(dtype, dtypes[0], step) for dtype, step in zip(dtypes, (1, *steps, 1), strict=True))
    sizes, work = (count, roles, height, width, *source[3:], rows, pitch), pairs * count * channels * height * width
    return _Plan(form, specs, sizes, (pairs, count, roles), work, rows, (rows * pitch, ENTRY * roles, rows))


def _prepared(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    loss: str,
    table: bool,
    whole: bool,
    levels: list[float],
    working: torch.dtype,
) -> tuple[_Plan, tuple[Any, ...], object]:
    """The plan, the arguments that both kernels begin with, and the tensors to hold while one runs."""
    sampler = STORED if warps is None else SHIFTED if whole else WARPED
    layout = GRID if table else LABELS if members.dim() == 3 else MASKS if members.dtype == torch.bool else WEIGHTS
    edited, witnesses = readable(edited, 4), witnesses.contiguous() if sampler == WARPED else readable(witnesses, 4)
    keep, warps = None if keep is None else readable(keep, 1), None if warps is None else warps.contiguous()
    boxes, r = boxes.contiguous(), view(None, 3)
    if not table:
        members = readable(members, 1)
        r = view(members)[:5] if layout >= MASKS else (*view(members)[:3], 0, members.stride(1))
    e, w, source, scale = view(edited), view(witnesses), witnesses.shape, tuple(levels)
    shapes = edited.shape, source, source[1] if warps is None else warps.shape[0], boxes.shape[1]
    dtypes = working, edited.dtype, witnesses.dtype, members.dtype
    plan = _plan(shapes, dtypes, (e[-1], w[-1]), sampler, layout, loss, keep is not None, scale)
    arguments = plan.sizes, scale, e, w, view(warps, 2), r, view(boxes), view(keep, 3)
    return plan, arguments, (edited, witnesses, warps, members, boxes, keep)


def costs(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    support: Tensor,
    wanted: Tensor | None,
    loss: str,
    table: bool,
    whole: bool,
    levels: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    peaked, working = loss == "peak", support.dtype
    table = table and not peaked
    if table and keep is None and warps is None and _interleaved(edited) and _interleaved(witnesses):
        # On a bare grid, channels-last images are just wider images of one channel, which need no shuffles.
        channels = edited.shape[1]
        edited, witnesses = (images.movedim(-3, -1).flatten(-2).unsqueeze(-3) for images in (edited, witnesses))
        boxes, support = boxes * boxes.new_tensor([1, 1, channels, channels]), support * channels
    plan, arguments, _held = _prepared(
        edited, witnesses, warps, members, boxes, keep, loss, table, whole, levels, working
    )
    pairs, count, _ = plan.cells
    ranged = not (edited.dtype == witnesses.dtype == torch.uint8 and levels == [1, 0, 0, 255])
    kernel = forward_kernel(plan.form, plan.specs, ranged, wanted is not None)
    support, wanted = support.contiguous(), None if wanted is None else wanted.contiguous()
    out, peaks = empty(plan.cells, working), empty(plan.cells if peaked else 0, torch.int64)
    stray = torch.from_numpy(np.zeros(pairs, np.bool_))
    outputs = (out.data_ptr(), out.numel(), stray.data_ptr(), peaks.data_ptr())
    scratch = (*plan.scratch, count * LANES)
    run_with_scratch(kernel, pairs * count, plan.work, scratch, *arguments, view(support), view(wanted, 3), outputs)
    return out, stray, torch.where((out > 0) & out.isfinite(), peaks, -1) if peaked else peaks


def _gradient(like: Tensor, needed: bool) -> Tensor:
    return empty(like.shape, like.dtype) if needed else like.new_empty(0)


def costs_backward(
    slopes: Tensor,
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    loss: str,
    table: bool,
    whole: bool,
    levels: list[float],
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    working, scatters = slopes.dtype, needs[1] and warps is not None
    whole = whole and not scatters
    plan, arguments, _held = _prepared(
        edited, witnesses, warps, members, boxes, keep, loss, table, whole, levels, working
    )
    to_edit = _gradient(edited, needs[0])
    to_witnesses = slopes.new_zeros(witnesses.shape) if scatters else _gradient(witnesses, needs[1])
    written = (spec(to.dtype if to.is_floating_point() else working, working) for to in (to_edit, to_witnesses))
    specs = (*plan.specs, *written)
    kernel = backward_kernel(plan.form, specs, tuple(needs))
    pairs, channels, height, _ = edited.shape
    rows = height if scatters else plan.rows  # the rows of one pair scatter into the same source
    slopes, outputs = slopes.contiguous(), (to_edit.data_ptr(), to_witnesses.data_ptr())
    scratch = (*plan.scratch, channels * plan.scratch[0])
    run_with_scratch(kernel, pairs * -(-height // rows), plan.work, scratch, *arguments, view(slopes), outputs, rows)
    return to_edit, to_witnesses.to(witnesses.dtype)
