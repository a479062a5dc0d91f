"""The range of a node's counterfactual law when the couplings of the mediators above it vary too.

Given the facts, each node's coupling is a choice of law for its new value in each configuration of its new parents,
within the limits of `ranges`. Noises are independent, so the chance of a path is the product of those choices.
The mediators are taken from last to first, and each makes its best choice for the values that its children left.

That is exact while those values depend only on the mediator and its parents. Side by side, two mediators cannot
see each other's outcome, so every extreme coupling of one is tried in turn. Where those are too many, it is
allowed to see the other, which can only widen the range.

A continuous mediator's coupling can give one row any value. The values of a grid are tried.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations, product

import torch
from torch import Tensor

from cwtorch.scm import ranges
from cwtorch.scm.graph import FittedGraph, Question
from cwtorch.scm.inputs import Inputs, Sampler
from cwtorch.scm.mechanisms import Additive, Discrete

GRID = (12, 7, 4)
"""How many values a continuous mediator takes, among one, two or more: the factual one, and the rest evenly spread."""

DEVIATIONS = 4.0
"""How far that grid reaches from the mediator's mean, in deviations of its noise."""

MAX_CELLS = 2048
"""The most combinations of mediators' values, times extreme couplings, that are held at once."""

MAX_MEDIATORS = 16


@dataclass(frozen=True)
class _Plan:
    """The `mediators` in topological order, those whose couplings are tried in turn, and the largest table."""

    mediators: list[str]
    enumerated: set[str]
    exact: bool
    cells: int


@dataclass(frozen=True)
class _Freedom:
    """What one node's coupling may choose. Each mediator has an axis of its own, of size 1 where it plays no part.

    Attributes:
        limits: (2,C,...,N,1+S) on the chance of each new value, for the fitted laws and then for each draw.
        values: (C,N) those values.
        logs: (N,S) the log chance of the fact in each draw.
        exact: (N,) whether the limits are all that binds the choice.
    """

    limits: Tensor
    values: Tensor
    logs: Tensor
    exact: Tensor


