"""The steps of an alignment in plain torch. This module defines the ops.

`cells/reference.py` describes their input, and `resample/reference.py` a warp and a tone curve. Everything is float32.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cwtorch_kernels.cells.reference import KEPT, MEANS, block_sums, blurred, means_of
from cwtorch_kernels.resample.reference import KNOTS, source_points

FAINT = 0.01
"""Contrast below this share of the range is mostly noise, and is not amplified to the full."""
PATCH = 4
"""The side of the squares that each get one weight in the fit of a warp."""
QUIET = 0.02
"""Added to each cell's energy, so that a patch with no contrast agrees with nothing."""
PULL = 1e-4
"""How strongly a warp is drawn to zero, beside the mean curvature. It fixes what stripes or a horizon leave open."""
DAMPING = 0.1
"""A fraction of one patch's curvature, which holds a warp where it is if there is next to nothing to fit."""
TONE_SCALES = (0.1, 0.04, 0.02, 0.015)
"""In each round of the fit of a tone curve, the error at which a cell keeps a quarter of its weight."""
STIFFNESS = 3e-4
"""The price of a difference between neighbouring knots, so that those with no data follow the others."""
TINY = 1e-9


class Refined(NamedTuple):
    warps: Tensor
    """(B,S,6)."""
    scores: Tensor
    """(B,S,2): the sum over patches of the fourth power of their agreement; and what the source itself would score."""


class Tones(NamedTuple):
    curves: Tensor
    """(B,C,6)."""
    shares: Tensor
    """(B,C,6): the share of the fit's weight that rests on each knot."""


def local_contrast(cells: Tensor, *, least: int) -> Tensor:
    """(B,2,h,w): each image's grey less its mean over 5×5 cells, over its deviation there.

    It hardly changes with the tone, and it is bounded, so an area that was edited cannot outweigh the rest. It is
    NaN at a cell that is not kept, or has fewer than `least` kept ones in its 5×5.
    """
    kept = cells[:, KEPT, None] > 0
    grey, ones = cells[:, MEANS:].unflatten(1, (2, -1)).mean(2), kept.to(cells.dtype)
    grey, box, tent = (grey - 0.5) * ones, (1, 1, 1, 1, 1), (1, 2, 1)
    count = blurred(ones, box)
    mean = blurred(grey, box) / count
    variance = blurred(grey * grey, box) / count - mean * mean
    contrast = (blurred(grey, tent) / blurred(ones, tent) - mean) / (variance + FAINT**2).sqrt()
    return torch.where(kept & (count >= least), contrast, torch.nan)


def _solve(matrix: Tensor, vector: Tensor) -> Tensor:
    """Gauss–Jordan for positive definite matrices (...,6,6). It runs on every device, and reads nothing on the host."""
    system = torch.cat([matrix, vector[..., None]], -1)
    for k, is_pivot in enumerate(torch.eye(6, dtype=torch.bool, device=matrix.device)):
        row = system[..., k, None, :] / system[..., k, k, None, None]
        system = torch.where(is_pivot[:, None], row, system - system[..., k, None] * row)
    return system[..., 6]


