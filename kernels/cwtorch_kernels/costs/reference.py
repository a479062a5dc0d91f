"""Regional costs in plain torch. This module defines the op; the kernels must agree with it.

Shapes: B pairs, Q witnesses, M roles, C×H×W images. R stands for B, or 1 where all pairs share a tensor.

    edited     (B,C,H,W)
    witnesses  (B,Q,C,H,W); with `warps`, the sources (B,1,C,H′,W′)
    warps      (Q,6): edit pixel (x, y) shows source point (w₀x + w₁y + w₂, w₃x + w₄y + w₅)
    members    (R,H,W) int32 labels, -1 for no role; or (R,M,H,W) weights
    boxes      (R,M,4) int32 top, bottom, left, right; they enclose the roles, and are empty for empty ones
    keep       (R,H,W) bool: the pixels to audit
    support    (R,M) positive divisors, in the working dtype
    wanted     (B,Q,M) bool: the cells to evaluate; the others are 0
    loss       "rmse", "mae" or "max"; "peak" is "max" that also locates the worst pixels
    table      a promise that the labels form a grid, so that each role fills its box
    whole      a promise that the warps move whole pixels: w₀ = 1, w₁ = w₃ = 0, and the others are integers
    levels     gain and bias that put the edit in the witnesses' units, then the low end and span of those
"""

import torch
from torch import Tensor

SLACK = 0.5
"""How far outside the value range a pixel may lie, as a share of the range. Editors overshoot a little."""


