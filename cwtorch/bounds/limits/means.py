"""A payoff after(y′) − before(y), such as "mean-change": the difference of two bounded means, whatever the coupling."""

import math
from dataclasses import dataclass

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.limits.binomials import Overlaps
from cwtorch.bounds.limits.samples import Sample
from cwtorch.bounds.relation import Relation
from cwtorch_kernels.jit import inlined, kernel, run_ranges

_ROUNDING = 1e-6  # of the payoff's range, which lets a float32 table pass. What is left over widens the interval.
_FEW_STEPS, _MANY_STEPS = 4, 64
_STEPS_SHARE = 0.4  # of α, between those sizes
_CORNER = 0.05  # of a bet's tail, for each regime's own limit


@dataclass(frozen=True)
class Means:
    """Limits for E after(Y₁) − E before(Y₀). The payoff differs from that by `residuals`, least and greatest."""

    before: Floats
    after: Floats
    residuals: Floats

    @classmethod
    def of(cls, payoff: Floats, support: Relation) -> "Means | None":
        """None unless `payoff` (E,) is such a difference on the cells of `support`."""
        rows, cols, k0 = support.rows, support.cols, support.shape[0]
        values = _potentials(payoff, rows, cols, support.shape)
        residuals = payoff - (values[k0:][cols] - values[:k0][rows])
        if not np.isfinite(values).all() or np.ptp(residuals) > _ROUNDING * np.ptp(payoff):
            return None
        rounding = 1e-14 * abs(values).max()
        return cls(values[:k0], values[k0:], np.array([residuals.min() - rounding, residuals.max() + rounding]))

    @property
    def rise_together(self) -> bool:
        """Whether no step of the scale raises one of the two values and lowers the other."""
        before, after = (np.diff(each[: min(len(self.before), len(self.after))]) for each in (self.before, self.after))
        return bool((before * after >= -((_ROUNDING * np.ptp(self.after)) ** 2)).all())

    def ends(self, sample0: Sample, sample1: Sample, budgets: Floats, alpha: float) -> Floats:
        """(B,2) limits that hold together with probability 1 − α."""
        lower = _least_difference(self.before, sample0, self.after, sample1, alpha / 2)
        upper = -_least_difference(self.after, sample1, self.before, sample0, alpha / 2)
        found: Floats = np.stack([lower, upper], 1) + self.residuals
        return found


def _potentials(payoff: Floats, rows: Ints, cols: Ints, shape: tuple[int, int]) -> Floats:
    """(N,) values whose differences are the payoff along a spanning tree; NaN if there is no such tree."""
    k0, k1 = shape
    if len(rows) == k0 * k1:
        return np.concatenate([payoff[0] - payoff[::k1], payoff[:k1]])
    from scipy.sparse import csgraph, csr_array

    graph = csr_array((np.ones(len(rows), bool), (rows, cols + k0)), shape=(k0 + k1, k0 + k1))
    order, parents = csgraph.breadth_first_order(graph, 0, directed=False)
    if len(order) < k0 + k1:
        return np.full(k0 + k1, np.nan)
    nodes, parents[0] = np.arange(k0 + k1), 0
    row, col = np.minimum(nodes, parents), np.maximum(nodes, parents) - k0
    values: Floats = np.where(nodes < k0, -1, 1) * payoff[np.searchsorted(rows * k1 + cols, row * k1 + col)]
    values[0] = 0
    while parents.any():  # each pass doubles the stretch of the path to the root that is summed
        values, parents = values + values[parents], parents[parents]
    return values


