"""From potentials to a score for each unit, and from the scores to a lower confidence limit for their mean."""

import math
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.calibration import bounded_mean
from cwtorch.bounds.covariates.sample import StudySample
from cwtorch.bounds.inputs import Floats

# Set by simulation where the bounds sit at a kink, which is where folds depend on each other most.
_TURNING_WEIGHT, _RESIZING_WEIGHT = 2.25, 0.75


class Limit(NamedTuple):
    estimate: float
    standard_error: float
    lower: float


def possible_scores(potentials: Floats, laws: Floats, chances: Floats) -> Floats:
    """(N,2,K) each unit's augmented inverse-propensity score, for every arm and state that it might be seen in.

    If `chances` (N,2) are those of the two arms, the score's mean is E f(Y₀) + E g(Y₁), whatever `laws` are.
    """
    expected = np.vecdot(potentials, laws)[..., None]
    return np.asarray(expected.sum(1, keepdims=True) + (potentials - expected) / chances[..., None])


def instability(potentials: Floats, others: Floats, laws: Floats, chances: Floats) -> Floats:
    """(N,) the variance to add to a score whose `potentials` might as well have been `others`.

    Each fold's noise chooses the other folds' potentials, so where that choice is close the folds' errors are
    correlated. Potentials that turn to other states pick the luckiest of several bounds, which matters more than
    potentials that only change their size.
    """
    ours, theirs = (each - np.vecdot(each, laws)[..., None] for each in (potentials, others))
    ours, theirs, weights = (each.reshape(len(laws), -1) for each in (ours, theirs, laws / chances[..., None]))
    size, other_size = (np.sqrt(np.vecdot(each * weights, each)) for each in (ours, theirs))
    turning = (size * other_size - np.vecdot(ours * weights, theirs)).clip(min=0)
    return np.asarray(_TURNING_WEIGHT * turning + _RESIZING_WEIGHT * (size - other_size) ** 2 / 2)


def asymptotic_limit(
    sample: StudySample, scores: Floats, *, worst: Floats, added_variance: Floats, chances: Floats, tail: float
) -> Limit:
    """Student's limit over the clusters, lowered where the scores are skewed or a bad one may be unseen.

    Args:
        worst: (N,) the least score that each unit could have had.
        added_variance: (N,) from `instability`.
    """
    from scipy.special import ndtri, stdtrit

    mean, influences = _mean_and_influences(sample, scores)
    shares = sample.weights**2 / len(scores) ** 2
    variance, unclustered = influences @ influences, shares @ (scores - mean) ** 2
    design_effect = max(float(variance / unclustered), 1.0) if unclustered else 1.0
    error = math.sqrt(variance + design_effect * (shares @ added_variance))

    leverage = sample.totals(1 / np.where(sample.arm, chances[:, 1], chances[:, 0])) ** 2
    freedom = max(leverage.sum() ** 2 / (leverage @ leverage) - 2, 1)  # Satterthwaite's
    skew = min((influences**3).sum() / error**2, 0) if error**2 else 0
    margin = -stdtrit(freedom, tail) * error - skew * (2 * ndtri(tail) ** 2 + 1) / 6  # Johnson's correction
    unseen = (1 - tail ** shares.sum()) * (mean - np.average(worst, weights=shares))
    return Limit(mean, error, mean - float(max(margin, unseen, 0)))


def finite_sample_limit(sample: StudySample, scores: Floats, *, floor: float, tail: float) -> Limit:
    """A limit by betting, if each cluster's weighted total, over the mean cluster's weight, is at least `floor`."""
    mean, influences = _mean_and_influences(sample, scores)
    surplus = (sample.totals(scores) / sample.totals(1).mean() - floor).clip(min=0)
    # A bet's winnings depend on values only through their ratio to the mean, so this scale may come from the data.
    scale = surplus.max() or 1.0
    return Limit(mean, math.sqrt(influences @ influences), floor + scale * bounded_mean(surplus / scale, tail)[0])


def _mean_and_influences(sample: StudySample, scores: Floats) -> tuple[float, Floats]:
    """The weighted mean of `scores`, and (G,) each cluster's part in its error."""
    mean, count = float(np.average(scores, weights=sample.weights)), sample.cluster_count
    return mean, sample.totals(scores - mean) / len(scores) * math.sqrt(count / (count - 1))
