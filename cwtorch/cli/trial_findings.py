"""What `cwtorch bounds` computes for each pair of arms."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cwtorch import bounds
from cwtorch.bounds import payoffs
from cwtorch.bounds.hall import Deficiency
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import conditions
from cwtorch.bounds.relation import Relation
from cwtorch.cli.trial_table import MISSING, Trial
from cwtorch.devices import CPU
from cwtorch.errors import InputError

Interval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Analysis:
    """The command's options, for one trial. `alpha` is that of all its comparisons together."""

    trial: Trial
    query: str
    given: list[int] | None
    relation: Relation
    budget: float
    alpha: float
    method: str
    seed: int
    propensity: float | None

    @property
    def pair_alpha(self) -> float:
        return self.alpha / len(self.trial.pairs)

    @property
    def by_rows(self) -> bool:
        """Whether counts are not enough, so that `covariate_bounds` gives the confidence intervals."""
        return any(part is not None for part in (self.trial.covariates, self.trial.clusters, self.trial.weights))

    @cached_property
    def payoff(self) -> Any:
        in_units = self.query == "mean-change" and self.trial.values is not None
        return payoffs.change_in(self.trial.values) if in_units else self.query

    @cached_property
    def condition(self) -> tuple[int, Flags] | None:
        """Which arm's outcome the query conditions on, and (K,) on which levels."""
        masks = conditions(self.payoff, self.given, self.relation.shape)[1:]
        return next(((side, mask.numpy()) for side, mask in enumerate(masks) if mask is not None), None)


class Confidence(NamedTuple):
    """A confidence interval. `estimate` and `caveat` come with `covariate_bounds` alone."""

    lower: float
    upper: float
    compatible: bool
    vacuous: bool
    deficiency: float
    estimate: Interval | None = None
    caveat: str | None = None


class Intervals(NamedTuple):
    """The two intervals under one assumption about missing outcomes. `sharp` is None if the sample defines none."""

    sharp: Interval | None
    confidence: Confidence


@dataclass(frozen=True, eq=False)
class ArmComparison:
    """One pair of arms.

    Attributes:
        counts, missing: (2,K) and (2,) the units at each level, and those with no outcome.
        laws: (2,K) the shares among units with an outcome, weighted if there are weights.
        defined: whether any unit meets the query's condition.
        observed: with the missing outcomes dropped.
        worst_case: with nothing assumed about them; None if there are none.
    """

    arms: tuple[str, str]
    counts: Floats
    missing: Floats
    laws: Floats
    defined: bool
    hall: Deficiency
    observed: Intervals
    worst_case: Intervals | None


def compare_arms(analysis: Analysis, pair: tuple[int, int]) -> ArmComparison:
    trial, given, asked = analysis.trial, analysis.given, (analysis.payoff, analysis.relation, analysis.budget)
    counts = trial.totals(pair)
    masses = counts if trial.weights is None else _whole_weights(trial, pair)
    laws = masses[:, :-1] / masses[:, :-1].sum(1, keepdims=True)

    def confidence(with_missing: bool) -> Confidence:
        if analysis.by_rows:
            return _from_rows(analysis, pair, with_missing)
        method = "auto" if with_missing and analysis.method == "dual" else analysis.method
        options: dict[str, Any] = {"given": given, "missing": counts[:, -1] * with_missing, "seed": analysis.seed}
        found = bounds.confidence_bounds(counts[0, :-1], counts[1, :-1], *asked, analysis.pair_alpha, method, **options)
        ends = found.lower.item(), found.upper.item()
        return Confidence(*ends, bool(found.compatible), bool(found.vacuous), found.deficiency.item())

    sharp = bounds.sharp_bounds(laws[0], laws[1], *asked, given=given, on_infeasible="flag")
    observed, worst_case = Intervals(_interval(sharp), confidence(with_missing=False)), None
    if counts[:, -1].any():
        widest = bounds.bounds_with_missing(masses[0, :-1], masses[1, :-1], masses[:, -1], *asked, given=given)
        worst_case = Intervals(_interval(widest), confidence(with_missing=True))
    return ArmComparison(
        arms=(trial.arms[pair[0]], trial.arms[pair[1]]),
        counts=counts[:, :-1],
        missing=counts[:, -1],
        laws=laws,
        defined=analysis.condition is None or bool(laws[analysis.condition].any()),
        hall=bounds.hall_deficiency(laws[0], laws[1], analysis.relation),
        observed=observed,
        worst_case=worst_case,
    )


