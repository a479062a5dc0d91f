"""What a query says of one node: for each row, and on average over the rows."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cwtorch.scm import averages
from cwtorch.scm.averages import ContinuousAverage, DiscreteAverage
from cwtorch.scm.columns import Levels
from cwtorch.scm.draws import equal_tails, estimate, hull, outer_interval
from cwtorch.scm.propagation import NodeDraws
from cwtorch.scm.totals import Totals


@dataclass(frozen=True, eq=False, kw_only=True)
class _NodeAnswer:
    error: Tensor
    credible: Tensor
    extrapolated: Tensor
    no_overlap: Tensor
    _name: str = field(repr=False)
    _totals: Totals = field(repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class DiscreteAnswer(_NodeAnswer):
    """A discrete node's law in each of N rows, as float64 tensors on the model's device.

    Attributes:
        levels: the labels of the C columns.
        probs: (N,C) under the declared couplings.
        error: (N,C) the Monte Carlo standard error of `probs`.
        credible: (N,C,2) posterior uncertainty under the declared couplings.
        bounds: (N,C,2) for a counterfactual, the range over couplings of the fitted laws; NaN unless `feasible`.
        sharp: (N,) whether couplings are known to attain the ends of `bounds`.
        outer: (N,C,2) for a counterfactual, the range over couplings, widened by posterior uncertainty.
        extrapolated: (N,) whether the answer rests on values, or a combination, far outside the training data.
        no_overlap: (N,) whether it does because training rows like this one all but never have the value set.
        feasible: (N,) under a relation, whether any coupling of the fitted laws obeys it.
        deficiency: (N,) under a relation, the least probability that any coupling puts outside it.
        violation: (N,) under a relation, the probability that the declared coupling puts outside it.
    """

    levels: list[Hashable]
    probs: Tensor
    bounds: Tensor | None = None
    sharp: Tensor | None = None
    outer: Tensor | None = None
    feasible: Tensor | None = None
    deficiency: Tensor | None = None
    violation: Tensor | None = None

    def average(self, *, sample: bool | None = None) -> DiscreteAverage:
        """The share of the rows at each level, taken within each posterior draw.

        Args:
            sample: whether the rows were chosen without regard to their outcomes, as a whole table or an arm is.
                Every coupling then gives the same shares. By default only the fitted rows, or whole groups of them,
                count as one. Other rows get a range that grows as their outcomes depart from the fitted laws.
        """
        rows = averages.Rows(self.probs, self.credible, self.bounds, self.sharp, self.outer)
        return averages.discrete(self._totals, self._name, rows, sample)


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousAnswer(_NodeAnswer):
    """A continuous node's value in each of N rows, in the column's units.

    Attributes:
        mean: (N,).
        std: (N,) of the value itself, with any noise that was drawn afresh.
        error: (N,) the Monte Carlo standard error of `mean`.
        credible: (N,2) posterior uncertainty about `mean`.
        extrapolated: (N,) whether the answer rests on values, or a combination, far outside the training data.
        no_overlap: (N,) whether it does because training rows like this one all but never have the value set.
    """

    mean: Tensor
    std: Tensor

    def average(self) -> ContinuousAverage:
        """The mean over the rows, taken within each posterior draw."""
        return averages.continuous(self._totals, self._name, self.mean, self.credible)


NodeAnswer = DiscreteAnswer | ContinuousAnswer


def summarise(totals: Totals, name: str, rows: slice, draws: NodeDraws) -> NodeAnswer:
    """The answer for one block of rows."""
    column, question = totals.model.columns[name], totals.question
    tails = equal_tails(question.level, draws.values)
    if draws.ranges:
        factual = one_hot(totals.facts[name][rows], len(draws.values)).to(tails)
        if len(draws.values) > 2 or totals.model.ancestors(name, question.targets):
            tails = _further_from_no_change(tails, factual, draws.logs.shape[-1])
    mean, error, credible = estimate(draws.values, draws.logs.softmax(-1), tails)
    common: dict[str, Any] = {"extrapolated": draws.extrapolated, "no_overlap": draws.no_overlap}
    common |= {"_name": name, "_totals": totals}
    if not isinstance(column, Levels):
        assert draws.std is not None
        return ContinuousAnswer(mean=mean[0], std=draws.std, error=error[0], credible=credible[0], **common)
    probs, credible = (mean / mean.sum(0)).T, credible.transpose(0, 1).clamp(0, 1)
    if found := draws.ranges:
        credible, bounds = _admitting_no_change(credible, factual), hull(found.bounds, probs[..., None])
        # A coupling often attains an end. Rounding alone must not then put the estimate outside.
        bounds = bounds.where((bounds - found.bounds).abs() < 1e-9, found.bounds)
        # Both ends must hold at once, and a row has few draws in its tails, so each limit gets half the usual tail.
        outer = outer_interval(found.ends, found.logs.softmax(-1), (1 + question.level) / 2).transpose(0, 1).clamp(0, 1)
        if not totals.model.is_restricted(name, question):
            outer = hull(outer, credible)
        common |= {"outer": _admitting_no_change(hull(outer, bounds), factual), "sharp": found.sharp}
        if (feasible := draws.under_relation.get("feasible")) is not None:
            bounds, common["sharp"] = bounds.where(feasible[:, None, None], math.nan), found.sharp & feasible
        common |= {"bounds": bounds, **draws.under_relation}
    return DiscreteAnswer(levels=list(column.labels), probs=probs, error=error.T, credible=credible, **common)


def _further_from_no_change(tails: Tensor, factual: Tensor, draws: int) -> Tensor:
    """(C,N,2) `tails`, with up to three quarters of a draw less beyond the end at which a row changes most.

    A few draws cover the two normals of a lone binary node well. With more levels, or a mediator, they reach too
    little into a tail. At the other end the prior, which shrinks effects, makes up for that.
    """
    spare = min(0.75 / draws, float(tails[0]) / 2)
    return tails + spare * torch.stack([-factual.T, 1 - factual.T], -1)


def _admitting_no_change(intervals: Tensor, factual: Tensor) -> Tensor:
    """Where every other level's interval reaches 0, let that of the (N,C) factual level reach 1.

    A middle level loses rows to a shift of either sign, so none of its draws is 1 even where no effect is credible.
    """
    lower, upper = intervals.unbind(-1)
    unmoved = (lower * (1 - factual)).sum(1, keepdim=True) < 1e-9
    return torch.stack([lower, upper.maximum(factual * unmoved)], -1)


def certain(totals: Totals, name: str, values: Tensor) -> NodeAnswer:
    """The answer for a node that is known to have these (N,) values."""
    column = totals.model.columns[name]
    outside = column.outside(values)
    common: dict[str, Any] = {"extrapolated": outside, "no_overlap": torch.zeros_like(outside)}
    exact = one_hot(values, len(column.labels)).double() if isinstance(column, Levels) else values
    points = torch.stack([exact, exact], -1)
    common |= {"error": torch.zeros_like(exact), "credible": points, "_name": name, "_totals": totals}
    if not isinstance(column, Levels):
        return ContinuousAnswer(mean=values.clone(), std=torch.zeros_like(values), **common)
    if totals.question.abduct:
        common |= {"bounds": points.clone(), "outer": points.clone(), "sharp": torch.ones_like(outside)}
    return DiscreteAnswer(levels=list(column.labels), probs=exact, **common)


def join(parts: list[NodeAnswer]) -> NodeAnswer:
    """One answer from those for consecutive blocks of rows."""
    names = [each.name for each in fields(parts[0]) if isinstance(getattr(parts[0], each.name), Tensor)]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **joined)
