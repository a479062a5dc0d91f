"""Launches the Numba kernels for regional costs. `reference.py` describes the arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import spec, view
from cwtorch_kernels.costs.cpu_backward import backward_kernel
from cwtorch_kernels.costs.cpu_forward import forward_kernel
from cwtorch_kernels.costs.cpu_sampling import BLOCK, GRID, LABELS, MASKS, SHIFTED, STORED, WARPED, readable
from cwtorch_kernels.jit import run_ranges
from cwtorch_kernels.simd import LANES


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
        table: bool,
        whole: bool,
        levels: list[float],
        working: torch.dtype,
    ) -> None:
        sampler = STORED if warps is None else SHIFTED if whole else WARPED
        layout = GRID if table else LABELS if members.dim() == 3 else MASKS
        edited, edit_spec = readable(edited, working)
        witnesses, witness_spec = readable(witnesses.contiguous() if sampler == WARPED else witnesses, working)
        members, member_spec = readable(members, working if layout == MASKS else torch.int32, 1)
        keep = None if keep is None else readable(keep, working, 1)[0]
        warps, boxes = None if warps is None else warps.contiguous(), boxes.contiguous()
        self.held = edited, witnesses, warps, members, boxes, keep

        pairs, channels, height, width = edited.shape
        count, roles = witnesses.shape[1] if warps is None else warps.shape[0], boxes.shape[1]
        self.block, self.pitch = (
            min(max(BLOCK // (channels * width), 4), height),
            (width + 2 * LANES - 1) // LANES * LANES,
        )
        self.shape, self.work = (pairs, count, roles), pairs * count * channels * height * width
        self.constants = (str(working)[6:], edit_spec, witness_spec, member_spec, channels, sampler, layout)
        r = view(members)
        self.arguments = (
            (count, roles, height, width, *witnesses.shape[3:], self.block, self.pitch),
            tuple(levels),
            view(edited),
            view(witnesses),
            view(warps, 2),
            r[:5] if layout == MASKS else (*r[:3], 0, r[3]),
            view(boxes),
            view(keep, 3),
        )

    def run(self, kernel: Callable[..., None], items: int, extra: int, *arguments: Any) -> None:
        """Each thread gets scratch for a plane, a list of roles, a slot per row and `extra` more numbers."""
        found = self.block * self.pitch
        slots = found + 5 * self.shape[2]
        rest = (slots + self.block + LANES) // LANES * LANES

        def share(start: int, stop: int) -> None:
            memory = torch.empty(rest + extra, dtype=torch.float64, device="cpu")
            at = memory.data_ptr()
            kernel(start, stop, (at, at + 8 * found, at + 8 * slots, at + 8 * rest), *self.arguments, *arguments)

        if items:
            run_ranges(
                share,
                items,
                self.work,
            )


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
    launch = _Launch(edited, witnesses, warps, members, boxes, keep, table and not peaked, whole, levels, support.dtype)
    pairs, count, _ = launch.shape
    ranged = not (edited.dtype == witnesses.dtype == torch.uint8 and levels == [1, 0, 0, 255])
    kernel = forward_kernel(*launch.constants, loss, keep is not None, ranged, wanted is not None)
    support, wanted = support.contiguous(), None if wanted is None else wanted.contiguous()
    out, stray = support.new_empty(launch.shape), support.new_zeros(pairs, dtype=torch.bool)
    peaks = support.new_empty(launch.shape if peaked else 0, dtype=torch.int64)
    outputs = (out.data_ptr(), out.numel(), stray.data_ptr(), peaks.data_ptr())
    launch.run(kernel, pairs * count, count * LANES, view(support), view(wanted, 3), outputs)
    if peaked:
        peaks = torch.where((out > 0) & out.isfinite(), peaks, -1)
    return out, stray, peaks


def _gradient(like: Tensor, needed: bool) -> Tensor:
    """Uninitialised memory from NumPy, which asks for huge pages: faults cost more than the kernel does."""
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
    launch = _Launch(edited, witnesses, warps, members, boxes, keep, table, whole and not scatters, levels, working)
    to_edit = _gradient(edited, needs[0])
    to_witnesses = slopes.new_zeros(witnesses.shape) if scatters else _gradient(witnesses, needs[1])
    specs = [spec(to.dtype, working) if need else "" for to, need in zip((to_edit, to_witnesses), needs, strict=True)]
    kernel = backward_kernel(*launch.constants, loss, keep is not None, *specs)
    pairs, channels, height, _ = edited.shape
    rows = height if scatters else launch.block  # rows of one pair scatter into the same source
    slopes = slopes.contiguous()
    outputs = (to_edit.data_ptr(), to_witnesses.data_ptr())
    launch.run(
        kernel,
        pairs * -(-height // rows),
        channels * launch.block * launch.pitch,
        view(slopes),
        outputs,
        rows,
    )
    return to_edit, to_witnesses.to(witnesses.dtype)
