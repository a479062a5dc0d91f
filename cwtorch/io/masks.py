"""Masks as people and painting programs save them, as flags on the edited area."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.io.images import decode, from_pillow, is_opaque, palette_indices
from cwtorch_kernels.scope.reference import FAINTEST_MARK

MARKS = ("white", "black", "alpha")
NEARLY_ZERO = 3
"""Colour conversions leave a black of 1 or 2, and JPEG rounds a mask of 0 and 1 to as much."""
PIE_SIDE = 512


def mask(data: bytearray | Image.Image, marks: str) -> Tensor:
    """Flags (H,W) on the edited area, which has the colour `marks`.

    Black and white are the mask's own, so 0 and 1 work like 0 and 255. A feathered edge is part of the area, since
    the edit reaches into it, but for its faintest tail. Lossy formats ring at edges, so they are cut at half.
    """
    colour, alpha, lossy = from_pillow(data) if isinstance(data, Image.Image) else decode(data)
    if marks == "alpha":
        if alpha is None:
            raise InputError("it has no alpha channel. Give the colour of the edited area, white or black.")
        return torch.from_numpy(_darker(alpha.numpy(), FAINTEST_MARK))
    values = np.ascontiguousarray(colour.numpy()).max(0)
    if not values.any() and is_opaque(alpha) and (indices := palette_indices(data)) is not None:
        values = indices  # flags that were saved in mode "P" with no palette, which leaves every colour black
    if values.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise InputError("it holds NaN or infinity. Save masks with finite values.")
        values = values * 255 if values.max() <= 1 else values
    if alpha is not None and not is_opaque(alpha):
        opacity = alpha.numpy()
        # A clear layer shows the colour that marks nothing.
        unmarked = np.float32(0 if marks == "white" else np.iinfo(opacity.dtype).max)
        values = unmarked + (values - unmarked) * (opacity / np.float32(max(opacity.max(), 1)))
    cut = 0.5 if lossy and values.max() > NEARLY_ZERO else FAINTEST_MARK
    return torch.from_numpy(_brighter(values, cut) if marks == "white" else _darker(values, cut))


def _brighter(values: NDArray[Any], cut: float) -> NDArray[np.bool_]:
    """What stands out from the darkest value, or everything if that is not dark."""
    low, high = float(values.min()), float(values.max())
    if low > max(high / 2, NEARLY_ZERO):
        return np.ones(values.shape, bool)
    return values > _in_units(low + cut * (high - low), values, np.floor)


def _darker(values: NDArray[Any], cut: float) -> NDArray[np.bool_]:
    """What stands out from the brightest value, or everything if that is 0."""
    low, high = float(values.min()), float(values.max())
    if high <= 0:
        return np.ones(values.shape, bool)
    return values < _in_units(high - cut * (high - low), values, np.ceil)


def _in_units(level: float, values: NDArray[Any], rounding: np.ufunc) -> NDArray[Any]:
    """`level` in the dtype of `values`, which a comparison with a float would first convert."""
    return np.array(level if values.dtype.kind == "f" else rounding(level), values.dtype)


def from_runs(text: str) -> Tensor:
    """PIE-Bench's mask: pairs of start and length, from 0, in reading order. Its outermost pixels are free too."""
    numbers = text.split()
    if len(numbers) % 2 or not all(map(str.isdecimal, numbers)):
        raise InputError("its mask is not a list of starts and lengths.")
    flags: NDArray[np.bool_] = np.zeros(PIE_SIDE * PIE_SIDE, bool)
    for start, length in zip(map(int, numbers[::2]), map(int, numbers[1::2]), strict=True):
        flags[start : start + length] = True
    flags = flags.reshape(PIE_SIDE, PIE_SIDE)
    flags[[0, -1]] = flags[:, [0, -1]] = True
    return torch.from_numpy(flags)
