"""What an audit did not hold against an edit: the fitted drift and tone, and the area taken for the intended edit."""

import math

import numpy as np
from torch import Tensor

from cwtorch.audit.explain import phrases
from cwtorch.audit.explain.scene import Scene
from cwtorch_kernels.resample.reference import KNOTS

LEAST_MOVE, LEAST_TONE = 0.5, 0.01
"""Less than this many pixels at a corner, or this share of the range, is not worth a word."""


def drift(warp: Tensor, height: int, width: int) -> list[str]:
    """The parts of a warp (2,3), which takes the edit's pixels to the source's."""
    forward = np.linalg.inv(np.vstack([warp.cpu().double().numpy(), [0, 0, 1]]))[:2]
    centre, reach = np.array([width - 1, height - 1, 2]) / 2, math.hypot(height, width) / 2
    (a, b), (c, d), move = *forward[:, :2], forward @ centre - centre[:2]
    zoom, turn, skew = math.hypot(a + d, c - b) / 2 - 1, math.atan2(c - b, a + d), math.hypot(a - d, b + c) / 2
    parts = [
        (np.abs(move).max(), f"a move of {phrases.moved(*move)}"),
        (reach * abs(zoom), f"a zoom {'in' if zoom > 0 else 'out'} of {abs(zoom):.1%}"),
        (reach * abs(turn), f"a turn of {abs(math.degrees(turn)):.1f}° {'' if turn > 0 else 'anti'}clockwise"),
        (reach * skew, f"a stretch of {2 * skew:.1%}"),
    ]
    return [words for pixels, words in parts if pixels >= LEAST_MOVE]


def tone(curves: Tensor, scene: Scene) -> list[str]:
    """What the curves (C,6) do to the values that the audited part of this source has."""
    values = (scene.source.flatten(1) if scene.keep is None else scene.source[:, scene.keep]).numpy()
    values = values[:, :: max(values.shape[1] // 10_007, 1)]
    added = np.stack([np.interp(row, KNOTS, curve) - row for row, curve in zip(values, curves.tolist(), strict=True)])
    cast, light = added.mean(1), added.mean()
    parts = []
    if abs(light) >= LEAST_TONE:
        parts.append(f"tones {phrases.percent(light)} {'brighter' if light > 0 else 'darker'}")
    elif added.mean(0).std() >= LEAST_TONE:
        parts.append("more contrast" if (added * (values - values.mean())).mean() > 0 else "less contrast")
    if np.ptp(cast) >= 1.5 * LEAST_TONE:
        parts.append(f"colours {phrases.percent(np.ptp(cast))} {phrases.hue(cast)}")
    return parts


def intended_edit(free: Tensor) -> str:
    """A sentence on the area (H,W) that `free="find"` returned."""
    area = free.cpu().numpy()
    if not area.any():
        return "No area has changed enough to be taken for the intended edit."
    where, share = phrases.location(area), phrases.percent(area.mean())
    return f"An area {where}, {share} of the picture, was taken for the intended edit."
