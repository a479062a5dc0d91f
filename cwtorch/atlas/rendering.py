"""A finite atlas's witnesses as images, one at a time, for work that the cost kernel cannot fuse."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from cwtorch.atlas.base import Range, Witnesses
from cwtorch_kernels.costs.op import warp_images


def scale_of(images: Tensor, value_range: Range) -> tuple[float, float]:
    """The low end and the span of the range, in the numbers that `images` holds."""
    return (0.0, 255.0) if images.dtype == torch.uint8 else (value_range[0], value_range[1] - value_range[0])


def shares(images: Tensor, value_range: Range, dtype: torch.dtype) -> Tensor:
    """Images with black at 0 and white at 1. This may be `images` itself."""
    low, span = scale_of(images, value_range)
    return images.to(dtype) if (low, span) == (0, 1) else (images.to(dtype) - low) / span


def _shifted(source: Tensor, *, down: int, right: int, low: float) -> Tensor:
    """Each pixel shows the source's that lies `down` and `right` of it. A negative padding crops."""
    height, width = source.shape[-2:]
    down, right = max(min(down, height), -height), max(min(right, width), -width)
    return torch.nn.functional.pad(source, (-right, right, -down, down), value=low)


def images_of(groups: Iterable[Witnesses], value_range: Range) -> Iterator[Tensor]:
    """Groups (B,q,C,H,W) of witness images, in order: uint8, or numbers in `value_range`."""
    low, high = value_range
    for source, warps, shifts in groups:
        if warps is None:
            yield source
            continue
        if not (source.is_floating_point() or (shifts and source.dtype == torch.uint8)):
            source = shares(source, value_range, warps.dtype) * (high - low) + low
        if shifts:
            for down, right in zip(shifts[::2], shifts[1::2], strict=True):
                yield _shifted(source, down=down, right=right, low=scale_of(source, value_range)[0])[:, None]
        else:
            for warp in warps.split(1):
                yield warp_images(source, warp, low=low)
