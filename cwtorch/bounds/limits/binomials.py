"""An exact lower limit for p + q − 1, from two independent binomial counts.

If a share p of units has Y₀ in a set A and a share q has Y₁ in B, at least p + q − 1 have both, under any coupling.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from cwtorch.bounds.calibration import clopper_pearson
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch_kernels.jit import inlined, kernel, run_ranges

MAX_EXACT_UNITS = 1_000_000
"""Above this, the sums over samples take too long, and two one-sample limits are added instead."""

_LEAST_TAIL = 1e-150  # whose products with other small chances do not underflow
_STRIPS = 128
_STRIDE = 79  # visits the strips far apart, so that few of them move the limit
_CORNER = 0.01  # of the tail, for each of two one-sample limits that confine the search
_NEGLECTED = 1e-4  # of the tail, for each of the four far tails that are not summed


class Overlaps(NamedTuple):
    """Counts of pairs of sets (A, B), as arrays that broadcast.

    A unit whose state is missing is a hit of no set, which can only lower a limit. A `whole` set holds every state,
    and so has the share 1.
    """

    hits0: Floats
    units0: Floats
    hits1: Floats
    units1: Floats
    whole0: Flags
    whole1: Flags

    def pick(self, chosen: Flags) -> "Overlaps":
        return Overlaps(*(np.broadcast_to(part, chosen.shape)[chosen] for part in self))  # type: ignore[arg-type]

    def approximate(self, tail: float) -> Floats:
        """Newcombe's limit. It has no guarantee, and only says which pairs are worth an exact limit."""
        z = abs(ndtri(max(tail, _LEAST_TAIL)))
        margin0 = _wilson_margin.py_func(self.hits0, self.units0, z) * ~self.whole0  # type: ignore[attr-defined]
        margin1 = _wilson_margin.py_func(self.hits1, self.units1, z) * ~self.whole1  # type: ignore[attr-defined]
        share0 = np.where(self.whole0, 1, self.hits0 / self.units0)
        share1 = np.where(self.whole1, 1, self.hits1 / self.units1)
        found: Floats = share0 + share1 - 1 - np.hypot(margin0, margin1)
        return found

    def exact(self, tail: float, chosen: Flags) -> Floats:
        """Limits that each exceed p + q − 1 with probability at most `tail`, where `chosen`; elsewhere −1."""
        hits0, units0, hits1, units1, whole0, whole1 = self.pick(chosen)
        paired = ~(whole0 | whole1)
        summed = paired & (np.maximum(units0, units1) <= MAX_EXACT_UNITS) & (tail >= _LEAST_TAIL)
        tails = tail * np.where(summed, _CORNER, np.where(paired, 0.5, 1))
        least0 = np.where(whole0, 1, clopper_pearson(hits0, units0, tails)[0])
        least1 = np.where(whole1, 1, clopper_pearson(hits1, units1, tails)[0])
        sums = least0 + least1
        if summed.any():
            cases = np.stack([hits0, units0, least0, hits1, units1, least1], 1)[summed]
            swap = (cases[:, 1] > cases[:, 4]) | ((cases[:, 1] == cases[:, 4]) & (cases[:, 0] > cases[:, 3]))
            cases[swap] = np.roll(cases[swap], 3, axis=1)  # so that rounding treats the two regimes alike
            cases, places = np.unique(cases, axis=0, return_inverse=True)
            found, work = np.empty(len(cases)), int(_STRIPS * 50 * np.sqrt(cases[:, 1] + cases[:, 4]).sum())
            run_ranges(_least_sums, len(cases), work, cases, float(tail), float(abs(ndtri(tail))), found)
            sums[summed] = found[places.ravel()]
        limits = np.full(chosen.shape, -1.0)
        limits[chosen] = sums - 1
        return limits


@inlined
def _wilson_margin(hits: float, units: float, z: float) -> float:
    spread: float = z * (hits * (units - hits) / units + z * z / 4) ** 0.5
    return hits / units - (hits + z * z / 2 - spread) / (units + z * z)


@inlined
def _rank(hits0: float, units0: float, hits1: float, units1: float, z: float) -> float:
    """Newcombe's limit for p + q, which orders the samples. It rises with each count."""
    margin0, margin1 = _wilson_margin(hits0, units0, z), _wilson_margin(hits1, units1, z)
    return hits0 / units0 + hits1 / units1 - math.sqrt(margin0 * margin0 + margin1 * margin1)


