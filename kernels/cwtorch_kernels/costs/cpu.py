"""Launches the Numba kernels for regional costs. `reference.py` describes the arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import spec, view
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


def _rows(tensor: Tensor, widest_step: int) -> Tensor:
    """`tensor`, copied if the pixels of a row lie further apart than a kernel can read."""
    return tensor if 1 <= tensor.stride(-1) <= widest_step else tensor.clone(memory_format=torch.contiguous_format)


class _Launch:
    """What both kernels take. It holds any copies that it had to make for as long as they run."""

    def __init__(
        self,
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
    ) -> None:
        sampler = STORED if warps is None else SHIFTED if whole else WARPED
        layout = GRID if table else LABELS if members.dim() == 3 else MASKS if members.dtype == torch.bool else WEIGHTS
        edited, witnesses = _rows(edited, 4), witnesses.contiguous() if sampler == WARPED else _rows(witnesses, 4)
        members, keep = _rows(members, 1), None if keep is None else _rows(keep, 1)
        warps, boxes = None if warps is None else warps.contiguous(), boxes.contiguous()
        self.held = edited, witnesses, warps, members, boxes, keep

        pairs, channels, height, width = edited.shape
        count, roles = witnesses.shape[1] if warps is None else warps.shape[0], boxes.shape[1]
        self.shape, self.work = (pairs, count, roles), pairs * count * channels * height * width
        self.rows, self.pitch = min(max(BLOCK // (channels * width), 4), height), (width // LANES + 2) * LANES
        depth = 16 if width <= 64 else 1
        e, w, r = view(edited), view(witnesses), view(members)
        mixed = levels[0] != 1 or levels[1] != 0
        self.form = Form(
            channels, sampler, layout, _LOSSES[loss], int(keep is not None), int(mixed), e[-1], w[-1], depth
        )
        self.specs = (
            spec(working),
            spec(edited.dtype, working, e[-1]),
            spec(witnesses.dtype, working, w[-1]),
            spec(members.dtype, working),
        )
        sizes = (count, roles, height, width, *witnesses.shape[3:], self.rows, self.pitch)
        r = r[:5] if layout >= MASKS else (*r[:3], 0, r[3])
        self.arguments = (sizes, tuple(levels), e, w, view(warps, 2), r, view(boxes), view(keep, 3))

    def run(self, kernel: Callable[..., None], items: int, extra: int, *arguments: Any) -> None:
        """Each thread gets scratch for a plane, a list of roles, the ends of bands and `extra` more numbers."""
        sizes = self.rows * self.pitch, ENTRY * self.shape[2], self.rows, extra
        run_with_scratch(kernel, items, self.work, sizes, *self.arguments, *arguments)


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
    peaked = loss == "peak"
    launch = _Launch(
        edited, witnesses, warps, members, boxes, keep, loss, table and not peaked, whole, levels, support.dtype
    )
    pairs, count, _ = launch.shape
    ranged = not (edited.dtype == witnesses.dtype == torch.uint8 and levels == [1, 0, 0, 255])
    kernel = forward_kernel(launch.form, launch.specs, ranged, wanted is not None)
    support, wanted = support.contiguous(), None if wanted is None else wanted.contiguous()
    out, stray = support.new_empty(launch.shape), support.new_zeros(pairs, dtype=torch.bool)
    peaks = support.new_empty(launch.shape if peaked else 0, dtype=torch.int64)
    outputs = (out.data_ptr(), out.numel(), stray.data_ptr(), peaks.data_ptr())
    launch.run(kernel, pairs * count, count * LANES, view(support), view(wanted, 3), outputs)
    if peaked:
        peaks = torch.where((out > 0) & out.isfinite(), peaks, -1)
    return out, stray, peaks


def _gradient(like: Tensor, needed: bool) -> Tensor:
    """Uninitialised memory from NumPy, which asks for huge pages: page faults cost more than the kernel does."""
    if not (needed and like.numel()):
        return like.new_empty(like.shape if needed else 0)
    memory = torch.from_numpy(np.empty(like.numel() * like.element_size(), np.uint8)).untyped_storage()
    return like.new_empty(0).set_(memory, 0, like.shape)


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
    launch = _Launch(
        edited, witnesses, warps, members, boxes, keep, loss, table, whole and not scatters, levels, working
    )
    to_edit = _gradient(edited, needs[0])
    to_witnesses = slopes.new_zeros(witnesses.shape) if scatters else _gradient(witnesses, needs[1])
    specs = (*launch.specs, spec(to_edit.dtype, working), spec(to_witnesses.dtype, working))
    kernel = backward_kernel(launch.form, specs, tuple(needs))
    pairs, channels, height, _ = edited.shape
    rows = height if scatters else launch.rows  # the rows of one pair scatter into the same source
    slopes, outputs = slopes.contiguous(), (to_edit.data_ptr(), to_witnesses.data_ptr())
    launch.run(kernel, pairs * -(-height // rows), channels * launch.rows * launch.pitch, view(slopes), outputs, rows)
    return to_edit, to_witnesses.to(witnesses.dtype)
