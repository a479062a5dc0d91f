"""What counts as a batch of images, and how its numbers map onto the value range."""

import math
from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch_kernels.costs.reference import SLACK
from cwtorch_kernels.dispatch import eager

MAX_PIXELS = 1 << 30
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_RAW = (torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


def checked_range(value_range: Any) -> Range:
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"value_range was {value_range!r}. Pass (low, high) with low < high, such as (-1, 1).")
    return low, high


def check_images(name: str, images: Any, dims: int, value_range: Range) -> None:
    if not isinstance(images, Tensor) or images.dim() != dims or 0 in images.shape[1:]:
        shape = "(B,C,H,W); add [None] to a single image" if dims == 4 else "(B,Q,C,H,W)"
        raise InputError(f"{name} was {described(images)}. Pass a tensor of shape {shape}.")
    if images.shape[-1] * images.shape[-2] > MAX_PIXELS:
        raise InputError(f"{name} was {described(images)}. Pass images of at most {MAX_PIXELS:,} pixels.")
    if images.dtype in _FLOATS or images.dtype == torch.uint8:
        return
    if images.dtype not in _RAW:
        raise InputError(f"{name} was {described(images)}. Pass uint8, wider integers, or floats of 16 bits or more.")
    if value_range[1] - value_range[0] <= 2:
        raise InputError(
            f"{name} was {described(images)}, with value_range={value_range}. Integers other than uint8 need the "
            "range in raw units, such as value_range=(0, 4095) for 12-bit data or (0, 65535) for 16-bit."
        )


def check_pairs(name: str, source: Any, dims: int, edited: Any, value_range: Range) -> None:
    """Raise unless `source`, called `name`, and `edited` are batches that belong together."""
    check_images(name, source, dims, value_range)
    check_images("edited", edited, 4, value_range)
    if source.shape[0] != edited.shape[0] or source.shape[-3:] != edited.shape[1:]:
        raise InputError(
            f"{name} has shape {tuple(source.shape)} and edited has {tuple(edited.shape)}. "
            "Give them the same batch size, channels, height and width."
        )
    check_device(name, source, edited)


def check_device(name: str, tensor: Tensor, edited: Tensor) -> None:
    if tensor.device != edited.device:
        raise InputError(f"{name} is on {tensor.device} and edited is on {edited.device}. Move both to one device.")


def working_dtype(*images: Tensor) -> torch.dtype:
    """Sums are float32, or float64 if an input is."""
    return torch.float64 if torch.float64 in [each.dtype for each in images] else torch.float32


def levels(edited: Tensor, witnesses: Tensor, value_range: Range) -> list[float]:
    """Gain and bias that put the edit in the witnesses' numbers, then the low end and span of those."""
    (edit_low, edit_span), (low, span) = scale_of(edited, value_range), scale_of(witnesses, value_range)
    return [span / edit_span, low - edit_low * span / edit_span, low, span]


def may_sync(sync: bool, tensor: Tensor) -> bool:
    """Whether values may be read on the host: not while code is traced or a CUDA graph is captured."""
    return sync and eager() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_range(name: str, images: Tensor, value_range: Range) -> None:
    """Raise if a finite value of `images` is far outside the range. An audit checks this as it reads."""
    if images.dtype == torch.uint8:
        return
    low, span = scale_of(images, value_range)
    parts = images.split(max((1 << 22) // images[0].numel(), 1))
    reach = torch.cat([(part.float() - low - span / 2).nan_to_num(0, 0, 0).abs().flatten(1).amax(1) for part in parts])
    if (stray := reach > (0.5 + SLACK) * span).any():
        raise range_error(stray, {name: images}, value_range)


def range_error(stray: Tensor, images: dict[str, Tensor], value_range: Range) -> InputError:
    """Say which of `images` put the first `stray` pair far outside the range."""
    pair, findings = int(stray.byte().argmax()), []
    for name, batch in images.items():
        (low, span), values = scale_of(batch, value_range), batch[pair].detach().double()
        values = values[values.isfinite()]
        if values.numel():
            excess = float((values - low - span / 2).abs().max()) / span
            findings.append((excess, f"{name} has values from {values.min():.4g} to {values.max():.4g}"))
    return InputError(
        f"{max(findings)[1]} in pair {pair}, outside value_range=({value_range[0]:g}, {value_range[1]:g}) by more "
        f"than {SLACK:.0%} of it. Pass the range that the images use, such as (-1, 1) or (0, 255), or rescale them."
    )
