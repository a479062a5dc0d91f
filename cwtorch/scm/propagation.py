"""Carries an intervention through the graph, in topological order, for N rows and S posterior draws at once.

A value in the intervened world has shape (...,N,S), with 1 wherever it does not vary. A discrete mediator is
not sampled: its levels get an axis of their own, as in variable elimination. What must be sampled (the fresh
noise of a continuous mediator, and discrete mediators past `MAX_PATHS`) shares one axis of strata.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from cwtorch.bounds import Relation
from cwtorch.scm import draws as sampling
from cwtorch.scm import ranges
from cwtorch.scm.answers import ContinuousAnswer, DiscreteAnswer, NodeAnswer, join
from cwtorch.scm.columns import Column, Levels
from cwtorch.scm.gp.factor import blocks
from cwtorch.scm.mechanisms import Additive, Discrete, Mechanism
from cwtorch.scm.nodes import Node

MAX_PATHS = 256
STRATA = 16
_OUTSIDE = 0.05
"""A row is marked when its parents lie outside the training data with more than this chance."""


@dataclass(frozen=True)
class FittedGraph:
    """A fitted graph. `mechanisms` is in topological order, and lacks the roots."""

    nodes: Mapping[str, Node]
    columns: Mapping[str, Column]
    mechanisms: Mapping[str, Mechanism]

    def descendants(self, names: set[str]) -> set[str]:
        found: set[str] = set()
        for name in self.mechanisms:
            if name not in names and any(parent in names or parent in found for parent in self.nodes[name].parents):
                found.add(name)
        return found


@dataclass(frozen=True)
class _Value:
    """A node's value, with its own and its ancestors' path chances and log likelihoods of the draws."""

    value: Tensor
    marked: Tensor
    chances: dict[str | None, Tensor] = field(default_factory=dict)
    evidence: dict[str, Tensor] = field(default_factory=dict)


class Propagation:
    """Answers for the nodes in `targets`.

    Args:
        kind: "counterfactual" keeps each target's noise, and "interventional" draws it afresh.
            "observational" also does, but gives every target its observed parents.
    """

    def __init__(
        self,
        model: FittedGraph,
        kind: str,
        targets: set[str],
        relations: Mapping[str, Relation],
        draws: int,
        seed: int,
        level: float,
    ) -> None:
        self.model, self.relations, self.seed, self.level = model, relations, seed, level
        self.draws = sampling.REPLICATES * math.ceil(draws / sampling.REPLICATES)
        self.kind, self.abduct = kind, kind == "counterfactual"
        self.targets = [name for name in model.mechanisms if name in targets]
        needed = {parent for name in targets for parent in model.nodes[name].parents if kind != "observational"}
        self.mediators = [name for name in self.targets if name in needed]
        self.axes: dict[str, int] = {}
        paths, strata = 1, 1
        for name in self.mediators:
            column = model.columns[name]
            if isinstance(column, Levels) and paths * len(column.labels) <= MAX_PATHS:
                self.axes[name], paths = 4 + len(self.axes), paths * len(column.labels)
            elif isinstance(column, Levels) or not self.abduct:
                strata = STRATA
        sizes = [len(c.labels) if isinstance(c := model.columns[name], Levels) else 1 for name in targets]
        classes = max(sizes, default=1)
        self.width = paths * strata * classes * max(2 * self.draws, classes**2 * bool(relations))
        self._random: dict[str, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def run(self, facts: Mapping[str, Tensor], do: Mapping[str, Tensor]) -> dict[str, NodeAnswer]:
        """`facts` and `do` hold (N,) values. Rows go in blocks, and no row's answer depends on another."""
        count = len(next(iter({**facts, **do}.values())))
        parts = [
            self._block(*({name: x[rows] for name, x in known.items()} for known in (facts, do)))
            for rows in blocks(count, self.width)
        ]
        return {name: join([part[name] for part in parts]) for name in self.targets}

    def _block(self, facts: dict[str, Tensor], do: dict[str, Tensor]) -> dict[str, NodeAnswer]:
        known = facts | do
        world = {name: _Value(x[:, None], torch.zeros_like(x, dtype=torch.bool)) for name, x in known.items()}
        answers = {}
        for name in self.targets:
            step = _Step(self, name, facts, world)
            mechanism = self.model.mechanisms[name]
            if isinstance(mechanism, Discrete):
                answers[name], value = step.discrete(mechanism)
            else:
                assert isinstance(mechanism, Additive)
                answers[name], value = step.continuous(mechanism)
            if name in self.mediators:
                world[name] = step.passed_on(value, answers[name].extrapolated)
        return answers

    def random(self, name: str, points: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """A node's (Z,S) normals for its latent draws and (STRATA,1,S) uniforms, the same for every row."""
        if name not in self._random:
            generator = sampling.stream(self.seed, list(self.model.mechanisms).index(name))
            normals = sampling.normals(sum(self.model.mechanisms[name].normals(points)), self.draws, generator)
            uniforms = sampling.strata(STRATA, self.draws, generator)[:, None]
            self._random[name] = normals.to(device), uniforms.to(device)
        return self._random[name]


class _Step:
    """One node, for one block of rows, at each of the K configurations of its parents."""

    def __init__(self, query: Propagation, name: str, facts: dict[str, Tensor], world: dict[str, _Value]) -> None:
        self.query, self.name, self.column = query, name, query.model.columns[name]
        names = query.model.nodes[name].parents
        parents, columns = [world[key] for key in names], [query.model.columns[key] for key in names]
        self.chances = {key: chance for parent in parents for key, chance in parent.chances.items()}
        self.evidence = {key: logs for parent in parents for key, logs in parent.evidence.items()}

        values = torch.broadcast_tensors(*(parent.value for parent in parents))
        *axes, rows, varied = values[0].shape
        self.shape = (*axes, rows, query.draws)
        inputs = [value.reshape(-1, rows, varied) for value in values]
        self.logs = sum(self.evidence.values(), inputs[0].new_zeros(rows, query.draws, dtype=torch.float64))
        self.before = self.logs.softmax(-1)
        joint = reduce(torch.mul, self.chances.values(), torch.ones_like(self.logs))
        self.chance = joint.sum_to_size(self.shape).reshape(-1, rows, query.draws)

        outside = torch.stack([column.outside(x) for column, x in zip(columns, inputs, strict=True)]).any(0)
        self.marked = ((self.chance * outside).sum(0) * self.before).sum(-1) > _OUTSIDE
        for parent in parents:
            self.marked |= parent.marked
        if query.abduct:
            self.observed, factual = facts[name], [facts[key][None, :, None] for key in names]
            self.same = torch.stack([x == fact for x, fact in zip(inputs, factual, strict=True)]).all(0)
            for key, column in zip(names, columns, strict=True):
                self.marked |= column.outside(facts[key])
            inputs = [torch.cat([a.expand(1, rows, varied), b]) for a, b in zip(factual, inputs, strict=True)]
        self.x = torch.cat([column.features(x) for column, x in zip(columns, inputs, strict=True)], -1)
        self.x = self.x.permute(1, 2, 0, 3)
        self.normals, self.uniforms = query.random(name, self.x.shape[2], self.x.device)

    def continuous(self, mechanism: Additive) -> tuple[NodeAnswer, Tensor]:
        noise = 0.0 if self.query.abduct else mechanism.noise
        if self.query.abduct:
            fact = self.observed[:, None]
            values = torch.where(self.same, fact, mechanism.transition(self.x, self.normals, self.observed))
            means = fact + (self.chance * (values - fact)).sum(0)
        else:
            values = mechanism.means(self.x, self.normals)
            means = (self.chance * values).sum(0)
        scale = mechanism.column.scale  # squares of the user's units could overflow
        mean, error, credible = sampling.estimate(means, self.before, self.query.level)
        spread = (self.chance * ((values - mean[:, None]) / scale).square() * self.before).sum((0, 2))
        std = scale * (spread + (noise / scale) ** 2).sqrt()
        values = values.view(self.shape)
        if noise and self.name in self.query.mediators:
            values = values + noise * torch.special.ndtri(self._stratify())
        return ContinuousAnswer(mean, std, error, credible, self.marked), values

    def discrete(self, mechanism: Discrete) -> tuple[NodeAnswer, Tensor]:
        assert isinstance(self.column, Levels)
        scores, weights = mechanism.scores(self.x, self.normals), self.before
        if self.query.abduct:
            self.evidence[self.name], law = self._transition(mechanism, scores, self.observed)
            logs = self.logs + self.evidence[self.name]
            weights = logs.softmax(-1)
        else:
            law = mechanism.law(scores)
        mixed = (law * self.chance).sum(1) if self.chances else law[:, 0]
        mean, error, credible = sampling.estimate(mixed, weights, self.query.level)
        probs, extra = (mean / mean.sum(0)).T, {}
        if self.query.abduct:
            extra = self._bounds(mechanism, scores, weights, probs)
        labels, credible = list(self.column.labels), credible.transpose(0, 1).clamp(0, 1)
        answer = DiscreteAnswer(labels, probs, error.T, credible, self.marked, **extra)
        return answer, law.view(-1, *self.shape)

    def passed_on(self, result: Tensor, marked: Tensor) -> _Value:
        """What children see, given the node's values or, for a discrete one, its (C,...,N,S) law."""
        if self.name in self.query.axes:
            ndim = self.query.axes[self.name]
            self.chances[self.name] = result.view(-1, *[1] * (ndim - result.ndim), *self.shape)
            levels = torch.arange(len(result), device=result.device).view(-1, *[1] * (ndim - 1))
            result = levels.expand(*levels.shape[:-2], len(marked), 1)
        elif isinstance(self.column, Levels):
            below = result.cumsum(0)[:-1]
            result = torch.stack([step < self._stratify() for step in below]).sum(0)
        return _Value(result, marked, self.chances, self.evidence)

    def _stratify(self) -> Tensor:
        self.chances[None] = self.uniforms.new_full((STRATA, 1, 1), 1 / STRATA)
        return self.uniforms

    def _transition(self, mechanism: Discrete, scores: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        logs, law = mechanism.transition(scores, observed)
        if self.same.any():  # by definition, and not merely up to rounding
            factual = observed == torch.arange(len(law), device=law.device)[:, None]
            law = torch.where(self.same, factual[:, None, :, None].to(law.dtype), law)
        return logs, law

    def _bounds(self, mechanism: Discrete, scores: Tensor, after: Tensor, probs: Tensor) -> dict[str, Tensor]:
        kept = self.chance * self.same
        evidence = (self.before * self.evidence[self.name].exp()).sum(-1)
        q = mechanism.law(scores[:, 1:])
        worlds = ranges.Worlds(self.observed, self.chance - kept, kept, self.before, after, evidence, q)
        if (relation := self.query.relations.get(self.name)) is None:
            return {"bounds": worlds.total(worlds.unrestricted(), probs)}

        p = mechanism.law(scores[:, :1])[:, 0]
        found, deficiency = worlds.restricted(p, relation)
        violation = torch.zeros_like(deficiency)
        for i, forbidden in enumerate(~relation.mask.to(p.device)):
            _, law = self._transition(mechanism, scores, torch.full_like(self.observed, i))
            violation += (law[forbidden].sum(0) * self.chance * p[i] * self.before).sum((0, 2))
        feasible = ranges.feasible(deficiency)
        bounds = worlds.total(found, probs).where(feasible[:, None, None], math.nan)
        return {"bounds": bounds, "feasible": feasible, "deficiency": deficiency, "violation": violation}