@inlined
def _likely(units: int, share: float, rarity: float) -> tuple[int, int]:
    """The counts beyond which each tail has a chance below exp(−`rarity`), by Bernstein's inequality."""
    reach = rarity / 3 + math.sqrt(rarity * rarity / 9 + 2 * rarity * units * share * (1 - share))
    return max(math.ceil(units * share - reach), 0), min(int(units * share + reach), units)


@inlined
def _fill_law(units: int, share: float, rarity: float, ratios: Floats, law: Floats) -> tuple[int, int, float]:
    """Fill `law` in proportion to the binomial law. Returns the first and last count filled, and the total."""
    first, last = _likely(units, share, rarity)
    mode, odds = min(max(int((units + 1) * share), first), last), share / (1 - share)
    law[mode] = total = weight = 1.0
    for count in range(mode, last):
        weight *= ratios[count] * odds
        law[count + 1] = weight
        total += weight
    weight, odds = 1.0, 1 / odds
    for count in range(mode, first, -1):
        weight *= ratios[units - count] * odds
        law[count - 1] = weight
        total += weight
    return first, last, total


@kernel
def _least_sums(start: int, stop: int, cases: Floats, tail: float, z: float, found: Floats) -> None:
    """The least p + q at which a sample that ranks as high as the one seen is not rare (Buehler's limit).

    That chance rises with p and with q. So a strip of values of q is cleared, up to a sum, by one evaluation at its
    outer corner, and no value between the strips' edges goes unchecked.
    """
    rarity, allowed = -math.log(tail * _NEGLECTED), tail * (1 - 2 * _CORNER - 4 * _NEGLECTED)
    for item in range(start, stop):
        hits0, n0, least0, hits1, n1, least1 = cases[item]
        units0, units1 = int(n0), int(n1)
        seen, best = _rank(hits0, n0, hits1, n1, z) - 1e-13, hits0 / n0 + hits1 / n1
        width = (min(best - least0, 1.0) - least1) / _STRIPS
        precision = (best - least0 - least1) / (8 * _STRIPS)

        # Only the likely counts are ever touched, so most of these arrays never gets memory.
        ratios0, law0, needed = np.empty(units0 + 1), np.empty(units0 + 1), np.empty(units0 + 1, np.int64)
        ratios1, law1 = np.empty(units1 + 1), np.empty(units1 + 1)
        first0, last0 = _fill_ratios(units0, least0, min(best - least1, 1.0), rarity, ratios0)
        first1, last1 = _fill_ratios(units1, least1, min(best - least0, 1.0), rarity, ratios1)
        count1 = last1 + 1
        for count0 in range(first0, last0 + 1):  # the least second count that ranks as high as the sample
            while count1 > first1 and _rank(count0, n0, count1 - 1, n1, z) >= seen:
                count1 -= 1
            needed[count0] = count1

        for turn in range(_STRIPS):
            inner = least1 + width * (turn * _STRIDE % _STRIPS)
            if best - inner <= least0:
                continue
            first, last, total1 = _fill_law(units1, min(inner + width, 1.0), rarity, ratios1, law1)
            for count in range(last, first, -1):
                law1[count - 1] += law1[count]
            cleared, failed = least0, min(best - inner, 1.0)
            share = failed
            while True:
                low, high, total0 = _fill_law(units0, share, rarity, ratios0, law0)
                chance = 0.0
                for count in range(low, high + 1):
                    if needed[count] <= last:
                        chance += law0[count] * law1[max(needed[count], first)]
                if chance <= allowed * total0 * total1:
                    cleared = share
                else:
                    failed = share
                if failed - cleared <= precision:
                    break
                share = (cleared + failed) / 2
            if cleared < 1:
                best = min(best, inner + cleared)
        found[item] = best


@inlined
def _fill_ratios(units: int, least: float, most: float, rarity: float, ratios: Floats) -> tuple[int, int]:
    """The counts that are likely at some share from `least` to `most`, and the steps of C(units, ·) among them."""
    first, last = max(_likely(units, least, rarity)[0] - 1, 0), min(_likely(units, most, rarity)[1] + 1, units)
    for count in range(first, last + 1):
        ratios[count], ratios[units - count] = (units - count) / (count + 1), count / (units - count + 1)
    return first, last
