"""How an editor brought its source to the size of its edit: by a stretch, or by one of the usual crops."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from cwtorch.errors import InputError
from cwtorch.io.masks import PIE_SIDE

Size = tuple[int, int]
"""Height and width."""
SMALLEST_MULTIPLE, LARGEST_MULTIPLE = 8, 64
PIE_PANELS = 4
LEAST_KEPT = 0.75
"""A crop keeps at least this share of the source, since what it drops is not audited."""
CROP_MARGIN = 0.98
"""A crop's mismatch must be under this share of the stretch's, so that chance does not drop a strip of the source."""
BLOCK, MOST_BANDS = 3, 128
"""Means of 3×3 pixels are compared. Single pixels would favour a resampled source, as blurred as an editor's output."""


class Geometry(NamedTuple):
    """The source is resampled to `scaled`, from which the edit's `size` is cut at `corner`."""

    name: str
    size: Size
    scaled: tuple[float, float]
    corner: tuple[float, float] = (0, 0)

    @property
    def kept(self) -> float:
        """The share of the source that the edit shows."""
        return math.prod(self.size) / math.prod(self.scaled)

    @property
    def is_fractional(self) -> bool:
        return any(each % 1 for each in (*self.scaled, *self.corner))

    def applied(self, pixels: Tensor) -> Tensor:
        """An image (C,H,W), mask or label map (H,W) that spans the source, at any resolution, as the edit sees it."""
        if self.is_fractional:
            return self._between_pixels(pixels)
        return self.cut(_stretched(pixels, (int(self.scaled[0]), int(self.scaled[1]))))

    def cut(self, scaled: Tensor) -> Tensor:
        (top, left), (height, width) = map(int, self.corner), self.size
        return scaled[..., top : top + height, left : left + width]

    def _between_pixels(self, pixels: Tensor) -> Tensor:
        """Only Pillow resamples a box whose edges lie between pixels. It takes wide values a plane at a time."""
        (height, width), (top, left) = pixels.shape[-2:], self.corner
        down, across = height / self.scaled[0], width / self.scaled[1]
        box = left * across, top * down, width - left * across, height - top * down
        if pixels.dim() == 3:
            method = Image.Resampling.BICUBIC
        else:
            method = Image.Resampling.BOX if pixels.dtype == torch.bool else Image.Resampling.NEAREST
        planes = pixels.reshape(-1, height, width)
        planes = planes if planes.dtype == torch.uint8 else planes.float()
        resized = [Image.fromarray(plane).resize(self.size[::-1], method, box) for plane in planes.numpy()]
        return _stored_as(torch.from_numpy(np.array(resized)).reshape(*pixels.shape[:-2], *self.size), pixels.dtype)


def stretch(size: Size) -> Geometry:
    return Geometry("stretch", size, size)


def last_panel(output: Tensor) -> Tensor:
    """The edit in an output (C,H,W) of a PIE-Bench editor: a strip of prompt, source, reconstruction and edit.

    The official script takes the bottom-right 512² of whatever is not square. Panels of another size are taken whole.
    """
    height, width = size_of(output)
    side = height if width in (height, PIE_PANELS * height) else PIE_SIDE
    return output[:, -side:, -side:] if side <= min(height, width) else output


