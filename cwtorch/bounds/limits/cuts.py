"""P(Y₁ > Y₀) from the two regimes' cumulative shares, with one exact limit for each cut of the scale.

At cut k, at least F₀(k) − F₁(k) of the units have Y₀ ≤ k < Y₁, and at least F₁(k) − F₀(k − 1) have Y₁ ≤ k ≤ Y₀.
With no relation the best cut gives the sharp end (Lu, Ding and Dasgupta, 2018). Under one, cuts that no single unit
can cross together add up.
"""

from dataclasses import dataclass

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.limits.binomials import Overlaps
from cwtorch.bounds.limits.rectangles import MOST_SET_STATES, least_share, payoff_ends
from cwtorch.bounds.limits.samples import Sample
from cwtorch.bounds.relation import Relation
from cwtorch_kernels.jit import kernel, run_ranges

_CUTS_SHARE = 0.75  # of the lower end's tail under a monotone relation; the rest pays for every set of states


@dataclass(frozen=True)
class Cuts:
    """Limits for a payoff that only asks whether a unit rises, or with `falls` whether it falls.

    Attributes:
        values: the payoff for the other units, and for those that do.
        reach_up, reach_down: for each cut, the lowest that one such unit, or one of the others, can also cross.
        moved: whether the lower end also counts all the mass that left its state, as under a monotone relation.
        sharp: whether the limits tend to the sharp ends as the samples grow.
    """

    falls: bool
    values: tuple[float, float]
    reach_up: Ints
    reach_down: Ints
    moved: bool
    sharp: bool

    @classmethod
    def of(cls, event: Flags, support: Relation, relation: Relation, values: tuple[float, float]) -> "Cuts | None":
        """None unless the cells of `support` that `event` marks, or the others, are those that rise or that fall."""
        for falls in (False, True):
            agrees = event == (support.cols < support.rows if falls else support.cols > support.rows)
            if agrees.all() or not agrees.any():
                break
        else:
            return None
        values, states = values if agrees[0] else (values[1], values[0]), max(relation.shape)
        if relation.is_full:
            lowest = np.zeros(states, np.int64)
            return cls(falls, values, lowest[:-1], lowest, moved=False, sharp=True)
        before, after = (relation.cols, relation.rows) if falls else (relation.rows, relation.cols)
        steps = after - before
        never_falls = support is relation and min(relation.shape) == states and steps.min() == 0
        monotone = never_falls and len(relation) == states * (states + 1) // 2 and states <= MOST_SET_STATES
        one_step = never_falls and len(relation) == 2 * states - 1 and steps.max() == 1
        reach_up, reach_down = _reach(before, after - 1, states)[:-1], _reach(after, before, states)
        return cls(falls, values, reach_up, reach_down, bool(monotone and states > 3), bool(monotone or one_step))

    def ends(self, sample0: Sample, sample1: Sample, budgets: Floats, alpha: float) -> Floats:
        """(B,2) limits that hold together with probability 1 − α."""
        states, tail = len(self.reach_down), alpha / 2
        first, second = (sample1, sample0) if self.falls else (sample0, sample1)
        below0, below1 = _below(first.counts, states), _below(second.counts, states)
        from0, from1 = below0[:, -1:] - below0, below1[:, -1:] - below1
        cut, last0, last1 = np.arange(states), first.counts.shape[1] - 1, second.counts.shape[1] - 1
        rises = Overlaps(below0[:, 1:-1], first.units, from1[:, 1:-1], second.units, cut[:-1] >= last0, cut[:-1] < 0)
        others = Overlaps(from0[:, :-1], first.units, below1[:, 1:], second.units, cut == 0, cut >= last1)
        lower = _best_sum(rises, self.reach_up, budgets, tail * _CUTS_SHARE if self.moved else tail)
        if self.moved:
            changed = ~np.eye(states, dtype=bool)
            lower = np.maximum(lower, least_share(changed, None, first, second, tail * (1 - _CUTS_SHARE)))
        return payoff_ends(lower, 1 - _best_sum(others, self.reach_down, budgets, tail), self.values)


def _below(counts: Floats, states: int) -> Floats:
    """(B, states + 1) the units seen below each state, and then all of them."""
    below = np.zeros((len(counts), states + 1))
    below[:, 1 : counts.shape[1] + 1] = counts
    return below.cumsum(1)


def _reach(first: Ints, last: Ints, cuts: int) -> Ints:
    """For each cut, the lowest that shares a cell with it. A cell crosses the cuts from `first` to `last`."""
    crosses, lowest = first <= last, np.arange(cuts)
    np.minimum.at(lowest, last[crosses], first[crosses])
    return np.minimum.accumulate(lowest[::-1])[::-1].copy()


def _best_sum(overlaps: Overlaps, reach: Ints, budgets: Floats, tail: float) -> Floats:
    """(B,) the best sum over cuts that share no cell. The units of a budget may cross them all, and count once."""
    tail, spare = tail / max(len(reach), 1), budgets[:, None]
    gains = overlaps.approximate(tail)
    chosen = np.zeros(gains.shape, bool)
    run_ranges(_choose_apart, len(gains), 4 * gains.size, gains - spare, reach, chosen)
    if len(reach):
        chosen[np.arange(len(gains)), gains.argmax(1)] |= ~chosen.any(1)
    limits = overlaps.exact(tail, chosen)
    found: Floats = (limits - spare).clip(min=0).sum(1) + np.minimum(limits.max(1, initial=0), budgets)
    return found


@kernel
def _choose_apart(start: int, stop: int, gains: Floats, reach: Ints, chosen: Flags) -> None:
    """Mark the cuts of greatest total gain, of which none lies within another's reach."""
    best = np.zeros(len(reach) + 1)
    for item in range(start, stop):
        for cut in range(len(reach)):
            best[cut + 1] = max(best[cut], best[reach[cut]] + gains[item, cut])
        cut = len(reach) - 1
        while cut >= 0:
            chosen[item, cut] = best[cut + 1] > best[cut]
            cut = (reach[cut] if chosen[item, cut] else cut) - 1