def _interval(found: Any) -> Interval | None:
    return None if math.isnan(found.lower) else (found.lower.item(), found.upper.item())


def _whole_weights(trial: Trial, pair: tuple[int, int]) -> Floats:
    """(2, K + 1) the arms' total weights as whole numbers of eleven digits, which can stand in for counts."""
    assert trial.weights is not None
    totals = trial.totals(pair, np.asarray(trial.weights / (trial.weights.max() or 1), float))
    for arm, seen in zip(pair, totals[:, :-1].sum(1), strict=True):
        if not seen > 1e-9 * totals.sum():
            raise InputError(
                f"arm {trial.arms[arm]!r} has no unit with an outcome and a weight above 0. Check --weights."
            )
    whole: Floats = np.round(totals * 10 ** np.floor(11 - np.log10(totals.sum())))
    return whole


def _from_rows(analysis: Analysis, pair: tuple[int, int], with_missing: bool) -> Confidence:
    trial, states = analysis.trial, len(analysis.trial.levels)
    kept = np.isin(trial.arm, pair) & (with_missing | (trial.state != MISSING))
    covariates, clusters, weights = (
        None if part is None else part[kept] for part in (trial.covariates, trial.clusters, trial.weights)
    )
    control, propensity = pair[0], analysis.propensity
    queries = [(analysis.payoff, analysis.relation, analysis.given)]
    if with_missing:
        queries = _worst_case_queries(analysis)
        if analysis.condition and analysis.condition[0] == 1:
            control, propensity = pair[1], None if propensity is None else 1 - propensity
    with warnings.catch_warnings(action="ignore", category=bounds.OverlapWarning):  # the report has its words
        found = [
            bounds.covariate_bounds(
                trial.arm[kept] != control,
                trial.state[kept] % (states + 1),
                covariates,
                payoff,
                relation,
                propensity=propensity,
                clusters=clusters,
                weights=weights,
                alpha=analysis.pair_alpha,
                seed=analysis.seed,
                budget=analysis.budget,
                given=given,
            )
            for payoff, relation, given in queries
        ]
    low, high = found[0], found[-1]
    lower, upper = sorted([low.lower.item(), high.upper.item()])
    first, second = np.sort(np.clip([low.estimate.lower.item(), high.estimate.upper.item()], lower, upper)).tolist()
    vacuous = bool(low.vacuous & high.vacuous)
    estimate = None if vacuous else (first, second)
    return Confidence(lower, upper, bool(low.compatible), vacuous, low.deficiency.item(), estimate, low.caveat)


def _worst_case_queries(analysis: Analysis) -> list[tuple[Any, Relation, Any]]:
    """A payoff, relation and `given` for each end, with "missing" as one more state that stands for its worst level.

    `given` is of the first regime, so a condition on the treated outcome exchanges the regimes.
    """
    shape, allowed = analysis.relation.shape, analysis.relation.mask.numpy()
    rows, cols = np.indices(shape).reshape(2, -1)
    table = payoffs.evaluate(conditions(analysis.payoff, None, shape)[0], rows, cols, shape, CPU).numpy().reshape(shape)
    side, counted = analysis.condition or (0, None)
    if side == 1:
        table, allowed = table.T, allowed.T

    def least(payoff: Floats) -> Floats:
        possible = np.where(allowed | (analysis.budget > 0), payoff, np.inf)
        # A unit that may or may not meet the condition does its worst by meeting it, with the least payoff of all.
        unknown = possible.min(0) if counted is None else np.full(len(payoff), possible[counted].min())
        return np.block([[payoff, possible.min(1, keepdims=True)], [unknown, unknown.min()]])

    relation = Relation.from_mask(np.pad(allowed, (0, 1), constant_values=True))
    given = None if counted is None else np.append(counted, True)
    return [(least(table), relation, given), (-least(-table), relation, given)]
