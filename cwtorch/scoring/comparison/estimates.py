"""Means of values that come in independent units, and paired differences between two such means.

Each estimate gives limits for any tail probability. A difference's limits leave out 0 exactly when its `p_value` is
under twice that probability.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
SKEW_ALLOWANCE = 1.5
"""Twice what Edgeworth's expansion asks for at 95%, since the samples that miss a long tail also hide their skew."""


class Units:
    """Sums over the pairs of each unit, given each pair's unit as a number."""

    def __init__(self, codes: NDArray[np.int64]) -> None:
        _, self._members, self.sizes = np.unique(codes, return_inverse=True, return_counts=True)

    def totals(self, values: NDArray[Any]) -> Floats:
        return np.bincount(self._members, values, len(self.sizes)).astype(float, copy=False)


class Mean:
    """The mean over pairs, with Student's interval on the jackknife over units, widened for skewed and heavy tails.

    Args:
        totals, sizes: each unit's sum of values, and its number of pairs.
        seen: the least and greatest value that a pair is known to be able to take.
    """

    def __init__(self, totals: Floats, sizes: NDArray[np.int64], seen: tuple[float, float]) -> None:
        pairs, self.units, self.seen = int(sizes.sum()), len(sizes), seen
        self.value = float(totals.sum() / pairs)
        self.is_constant = True
        if self.units < 2:
            return
        pulls = (totals - self.value * sizes) / (pairs - sizes)  # how far the mean moves without each unit
        squares = pulls * pulls
        spread = float(squares.sum())
        self.is_constant = math.sqrt(spread) <= 1e-12 * max(map(abs, seen))
        if self.is_constant:
            return
        error, skew = math.sqrt(spread * (1 - 1 / self.units)), float(squares @ pulls) / spread**1.5
        even_units = pairs**2 / float(sizes @ sizes)  # as many units of one size would weigh the same (Kish)
        error *= 1 + 2 / even_units  # a handful of units cannot show their skew at all
        self.error_below = error * (1 + SKEW_ALLOWANCE * max(-skew, 0))
        self.error_above = error * (1 + SKEW_ALLOWANCE * max(skew, 0))
        # Fewer degrees of freedom when a few units hold most of the pairs, or most of the variance.
        self.freedom = max(min(even_units - 1, 3 * spread**2 / float(squares @ squares)), 1)

    def limits(self, tail: float) -> tuple[float, float]:
        from scipy.special import stdtrit

        if self.units < 2:
            return -math.inf, math.inf
        if self.is_constant:  # units that all agree leave room for a share that was never drawn
            unseen = 1 - tail ** (1 / self.units)
            low, high = (self.value + unseen * (end - self.value) for end in self.seen)
            return min(low, self.value), max(high, self.value)
        reach = -float(stdtrit(self.freedom, tail))
        return self.value - reach * self.error_below, self.value + reach * self.error_above

    def p_value(self) -> float:
        """Two-sided, for a true mean of 0. `seen` must hold 0."""
        from scipy.special import stdtr

        if self.units < 2 or self.value == 0:
            return 1.0
        if self.is_constant:
            far = abs(self.seen[0] if self.value > 0 else self.seen[1])
            return min(2 * (far / (far + abs(self.value))) ** self.units, 1.0)
        error = self.error_below if self.value > 0 else self.error_above
        return 2 * float(stdtr(self.freedom, -abs(self.value) / error))


class _Kinds(NamedTuple):
    """The distinct units, and how many there are of each."""

    leads: Floats
    sizes: Floats
    numbers: Floats


class RateDifference:
    """The difference of two rates on the same pairs, from each unit's lead in hits and its size.

    Each limit is a quantile of the difference under exponential weights on the units, after adding one more unit, as
    large as the largest, that goes wholly the other way (Gaffke's bound). When each pair is its own unit, `p_value` is
    that of McNemar's exact test, and with no discordant pair the limits are Clopper and Pearson's for 0 hits.

    >>> same = RateDifference(np.zeros(10), np.ones(10, int))
    >>> np.round(same.limits(0.025), 3).tolist(), same.p_value()
    ([-0.308, 0.308], 1.0)
    """

    def __init__(self, leads: Floats, sizes: NDArray[np.int64]) -> None:
        self.value, largest = float(leads.sum() / sizes.sum()), int(sizes.max())
        width = 2 * largest + 1
        keys, numbers = np.unique(sizes * width + leads.astype(np.int64) + largest, return_counts=True)
        distinct = keys % width - float(largest)
        all_sizes, all_numbers = np.append(keys // width, float(largest)), np.append(numbers, 1.0)
        self._sides = [_Kinds(np.append(sign * distinct, -largest), all_sizes, all_numbers) for sign in (1, -1)]

    def limits(self, tail: float) -> tuple[float, float]:
        low, high = (_lower_limit(kinds, tail) for kinds in self._sides)
        return min(low, self.value), max(-high, self.value)

    def p_value(self) -> float:
        return min(2 * min(_chance_below(0.0, kinds) for kinds in self._sides), 1.0)


def _chance_below(difference: float, kinds: _Kinds) -> float:
    """P(Σ weight · (lead − difference · size) ≤ 0), with the sums of the gains and of the losses taken as gammas."""
    from scipy.special import betainc

    excess = kinds.leads - difference * kinds.sizes
    parts = np.maximum([excess, -excess], 0)
    means, variances = parts @ kinds.numbers, parts**2 @ kinds.numbers
    if not means.all():
        return float(means[0] == 0)
    scales = variances / means
    return float(betainc(*(means / scales), scales[1] / scales.sum()))


def _lower_limit(kinds: _Kinds, tail: float) -> float:
    from scipy.optimize import brentq

    # The search stays on the side of 0 that the test chose, so the two agree whatever the rounding.
    low, high = (0.0, 1.0) if _chance_below(0.0, kinds) < tail else (-1.0, 0.0)
    if _chance_below(low, kinds) >= tail:
        return low
    return float(brentq(lambda each: _chance_below(each, kinds) - tail, low, high, xtol=1e-12))
