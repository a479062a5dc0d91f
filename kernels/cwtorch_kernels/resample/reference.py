"""Resampling in plain torch. This module defines the op; `inputs.py` has the shapes.

A warp is six numbers w, which serve every level of a pyramid. Measure a pixel's centre (x, y) from the picture's
`centre`, and let r = √(centre[0] · centre[1]), half the side of a square of the same area. The edit's pixel then shows
the source's point (x + w₀r + w₁x + w₂y, y + w₃r + w₄x + w₅y). So zeros move nothing.

A tone curve is what it adds to a value at each of `KNOTS`, with straight lines in between.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

KNOTS = (0.0, 0.0625, 0.25, 0.5, 0.75, 1.0)
"""Closer together in the shadows, where a change of gamma bends most."""
LEAST_COVER = 0.75
"""A pixel is known if this share of its interpolation's weight falls on kept pixels of the source."""


class Resampled(NamedTuple):
    image: Tensor
    """(B,C,H,W) in [0, 1], and 0 where it is not known. It is float32 unless the source is float64."""
    known: Tensor
    """(B,H,W) bool: the kept pixels that the source's kept pixels predict."""


def cubic_near(distance: Tensor) -> Tensor:
    """Keys's cubic kernel with a = −0.75, as torch has it, at distances up to 1."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def cubic_far(distance: Tensor) -> Tensor:
    """The same from 1 to 2."""
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)


def source_points(warps: Tensor, height: int, width: int, centre: Sequence[float]) -> tuple[Tensor, Tensor]:
    """For warps (...,6): the column and row (...,H,W) of the source that each pixel shows."""
    y, x = (torch.arange(size, dtype=warps.dtype, device=warps.device) for size in (height, width))
    across, down, radius = x + (0.5 - centre[0]), y[:, None] + (0.5 - centre[1]), math.sqrt(centre[0] * centre[1])
    w = warps[..., None, None].unbind(-3)
    return x + (w[0] * radius + w[1] * across + w[2] * down), y[:, None] + (w[3] * radius + w[4] * across + w[5] * down)


def toned(images: Tensor, tones: Tensor) -> Tensor:
    """Images (B,C,H,W) under the curves (B,C,6)."""
    added = tones[..., None, None].unbind(2)
    result = images + added[0]
    for (low, high), (before, after) in zip(pairwise(KNOTS), pairwise(added), strict=True):
        result = result + (after - before) * ((images - low) / (high - low)).clamp(0, 1)
    return result


def resample(
    source: Tensor,
    keep: Tensor | None,
    warps: Tensor,
    tones: Tensor | None,
    *,
    centre: Sequence[float],
    ranges: Sequence[float],
) -> Resampled:
    """Each source under its warp (B,6) and tone curves (B,C,6), by bicubic interpolation of its pixels in `keep`.

    `ranges` is the low end and span of the source's numbers. Warps are finite.
    """
    dtype, (height, width) = _working_dtype(source), source.shape[2:]
    kept = (torch.ones_like(source[:1, 0], dtype=torch.bool) if keep is None else keep)[:, None]
    planes = torch.where(kept, (source.to(dtype) - ranges[0]) / ranges[1], 0)
    planes = torch.cat([planes, kept.to(dtype).expand(len(source), -1, -1, -1)], 1)
    x, y = source_points(warps.to(dtype), height, width, centre)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], 3)
    sampled = F.grid_sample(planes, grid, "bicubic", "zeros", align_corners=False)
    cover = sampled[:, -1:].detach()
    known = kept & (cover > LEAST_COVER)
    image = sampled[:, :-1] / torch.where(known, cover, 1)
    if tones is not None:
        image = toned(image, tones.to(dtype))
    image = image.clamp(0, 1) + 0 * image  # infinity must not pass for white
    return Resampled(torch.where(known, image, 0).contiguous(), known[:, 0])


def _working_dtype(source: Tensor) -> torch.dtype:
    return torch.float64 if source.dtype == torch.float64 else torch.float32


def allocate(source: Tensor, *_: object, **__: object) -> Resampled:
    pairs, _channels, height, width = source.shape
    image = source.new_empty(source.shape, dtype=_working_dtype(source))
    return Resampled(image, source.new_empty((pairs, height, width), dtype=torch.bool))
