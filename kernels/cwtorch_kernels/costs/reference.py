"""Regional costs and their gradients in plain torch. This module defines the ops; the kernels must agree with it.

`inputs.py` describes the arguments. Sums are in the dtype of `support`, which `warps` and `scales` share. Images may
have any strides and real dtype, and `known` comes only with `warps`. A pixel that is not audited has no effect,
whatever it holds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SLACK = 0.5
"""How far outside the value range a pixel may lie, as a share of the range. Editors overshoot a little."""
OUT_OF_RANGE = -1.0
"""In place of a cost, where a value lies further out."""
ROUNDING = 1e-4
"""A lower bound is made smaller by this share, because its sum is rounded in another order than the cost's."""


class Gradients(NamedTuple):
    """Contiguous, with the shapes and dtypes of their tensors. One that is not needed is empty."""

    edited: Tensor
    witnesses: Tensor


def taps(warps: Tensor, y: Tensor, x: Tensor, height: int, width: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Row, column and bilinear weight of the four source pixels behind (y, x). Outside, the weight is 0."""
    u = warps[0] * x + (warps[1] * y + warps[2])
    v = warps[3] * x + (warps[4] * y + warps[5])
    left, top = u.floor().clamp(0, width - 2), v.floor().clamp(0, height - 2)
    rows = [(row.long(), (1 - (v - row).abs()).clamp(min=0)) for row in (top, top + 1)]
    columns = [(column.long(), (1 - (u - column).abs()).clamp(min=0)) for column in (left, left + 1)]
    return [(row, column, down * across) for row, down in rows for column, across in columns]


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


def warp_images(source: Tensor, warps: Tensor, *, low: float) -> Tensor:
    """Sources (B,C,H,W) under each of the warps (Q,6), as (B,Q,C,H,W) in the warps' dtype, and `low` outside."""
    return torch.stack([render(source, warp, source.shape[2], source.shape[3], low) for warp in warps], 1)


def known_pixels(rows: Tensor, width: int) -> Tensor:
    """From first and last columns (...,H,2) to flags (...,H,W)."""
    columns = torch.arange(width, device=rows.device, dtype=rows.dtype)
    return (columns >= rows[..., :1]) & (columns < rows[..., 1:])


def root(squares: Tensor) -> Tensor:
    """The square root, whose gradient at 0 is taken as 0."""
    regular = (squares > 0) & squares.isfinite()
    return torch.where(regular, torch.where(regular, squares, 1).sqrt(), squares.detach())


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


def witness_count(witnesses: Tensor, warps: Tensor | None) -> int:
    return warps.shape[0] if warps is not None else witnesses.shape[1] if witnesses.dim() == 5 else 1


def _pairs(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    known: Tensor | None,
    keep: Tensor | None,
    pixel_scale: Sequence[float],
    dtype: torch.dtype,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The edit and each witness, (B,C,H,W) in the witnesses' numbers. Both are black where nothing is audited."""
    (gain, bias, low, _), (height, width) = pixel_scale, edited.shape[2:]
    edit = edited.to(dtype) * gain + bias
    for q in range(witness_count(witnesses, warps)):
        if warps is not None:
            witness = render(witnesses, warps[q], height, width, low)
        else:
            witness = (witnesses[:, q] if witnesses.dim() == 5 else witnesses).to(dtype)
        audited = None if known is None else known_pixels(known[q], width)[None]
        audited = keep if audited is None else audited if keep is None else audited & keep
        if audited is None:
            yield edit, witness
        else:
            yield torch.where(audited[:, None], edit, low), torch.where(audited[:, None], witness, low)


def role_costs(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    known: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    support: Tensor,
    scales: Tensor | None,
    *,
    loss: str,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    check_range: bool,
) -> Tensor:
    """Costs (B,Q,M), as shares of the range. A role with no audited pixel costs 0.

    With `check_range`, a cell is OUT_OF_RANGE if it is finite and an audited value of the edit or the witness lies
    further than SLACK outside the range. A kernel may mark any of that witness's finite cells in its place, at least
    one, and need mark none where the edit or the witness also holds a value that is not finite. For a warp, it may
    check the source's pixels in place of their blend.
    """
    (_, _, low, span), roles, pooled, marked = pixel_scale, boxes.shape[1], [], []
    for edit, witness in _pairs(edited, witnesses, warps, known, keep, pixel_scale, support.dtype):
        pooled.append(pool(pixel_errors(edit - witness, loss), members, roles, largest=loss == "max"))
        if check_range:
            reach = (torch.cat([edit, witness], 1).detach() - (low + span / 2)).abs().amax(1).flatten(1)
            marked.append(pool(reach, members, roles, largest=True) > (0.5 + SLACK) * span)
    costs = torch.stack(pooled, 1)
    if loss != "max":
        costs = costs / (edited.shape[1] * torch.where(support > 0, support, 1))
    costs = (root(costs) if loss == "rmse" else costs) / span
    costs = costs if scales is None else costs / scales[:, None]
    return torch.where(torch.stack(marked, 1) & costs.isfinite(), OUT_OF_RANGE, costs) if marked else costs


def refine_costs(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    known: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    support: Tensor,
    scales: Tensor | None,
    table: Tensor,
    row_steps: Tensor | None,
    *,
    loss: str,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    check_range: bool,
    probe_step: int,
) -> None:
    """Write some cells of `table` (B,Q,M), as `row_steps` (B,Q,M) uint8 asks; without it, all at `probe_step`.

    A step of 0 leaves the cell as it is. A step of 1 gives what `role_costs` gives, bit for bit. A higher power of two
    gives a lower bound, from about one row in that many and the same divisor; a kernel chooses the rows, and may read
    more. Only the values that are read are checked for their range, and only cells that are written can be marked.
    """
    steps = torch.full_like(table, probe_step, dtype=torch.uint8) if row_steps is None else row_steps
    rows = torch.arange(edited.shape[2], device=edited.device)[None, :, None].expand(1, *edited.shape[2:])
    constants = {"loss": loss, "pixel_scale": pixel_scale, "grid": grid, "shifts": shifts, "check_range": check_range}
    for step in (1 << power for power in range(probe_step.bit_length())):
        thinned = rows % step == 0 if keep is None else keep & (rows % step == 0)
        costs = role_costs(edited, witnesses, warps, known, members, boxes, thinned, support, scales, **constants)  # type: ignore[arg-type]
        costs = torch.where(costs > 0, costs * (1 - ROUNDING), costs) if step > 1 else costs
        table.copy_(torch.where(steps == step, costs, table))


def search_costs(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    known: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    support: Tensor,
    scales: Tensor | None,
    pixels: Tensor | None,
    least_pixels: Tensor | None,
    allowed: Tensor | None,
    *,
    loss: str,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    check_range: bool,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
) -> Tensor:
    """A table (B,Q,M) from which a selection with these arguments gives what it gives from `role_costs`, bit for bit.

    Only the certificate may differ. A kernel may leave a lower bound in place of any cost that the selection does not
    need, and checks the range of only the values that it reads. Without `pixels`, all roles are active.
    """
    given = edited, witnesses, warps, known, members, boxes, keep, support, scales
    return role_costs(*given, loss=loss, pixel_scale=pixel_scale, grid=grid, shifts=shifts, check_range=check_range)


def worst_pixels(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    known: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    support: Tensor,
    *,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
) -> Tensor:
    """(B,Q,M) int64: the first pixel, y · W + x, with each cell's largest error; -1 if that is 0 or not finite."""
    found = []
    for edit, witness in _pairs(edited, witnesses, warps, known, keep, pixel_scale, support.dtype):
        errors, places = pixel_errors(edit - witness, "max"), []
        worst = pool(errors, members, boxes.shape[1], largest=True)
        for role in range(worst.shape[1]):
            inside = members == role if members.dim() == 3 else members[:, role] > 0
            places.append((inside.flatten(1) & (errors == worst[:, role, None])).byte().argmax(1))
        found.append(torch.where((worst > 0) & worst.isfinite(), torch.stack(places, 1), -1))
    return torch.stack(found, 1)


def as_table(values: Tensor, cells: Tensor | None, count: int, roles: int) -> Tensor:
    """(B,Q,M) from one value (B,) in each pair's cell, q · M + m, with 0 elsewhere. Without `cells`, the values."""
    if cells is None:
        return values
    return (
        values.new_zeros(len(values), count * roles).scatter(1, cells[:, None], values[:, None]).view(-1, count, roles)
    )


def cost_gradients(
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    known: Tensor | None,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    support: Tensor,
    scales: Tensor | None,
    costs: Tensor,
    grad: Tensor,
    cells: Tensor | None,
    *,
    loss: str,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    for_edit: bool,
    for_witnesses: bool,
) -> Gradients:
    """The gradients of Σ grad · costs, for "rmse" and "mae". `costs` is what `role_costs` gave.

    `costs` and `grad` are (B,Q,M); or (B,), for the one cell of each pair that `cells` (B,) int64 names as q · M + m.
    `grad` may have any strides. A cost that is not above 0 and finite passes nothing on, nor does a difference that is
    not finite.
    """
    (gain, _, _, span), (channels, height, width) = pixel_scale, edited.shape[1:]
    count, roles = witness_count(witnesses, warps), boxes.shape[1]
    costs, grad = as_table(costs, cells, count, roles), as_table(grad, cells, count, roles)
    regular, unit = (costs > 0) & (costs < torch.inf), span if scales is None else span * scales[:, None]
    divisors = channels * support * unit * (unit * costs if loss == "rmse" else 1)
    slopes = torch.where(regular, grad / torch.where(regular, divisors, 1), 0)

    to_edit, to_witnesses = slopes.new_zeros(edited.shape), slopes.new_zeros(witnesses.shape if for_witnesses else 0)
    y, x = torch.arange(height, device=edited.device)[:, None], torch.arange(width, device=edited.device)
    for q, (edit, witness) in enumerate(_pairs(edited, witnesses, warps, known, keep, pixel_scale, support.dtype)):
        if members.dim() == 3:
            slots = (members.flatten(1).long() + 1).expand(len(edit), -1)
            slope = torch.nn.functional.pad(slopes[:, q], (1, 0)).gather(1, slots).view(-1, 1, height, width)
        else:
            slope = (slopes[:, q, :, None, None] * members).sum(1, keepdim=True)
        gap = torch.where((edit - witness).isfinite(), edit - witness, 0)
        pull = slope * (gap if loss == "rmse" else gap.sign())
        to_edit = to_edit + gain * pull
        if for_witnesses and warps is not None:
            for i, j, weight in taps(warps[q], y, x, height, width):
                to_witnesses.flatten(2).index_add_(2, (i * width + j).flatten(), (-pull * weight).flatten(2))
        elif for_witnesses:
            to_witnesses.view(len(edit), count, channels, height, width)[:, q] = -pull
    to_edit = to_edit if for_edit else slopes.new_empty(0)
    return Gradients(to_edit.to(edited.dtype).contiguous(), to_witnesses.to(witnesses.dtype))
