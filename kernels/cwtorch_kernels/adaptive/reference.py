"""The measures behind the adaptive loss in plain torch. This module defines the ops; `inputs.py` has the shapes.

A tile is 2×2 of the cells that `cells/reference.py` describes, and its window is the 3×3 tiles around it, weighted
1, 2, 1 each way. Pixels that are not kept count there as zeros, which damps the errors that codecs make at borders.

An image's texture is its variance within cells, plus a share of the squared slope of its grey between them. An
autoencoder's error follows the texture, so most errors are divided by that of the witness in their window.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cwtorch_kernels.cells.reference import (
    EDIT_VARIANCE,
    ERROR_VARIANCE,
    KEPT,
    MEANS,
    WITNESS_VARIANCE,
    block_sums,
    blurred,
    means_of,
)
from cwtorch_kernels.costs.reference import pool

FINE, COARSE, COLOUR, LOST, INVENTED, POSITION, RIGHT, DOWN, TEXTURE, CHANGE = range(10)
"""A role's measures: six kinds of error; how many cells its content has moved; the witness's texture; and from CHANGE
on, the mean of r = edit − witness in each channel."""
TILE_TEXTURE, GRAM, TILE_CHANGE = 5, 6, 11
"""A tile's planes: the first five kinds; the texture; xx, xy, yy, xr and yr for the witness's slopes; then r."""
SUMS = 0, 1, 2, 3, 4, 9
"""The kernels' planes of sums over a tile: its kept share; three textures; the Gram entries; then r."""

SLOPE_SHARE = 0.15
FINE_FLOOR, COARSE_FLOOR, COLOUR_FLOOR, LOST_FLOOR, INVENTED_FLOOR = 0.01**2, 0.03**2, 0.1**2, 0.001**2, 0.007**2
"""Added to the texture: the variance below which each kind of error stops following it."""
TINT_WEIGHT = 250.0
"""The weight of the square of a role's mean tint, beside that of its windows' tints over their texture."""
DAMPING, LIGHT_DAMPING = 0.05, 0.005
"""Added to a role's Gram matrix, so that one with little texture stays put: for its cost, and for its shift."""


def best_shift(gram: Any, damping: float) -> tuple[Any, Any]:
    """One Lucas–Kanade step: how far right and down the content has moved. Numba compiles this too."""
    xx, xy, yy, xr, yr = gram
    determinant = (xx + damping) * (yy + damping) - xy * xy
    return (xy * yr - (yy + damping) * xr) / determinant, (xy * xr - (xx + damping) * yr) / determinant


