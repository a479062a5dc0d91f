"""Structural dissimilarity, (1 − SSIM) / 2, in plain torch. This module defines the op.

    edited     (B,C,H,W)
    witnesses  (B,Q,C,H,W)
    norms      (R,H,W) in the working dtype: 1 over the window's weight on audited pixels, and 0 at the others
    levels     the low end and span of the edit's numbers, then of the witnesses'

The window and constants are those of Wang, Bovik, Sheikh and Simoncelli (2004). A window is cut to the audited pixels
and renormalised, so nothing leaks in from a border or a free mask.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d

RADIUS, SIGMA, C1, C2 = 5, 1.5, 0.01**2, 0.03**2
_BELL = [math.exp(-((offset / SIGMA) ** 2) / 2) for offset in range(-RADIUS, RADIUS + 1)]
TAPS = tuple(tap / sum(_BELL) for tap in _BELL)


def blur(images: Tensor) -> Tensor:
    """The Gaussian window over (B,C,H,W), with 0 outside."""
    channels, offsets = images.shape[1], torch.arange(-RADIUS, RADIUS + 1, device=images.device, dtype=images.dtype)
    taps = ((offsets / SIGMA).square().div(-2).exp() / sum(_BELL)).repeat(channels, 1, 1, 1)
    with torch.autocast(images.device.type, enabled=False):
        across = conv2d(images, taps, padding=(0, RADIUS), groups=channels)
        return conv2d(across, taps.transpose(2, 3), padding=(RADIUS, 0), groups=channels)


def allocate(edited: Tensor, witnesses: Tensor, norms: Tensor, *rest: object) -> Tensor:
    return norms.new_empty(*witnesses.shape[:2], *edited.shape[2:])


def dissimilarity(edited: Tensor, witnesses: Tensor, norms: Tensor, levels: list[float]) -> Tensor:
    """(B,Q,H,W), averaged over channels.

    It is written in the sum and difference of the two images, so that it is exactly 0 where they agree.
    """
    edit, norms, maps = (edited.to(norms.dtype) - levels[0]) / levels[1], norms[:, None], []
    for witness in witnesses.unbind(1):
        witness = (witness.to(norms.dtype) - levels[2]) / levels[3]
        both, gap = (torch.where(norms > 0, each, 0) for each in (edit + witness - 1, edit - witness))
        moments = blur(torch.cat([both, gap, both * both, gap * gap], 1)) * norms
        mean, shift, spread, noise = moments.unflatten(1, (4, -1)).unbind(1)
        spread, noise = (spread - mean * mean).clamp(min=0), (noise - shift * shift).clamp(min=0)
        light = 2 * shift * shift / ((mean + 1).square() + shift * shift + 2 * C1)
        structure = 2 * noise / (spread + noise + 2 * C2)
        maps.append((light + structure - light * structure).mean(1) / 2)
    return torch.stack(maps, 1)
