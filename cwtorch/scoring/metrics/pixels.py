"""MSE, PSNR and SSIM, over the protected pixels and in PIE-Bench's way, on the audit's own kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of
from cwtorch.audit import grid, regional_costs
from cwtorch.audit.images import working_dtype
from cwtorch_kernels.scope.op import keep_pixels
from cwtorch_kernels.ssim.op import dissimilarity
from cwtorch_kernels.ssim.reference import RADIUS

PART_PIXELS = {"cpu": 1 << 18, "cuda": 1 << 22}
"""Maps and features are made for this many pixels at a time, or for one larger pair."""
_WHOLE = grid(1)


class Images(NamedTuple):
    """Sources and edits (B,C,H,W), and the flags (B,H,W) of any masks."""

    source: Tensor
    edited: Tensor
    free: Tensor | None
    value_range: Range

    def with_free_border(self) -> "Images":
        """PIE-Bench adds the outermost pixels to every mask."""
        if self.free is None:
            return self
        free = torch.ones_like(self.free)
        free[:, 1:-1, 1:-1] = self.free[:, 1:-1, 1:-1]
        return self._replace(free=free)

    def blacked_out(self) -> "Images":
        """Both images with black in place of their free pixels."""
        if (free := self.free) is None:
            return self

        def painted(images: Tensor) -> Tensor:
            if images.dtype == torch.uint8:  # far quicker than a fill
                return images * (~free).view(torch.uint8)[:, None]
            return images.to(working_dtype(images)).masked_fill(free[:, None], self.value_range[0])

        return self._replace(source=painted(self.source), edited=painted(self.edited))

    def in_parts(self, measure: Callable[["Images"], Tensor], least_pixels: int = 0) -> Tensor:
        """`measure`, a few pairs at a time. An image counts as at least `least_pixels`."""
        pixels = max(self.edited[0, 0].numel(), least_pixels)
        step = max(PART_PIXELS.get(self.edited.device.type, PART_PIXELS["cpu"]) // pixels, 1)
        values = []
        for start in range(0, len(self.edited), step):
            pairs = slice(start, start + step)
            free = None if self.free is None else self.free[pairs]
            values.append(measure(Images(self.source[pairs], self.edited[pairs], free, self.value_range)))
        return torch.cat(values)

    def if_protected(self, values: Tensor) -> Tensor:
        """`values` (B,), with NaN where the mask covers the whole image."""
        if self.free is None:
            return values
        return values.masked_fill(self.free.view(torch.uint8).amin((1, 2)).bool(), torch.nan)

    def undefined(self) -> Tensor:
        return torch.full((len(self.edited),), torch.nan, device=self.edited.device)


def rmse(images: Images, min_support: float = 0) -> Tensor:
    """Over the pixels that are not free, as a share of the range. It is 0 where there are none."""
    source, edited, free, value_range = images
    costs = regional_costs(
        edited, source[:, None], _WHOLE, "rmse", free, value_range, min_support=min_support, sync=False
    )
    return costs.flatten()


def mse(images: Images) -> Tensor:
    return images.if_protected(rmse(images).square())


def pie_mse(images: Images) -> Tensor:
    """Free pixels add no error, but count in the divisor."""
    return images.if_protected(rmse(images, min_support=1).square())


def psnr(mse: Tensor) -> Tensor:
    return 10 * mse.reciprocal().log10()


def ssim(images: Images) -> Tensor:
    """The mean over the windows that lie wholly on protected pixels."""
    return images.undefined() if min(images.edited.shape[2:]) <= 2 * RADIUS else images.in_parts(_protected_ssim)


def _protected_ssim(images: Images) -> Tensor:
    source, edited, free, value_range = images.blacked_out()  # since a free NaN would outlast a weight of 0
    maps = _dissimilarity_inside(source, edited, value_range)
    if free is None:
        return 1 - 2 * maps.mean((1, 2))
    weights = _inside(keep_pixels(free, covered=None, margin=RADIUS)).view(torch.uint8).to(maps.dtype)
    return 1 - 2 * (maps * weights).sum((1, 2)) / weights.sum((1, 2))


def pie_ssim(images: Images) -> Tensor:
    """torchmetrics' SSIM, which has a window on every pixel and mirrors the image at its edges."""
    if min(images.edited.shape[2:]) <= RADIUS:
        return images.undefined()
    return images.if_protected(images.in_parts(_mirrored_ssim))


def _mirrored_ssim(images: Images) -> Tensor:
    source, edited = (
        pad(each if each.dtype == torch.uint8 else each.to(working_dtype(each)), [RADIUS] * 4, mode="reflect")
        for each in images.blacked_out()[:2]
    )
    return 1 - 2 * _dissimilarity_inside(source, edited, images.value_range).mean((1, 2))


def _dissimilarity_inside(source: Tensor, edited: Tensor, value_range: Range) -> Tensor:
    """(1 − SSIM) / 2 of each window that lies inside the image."""
    norms = torch.ones(1, *edited.shape[2:], dtype=working_dtype(source, edited), device=edited.device)
    ranges = *scale_of(edited, value_range), *scale_of(source, value_range)
    return _inside(dissimilarity(edited, source[:, None], norms=norms, ranges=ranges)[:, 0])


def _inside(planes: Tensor) -> Tensor:
    return planes[:, RADIUS:-RADIUS, RADIUS:-RADIUS]