def _least_difference(before: Floats, sample0: Sample, after: Floats, sample1: Sample, tail: float) -> Floats:
    """(B,) a lower limit. Exact limits at each step of the scale suit few steps, and a bet suits many."""
    scale = np.unique(np.concatenate([before, after]))
    heights = np.diff(scale)
    # Where only one regime has values, no limit is needed; nor is one worth its share of α for a step of rounding.
    can_gain = (scale[:-1] < after.max()) & (scale[:-1] >= after.min())
    can_lose = (scale[:-1] < before.max()) & (scale[:-1] >= before.min())
    wanted = (can_gain | can_lose) & (heights > _ROUNDING * heights.max(initial=0))
    steps = int(wanted.sum())
    share = 1.0 if steps <= _FEW_STEPS else _STEPS_SHARE if steps <= _MANY_STEPS else 0.0

    (counts0, units0), (counts1, units1) = sample0, sample1
    limits = np.full(len(counts0), after.min() - before.max())
    if share < 1:
        worst0 = counts0 + sample0.missing * (np.arange(len(before)) == before.argmax())
        worst1 = counts1 + sample1.missing * (np.arange(len(after)) == after.argmin())
        arguments = -before, worst0, after, worst1, tail * (1 - share), limits
        run_ranges(_bet, len(limits), 2000 * (counts0.size + counts1.size), *arguments)
    if share and steps:
        cuts, tail = scale[:-1][wanted], tail * share / steps
        low, high = before[:, None] <= cuts, after[:, None] > cuts
        overlaps = Overlaps(counts0 @ low, units0, counts1 @ high, units1, low.all(0), high.all(0))
        certain = (scale[:-1] >= before.max()) * 1.0 + (scale[:-1] < after.min()) - 1
        rest, floor = heights[~wanted] @ certain[~wanted], certain[wanted]
        promising: Flags = rest + np.maximum(overlaps.approximate(tail), floor) @ heights[wanted] > limits
        chosen = np.broadcast_to((promising | (share == 1))[:, None], (len(limits), steps))
        limits = np.maximum(limits, rest + np.maximum(overlaps.exact(tail, chosen), floor) @ heights[wanted])
    return limits


@inlined
def _evidence(values: Floats, counts: Floats, stake: float, mean: float) -> float:
    """The logarithm of what a bet on each unit's value exceeding `mean` wins. It is concave, and falls with `mean`."""
    total = 0.0
    for state in range(len(values)):
        if counts[state]:
            total += counts[state] * math.log1p(stake * (values[state] - mean))
    return total


@inlined
def _greatest_mean(values: Floats, counts: Floats, stake: float, needed: float, low: float, high: float) -> float:
    """The greatest mean from `low` to `high` against which the evidence is `needed`, or else `low`."""
    for _ in range(42):
        middle = (low + high) / 2
        if _evidence(values, counts, stake, middle) >= needed:
            low = middle
        else:
            high = middle
    return low


@kernel
def _bet(
    start: int,
    stop: int,
    values0: Floats,
    counts0: Floats,
    values1: Floats,
    counts1: Floats,
    tail: float,
    limits: Floats,
) -> None:
    """Lower limits for the sum of two means, from bets whose stakes the sizes fix. Each gets a share of `tail`."""
    low0, high0, low1, high1 = values0.min(), values0.max(), values1.min(), values1.max()
    for item in range(start, stop):
        seen0, seen1 = counts0[item], counts1[item]
        n0, n1 = seen0.sum(), seen1.sum()
        mean0, mean1 = (seen0 * values0).sum() / n0, (seen1 * values1).sum() / n1
        # From the largest stake that cannot lose everything, down to the best one for the largest variance.
        largest = 0.98 / max((high0 - low0) / n0, (high1 - low1) / n1)
        smallest = math.sqrt(-8 * math.log(tail)) / math.hypot((high0 - low0) / n0**0.5, (high1 - low1) / n1**0.5)
        stakes = max(1, math.ceil(math.log2(largest / smallest) + 0.5))
        needed, alone = -math.log(tail / stakes * (1 - 2 * _CORNER)), -math.log(tail / stakes * _CORNER)

        stake, margin = largest, np.inf
        for halvings in range(stakes):
            tried = largest / 2**halvings
            won = _evidence(values0, seen0, tried / n0, mean0) + _evidence(values1, seen1, tried / n1, mean1)
            if (needed - won) / tried < margin:
                stake, margin = tried, (needed - won) / tried

        # The evidence is concave, so the least sum that it leaves lies where one mean is at its own limit.
        stake0, stake1 = stake / n0, stake / n1
        least0 = _greatest_mean(values0, seen0, stake0, alone, low0, high0)
        least1 = _greatest_mean(values1, seen1, stake1, alone, low1, high1)
        most1 = _greatest_mean(
            values1, seen1, stake1, needed - _evidence(values0, seen0, stake0, least0), least1, high1
        )
        most0 = _greatest_mean(
            values0, seen0, stake0, needed - _evidence(values1, seen1, stake1, least1), least0, high0
        )
        # Where the other has reached the top of its range, the evidence that is left over raises the first.
        left0, left1 = (
            needed - _evidence(values1, seen1, stake1, most1),
            needed - _evidence(values0, seen0, stake0, most0),
        )
        limits[item] = min(
            most1 + _greatest_mean(values0, seen0, stake0, left0, least0, high0),
            most0 + _greatest_mean(values1, seen1, stake1, left1, least1, high1),
        )
