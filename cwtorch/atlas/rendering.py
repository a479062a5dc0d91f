"""A finite atlas's witnesses as images, one at a time, for work that the cost kernel cannot fuse."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from cwtorch.atlas.base import Range, Witnesses
from cwtorch_kernels.costs import reference


def scale_of(images: Tensor, value_range: Range) -> tuple[float, float]:
    """The low end and the span of the range, in the numbers that `images` holds."""
    return (0.0, 255.0) if images.dtype == torch.uint8 else (value_range[0], value_range[1] - value_range[0])


def shares(images: Tensor, value_range: Range, dtype: torch.dtype) -> Tensor:
    """Images with black at 0 and white at 1. This may be `images` itself."""
    low, span = scale_of(images, value_range)
    return images.to(dtype) if (low, span) == (0, 1) else (images.to(dtype) - low) / span


def _shifted(source: Tensor, warp: Tensor, low: float) -> Tensor:
    height, width = source.shape[-2:]
    y, x = (torch.arange(size, device=source.device) + warp[at].long() for size, at in ((height, 5), (width, 2)))
    rows, columns = y.clamp(0, height - 1), x.clamp(0, width - 1)
    moved = source.index_select(2, rows).gather(3, columns.expand(source.shape))
    return moved.masked_fill((rows != y)[:, None] | (columns != x), low)


def images_of(groups: Iterable[Witnesses], value_range: Range) -> Iterator[Tensor]:
    """Groups (B,q,C,H,W) of witness images, in order: uint8, or numbers in `value_range`."""
    low, high = value_range
    for source, warps, shifts in groups:
        if warps is None:
            yield source
            continue
        if not shifts or not (source.is_floating_point() or source.dtype == torch.uint8):
            source = shares(source, value_range, warps.dtype) * (high - low) + low
        for warp in warps:
            if shifts:
                yield _shifted(source, warp, scale_of(source, value_range)[0])[:, None]
            else:
                yield reference.render(source, warp, source.shape[2], source.shape[3], low)[:, None]
