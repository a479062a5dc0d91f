"""Places, moves and colours, as a person would name them."""

import colorsys
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cwtorch.wording import first_few

LISTED = 4
"""Names given in one list before the rest are only counted."""
HUES = ("redder", "yellower", "greener", "more cyan", "bluer", "more magenta")
_PLACES = (
    ("at the upper left", "at the top", "at the upper right"),
    ("on the left", "in the centre", "on the right"),
    ("at the lower left", "at the bottom", "at the lower right"),
)


def listed(names: Sequence[str], total: int | None = None, *, most: int = LISTED) -> str:
    """
    >>> listed(["a", "b", "c"]), listed(list("abcdef"))
    ('a, b and c', 'a, b, c, d and 2 more')
    """
    if len(names) == 1 or (len(names) if total is None else total) > most:
        return first_few(names, most, show=str, total=total)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """The size of a share, without its sign."""
    return f"{abs(share):.0%}" if abs(share) >= 0.0095 else f"{100 * abs(share):.1g}%"


def _band(low: float, high: float, sides: tuple[str, str], middle: str) -> str:
    """A place that runs right across the picture, from `low` to `high` of the other axis."""
    if low > 0.1 and high < 0.9:
        return middle
    part = ("edge", "quarter", "third", "half", "two thirds")[np.digitize(high - low, (0.17, 0.29, 0.41, 0.59))]
    return f"the {sides[int(low + high > 1)]} {part}"


def location(area: NDArray[np.bool_]) -> str:
    """Where the middle of an area (h,w) lies, such as "at the lower right"."""
    row, column = (
        int(np.digitize((each.mean() + 0.5) / size, (0.36, 0.64)))
        for each, size in zip(area.nonzero(), area.shape, strict=True)
    )
    return _PLACES[row][column]


def place(area: NDArray[np.bool_]) -> str:
    """
    >>> y, x = np.indices((100, 100))
    >>> place(x >= 50), place((x >= 50) & (y >= 50)), place((x < 10) & (abs(y - 50) < 5))
    ('the right half', 'the lower right', 'a small area on the left')
    """
    (top, bottom), (left, right) = (
        (np.quantile(each, (0.01, 0.99)) + np.array([0, 1])) / size
        for each, size in zip(area.nonzero(), area.shape, strict=True)
    )
    is_tall, is_wide, share = bottom - top > 0.78, right - left > 0.78, area.mean()
    if is_tall and is_wide:
        return "most of the picture" if share > 0.5 else "a wide stretch of the picture"
    if share > 0.55 * (bottom - top) * (right - left):
        if is_tall:
            return _band(left, right, ("left", "right"), "a strip from top to bottom")
        if is_wide:
            return _band(top, bottom, ("upper", "lower"), "a strip from left to right")
    where = location(area)
    if share > 0.15 and where.startswith(("at the upper", "at the lower")):
        return where.removeprefix("at ")
    return f"{'a large' if share > 0.15 else 'an' if share > 0.02 else 'a small'} area {where}"


def _rounded(pixels: float) -> float:
    return round(pixels) if pixels > 5 else max(round(2 * pixels), 1) / 2


def moved(right: float, down: float, words: Sequence[str] = ("left", "right", "up", "down")) -> str:
    """A move in pixels. A direction that is under half a pixel, or slight beside the other, is left out.

    >>> moved(0.1, 2.04), moved(-12.3, -4.4)
    ('2 px down', '12 px left and 4.5 px up')
    """
    longest = max(abs(right), abs(down))
    return " and ".join(
        f"{_rounded(abs(step)):g} px {words[2 * axis + int(step > 0)]}"
        for axis, step in enumerate((right, down))
        if abs(step) >= min(max(0.45, 0.2 * longest), longest)
    )


def hue(change: Sequence[float] | NDArray[Any]) -> str:
    """The way in which a change of the channels takes the colour.

    >>> hue([0.08, 0, -0.04]), hue([-0.1, -0.1, 0])
    ('redder', 'bluer')
    """
    if len(change) != 3:
        return "of another colour"
    return HUES[math.floor(6 * colorsys.rgb_to_hsv(*(np.asarray(change) - min(change)))[0] + 0.5) % 6]
