"""Which way each metric points, and what values it can take."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HIGHEST_PSNR = 100.0
"""In dB. A perfect copy has infinite PSNR, so means count any higher value as this."""


class Scale(NamedTuple):
    higher_is_better: bool
    least: float = 0.0
    most: float = math.inf


_SCALES = {
    "acceptance": Scale(True, most=1.0),
    "psnr": Scale(True, -math.inf, HIGHEST_PSNR),
    "ssim": Scale(True, -1.0, 1.0),
}


def scale_of(metric: str) -> Scale:
    """A metric that is not listed is a distance, like the grade.

    >>> scale_of("pie_ssim").higher_is_better, scale_of("pie_lpips").higher_is_better
    (True, False)
    """
    return _SCALES.get(metric.removeprefix("pie_"), Scale(False))


def countable(metric: str, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The values as means count them: at most the top of the metric's scale, and NaN where there is none."""
    capped = np.minimum(values, scale_of(metric).most)
    return np.where(np.isfinite(capped), capped, np.nan)
