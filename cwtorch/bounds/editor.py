"""Whether an editor's own transitions agree with the bounds."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cwtorch.bounds import inputs, payoffs
from cwtorch.bounds.calibration import bounded_mean, clopper_pearson
from cwtorch.bounds.confidence import ConfidenceBounds
from cwtorch.bounds.inputs import Floats, Ints
from cwtorch.bounds.query import conditions
from cwtorch.bounds.relation import allowed
from cwtorch.bounds.sharp import SharpBounds
from cwtorch.bounds.solvers.certificate import TOLERANCE
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import uncompiled


@dataclass(frozen=True)
class EditorCheck:
    """An editor's value of a query, beside its bounds.

    Attributes:
        value: the mean payoff over the editor's pairs; over those with a `given` source, if there is one.
        standard_error: of `value`.
        interval: a 1 − α interval for it, at any sample size. It is Clopper–Pearson's if the payoff can take only
            two values, and otherwise rests on the payoff's range, since a rare value need not have been seen.
        pairs: how many pairs `value` rests on.
        inside: whether `value` lies within the bounds.
        consistent: whether `interval` meets the bounds. If not, sampling error does not explain the miss.
        violation: the share of all pairs that break the relation.
        violation_interval: its Clopper–Pearson interval.
        within_budget: whether that interval reaches down to the budget.
        caveat: that of the bounds.
    """

    value: float
    standard_error: float
    interval: tuple[float, float]
    pairs: int
    inside: bool
    consistent: bool
    violation: float
    violation_interval: tuple[float, float]
    within_budget: bool
    caveat: str | None


@uncompiled
def check_editor(
    features0: Any, features1: Any, payoff: Any, bounds: SharpBounds | ConfidenceBounds, alpha: float = 0.05
) -> EditorCheck:
    """Compare the coupling that an editor makes with the bounds. Lying inside does not make it the true one.

    Args:
        features0, features1: (N,) the state of each independent source, and of the editor's output for it.
        payoff: the one that `bounds` was computed for. It is also read at pairs that break the relation.
        bounds: one result of `sharp_bounds` or `confidence_bounds`, whose relation, budget and `given` apply.

    >>> from cwtorch.bounds import Relation, sharp_bounds
    >>> b = sharp_bounds([0.55, 0.35, 0.10], [0.2, 0.5, 0.3], "improvement", Relation.band(3, 1))
    >>> check = check_editor([0, 0, 1, 2], [0, 2, 1, 1], "improvement", b)
    >>> check.value, check.inside, check.violation
    (0.25, False, 0.25)
    """
    alpha = inputs.probability("alpha", alpha, closed=False)
    if not isinstance(bounds, SharpBounds | ConfidenceBounds) or bounds.lower.ndim:
        raise InputError("bounds is not one interval. Pass an unbatched result of sharp_bounds or confidence_bounds.")
    lower, upper, relation = bounds.lower.item(), bounds.upper.item(), bounds.relation
    if math.isnan(lower):
        raise InputError("bounds is from an infeasible program. Widen its relation, or allow a budget.")
    rows, cols = inputs.pairs(features0, features1, relation.shape, ("features0", "features1"))
    count, broken = len(rows), len(rows) - int(np.count_nonzero(allowed(relation, rows, cols)))
    payoff = conditions(payoff, None, relation.shape)[0]
    given, states = (bounds.given, rows) if bounds.given1 is None else (bounds.given1, cols)
    kept = slice(None) if given is None else given.numpy(force=True)[states]
    seen = payoffs.evaluate(payoff, rows[kept], cols[kept], relation.shape, bounds.lower.device).numpy(force=True)
    if seen.ndim > 1:
        raise InputError("payoff has a batch. Pass the one payoff that the bounds were computed for.")
    if len(seen) < 2:
        raise InputError(f"the query covers {len(seen)} of the editor's pairs. Pass at least 2.")

    distinct, counts = np.unique(seen, return_counts=True)
    value = float(distinct @ counts) / len(seen)
    error = math.sqrt((distinct - value) ** 2 @ counts / (len(seen) - 1) / len(seen))
    low, high = _interval(distinct, counts, _payoff_range(payoff, bounds, distinct), alpha)
    violations = _binomial_interval(broken, count, alpha)
    rounding = max(TOLERANCE, torch.finfo(bounds.lower.dtype).eps)  # bounds are float32 on a device without float64
    size = float(abs(distinct) @ counts) / len(seen)
    lower, upper = lower - rounding * max(abs(lower), size), upper + rounding * max(abs(upper), size)
    return EditorCheck(
        value,
        error,
        (low, high),
        len(seen),
        inside=lower <= value <= upper,
        consistent=low <= upper and high >= lower,
        violation=broken / count,
        violation_interval=violations,
        within_budget=violations[0] <= bounds.budget.item(),
        caveat=bounds.caveat,
    )


def _payoff_range(payoff: Any, bounds: SharpBounds | ConfidenceBounds, seen: Floats) -> tuple[float, float, bool]:
    """The least and greatest payoff that the editor might get, in the relation or not, and whether there are others."""
    named = payoffs.NAMED[payoff.replace("_", "-")] if isinstance(payoff, str) else payoff
    shares = payoffs.improvement, payoffs.harm, payoffs.no_change
    if isinstance(named, payoffs.transition) or any(named is share for share in shares):
        return 0.0, 1.0, False
    most = payoffs.SCANNED_CELLS if callable(named) else math.prod(bounds.relation.shape)
    values, kept = payoffs.finite_values(payoff, bounds.relation, bounds.given, bounds.lower.device, most)
    possible = np.concatenate([values[kept], seen])
    least, greatest = float(possible.min()), float(possible.max())
    return least, greatest, bool(np.count_nonzero((least < possible) & (possible < greatest)))


def _interval(seen: Floats, counts: Ints, possible: tuple[float, float, bool], alpha: float) -> tuple[float, float]:
    least, most, has_others = possible
    if least == most:
        return least, most
    if has_others:
        low, high = bounded_mean((seen - least) / (most - least), alpha / 2, counts=counts)
    else:
        low, high = _binomial_interval(int(counts[seen == most].sum()), int(counts.sum()), alpha)
    return least * (1 - low) + most * low, least * (1 - high) + most * high


def _binomial_interval(hits: int, trials: int, alpha: float) -> tuple[float, float]:
    low, high = clopper_pearson(hits, trials, alpha / 2)
    return float(low), float(high)
