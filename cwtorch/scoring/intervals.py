"""Confidence intervals for a share of pairs that come in units.

Units are independent. Nothing else is assumed: they may differ in size and in their chance of a hit, and the pairs of
a unit may depend on each other in any way. The interval is for the expected share of hits among the pairs.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.calibration import clopper_pearson

TAIL = 0.025
_HALVINGS = 30


class Rate(NamedTuple):
    """`hits` among the pairs that count, with a 95% interval. With no such pair, `rate` is NaN."""

    hits: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.rate):
            return "n/a"
        return f"{percent(self.rate)} ({percent(self.low)} to {percent(self.high)})"


def percent(share: float) -> str:
    """To one decimal, but never rounded to all or none.

    >>> percent(0.99999), percent(0.25), percent(1)
    ('99.9%', '25.0%', '100.0%')
    """
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}" if share == share else "n/a"


def rate(hits: int, sizes: Iterable[int], singles: int = 0) -> Rate:
    """A share of pairs, whose units have these `sizes`; `singles` more pairs are each their own unit.

    It is Clopper and Pearson's interval when every unit is one pair.

    >>> print(rate(0, [100] * 10))
    0.0% (0.0% to 30.8%)
    """
    units = Counter(map(int, sizes)) + Counter({1: singles})
    pairs = sum(size * number for size, number in units.items())
    if not pairs:
        return Rate(0, math.nan, 0.0, 1.0)
    return Rate(hits, hits / pairs, _least_mean(hits, units) / pairs, 1 - _least_mean(pairs - hits, units) / pairs)


def _least_mean(hits: int, units: Counter[int]) -> float:
    """A mean of the total S below which P(S ≥ hits) is at most `TAIL`.

    Each of three bounds on that same probability gives such a mean, so the largest is one too, at no cost in coverage.
    """
    if not hits:
        return 0.0
    least = _from_singles(hits, units)
    if len(units) > 1:  # with one size, the binomial bound is the better
        least = max(least, _from_chernoff(hits, units))
    return least if max(units) == 1 else _from_binomial(hits, units, least)


def _from_singles(hits: int, units: Counter[int]) -> float:
    """Clopper and Pearson on the units of one pair, as if all other pairs were hits. Tight if those are few."""
    others = sum(size * number for size, number in units.items() if size > 1)
    return units[1] * float(clopper_pearson(hits - others, units[1], TAIL)[0]) if hits > others else 0.0


def _from_binomial(hits: int, units: Counter[int], known: float = 0.0) -> float:
    """Tight for units of like size. A `known` mean that it cannot improve on is returned at once.

    In convex order, S is below m·B, where m is the largest size and B is binomial over the n units with the same mean
    (Hoeffding). So P(S ≥ hits) ≤ E(B − h)₊ / (hits/m − h) for every h below hits/m (Bentkus).
    """
    from scipy.special import bdtrc

    largest, n = max(units), units.total()
    seen = hits / largest
    # The best h is a whole number near the upper quantile of B, a fraction of a standard deviation below `seen`.
    h = np.arange(max(math.ceil(seen) - 8 - int(math.sqrt(min(seen, n - seen))), 0), math.ceil(seen))

    def is_rare(p: float) -> bool:
        excess = n * p * np.where(h > 0, bdtrc(np.maximum(h - 1, 0), n - 1, p), 1.0) - h * bdtrc(h, n, p)
        return bool((excess <= TAIL * (seen - h)).any())

    low, high = known / (n * largest), seen / n
    if not is_rare(low):
        return known
    for _ in range(_HALVINGS):
        p = (low + high) / 2
        low, high = (p, high) if is_rare(p) else (low, p)
    return low * n * largest


def _from_chernoff(hits: int, units: Counter[int]) -> float:
    """Chernoff's bound, which suits very uneven sizes.

    For every λ, P(S ≥ hits) ≤ exp(−λ·hits) Π (1 + p·(exp(λ·size) − 1)), where p is a unit's expected share of hits.
    For a given mean, the product is largest at p = level / size − 1 / (exp(λ·size) − 1), clipped to [0, 1], with one
    level for all units. A unit's factor then has the logarithm log(level) − start, clipped to [0, λ·size]. Their sum is
    piecewise linear, which gives the level at which the bound reaches `TAIL`.
    """
    sizes, numbers = np.array(sorted(units.items()), float).T
    slopes = np.geomspace(0.5 / math.sqrt(numbers @ sizes**2), 8 / sizes.min(), 128)[:, None]
    inverse = np.exp(-slopes * sizes) / -np.expm1(-slopes * sizes)  # 1 / (exp(λ·size) − 1), without overflow
    ends = np.log(sizes * (1 + inverse))
    knots = np.hstack([(ends - slopes * sizes)[:, ::-1], ends])  # in order: a larger unit starts sooner and ends later
    unclipped = np.concatenate([numbers[::-1], -numbers[:-1]]).cumsum()  # the units that rise between two knots
    rises = np.diff(knots) * unclipped
    climbed = np.clip(slopes * hits + math.log(TAIL) - (rises.cumsum(1) - rises), 0, rises)
    level = np.exp(knots[:, :1] + (climbed / unclipped).sum(1, keepdims=True))
    return float((np.clip(level / sizes - inverse, 0, 1) @ (numbers * sizes)).max())
