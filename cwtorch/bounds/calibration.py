"""Exact binomial limits, and the violation budget that held-out matched pairs support."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from cwtorch import states
from cwtorch.bounds import inputs
from cwtorch.bounds.inputs import Floats
from cwtorch.errors import InputError


def clopper_pearson(hits: Any, trials: Any, tail: Floats | float) -> tuple[Floats, Floats]:
    """Limits (21) and (22) for a binomial probability. Each is wrong with probability at most `tail`.

    The counts need not be whole, as an effective sample size is not.
    """
    from scipy.special import betainccinv, betaincinv

    low = np.where(hits > 0, betaincinv(np.where(hits > 0, hits, 1), trials - hits + 1, tail), 0.0)
    high = np.where(hits < trials, betainccinv(hits + 1, np.where(hits < trials, trials - hits, 1), tail), 1.0)
    return low, high


def bounded_mean(shares: Floats, tail: float) -> tuple[float, float]:
    """Limits for the mean of independent values from 0 to 1. Each is wrong with probability at most `tail`.

    A bet on the values exceeding m turns a stake of 1 into Π(1 − c + c·x/m), whose mean is at most 1 if the true mean
    is at most m. So does an even split over several fractions c. By Markov's inequality, each m at which the split
    wins 1/`tail` is ruled out. The best c depends on the variance, so the fractions span all that can be best.
    """
    from scipy.optimize import brentq

    values, counts = np.unique(shares, return_counts=True)
    fractions = 0.99 * 0.5 ** np.arange(max(1, np.log2(len(shares)) // 2))[:, None]

    def lower(values: Floats) -> float:
        def surplus(mean: float) -> float:
            winnings = np.log1p(fractions * (values / mean - 1)) @ counts
            return float(np.logaddexp.reduce(winnings) + np.log(tail / len(fractions)))

        least = 1e-15
        return 0.0 if surplus(least) <= 0 else float(brentq(surplus, least, 1, xtol=least))

    return lower(values), 1 - lower(1 - values)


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
    if broken.ndim != 1 or not len(broken) or not np.isin(broken, (0, 1)).all():
        raise InputError("violated is not a flat list of booleans. Pass one for each held-out pair.")
    if strata is None and weights is not None:
        raise InputError("weights was given without strata. Pass the stratum of each pair too.")
    labels = [0] * len(broken) if strata is None else strata.tolist() if isinstance(strata, Tensor) else strata
    if np.shape(labels) != broken.shape or any(label != label for label in labels):
        raise InputError(f"strata is not {len(broken)} labels. Pass one for each pair, and none that is NaN.")
    names: dict[Hashable, int] = {name: k for k, name in enumerate(dict.fromkeys([*labels, *(weights or ())]))}
    codes = np.array([names[label] for label in labels])
    trials, hits = np.bincount(codes, minlength=len(names)), np.bincount(codes, broken, len(names))
    shares = trials / len(broken)
    if weights is not None:
        if absent := [name for name in names if name not in weights]:
            raise InputError(f"weights lacks the stratum {absent[0]!r}. Give each stratum its share.")
        shares = inputs.marginal("weights", [weights[name] for name in names])[0].numpy()
    limits = clopper_pearson(hits, trials, beta / len(names))[1]  # 1 for a stratum with no pairs
    rate = shares @ (hits / trials.clip(min=1))
    mass = min(float(shares @ limits), 1.0)
    if weights is None:  # the panel's shares may be a sample's, whose error only the pooled limit covers
        mass = max(mass, float(clopper_pearson(hits.sum(), len(broken), beta)[1]))
    return Budget(mass, beta, float(rate), len(broken))