def check_not_thumbnail(source: Size, edited: Size) -> None:
    """Raise if the edit is smaller than editors make them. Shrinking averages away what an audit looks for."""
    longer = max(source)
    least_longer = max(min(longer / 2, 64), min(longer / 16, 256))
    least = [max(side * least_longer // longer, min(side, 16)) for side in source]
    if edited[0] < least[0] or edited[1] < least[1]:
        raise InputError(
            f"edited is {edited[1]}×{edited[0]}, a thumbnail of the {source[1]}×{source[0]} source, in which changes "
            f"would not show. Pass the editor's output at full size, at least {least[1]:.0f}×{least[0]:.0f}."
        )


def best_geometry(sources: Sequence[Tensor], edited: Tensor, free: Tensor | None) -> Geometry:
    """The geometry under which one of `sources` (C,H,W), of one size, best matches `edited` outside `free`."""
    size = size_of(edited)
    crops = list(_crops(size_of(sources[0]), size))
    if not crops or min(size) < SMALLEST_MULTIPLE:
        return stretch(size)
    target = _blocks(_middle_channel(edited))
    # All geometries are compared on the same pixels, so none gains by moving the mask over what it gets wrong.
    protected = _blocks((torch.zeros(size, dtype=torch.bool) if free is None else _stretched(free, size))[None]) == 0
    planes = [_middle_channel(source) for source in sources]
    scaled: dict[tuple[float, float], list[Tensor]] = {}  # crops that differ only in their corner share one resize

    def mismatch(geometry: Geometry) -> float:
        if geometry.is_fractional:
            seen = [geometry.applied(plane) for plane in planes]
        else:
            if geometry.scaled not in scaled:
                whole = int(geometry.scaled[0]), int(geometry.scaled[1])
                scaled[geometry.scaled] = [_stretched(plane, whole) for plane in planes]
            seen = [geometry.cut(plane) for plane in scaled[geometry.scaled]]
        return min(_mismatch(_blocks(each) - target, protected) for each in seen)

    errors = {stretch(size): CROP_MARGIN * mismatch(stretch(size))} | {crop: mismatch(crop) for crop in crops}
    return min(errors, key=errors.__getitem__)


def size_of(pixels: Tensor) -> Size:
    return pixels.shape[-2], pixels.shape[-1]


def _crops(source: Size, size: Size) -> Iterator[Geometry]:
    """The crops by which editors reach a multiple of 8, 16, 32 or 64, with or without scaling first."""
    steps = [math.gcd(side, LARGEST_MULTIPLE) for side in size]
    steps = [step if step >= SMALLEST_MULTIPLE else 1 for step in steps]
    # At one scale for both axes, the source covers the edit and overhangs it along one of them.
    scale = max(size[0] / source[0], size[1] / source[1])
    cover = round(source[0] * scale, 6), round(source[1] * scale, 6)
    rounded = product(*({math.floor(side), math.ceil(side)} for side in cover))
    for scaled in dict.fromkeys([source, *sorted(rounded)]):
        spare = [have - want for have, want in zip(scaled, size, strict=True)]
        if not any(spare) or not all(0 <= each < step for each, step in zip(spare, steps, strict=True)):
            continue
        if math.prod(size) >= LEAST_KEPT * math.prod(scaled):
            prefix = "" if scaled == source else "scaled "
            sides = scaled[0], scaled[1]
            middles = [sorted({each // 2, (each + 1) // 2}) for each in spare]  # libraries round half a pixel both ways
            yield Geometry(f"{prefix}top-left crop", size, sides)
            for top, left in product(*middles):
                yield Geometry(f"{prefix}centre crop", size, sides, (top, left))
    # Pillow's ImageOps.fit, as InstructPix2Pix calls it: both sides are rounded, so either may overhang.
    fit = Geometry("scaled centre crop", size, cover, ((cover[0] - size[0]) / 2, (cover[1] - size[1]) / 2))
    if min(steps) > 1 and 0 < 2 * max(fit.corner) < LARGEST_MULTIPLE and fit.kept >= LEAST_KEPT:
        yield fit


def _mismatch(residual: Tensor, protected: Tensor) -> float:
    """Misalignment shows in the residual and most in its slopes, which a change of exposure hardly moves."""
    errors = residual.diff().abs() + residual[:, 1:].abs() / 4
    return float((errors * (protected[:, 1:] & protected[:, :-1])).sum())


def _middle_channel(image: Tensor) -> Tensor:
    """(1,H,W): grey, or green."""
    return image[len(image) // 2][None]


def _blocks(plane: Tensor) -> Tensor:
    """The means of the blocks along evenly spaced bands of a plane (1,H,W), as shares of white."""
    white = {torch.uint8: 255, torch.uint16: 65535}.get(plane.dtype, 1)
    bands = plane[0].unfold(0, BLOCK, max(plane.shape[1] // MOST_BANDS, BLOCK)).transpose(1, 2).float()
    return avg_pool2d(bands.nan_to_num(0, 0, 0), BLOCK)[:, 0] / white


def _stretched(pixels: Tensor, size: Size) -> Tensor:
    if size_of(pixels) == size:
        return pixels
    if pixels.dtype == torch.bool:  # free wherever a free pixel contributes
        return interpolate(pixels[None, None].float(), size, mode="area")[0, 0] > 0
    if pixels.dim() == 2:
        return interpolate(pixels[None, None].float(), size, mode="nearest-exact")[0, 0].to(pixels.dtype)
    values = pixels if pixels.dtype == torch.uint8 else pixels.float()
    return _stored_as(interpolate(values[None], size, mode="bicubic", antialias=True)[0], pixels.dtype)


def _stored_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype or dtype == torch.bool:
        return values.to(dtype)
    return values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
