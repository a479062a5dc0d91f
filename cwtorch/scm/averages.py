"""Averages over a query's rows, with intervals and ranges that are taken jointly."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import one_hot

from cwtorch.errors import InputError
from cwtorch.scm.columns import Levels
from cwtorch.scm.draws import hull, interval, outer_interval, reaching
from cwtorch.scm.totals import Totals

_NEARLY = 0.01
"""The part of its width by which the mean of the rows' intervals may miss a value, and still admit it."""


@dataclass(frozen=True, eq=False)
class ChangedShare:
    """The share of the rows that would have had another level.

    Attributes:
        estimate: () under the declared couplings.
        credible: (2,) posterior uncertainty under the declared couplings.
        bounds: (2,) the range over couplings of the fitted laws.
        sharp: whether couplings are known to attain the ends of `bounds`.
        outer: (2,) that range, widened by posterior uncertainty.
    """

    estimate: Tensor
    credible: Tensor
    bounds: Tensor
    sharp: bool
    outer: Tensor


@dataclass(frozen=True, eq=False)
class DiscreteAverage:
    """The share of a query's rows at each level. The fields from `bounds` on belong to a counterfactual.

    Attributes:
        levels: the labels of the C levels.
        probs: (C,) under the declared couplings.
        credible: (C,2) posterior uncertainty under the declared couplings.
        bounds: (C,2) the range over couplings of the fitted laws; NaN if a row's is.
        sharp: whether couplings are known to attain the ends of `bounds`. Otherwise the true range may be narrower.
        outer: (C,2) that range, widened by posterior uncertainty.
        identified: whether the rows are known to be a sample, so that `bounds` is a point. `outer` then also allows
            for the chance in the rows' own outcomes, and so holds the rate in their population.
        observed: (C,) the factual shares.
        changed: the share that would have had another level.
    """

    levels: list[Hashable]
    probs: Tensor
    credible: Tensor
    bounds: Tensor | None = None
    sharp: bool = False
    outer: Tensor | None = None
    identified: bool = False
    observed: Tensor | None = None
    changed: ChangedShare | None = None


@dataclass(frozen=True, eq=False)
class ContinuousAverage:
    """A continuous node's mean over a query's rows.

    Attributes:
        mean: () in the column's units.
        credible: (2,) posterior uncertainty about it, under the declared couplings.
    """

    mean: Tensor
    credible: Tensor


class Rows(NamedTuple):
    """The fields of a `DiscreteAnswer` that an average starts from."""

    probs: Tensor
    credible: Tensor
    bounds: Tensor | None
    sharp: Tensor | None
    outer: Tensor | None


def continuous(totals: Totals, name: str, means: Tensor, credible: Tensor) -> ContinuousAverage:
    mean = means.mean()
    if _is_mean_of_rows(totals, name):
        return ContinuousAverage(mean, credible.mean(0))
    values, weights = totals[name]["values"][0], totals[name]["logs"].softmax(-1)
    return ContinuousAverage(mean, mean + interval(values - values @ weights, weights, totals.question.level))


def discrete(totals: Totals, name: str, rows: Rows, sample: bool | None) -> DiscreteAverage:
    column, probs = totals.model.columns[name], rows.probs.mean(0)
    assert isinstance(column, Levels)
    if sample is not None and not isinstance(sample, bool):
        raise InputError(f"sample is {sample!r}. Pass True or False, or None if you do not know.")
    average = DiscreteAverage(list(column.labels), probs, rows.credible.mean(0))
    if totals.question.abduct:
        average = _with_mean_ranges(average, rows, one_hot(totals.facts[name], len(probs)).to(probs))
    if _is_mean_of_rows(totals, name):
        return average
    credible = interval(totals[name]["values"], totals[name]["logs"].softmax(-1), totals.question.level)
    average = replace(average, credible=hull(credible, probs[:, None]).clamp(0, 1))
    if not totals.question.abduct:
        return average
    identified, slack = bool(sample), 0.0 if sample else None
    if sample is None and totals.looks_like_a_sample(name):
        identified = totals.are_fitted_rows(name)
        # No test can see a slight selection. What it could do is limited by how far the outcomes are out of balance.
        slack = 0.0 if identified else float(totals.imbalance(name))
    average, attained = _joint_shares(replace(average, identified=identified), rows, totals, name, slack)
    return replace(average, changed=_joint_change(average, totals, name, sharp=attained))


def _is_mean_of_rows(totals: Totals, name: str) -> bool:
    """Whether the node is known, or all rows ask the same question."""
    columns = [*totals.facts.values(), *totals.do.values()]
    return name not in totals.question.targets or all((values == values[0]).all() for values in columns)


def _with_mean_ranges(average: DiscreteAverage, rows: Rows, factual: Tensor) -> DiscreteAverage:
    """Fill in the means of the rows' own intervals, for (N,C) one-hot facts."""
    assert rows.bounds is not None and rows.outer is not None and rows.sharp is not None
    own, sharp = factual[..., None] > 0, bool(rows.sharp.all())
    credible, bounds, outer = (
        1 - each.where(own, 0).sum(1).mean(0).flip(0) for each in (rows.credible, rows.bounds, rows.outer)
    )
    changed = ChangedShare(1 - (rows.probs * factual).sum(1).mean(), credible, bounds, sharp, outer)
    bounds, outer = rows.bounds.mean(0), rows.outer.mean(0)
    return replace(average, bounds=bounds, sharp=sharp, outer=outer, observed=factual.mean(0), changed=changed)