def _slopes(grey: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Central differences across and down; 0 where one of the two cells has no pixel."""
    grey, there = F.pad(grey, (1, 1, 1, 1)), F.pad(kept, (1, 1, 1, 1)) > 0
    across = torch.where(there[..., 1:-1, 2:] & there[..., 1:-1, :-2], grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], 0)
    down = torch.where(there[..., 2:, 1:-1] & there[..., :-2, 1:-1], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1], 0)
    return across / 2, down / 2


def tile_errors(cells: Tensor) -> Tensor:
    """(B,11+C,⌈h/2⌉,⌈w/2⌉): the planes that a role averages.

    Errors are raised to the fourth power, colour to the second, so that a small fault is not lost in a large role.
    """
    (edit, witness), kept = means_of(cells), cells[:, KEPT, None]
    change, grey, edit_grey = edit - witness, witness.mean(1, keepdim=True), edit.mean(1, keepdim=True)
    (x, y), (edit_x, edit_y), r = _slopes(grey, kept), _slopes(edit_grey, kept), edit_grey - grey
    textures = [
        cells[:, WITNESS_VARIANCE, None] + SLOPE_SHARE * (x * x + y * y),
        cells[:, EDIT_VARIANCE, None] + SLOPE_SHARE * (edit_x * edit_x + edit_y * edit_y),
        cells[:, ERROR_VARIANCE, None] + SLOPE_SHARE * ((edit_x - x) ** 2 + (edit_y - y) ** 2),
    ]
    share = block_sums(kept, 2) / 4
    sums = block_sums(torch.cat([x * x, x * y, y * y, x * r, y * r, change, *textures], 1) * kept, 2) / 4
    own = sums[:, :-3] / torch.where(share > 0, share, 1)
    window = blurred(sums[:, 5:], (1, 2, 1)) / 16
    tint, (texture, edit_texture, noise) = window[:, :-3], window[:, -3:].split(1, 1)
    light = tint.mean(1, keepdim=True)
    planes = [
        (noise / (texture + FINE_FLOOR)) ** 4,
        (light * light / (texture + COARSE_FLOOR)) ** 2,
        (tint - light).square().mean(1, keepdim=True) / (texture + COLOUR_FLOOR),
        ((texture + LOST_FLOOR) / (edit_texture + LOST_FLOOR)).log().clamp(min=0) ** 4,
        ((edit_texture + INVENTED_FLOOR) / (texture + INVENTED_FLOOR)).log().clamp(min=0) ** 4,
        texture,
        own[:, :5] / (texture + COARSE_FLOOR),
        own[:, 5:],
    ]
    return torch.cat(planes, 1)


def _root(values: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0."""
    return torch.where(values == 0, 0, torch.where(values == 0, 1, values).sqrt())


def _coverage(members: Tensor, keep: Tensor | None, roles: int, side: int, dtype: torch.dtype) -> Tensor:
    """(R,M,tiles): each role's weight on the kept pixels of each tile."""
    height, width = members.shape[-2:]
    keep = members.new_ones(1, height, width, dtype=torch.bool) if keep is None else keep
    if members.dim() == 4:
        return block_sums(members.to(dtype) * keep[:, None], side).flatten(2)
    rows, columns = -(-height // side), -(-width // side)
    y, x = (torch.arange(size, device=members.device) // side for size in (height, width))
    slots = (torch.where(keep, members + 1, 0).long() * (rows * columns) + (y[:, None] * columns + x)).flatten(1)
    counts = torch.zeros(len(slots), (roles + 1) * rows * columns, dtype=dtype, device=members.device)
    counts = counts.scatter_add(1, slots, counts.new_ones(1).expand(slots.shape))
    return counts.view(len(slots), roles + 1, rows * columns)[:, 1:]


def role_measures(
    tiles: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, support: Tensor, *, side: int
) -> Tensor:
    """(B,M,9+C) from the result of `tile_errors`, whose tiles are `side` pixels wide. An empty role has zeros.

    Each kept pixel brings the planes of its tile. Errors are averaged over `support` (R,M), and the rest over the
    role's own weight. The noise of a mean tint or a shift grows as a mask leaves less of a role, so these two count by
    the square root of the share that is left. A tile that is not finite spoils the roles on it, and may spoil the
    pair's others.
    """
    coverage = _coverage(members, keep, boxes.shape[1], side, tiles.dtype)
    with torch.autocast(tiles.device.type, enabled=False):
        sums = coverage @ tiles.flatten(2).mT
    weight = coverage.sum(2)
    means, own = (sums / torch.where(each > 0, each, 1)[..., None] for each in (support, weight))
    right, down = best_shift(means[..., GRAM:TILE_CHANGE].unbind(2), DAMPING)
    full = pool(tiles.new_ones(len(members), members.shape[-2] * members.shape[-1]), members, boxes.shape[1], False)
    share, change = weight / torch.where(full > 0, full, 1), means[..., TILE_CHANGE:]
    tint = (change - change.mean(2, keepdim=True)).square().mean(2)
    fine, coarse, lost, invented = (_root(_root(means[..., kind])) for kind in (FINE, COARSE, LOST, INVENTED))
    measures = [
        *(fine, coarse, _root(means[..., COLOUR] + TINT_WEIGHT * share * tint), lost, invented),
        _root(share * (right * right + down * down)),
        *best_shift(own[..., GRAM:TILE_CHANGE].unbind(2), LIGHT_DAMPING),
        own[..., TILE_TEXTURE],
    ]
    return torch.cat([torch.stack(measures, 2), own[..., TILE_CHANGE:]], 2)


def allocate_tiles(cells: Tensor) -> Tensor:
    pairs, planes, height, width = cells.shape
    return cells.new_empty(pairs, TILE_CHANGE + (planes - MEANS) // 2, (height + 1) // 2, (width + 1) // 2)


def allocate_measures(tiles: Tensor, members: Tensor, boxes: Tensor, *_: object, **__: object) -> Tensor:
    return tiles.new_empty(tiles.shape[0], boxes.shape[1], CHANGE + tiles.shape[1] - TILE_CHANGE)
