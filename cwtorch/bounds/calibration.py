"""Exact binomial limits, and the violation budget that held-out matched pairs support."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from cwtorch import states
from cwtorch.bounds import inputs
from cwtorch.bounds.inputs import Floats, Ints
from cwtorch.errors import InputError
from cwtorch_kernels.jit import kernel

_LEAST_MEAN = 1e-15


def clopper_pearson(hits: Any, trials: Any, tail: Floats | float) -> tuple[Floats, Floats]:
    """Limits (21) and (22) for a binomial probability. Each is wrong with probability at most `tail`.

    The counts need not be whole, as an effective sample size is not.
    """
    from scipy.special import betainccinv, betaincinv

    low = np.where(hits > 0, betaincinv(np.where(hits > 0, hits, 1), trials - hits + 1, tail), 0.0)
    high = np.where(hits < trials, betainccinv(hits + 1, np.where(hits < trials, trials - hits, 1), tail), 1.0)
    return np.fmax(low, 0), np.fmin(high, 1)  # SciPy gives NaN for some tails far below 1e-100


def bounded_mean(shares: Floats, tail: float, *, counts: Ints | None = None) -> tuple[float, float]:
    """Limits for the mean of independent values from 0 to 1. Each is wrong with probability at most `tail`.

    A bet on the values exceeding m turns a stake of 1 into Π(1 − c + c·x/m), whose mean is at most 1 if the true mean
    is at most m. So does an even split over several fractions c. By Markov's inequality, each m at which the split
    wins 1/`tail` is ruled out. The best c depends on the variance, so the fractions span all that can be best.

    Args:
        counts: how often each of `shares` was seen. By default, once.
    """
    if counts is None:
        shares, counts = np.unique(np.asarray(shares, float), return_counts=True)
    return _least_mean(shares, counts, tail), 1 - _least_mean(1 - shares, counts, tail)


@kernel
def _least_mean(values: Floats, counts: Ints, tail: float) -> float:
    """The m at which the split of bets on `values`, each seen `counts` times, wins 1/`tail`, by Newton's method.

    The logarithm of the winnings is convex and rising in −log m. So every step after the first errs towards a wider
    interval.
    """
    bets, mean = max(1, int(math.log2(counts.sum())) // 2), (values * counts).sum() / counts.sum()
    logs, slopes = np.empty(bets), np.empty(bets)
    for _ in range(100):
        if mean < _LEAST_MEAN:
            return 0.0
        logs[:], slopes[:] = 0, 0
        for place in range(len(values)):
            fraction, ratio, count = 0.99, values[place] / mean, counts[place]
            for bet in range(bets):
                logs[bet] += count * math.log1p(fraction * (ratio - 1))
                slopes[bet] += count * fraction * ratio / (1 + fraction * (ratio - 1))
                fraction /= 2
        best, winnings, slope = logs.max(), 0.0, 0.0
        for bet in range(bets):
            winnings += math.exp(logs[bet] - best)
            slope += math.exp(logs[bet] - best) * slopes[bet]
        step = (best + math.log(winnings * tail / bets)) * winnings / slope
        mean, previous = max(mean * math.exp(step), _LEAST_MEAN), mean
        if mean == previous == _LEAST_MEAN:
            return 0.0
        if abs(step) < 1e-9:
            break
    return float(mean)


@dataclass(frozen=True)
class Budget:
    """A calibrated budget. Pass it as `budget=`, and a confidence interval takes `beta` off its level.

    Attributes:
        mass: at least the true mass outside the relation, with probability 1 − `beta`.
        rate: the share of violations observed, weighted by stratum.
        pairs: how many pairs it rests on.
    """

    mass: float
    beta: float
    rate: float
    pairs: int

    def __float__(self) -> float:
        return self.mass


def calibrate_budget(
    violated: Any, beta: float = 0.05, *, strata: Any = None, weights: Mapping[Any, float] | None = None
) -> Budget:
    """An upper confidence limit for the mass of true pairs that break a relation.

    The pairs must be truly matched, from independent units, and unused in building the relation. Pooled, the
    limit is Clopper–Pearson's. By stratum it is Σ wₛ·uₛ, with each of the S limits uₛ taken at β/S.

    Args:
        violated: (N,) booleans, such as `~relation.contains(features0, features1)` or `~verdict.accepted`.
        strata: (N,) labels, for a panel whose number of pairs per stratum was fixed by design.
        weights: each stratum's share of the population; by default its share of the panel, and the limit is
            then never below the pooled one.

    >>> round(calibrate_budget([False] * 10).mass, 4)
    0.2589
    """
    violated, strata = states.same_rows({"violated": violated, "strata": strata})
    if weights is not None and not (isinstance(weights, Mapping) or states.is_pandas(weights)):
        raise InputError("weights has no labels. Pass a dict or a Series from each stratum to its share.")
    weights = None if weights is None else dict(weights.items())
    beta, broken = inputs.probability("beta", beta, closed=False), inputs.array("violated", violated)
    if broken.ndim != 1 or not len(broken) or not ((broken == 0) | (broken == 1)).all():
        raise InputError("violated is not a flat list of booleans. Pass one for each held-out pair.")
    if strata is None and weights is not None:
        raise InputError("weights was given without strata. Pass the stratum of each pair too.")
    names: list[Hashable] = []
    if strata is None:
        trials, hits = np.array([len(broken)]), np.array([np.count_nonzero(broken)])
    else:
        names, trials, hits = _tallies(strata, broken, weights or ())
    shares = trials / len(broken)
    if weights is not None:
        if absent := [name for name in names if name not in weights]:
            raise InputError(f"weights lacks the stratum {absent[0]!r}. Give each stratum its share.")
        shares = inputs.marginal("weights", [weights[name] for name in names])[0].numpy()
    limits = clopper_pearson(hits, trials, beta / len(trials))[1]  # 1 for a stratum with no pairs
    rate = shares @ (hits / trials.clip(min=1))
    mass = min(float(shares @ limits), 1.0)
    if weights is None:  # the panel's shares may be a sample's, whose error only the pooled limit covers
        mass = max(mass, float(clopper_pearson(hits.sum(), len(broken), beta)[1]))
    return Budget(mass, beta, float(rate), len(broken))


def _tallies(strata: Any, broken: Any, unseen: Iterable[Hashable]) -> tuple[list[Hashable], Ints, Ints]:
    """The strata's names, and each one's numbers of pairs and of violations."""
    refusal = InputError(f"strata is not {len(broken)} labels. Pass one for each pair, and none that is NaN.")
    if np.shape(strata) != broken.shape:
        raise refusal
    labels = strata.tolist() if hasattr(strata, "tolist") else strata
    trials, hits = Counter(labels), Counter(compress(labels, broken.tolist()))
    if any(name != name for name in trials):
        raise refusal
    names = list(dict.fromkeys([*trials, *unseen]))
    return names, np.array([trials[name] for name in names]), np.array([hits[name] for name in names])
