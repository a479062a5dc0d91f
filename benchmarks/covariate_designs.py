"""Simulated studies whose sharp bounds are known, for the coverage study, the benchmark and the tests."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit, ndtr, ndtri

import cwtorch as cw


def strong(x):
    return 2.5 * x[:, 0]


def curved(x):
    return 2 * x[:, 0] * x[:, 1] + 1.5 * np.cos(2 * x[:, 2])


def useless(x):
    return np.zeros(len(x))


def confounded(x):
    return expit(0.8 * x[:, 0] - 0.5 * x[:, 1])


@dataclass(frozen=True)
class Design:
    """The outcome is signal(x) + effect·treatment + a standard normal, cut into states.

    Attributes:
        cuts: between the states, as quantiles of a normal law with the control arm's variance.
        propensity: a number, or a function of the covariates. The analysis is told it only if `known`.
        cluster_size: of clusters that share their treatment, half of their noise, and the second covariate.
        oversampled: whether units with a positive first covariate are drawn four times as often, and weighted back.
        options: further arguments of `covariate_bounds`.
    """

    units: int = 600
    columns: int = 5
    signal: Callable = strong
    effect: float = 1.0
    cuts: tuple[float, ...] = (0.25, 0.5, 0.75)
    propensity: float | Callable = 0.5
    known: bool = True
    cluster_size: int = 1
    oversampled: bool = False
    payoff: str = "improvement"
    relation: cw.Relation | None = None
    budget: float = 0.0
    given: int | None = None
    options: dict = field(default_factory=dict)

    def _population(self):
        return self.signal(np.random.default_rng(0).normal(size=(200_000, self.columns)))

    @cached_property
    def thresholds(self):
        return ndtri(self.cuts) * np.sqrt(1 + self._population().var())

    @cached_property
    def truth(self):
        """The sharp bounds at each value of the covariates, averaged over 2,000 quantiles of the signal."""
        signals = np.quantile(self._population(), (np.arange(2000) + 0.5) / 2000)[:, None]
        laws = [np.diff(ndtr(self.thresholds - signals - shift), prepend=0, append=1) for shift in (0, self.effect)]
        if self.budget:
            return self._budgeted_end(laws, 1), -self._budgeted_end(laws, -1)
        weights = None
        if self.given is not None:
            laws = [law[laws[0][:, self.given] > 1e-6] for law in laws]
            weights = laws[0][:, self.given]
        found = cw.sharp_bounds(*laws, self.payoff, self.relation, given=self.given)
        return tuple(np.average(end.numpy(), weights=weights) for end in (found.lower, found.upper))

    def _budgeted_end(self, laws, sign):
        """One budget is shared by all values of the covariates, so they pay one price for leaving the relation."""
        states = torch.arange(len(self.cuts) + 1)
        cost = sign * cw.bounds.payoffs.NAMED[self.payoff](states[:, None], states).double()

        def end(price):
            return cw.sharp_bounds(*laws, cost + price * ~self.relation.mask).lower.mean().item() - price * self.budget

        return -minimize_scalar(lambda price: -end(price), bounds=(0, 10)).fun

    def draw(self, rng):
        """The arguments of `covariate_bounds` for one study."""
        x, noise, extra = rng.normal(size=(self.units, self.columns)), rng.normal(size=self.units), {}
        if self.oversampled:
            x[:, 0] = abs(x[:, 0]) * rng.choice([1, -1], self.units, p=[0.8, 0.2])
            extra["weights"] = np.where(x[:, 0] > 0, 1.0, 4.0)
        chance = self.propensity(x) if callable(self.propensity) else self.propensity
        treated = rng.random(self.units) < chance
        if self.cluster_size > 1:
            extra["clusters"] = first = np.arange(self.units) // self.cluster_size * self.cluster_size
            noise, x[:, 1] = (noise + rng.normal(size=self.units)[first]) / np.sqrt(2), x[first, 1]
            treated = (rng.permutation(self.units // self.cluster_size) % 2).repeat(self.cluster_size)
        return {
            "treatment": treated,
            "outcome": np.digitize(self.signal(x) + self.effect * treated + noise, self.thresholds),
            "covariates": x,
            "payoff": self.payoff,
            "relation": self.relation,
            "propensity": chance if self.known else None,
            "budget": self.budget,
            "given": self.given,
            "states": len(self.cuts) + 1,
            **extra,
            **self.options,
        }
