"""Launches the Triton kernels for regional costs. `reference.py` describes the arguments."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from cwtorch_kernels.costs import cuda_kernels
from cwtorch_kernels.costs.reference import SLACK, finish
from cwtorch_kernels.dispatch import member_strides, strides

THREAD_VALUES = 16
"""Values of a tile that one thread holds. With more, the forward kernel's registers spill."""
SHARE = 1 << 13
"""Pixels of a role that one program takes. It depends on no other pair, so neither do a pair's costs."""


def _images(
    edited: Tensor, witnesses: Tensor, warps: Tensor | None, members: Tensor | None, boxes: Tensor, keep: Tensor | None
) -> tuple[Any, ...]:
    """The arguments that both kernels begin with."""
    boxes, warps = boxes.contiguous(), None if warps is None else warps.contiguous()
    return (
        *(edited, strides(edited), witnesses, strides(witnesses), tuple(witnesses.shape[3:]), warps),
        *(members, member_strides(members), boxes, strides(boxes)[0], keep, strides(keep, 3)),
    )


def _constants(edited: Tensor, members: Tensor, loss: str, whole: bool, levels: list[float]) -> dict[str, Any]:
    # Constants, because a float argument would be rounded to float32.
    scale = dict(zip(("GAIN", "BIAS", "LOW"), map(float, levels), strict=False))
    return {"CHANNELS": edited.shape[1], "LOSS": loss, "WHOLE": whole, "MASKS": members.dim() == 4, **scale}


def _power(size: float, least: int, most: int) -> int:
    return int(max(least, min(triton.next_power_of_2(math.ceil(size)), most)))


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
    pairs, channels, height, width = edited.shape
    count, roles = witnesses.shape[1] if warps is None else warps.shape[0], boxes.shape[1]
    tall, wide = height / math.sqrt(roles), width / math.sqrt(roles)
    aligned = width % 16 == 0 and witnesses.stride(4) == 1
    align = 16 // max(edited.element_size(), witnesses.element_size()) if aligned else 1
    # Gathers, loads that each need an address, and float64 take more registers a value.
    values = THREAD_VALUES // (4 if warps is not None else 1 if aligned else 2) // (support.element_size() // 4)
    across = _power(wide, max(align, 4), 64)
    group = _power(count, 1, 8 if tall * wide < 256 else 4 if warps is None else 1)
    down = _power(tall, 1, max(128 * values // (group * across), 1))
    splits = _power(tall * wide / SHARE, 1, 64)

    pooled = support.new_empty(pairs, count, roles, splits)
    stray = support.new_zeros(pairs, dtype=torch.bool)
    peaks = torch.empty_like(pooled, dtype=torch.int64) if loss == "peak" else None
    _, _, low, span = levels
    if pairs:
        cuda_kernels.forward[(pairs * splits * roles * triton.cdiv(count, group),)](
            *_images(edited, witnesses, warps, None if table else members, boxes, keep),
            *(None if wanted is None else wanted.contiguous(), pooled, stray, peaks, count, roles, width, splits),
            **_constants(edited, members, loss, whole, levels),
            MIDDLE=low + span / 2,
            REACH=(0.5 + SLACK) * span,
            ALIGN=align,
            BQ=group,
            BH=down,
            BW=across,
            num_warps=_power(group * down * across / (32 * values), 1, 8),
        )
    joined = pooled[..., 0] if splits == 1 else pooled.amax(3) if loss in ("max", "peak") else pooled.sum(3)
    result = finish(joined, support, channels, loss, span)
    if peaks is None:
        return result, stray, result.new_empty(0, dtype=torch.int64)
    first = torch.where(pooled == joined[..., None], peaks, height * width).amin(3)
    return result, stray, torch.where((result > 0) & result.isfinite(), first, -1)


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
    pairs, channels, height, width = edited.shape
    to_edit = edited.new_empty(edited.shape if needs[0] else 0)
    shape = witnesses.shape if needs[1] else (0,)
    to_witnesses = witnesses.new_empty(shape) if warps is None else slopes.new_zeros(shape)
    across = _power(width, 4, 128)
    down = _power(height, 1, (1024 if warps is None else 256) // across)
    if pairs:
        cuda_kernels.backward[(pairs * channels * triton.cdiv(height, down) * triton.cdiv(width, across),)](
            *_images(edited, witnesses, warps, members, boxes, keep),
            *(slopes.contiguous(), to_edit if needs[0] else None, to_witnesses if needs[1] else None),
            *(*slopes.shape[1:], height, width),
            **_constants(edited, members, loss, whole, levels),
            BH=down,
            BW=across,
        )
    return to_edit, to_witnesses.to(witnesses.dtype)