def refine_warps(contrast: Tensor, starts: Tensor, *, centre: Sequence[float], steps: int) -> Refined:
    """Gauss–Newton from each of S warps (B,S,6), on the results of `local_contrast`.

    A patch's weight is the fourth power of its agreement, 2Σes / Σ(e² + s²) for the edit e and the warped source s. So
    any part of the picture that a start gets right draws the warp to itself, and takes in more at each step.
    """
    (height, width), radius = contrast.shape[2:], math.sqrt(centre[0] * centre[1])
    edit, source = contrast.split(1, 1)
    padded = F.pad(edit, (1, 1, 1, 1), value=torch.nan)
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    y, x = (torch.arange(0, size, PATCH, device=edit.device) + PATCH / 2 for size in (height, width))
    y, x = torch.meshgrid(y - centre[1], x - centre[0], indexing="ij")
    lever = torch.stack([torch.full_like(x, radius), x, y], 2).flatten(0, 1)
    levers, warps = (lever[:, :, None] * lever[:, None]).flatten(1), starts

    for step in range(steps + 1):
        x, y = source_points(warps, height, width, centre)
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], 4).flatten(1, 2)
        seen = F.grid_sample(source, grid, align_corners=False).view(x.shape)
        live = (x >= 1) & (x < width - 2) & (y >= 1) & (y < height - 2) & (edit + across + down + seen).isfinite()
        e, s, gx, gy = (torch.where(live, each, 0) for each in (edit, seen, across / 2, down / 2))
        products = live.to(e.dtype), e * e, s * s, e * s, gx * gx, gx * gy, gy * gy, gx * (e - s), gy * (e - s)
        count, ee, ss, es, xx, xy, yy, xr, yr = (block_sums(each, PATCH).flatten(2) for each in products)
        weight = (2 * es / (ee + ss + QUIET * count + TINY)).clamp(min=0) ** 4
        if step == steps:
            break
        xx, xy, yy = (((weight * each) @ levers).unflatten(2, (3, 3)) for each in (xx, xy, yy))
        curvature = torch.cat([torch.cat([xx, xy], 3), torch.cat([xy, yy], 3)], 2)
        slope = torch.cat([(weight * xr) @ lever, (weight * yr) @ lever], 2)
        pull = PULL * curvature.diagonal(0, 2, 3).mean(2, keepdim=True)
        damping = torch.diag_embed((pull + DAMPING * radius**2).expand_as(warps))
        warps = warps + _solve(curvature + damping, slope - pull * warps)
    perfect = (2 * ss / (2 * ss + QUIET * count + TINY)) ** 4
    return Refined(warps.clone(), torch.stack([(weight * count).sum(2), (perfect * count).sum(2)], 2))


def fit_tones(cells: Tensor) -> Tones:
    """The curves that take the witness's means to the edit's, by least squares that are reweighted against outliers."""
    edit, witness = (each.flatten(2) for each in means_of(cells))
    usable = (edit + witness).sum(1, keepdim=True).isfinite()
    kept, change, witness = (
        torch.where(usable, each, 0) for each in (cells[:, KEPT].flatten(1)[:, None], edit - witness, witness)
    )
    ramps = [((witness - KNOTS[k]) / (KNOTS[k + 1] - KNOTS[k])).clamp(0, 1) for k in range(5)]
    hats = -torch.stack([torch.ones_like(witness), *ramps, torch.zeros_like(witness)], 2).diff(dim=2)
    identity = torch.eye(6, device=cells.device)
    bending, error = identity.diff(dim=1) @ identity.diff(dim=0), change
    for scale in TONE_SCALES:
        weight = kept / (1 + error.square().mean(1, keepdim=True) / scale**2) ** 2
        weighted, total = hats * weight[:, :, None], weight.sum(2, keepdim=True) + TINY
        matrix = weighted @ hats.mT + STIFFNESS * total[..., None] * bending + TINY * identity
        curves = _solve(matrix, (weighted * change[:, :, None]).sum(3))
        error = change - (curves[..., None] * hats).sum(2)
    return Tones(curves.contiguous(), weighted.sum(3) / total)


def allocate_contrast(cells: Tensor, **_: object) -> Tensor:
    return cells.new_empty(cells.shape[0], 2, *cells.shape[2:])


def allocate_refined(contrast: Tensor, starts: Tensor, **_: object) -> Refined:
    return Refined(contrast.new_empty(starts.shape), contrast.new_empty(*starts.shape[:2], 2))


def allocate_tones(cells: Tensor) -> Tones:
    shape = cells.shape[0], (cells.shape[1] - MEANS) // 2, len(KNOTS)
    return Tones(cells.new_empty(shape), cells.new_empty(shape))
