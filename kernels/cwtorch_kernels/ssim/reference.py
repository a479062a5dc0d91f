"""Structural dissimilarity, (1 − SSIM) / 2, in plain torch. This module defines the op.

    edited     (B,C,H,W)
    witnesses  (B,Q,C,H,W)
    norms      (R,H,W) in the working dtype: 1 over the window's weight on audited pixels, and 0 at the others
    ranges     the low end and span of the edit's numbers, then of the witnesses'

The window and constants are those of Wang, Bovik, Sheikh and Simoncelli (2004). A window is cut to the audited pixels
and renormalised, so nothing leaks in from a border or a free mask.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

RADIUS, SIGMA, C1, C2 = 5, 1.5, 0.01**2, 0.03**2
_BELL = [math.exp(-((offset / SIGMA) ** 2) / 2) for offset in range(-RADIUS, RADIUS + 1)]
TAPS = tuple(tap / sum(_BELL) for tap in _BELL)


def blur(images: Tensor) -> Tensor:
    """The Gaussian window over (B,C,H,W), with 0 outside."""
    if images.is_cpu and images.shape[1] == 1:  # the CPU's convolutions of one channel are up to 30 times slower
        return _blurred_along(_blurred_along(images, 3), 2)
    channels, offsets = images.shape[1], torch.arange(-RADIUS, RADIUS + 1, device=images.device, dtype=images.dtype)
    taps = ((offsets / SIGMA).square().div(-2).exp() / sum(_BELL)).repeat(channels, 1, 1, 1)
    with torch.autocast(images.device.type, enabled=False):
        across = conv2d(
            images.contiguous(memory_format=torch.channels_last), taps, padding=(0, RADIUS), groups=channels
        )
        return conv2d(across, taps.transpose(2, 3), padding=(RADIUS, 0), groups=channels)


def _blurred_along(images: Tensor, axis: int) -> Tensor:
    size, padded = images.shape[axis], pad(images, (0, 0) * (3 - axis) + (RADIUS, RADIUS))
    total = padded.narrow(axis, 0, size) * TAPS[0]
    for offset in range(1, len(TAPS)):
        total.add_(padded.narrow(axis, offset, size), alpha=TAPS[offset])
    return total


def allocate(edited: Tensor, witnesses: Tensor, norms: Tensor, *rest: object) -> Tensor:
    return norms.new_empty(*witnesses.shape[:2], *edited.shape[2:])


def terms(mean: Any, shift: Any, spread: Any, noise: Any) -> tuple[Any, Any, Any, Any]:
    """1 − luminance and 1 − contrast-structure, and their denominators. The kernel shares this.

    The arguments are the local means of x + y − 1 and x − y, then their variances, so equal images give exactly 0.
    """
    bright, busy = (mean + 1) * (mean + 1) + shift * shift + 2 * C1, spread + noise + 2 * C2
    return 2 * shift * shift / bright, 2 * noise / busy, bright, busy


def pulls(slope: Any, mean: Any, shift: Any, light: Any, structure: Any, bright: Any, busy: Any) -> tuple[Any, ...]:
    """The gradient of slope · (1 − SSIM) in the local means of x + y − 1, x − y and their squares."""
    on_light, on_structure = slope * (1 - structure) / bright, slope * (1 - light) / busy
    on_spread, on_noise = 0 - on_structure * structure, on_structure * (2 - structure)
    on_mean = 0 - 2 * (on_light * light * (mean + 1) + mean * on_spread)
    return on_mean, 2 * shift * (on_light * (2 - light) - on_noise), on_spread, on_noise


def _moments(edited: Tensor, witness: Tensor, norms: Tensor, ranges: list[float]) -> tuple[Tensor, ...]:
    """x + y − 1 and x − y, then the arguments of `terms`. `norms` is (R,1,H,W)."""
    edit, witness = (edited.to(norms.dtype) - ranges[0]) / ranges[1], (witness.to(norms.dtype) - ranges[2]) / ranges[3]
    both, gap = (torch.where(norms > 0, each, 0) for each in (edit + witness - 1, edit - witness))
    mean, shift, spread, noise = (blur(torch.cat([both, gap, both * both, gap * gap], 1)) * norms).chunk(4, 1)
    return both, gap, mean, shift, (spread - mean * mean).clamp(min=0), (noise - shift * shift).clamp(min=0)


def dissimilarity(edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: list[float]) -> Tensor:
    """(B,Q,H,W), averaged over channels."""
    maps = []
    for witness in witnesses.unbind(1):
        light, structure, _, _ = terms(*_moments(edited, witness, norms[:, None], ranges)[2:])
        maps.append((light + structure - light * structure).mean(1) / 2)
    return torch.stack(maps, 1).contiguous()


def allocate_backward(slopes: Tensor, edited: Tensor, witnesses: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return slopes.new_zeros(edited.shape), slopes.new_zeros(witnesses.shape if rest[-1] else 0)


def dissimilarity_backward(
    slopes: Tensor, edited: Tensor, witnesses: Tensor, norms: Tensor, ranges: list[float], both_sides: bool
) -> tuple[Tensor, Tensor]:
    """Gradients of Σ slopes · maps, for the edit and, with `both_sides`, the witnesses. What is not finite gives 0."""
    (to_edit, to_witnesses), norms = allocate_backward(slopes, edited, witnesses, both_sides), norms[:, None]
    for q, witness in enumerate(witnesses.unbind(1)):
        both, gap, *moments = _moments(edited, witness, norms, ranges)
        slope = slopes[:, q, None] * norms / (2 * edited.shape[1])
        spread = blur(torch.cat(pulls(slope, moments[0], moments[1], *terms(*moments)), 1).nan_to_num(0, 0, 0)).chunk(
            4, 1
        )
        on_both, on_gap = (
            torch.where(norms > 0, first + 2 * values * second, 0).nan_to_num(0, 0, 0)
            for values, first, second in zip((both, gap), spread[:2], spread[2:], strict=True)
        )
        to_edit += (on_both + on_gap) / ranges[1]
        if both_sides:
            to_witnesses[:, q] = (on_both - on_gap) / ranges[3]
    return to_edit, to_witnesses