def _joint_shares(
    apart: DiscreteAverage, rows: Rows, totals: Totals, name: str, slack: float | None
) -> tuple[DiscreteAverage, bool]:
    """The levels' ranges taken jointly, and whether one joint law can give all rows their own ends.

    For rows that are a sample, or nearly one, no coupling moves a share by more than `slack`.
    """
    assert apart.bounds is not None and apart.observed is not None
    question, point, bounds = totals.question, apart.probs[:, None], apart.bounds
    credible, ends, attained = reaching(apart.credible, apart.observed), totals[name]["ends"], False
    if apart.observed.max() == 1:
        # Rows of one level can only lose it, so posterior noise moves some in every draw, even under no effect.
        # Where their own intervals admit no change, so must this one.
        fact, own = apart.observed[:, None], rows.credible.mean(0)
        credible = hull(credible, fact).where(hull(own, fact).diff() <= own.diff() * (1 + _NEARLY), credible)
    if name not in question.relations and not totals.model.ancestors(name, question.targets):
        gain, attained = totals.shared_couplings(name)
        bounds, ends = hull(bounds + gain[..., 0].T, point).clamp(0, 1), ends + gain[..., 1:]
    if slack is None:
        outer, sharp = _outer(ends, totals[name]["end_logs"], bounds, question.level), attained
    else:
        reach = point.new_tensor([-slack, slack])
        outer = _with_chance_of_outcomes(apart.probs, credible, rows, question.level) + reach
        narrowed = bounds.clamp(*(point + reach).split(1, -1))
        sharp = not bounds.isnan().any() if apart.identified else attained and torch.equal(narrowed, bounds)
        bounds = narrowed
    if not totals.model.is_restricted(name, question):
        outer = hull(outer, credible)
    outer = reaching(outer.clamp(0, 1), apart.observed)
    return replace(apart, credible=credible, bounds=bounds, sharp=sharp, outer=outer), attained


def _outer(ends: Tensor, logs: Tensor, bounds: Tensor, level: float) -> Tensor:
    """(...,2) from each draw's (2,...,S) `ends`, whose log weights are `logs`, and the fitted `bounds`.

    A lower end is convex in the laws and an upper end concave, so noise in the rows' laws moves both inward. It does
    so from the fit to the draws as it did from the truth to the fit, and the limits go out by twice that much.
    """
    weights, outward = logs.softmax(-1), bounds.new_tensor([-1, 1])
    typical = (ends @ weights).movedim(0, -1)
    bounds = bounds.where(~bounds.isnan(), typical)
    inward = ((bounds - typical) * outward).clamp_min(0)
    return hull(outer_interval(ends, weights, level) + 2 * inward * outward, bounds).clamp(0, 1)


def _with_chance_of_outcomes(probs: Tensor, credible: Tensor, rows: Rows, level: float) -> Tensor:
    """(C,2) `credible`, widened by how far a sample's outcomes can put its average from the population's rate.

    They also part one coupling's average from another's. In each row that difference has mean 0, and is at most the
    row's reach: the distance from its estimate to the far end of its range.
    """
    assert rows.bounds is not None
    reach = (rows.bounds - rows.probs[..., None]).abs().amax(-1).nan_to_num(1.0)
    variance = torch.maximum(probs * (1 - probs), reach.square().mean(0)) / len(reach)
    margin = ndtri((1 + level) / 2) * variance.sqrt()
    return probs[:, None] + (credible - probs[:, None]).hypot(margin[:, None]) * probs.new_tensor([-1, 1])


def _joint_change(average: DiscreteAverage, totals: Totals, name: str, sharp: bool) -> ChangedShare:
    """The changed share within each draw. `average.changed` still holds the means of the rows' own intervals."""
    assert average.changed and average.bounds is not None and average.outer is not None and average.observed is not None
    apart, means, level, observed = average.changed, totals[name], totals.question.level, average.observed

    def least_change(shares: Tensor) -> Tensor:
        """The share of rows that must move for each level's share to reach its (C,2) interval."""
        gained, lost = shares[:, 0] - observed, observed - shares[:, 1]
        return torch.maximum(gained.clamp_min(0).sum(), lost.clamp_min(0).sum())

    def lowered(joint: Tensor, of_rows: Tensor, shares: Tensor) -> Tensor:
        # Posterior noise changes some rows in every draw, even under no effect, so the joint lower limit is too high.
        lower = joint[0].minimum(of_rows[0]).maximum(least_change(shares))
        return reaching(torch.stack([lower, joint[1]]).clamp(0, 1), lower.new_zeros(()))

    credible = interval(1 - means["stay"], means["logs"].softmax(-1), level)
    credible = hull(lowered(credible, apart.credible, average.credible), apart.estimate[None])
    outer = _outer(1 - means["stay_ends"].flip(0), means["end_logs"], apart.bounds, level)
    outer, bounds = lowered(outer, apart.outer, average.outer), apart.bounds
    if not sharp:  # the rows' ends need not be attained together, and the levels' shares can limit them further
        most = (1 - average.bounds[:, 0]).minimum(observed).sum()
        bounds = hull(torch.stack([bounds[0].maximum(least_change(average.bounds)), bounds[1].minimum(most)]))
    if not totals.model.is_restricted(name, totals.question):
        bounds, outer = hull(bounds, apart.estimate[None]), hull(outer, credible)
    return ChangedShare(apart.estimate, credible, bounds, sharp, hull(outer, bounds.where(~bounds.isnan(), outer)))
