"""A sample with its fitted laws, ready to bound the mean of any cost from below. There is one class per guarantee."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.covariates import limits
from cwtorch.bounds.covariates.limits import Limit
from cwtorch.bounds.covariates.models import Learner
from cwtorch.bounds.covariates.potentials import nearest_feasible, steady_potentials
from cwtorch.bounds.covariates.sample import Split, StudySample
from cwtorch.bounds.inputs import Flags, Floats, Ints

PRICES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)
"""What a unit of mass outside the relation may be charged under a budget, in ranges of the payoff."""


class Rule(NamedTuple):
    """One way from laws to feasible potentials.

    Attributes:
        cost: (K,K), with the price of the cells outside the relation.
        within: (K,K) the cells on which the laws are first made to have a coupling, or None.
        charge: the price times the budget, which comes off every score.
    """

    cost: Floats
    within: Flags | None
    charge: float = 0.0

    def potentials(self, laws: Floats, penalties: Floats) -> Floats:
        masses = laws if self.within is None else nearest_feasible(self.within, laws)
        return steady_potentials(self.cost, masses, laws, penalties)


def rules(cost: Floats, allowed: Flags, budget: float) -> list[Rule]:
    if budget == 0:
        return [Rule(np.where(allowed, cost, math.inf), None if allowed.all() else allowed)]
    prices = [price for price in PRICES if price * budget <= 1]
    return [Rule(cost + price * ~allowed, within, price * budget) for within in (None, allowed) for price in prices]


class Study(ABC):
    """Laws and propensities for each unit, from models that never saw its cluster.

    Attributes:
        laws: (N,2,K) of the outcome in each arm.
        chances: (N,2) of being in each arm.
    """

    sample: StudySample
    splits: list[Split]
    laws: Floats
    chances: Floats

    @abstractmethod
    def lower_limit(self, cost: Floats, allowed: Flags, budget: float, tail: float) -> Limit:
        """A limit for the least mean of `cost` (K,K), from 0 to 1, that is too high with probability at most `tail`.

        At each value of the covariates the arms are coupled within `allowed`, but for a total mass of `budget`.
        """

    def _penalties(self, margin: float) -> Floats:
        """(N,2) how fast a limit of `margin` standard errors falls as the variance of a unit's f, or g, grows."""
        sample, deviation = self.sample, np.ones(len(self.laws))
        for train, test in self.splits:
            share = (sample.arm[train].sum() + 1) / (len(train) + 2)
            deviation[test] = 0.35 / math.sqrt(share * (1 - share))  # a typical score's
        rates = margin * sample.weights / (2 * deviation * math.sqrt(sample.weights @ sample.weights))
        return np.asarray(rates.clip(1e-6, 0.3)[:, None] / self.chances)

    def _scores(self, potentials: Floats) -> tuple[Floats, Floats]:
        """(N,) each unit's score, and the worst that it could have had."""
        possible = limits.possible_scores(potentials, self.laws, self.chances)
        return possible[np.arange(len(possible)), self.sample.arm, self.sample.outcome], possible.min((1, 2))