class FreeUpstream:
    """Ranges for each discrete target of a counterfactual that lies below another target."""

    def __init__(self, model: FittedGraph, question: Question, sampler: Sampler) -> None:
        self.model, self.question, self.sampler = model, question, sampler
        discrete = [name for name in question.targets if model.classes(name)]
        continuous = {key for name in discrete for key in model.ancestors(name, question.targets)} - set(discrete)
        self.grid = GRID[min(len(continuous), len(GRID)) - 1]
        self.plans = {name: plan for name in discrete if (plan := self._plan(name)).mediators}
        cells = [plan.cells * model.classes(name) for name, plan in self.plans.items() if plan.cells <= MAX_CELLS]
        self.width = max(cells, default=0) * sampler.draws

    def _size(self, names: set[str]) -> int:
        return math.prod(self.model.classes(name) or self.grid for name in names)

    def _plan(self, target: str) -> _Plan:
        mediators = self.model.ancestors(target, self.question.targets)
        parents = {name: set(self.model.nodes[name].parents) & set(mediators) for name in [*mediators, target]}
        discrete = all(map(self.model.classes, mediators))
        scope, enumerated, exact, policies, cells = parents[target], set(), discrete, 1, 1
        for name in reversed(mediators):
            table = self._size(scope | parents[name])
            if discrete and not scope <= {name, *parents[name]}:
                count = math.factorial(self.model.classes(name)) ** min(self._size(parents[name]), MAX_CELLS)
                if policies * count * table <= MAX_CELLS:
                    enumerated.add(name)
                    policies *= count
                else:
                    exact = False
            scope, cells = (scope | parents[name]) - {name}, max(cells, policies * table)
        return _Plan(mediators, enumerated, exact, cells if len(mediators) <= MAX_MEDIATORS else MAX_CELLS + 1)

    def of(self, target: str, facts: Mapping[str, Tensor], do: Mapping[str, Tensor]) -> ranges.CouplingRanges:
        plan, observed = self.plans[target], facts[target]
        if plan.cells > MAX_CELLS:
            return self._vacuous(target, facts, do)
        count = len(plan.mediators)
        axes = {name: k - count - 2 for k, name in enumerate(plan.mediators)}
        world = {name: x.view(*[1] * count, -1, 1) for name, x in {**facts, **do}.items()}
        freedoms = {}
        for name in [*plan.mediators, target]:
            freedoms[name] = freedom = self._freedom(name, world, facts, mediator=name != target)
            if name != target:
                world[name] = freedom.values.view(-1, *[1] * (count - 1), len(observed), 1).transpose(0, axes[name])

        # Both ends are maxima once the lower is negated. The first axis lists the couplings that are tried in turn.
        lower, upper = freedoms[target].limits
        values = torch.stack([-lower, upper])[None]
        for name in reversed(plan.mediators):
            axis = axes[name]
            lower, upper = (limit.transpose(0, axis)[0] for limit in freedoms[name].limits)
            if name in plan.enumerated:
                laws = _extreme_couplings(lower, upper, axis)[:, None, None, None]
                values = (laws * values).sum(axis, keepdim=True).flatten(0, 1)
            elif self.model.classes(name):
                values = ranges.best_filling(values, lower, upper, 1.0, axis)
            else:
                values = values.where(upper > 0, -math.inf).amax(axis, keepdim=True)
        ends = values.amax(0).flatten(2, -2).abs().clamp_max(1)
        sharp = torch.stack([freedom.exact for freedom in freedoms.values()]).all(0) & plan.exact
        logs = torch.stack([freedom.logs for freedom in freedoms.values()]).sum(0)
        return ranges.CouplingRanges(ends[..., 0].permute(2, 1, 0), sharp, ends[..., 1:], logs)

    def _freedom(self, name: str, world: dict[str, Tensor], facts: Mapping[str, Tensor], mediator: bool) -> _Freedom:
        inputs = Inputs(self.model, name, [world[parent] for parent in self.model.nodes[name].parents], facts)
        mechanism, (normals, _) = self.sampler.mechanisms[name], self.sampler.random(name, inputs.x)
        observed = facts[name]
        exact = torch.ones_like(observed, dtype=torch.bool)
        if isinstance(mechanism, Additive):
            means, margin = mechanism.means(inputs.x, normals)[1:].mean(-1), DEVIATIONS * mechanism.noise
            low, high = means.amin(0) - margin, means.amax(0) + margin
            values = torch.cat([observed[None], low.lerp(high, torch.linspace(0, 1, self.grid - 1).to(low)[:, None])])
            upper = (~inputs.same).to(low).repeat(self.grid, 1, 1, 1)
            upper[0] = inputs.same | ((low <= observed) & (observed <= high))[:, None]
            limits, logs = torch.stack([0 * upper, upper]), low.new_zeros(len(low), self.sampler.draws)
        else:
            assert isinstance(mechanism, Discrete)
            scores = mechanism.scores(inputs.x, normals)
            laws, logs = mechanism.law(scores), mechanism.transition(scores[:, :2], observed)[0]
            before, chance = torch.full_like(logs, 1 / self.sampler.draws), torch.ones_like(laws[0, 1:])
            worlds = ranges.Worlds(observed, inputs.same, chance, before, logs.softmax(-1), laws[:, 0], laws[:, 1:])
            if (relation := self.question.relations.get(name)) is None:
                fitted = worlds.unrestricted()
            else:
                fitted, _, exact = worlds.restricted(relation)
                # With more than three levels a relation also limits sums of chances, which single limits miss.
                exact &= not mediator or len(laws) <= 3
            fitted = torch.where(inputs.same[..., 0], worlds.factual[:, None].to(fitted), fitted)
            limits = torch.cat([fitted[..., None], worlds.of_each_draw(relation)], -1)
            values = torch.arange(len(laws), device=laws.device)[:, None].repeat(1, len(observed))
        return _Freedom(limits.unflatten(2, inputs.axes), values, logs, exact)

    def _vacuous(self, target: str, facts: Mapping[str, Tensor], do: Mapping[str, Tensor]) -> ranges.CouplingRanges:
        """From 0 to 1, in each row that the intervention changes."""
        changed = changed_rows(self.model, self.question, target, facts, do)[:, None]
        factual = torch.nn.functional.one_hot(facts[target], self.model.classes(target)).double()
        bounds = torch.stack([factual.where(~changed, 0), factual.where(~changed, 1)], -1)
        ends = bounds.permute(2, 1, 0)[..., None].expand(-1, -1, -1, self.sampler.draws)
        return ranges.CouplingRanges(bounds, ~changed[:, 0], ends, torch.zeros_like(ends[0, 0]))


def changed_rows(
    model: FittedGraph, question: Question, target: str, facts: Mapping[str, Tensor], do: Mapping[str, Tensor]
) -> Tensor:
    """(N,) whether the intervention gives a new value to any node that can affect `target`."""
    path = [*model.ancestors(target, question.targets), target]
    changed = torch.zeros_like(facts[target], dtype=torch.bool)
    for parent in {parent for name in path for parent in model.nodes[name].parents} & set(do):
        changed |= do[parent] != facts[parent]
    return changed


def _extreme_couplings(lower: Tensor, upper: Tensor, axis: int) -> Tensor:
    """(P,...) every way to give each configuration of the parents a corner of its limits. `axis` has the levels."""
    corners, left = [], 1 - lower.sum(axis, keepdim=True)
    for order in torch.tensor(list(permutations(range(lower.shape[axis]))), device=lower.device):
        extra = ranges.filled((upper - lower).index_select(axis, order), left, axis)
        corners.append(lower.index_add(axis, order, extra))
    configurations = left.shape[:-2]
    choices = torch.tensor(list(product(range(len(corners)), repeat=configurations.numel())), device=lower.device)
    return torch.stack(corners).gather(0, choices.view(-1, *configurations, 1, 1).expand(-1, *lower.shape))
