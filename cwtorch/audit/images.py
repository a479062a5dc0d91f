"""What counts as a batch of images, and how its numbers map onto the value range."""

import math
from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of
from cwtorch.checks import described
from cwtorch.devices import same_device
from cwtorch.errors import InputError
from cwtorch.io.memory import has_channels_last
from cwtorch_kernels.costs.reference import SLACK
from cwtorch_kernels.dispatch import eager
from cwtorch_kernels.inputs import PixelScale
from cwtorch_kernels.select.reference import is_miniature

MAX_PIXELS = 1 << 30
RAW_SPAN = 16
"""A value range at least this wide is in raw units, such as (0, 255), so stored images move in steps of 1."""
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
        shape = "(B,C,H,W)" if dims == 4 else "(B,Q,C,H,W)"
        raise InputError(f"{name} was {described(images)}. Pass a tensor of shape {shape}.")
    if images.layout != torch.strided:
        raise InputError(f"{name} was a sparse tensor. Pass {name}.to_dense().")
    if has_channels_last(images.shape):
        raise InputError(
            f"{name} was {described(images)}, which has its channels last. Put them before the height and width, "
            f"as in {name}.movedim(-1, -3)."
        )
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
    same_device(**{name: source}, edited=edited)


def working_dtype(*images: Tensor) -> torch.dtype:
    """Sums are float32, or float64 if an input is."""
    return torch.float64 if torch.float64 in [each.dtype for each in images] else torch.float32


def pixel_scale(edited: Tensor, witnesses: Tensor, value_range: Range) -> PixelScale:
    (edit_low, edit_span), (low, span) = scale_of(edited, value_range), scale_of(witnesses, value_range)
    return PixelScale(gain=span / edit_span, bias=low - edit_low * span / edit_span, low=low, span=span)


def miniature_limits(value_range: Range) -> tuple[float, float, float]:
    """The origin, reach and step by which `is_miniature` tells that a range is far too wide for a picture.

    Under a raw range that is a picture from -1 to 1 or 0 to 1. Under another, it is one that was divided by 255 twice.
    """
    low, span = value_range[0], value_range[1] - value_range[0]
    return (0.0, 1.5, 1.0) if span >= RAW_SPAN else (low, 1.5 * span / 255, span / 65535)


def may_sync(sync: bool, tensor: Tensor) -> bool:
    """Whether values may be read on the host: not while code is traced or a CUDA graph is captured."""
    return sync and eager() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_range(name: str, images: Tensor, value_range: Range) -> None:
    """Raise if a finite value of `images` is far outside the range, or the range is far too wide for one of them.

    An audit checks this as it reads.
    """
    if images.dtype == torch.uint8:
        return
    low, span = scale_of(images, value_range)
    origin, within, step = miniature_limits(value_range)
    if images.is_floating_point():  # each picture's extremes clear nearly every batch, with one read on the host
        axes = tuple(range(1, images.dim()))
        least, most = torch.stack([images.amin(axes), images.amax(axes)]).cpu().double().numpy(force=True)
        inside = (least >= low - SLACK * span) & (most <= low + (1 + SLACK) * span)
        if (inside & ((least < origin - within) | (most > origin + within))).all():
            return
    parts = images.split(max((1 << 22) // images[0].numel(), 1))
    reach = torch.cat([(part.float() - low - span / 2).nan_to_num(0, 0, 0).abs().flatten(1).amax(1) for part in parts])
    if (outside := reach > (0.5 + SLACK) * span).any():
        raise range_error(int(outside.byte().argmax()), {name: images}, value_range)
    if images.is_floating_point():
        suspects = ((images[..., images.shape[-2] // 2, :] - origin).abs().flatten(1).amax(1) <= within).nonzero()[:, 0]
        for pairs in suspects.split(len(parts[0])):
            if (found := pairs[is_miniature(images[pairs], origin, within, step)]).numel():
                raise wide_range_error(int(found[0]), name, images, value_range)


def wide_range_error(pair: int, name: str, images: Tensor, value_range: Range) -> InputError:
    values = images[pair].detach().cpu().double()
    return InputError(
        f"{name} has values from {values.min():.4g} to {values.max():.4g} in pair {pair}, which is almost none of "
        f"value_range=({value_range[0]:g}, {value_range[1]:g}), so any edit would pass. Pass the range that the images "
        "use, and check that they were not divided by 255 twice."
    )


def range_error(pair: int, images: dict[str, Tensor], value_range: Range) -> InputError:
    """Say which of `images` put this pair far outside the range."""
    findings = []
    for name, batch in images.items():
        (low, span), values = scale_of(batch, value_range), batch[pair].detach().cpu().double()
        values = values[values.isfinite()]
        if values.numel():
            excess = float((values - low - span / 2).abs().max()) / span
            findings.append((excess, f"{name} has values from {values.min():.4g} to {values.max():.4g}"))
    return InputError(
        f"{max(findings)[1]} in pair {pair}, outside value_range=({value_range[0]:g}, {value_range[1]:g}) by more "
        f"than {SLACK:.0%} of it. Pass the range that the images use, such as (-1, 1) or (0, 255), or rescale them."
    )