def taps(warps: Tensor, y: Tensor, x: Tensor, height: int, width: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Row, column and bilinear weight of the four source pixels behind (y, x). Outside, the weight is 0."""
    u = warps[0] * x + (warps[1] * y + warps[2])
    v = warps[3] * x + (warps[4] * y + warps[5])
    left, top = u.floor().clamp(0, width - 2), v.floor().clamp(0, height - 2)
    return [
        (
            row.long(),
            column.long(),
            (1 - (v - row).abs()).clamp(min=0) * (1 - (u - column).abs()).clamp(min=0),
        )
        for row in (top, top + 1)
        for column in (left, left + 1)
    ]


def blend(corners: list[tuple[Tensor, Tensor]], low: float) -> Tensor:
    """Mix (value, weight) corners; the weight that is missing goes to `low`."""
    mixed = low * (1 - torch.stack([weight for _, weight in corners]).sum(0))
    for value, weight in corners:
        mixed = torch.addcmul(mixed, value.to(weight.dtype), weight)
    return mixed


def render(source: Tensor, warp: Tensor, height: int, width: int, low: float) -> Tensor:
    """One warp (6,) of `source` (...,H′,W′), as (...,height,width) in the warp's dtype."""
    y = torch.arange(height, device=source.device, dtype=warp.dtype)[:, None]
    x = torch.arange(width, device=source.device, dtype=warp.dtype)
    # A tap with no weight reads a 0 that is put at the end, so that a NaN does not reach its neighbours.
    flat = torch.nn.functional.pad(source.flatten(-2).to(warp.dtype), (0, 1))
    corners = []
    for i, j, weight in taps(warp, y, x, *source.shape[-2:]):
        places = torch.where(weight > 0, i * source.shape[-1] + j, flat.shape[-1] - 1).flatten()
        corners.append((flat.gather(-1, places.expand(*flat.shape[:-1], -1)).unflatten(-1, (height, width)), weight))
    return blend(corners, low)


def finish(pooled: Tensor, support: Tensor, channels: int, loss: str, span: float) -> Tensor:
    """From sums or maxima (B,Q,M) to costs. The root's gradient at 0 is taken as 0."""
    if loss in ("rmse", "mae"):
        pooled = pooled / (channels * support[:, None])
    if loss == "rmse" and pooled.requires_grad:
        regular = (pooled > 0) & pooled.isfinite()
        pooled = torch.where(regular, torch.where(regular, pooled, 1).sqrt(), pooled.detach())
    elif loss == "rmse":
        pooled = pooled.sqrt()
    return pooled / span


def pixel_errors(gap: Tensor, loss: str) -> Tensor:
    """Differences (B,C,H,W) joined over channels, as (B,HW). Those that are not finite pass no gradient."""
    gap = torch.where(gap.isfinite(), gap, gap.detach()).abs().flatten(2)
    return gap.square().sum(1) if loss == "rmse" else gap.sum(1) if loss == "mae" else gap.amax(1)


def pool(errors: Tensor, members: Tensor, roles: int, largest: bool) -> Tensor:
    """Weighted sum or maximum of `errors` (B,P) over each role, as (B,M). Other pixels have no effect."""
    if members.dim() == 3:
        slots = (members.flatten(1).long() + 1).expand_as(errors)
        zeros = errors.new_zeros(len(errors), roles + 1)
        return zeros.scatter_reduce(1, slots, errors, "amax" if largest else "sum")[:, 1:]
    pooled = []
    for weights in members.flatten(2).unbind(1):
        inside = torch.where(weights > 0, errors, 0)
        pooled.append(inside.amax(1) if largest else (inside * weights).sum(1))
    return torch.stack(pooled, 1)


def _locate(errors: Tensor, worst: Tensor, members: Tensor) -> Tensor:
    """The first pixel of each role whose error is the role's `worst`, or -1 if that is 0 or not finite."""
    places = []
    for role in range(worst.shape[1]):
        inside = members == role if members.dim() == 3 else members[:, role] > 0
        places.append((inside.flatten(1) & (errors == worst[:, role, None])).byte().argmax(1))
    return torch.where((worst > 0) & worst.isfinite(), torch.stack(places, 1), -1)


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
    """Costs (B,Q,M); whether a kept pixel is far out of range (B,); for "peak", flat pixel indices (B,Q,M).

    A witness with a pixel that is not finite is not out of range. With `wanted`, a kernel checks the range of
    only the pixels that it reads.
    """
    gain, bias, low, span = levels
    edit = edited.to(support.dtype) * gain + bias
    largest, pooled, peaks = loss in ("max", "peak"), [], []
    stray = torch.zeros(len(edit), dtype=torch.bool, device=edit.device)
    for q in range(witnesses.shape[1] if warps is None else len(warps)):
        if warps is None:
            pair = torch.stack([edit, witnesses[:, q].to(edit.dtype)])
        else:
            pair = torch.stack([edit, render(witnesses[:, 0], warps[q], edit.shape[2], edit.shape[3], low)])
        if keep is not None:
            pair = torch.where(keep[:, None], pair, low)
        reach = (pair.detach() - (low + span / 2)).abs().amax((0, 2, 3, 4))
        stray = stray | ((reach > (0.5 + SLACK) * span) & reach.isfinite())
        errors = pixel_errors(pair[0] - pair[1], loss)
        pooled.append(pool(errors, members, boxes.shape[1], largest))
        if wanted is not None:
            pooled[-1] = torch.where(wanted[:, q], pooled[-1], 0)
        if loss == "peak":
            peaks.append(_locate(errors, pooled[-1], members))
    result = finish(torch.stack(pooled, 1), support, edit.shape[1], loss, span)
    places = torch.stack(peaks, 1) if peaks else result.new_empty(0, dtype=torch.int64)
    return result, stray, places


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
    """Gradients of Σ slopes · (the weighted sum of d²/2, or of |d|), for the edit and for the witnesses.

    `slopes` is (B,Q,M). A gradient that `needs` does not ask for is empty. A pixel with no slope gets 0,
    whatever it holds.
    """
    gain, bias, low, _ = levels
    height, width = edited.shape[2:]
    edit = edited.to(slopes.dtype) * gain + bias
    to_edit = slopes.new_zeros(edited.shape)
    to_witnesses = slopes.new_zeros(witnesses.shape if needs[1] else 0)
    y, x = torch.arange(height, device=edit.device)[:, None], torch.arange(width, device=edit.device)
    for q, row in enumerate(slopes.unbind(1)):
        if members.dim() == 3:
            slots = (members.flatten(1).long() + 1).expand(len(row), -1)
            slope = torch.nn.functional.pad(row, (1, 0)).gather(1, slots).view(-1, 1, height, width)
        else:
            slope = (row[:, :, None, None] * members).sum(1, keepdim=True)
        if keep is not None:
            slope = slope * keep[:, None]
        gap = edit - (witnesses[:, q] if warps is None else render(witnesses[:, 0], warps[q], height, width, low))
        gap = torch.where(gap.isfinite(), gap, 0)
        pull = slope * (gap if loss == "rmse" else gap.sign())
        to_edit = to_edit + gain * pull
        if needs[1] and warps is None:
            to_witnesses[:, q] = -pull
        elif needs[1] and warps is not None:
            for i, j, weight in taps(warps[q], y, x, *witnesses.shape[-2:]):
                places = (i * witnesses.shape[-1] + j).flatten()
                to_witnesses.flatten(3)[:, 0].index_add_(2, places, (-pull * weight).flatten(2))
    return (to_edit if needs[0] else slopes.new_empty(0)).to(edited.dtype).contiguous(), to_witnesses.to(
        witnesses.dtype
    )