class CrossFitted(Study):
    """Each fold is predicted from all others, for several random choices of folds. The guarantee is asymptotic.

    Attributes:
        refits: (R,N,2,K) the laws from each choice, of which `laws` is the mean.
    """

    def __init__(
        self, sample: StudySample, states: int, model: Learner, propensity_model: Learner, rng: np.random.Generator
    ) -> None:
        # The luck of the folds matters most in a small study, where repeats also cost least.
        repeats = 2 if len(sample.arm) > 10_000 else min(max(24_000 // (len(sample.arm) * states**2), 3), 12)
        choices = [sample.folds(rng) for _ in range(repeats)]
        self.sample, self.splits = sample, choices[0]
        self.refits = np.array([model.outcome_laws(sample, folds, states, rng) for folds in choices])
        self.laws = self.refits.mean(0)
        if sample.propensity is None:
            self.chances = np.mean([propensity_model.arm_chances(sample, folds, rng) for folds in choices], axis=0)
        else:
            self.chances = np.stack([1 - sample.propensity, sample.propensity], axis=1)

    def lower_limit(self, cost: Floats, allowed: Flags, budget: float, tail: float) -> Limit:
        from scipy.special import ndtri

        candidates, penalties = rules(cost, allowed, budget), self._penalties(-ndtri(tail))
        found = np.array([self._scores(rule.potentials(self.laws, penalties)) for rule in candidates])
        found -= np.array([rule.charge for rule in candidates])[:, None, None]
        choices = self._choose(found[:, 0])
        scores, worst = found[choices, :, np.arange(len(choices))].T
        added = np.zeros(len(scores))
        for choice in np.unique(choices):
            rows = choices == choice
            added[rows] = self._instability(candidates[choice], rows, penalties[rows])
        return limits.asymptotic_limit(
            self.sample, scores, worst=worst, added_variance=added, chances=self.chances, tail=tail
        )

    def _choose(self, scores: Floats) -> Ints:
        """(N,) for each split's test rows, the rule whose `scores` (C,N) promise most on its training rows."""
        choices = np.zeros(len(self.laws), np.int64)
        for train, test in self.splits if len(scores) > 1 else ():
            seen, weights = scores[:, train], self.sample.weights[train]
            means = np.average(seen, axis=1, weights=weights)
            errors = np.sqrt((((seen - means[:, None]) * weights) ** 2).mean(1) / len(choices))
            choices[test] = (means - 2 * errors).argmax()
        return choices

    def _instability(self, rule: Rule, rows: Flags, penalties: Floats) -> Floats:
        laws, chances, count = self.laws[rows], self.chances[rows], len(self.refits)
        potentials, total = rule.potentials(laws, penalties), np.zeros(len(laws))
        # A fit to four fifths of the rows differs from one to all by half of that one's own error. This stretches
        # the refits' scatter to the distance between the laws of two independent studies.
        stretch = math.sqrt(8 * count / (count - 1))
        for refit in self.refits:
            other = np.maximum(laws + stretch * (refit[rows] - laws), 0.01 * laws)
            others = rule.potentials(other / other.sum(-1, keepdims=True), penalties)
            total += limits.instability(potentials, others, laws, chances)
        return total / count


class Sequential(Study):
    """Each block is predicted from those before it. With known propensities, the guarantee holds at any size."""

    def __init__(self, sample: StudySample, states: int, model: Learner, rng: np.random.Generator) -> None:
        assert sample.propensity is not None
        self.sample, self.splits = sample, sample.sequence(rng)
        self.laws = model.outcome_laws(sample, self.splits, states, rng)
        self.chances = np.stack([1 - sample.propensity, sample.propensity], axis=1)

    def lower_limit(self, cost: Floats, allowed: Flags, budget: float, tail: float) -> Limit:
        sample, pilot = self.sample, self.splits[0].train
        candidates, penalties = rules(cost, allowed, budget), self._penalties(math.sqrt(-2 * math.log(tail)))
        sizes = sample.totals(1) / sample.totals(1).mean()
        # The least total that a bet must survive. It falls as the sample grows, since the bets then shrink.
        floor = -max(float(np.median(1 / self.chances[pilot].min(1))), math.sqrt(len(sizes)) / 8)
        floors, found = floor / sizes[sample.clusters], []
        # The proof needs one price for all blocks, so the rules share the chance of error and the best one counts.
        for rule in candidates:
            scores, worst = self._scores(rule.potentials(self.laws, penalties))
            scores *= floors / np.minimum(worst, floors)  # costs are not negative, so smaller potentials stay feasible
            scores[pilot] = 0
            limit = limits.finite_sample_limit(sample, scores, floor=floor, tail=tail / len(candidates))
            found.append(Limit(limit.estimate - rule.charge, limit.standard_error, limit.lower - rule.charge))
        return max(found, key=lambda limit: limit.lower)
