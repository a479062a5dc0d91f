"""Carries an intervention through the graph, in topological order, for N rows and S posterior draws at once.

A value in the intervened world has shape (...,N,S), with 1 wherever it does not vary. A discrete mediator is
not sampled: its levels get an axis of their own, as in variable elimination. What must be sampled (the fresh
noise of a continuous mediator, and discrete mediators past `MAX_PATHS`) shares one axis of strata.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from cwtorch.scm import draws as sampling
from cwtorch.scm.gp.factor import blocks
from cwtorch.scm.graph import FittedGraph, Question
from cwtorch.scm.inputs import STRATA, Inputs, Sampler
from cwtorch.scm.mechanisms import Additive, Discrete
from cwtorch.scm.ranges import CouplingRanges, Worlds, feasible
from cwtorch.scm.upstream import FreeUpstream, changed_rows

MAX_PATHS = 256
_OUTSIDE = 0.05
"""A row is marked when its parents lie outside the training data with more than this chance."""


@dataclass(frozen=True)
class NodeDraws:
    """One node's posterior draws under the declared couplings, for a block of N rows.

    Attributes:
        values: (C,N,S) laws, or a continuous node's (1,N,S) means.
        logs: (N,S) the log weights of the draws.
        extrapolated, no_overlap: (N,) as in the answer.
        x: (N,D) the encoded parents, which in a counterfactual are the factual ones.
        std: (N,) of a continuous node.
        fitted: in a counterfactual, the (C or 1,N,S) laws or means at the factual parents.
        ranges: for a discrete counterfactual.
        under_relation: the answer's (N,) `feasible`, `deficiency` and `violation`, if there is a relation.
    """

    values: Tensor
    logs: Tensor
    extrapolated: Tensor
    no_overlap: Tensor
    x: Tensor
    std: Tensor | None = None
    fitted: Tensor | None = None
    ranges: CouplingRanges | None = None
    under_relation: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Value:
    """A node's value and (2,N) marks, with its own and its ancestors' path chances and log likelihoods of the draws."""

    value: Tensor
    marks: Tensor
    chances: dict[str | None, Tensor] = field(default_factory=dict)
    evidence: dict[str, Tensor] = field(default_factory=dict)


class Propagation:
    """Draws for the targets of `question`. `whole_functions` is as for `Sampler`."""

    def __init__(self, model: FittedGraph, question: Question, whole_functions: bool = False) -> None:
        self.model, self.question, self.sampler = model, question, Sampler(model, question, whole_functions)
        self.targets = [name for name in model.mechanisms if name in question.targets]
        needed = {parent for name in self.targets for parent in model.nodes[name].parents}
        self.mediators = [name for name in self.targets if name in needed and question.kind != "observational"]
        self.axes: dict[str, int] = {}
        paths, strata = 1, 1
        for name in self.mediators:
            if (classes := model.classes(name)) and paths * classes <= MAX_PATHS:
                self.axes[name], paths = 4 + len(self.axes), paths * classes
            elif classes or not question.abduct:
                strata = STRATA
        classes = max([1, *map(model.classes, self.targets)])
        self.width = paths * strata * classes * max(2 * self.sampler.draws, classes**2 * bool(question.relations))
        self.upstream = FreeUpstream(model, question, self.sampler) if question.free_upstream else None

    @torch.no_grad()
    def run(self, facts: Mapping[str, Tensor], do: Mapping[str, Tensor]) -> Iterator[tuple[slice, str, NodeDraws]]:
        """Each block of rows, for each target. `facts` and `do` hold (N,) values. No row depends on another."""
        count = len(next(iter({**facts, **do}.values())))
        for rows in blocks(count, max(self.width, self.upstream.width if self.upstream else 0)):
            some_facts, some_do = ({name: x[rows] for name, x in known.items()} for known in (facts, do))
            known = some_facts | some_do
            world = {name: _Value(x[:, None], x.new_zeros(2, len(x), dtype=torch.bool)) for name, x in known.items()}
            for name in self.targets:
                step, mechanism = _Step(self, name, some_facts, some_do, world), self.sampler.mechanisms[name]
                if isinstance(mechanism, Discrete):
                    draws, value = step.discrete(mechanism)
                else:
                    assert isinstance(mechanism, Additive)
                    draws, value = step.continuous(mechanism)
                if name in self.mediators:
                    world[name] = step.passed_on(value)
                yield rows, name, self._with_free_upstream(name, draws, some_facts, some_do)

    def _with_free_upstream(
        self, name: str, draws: NodeDraws, facts: dict[str, Tensor], do: dict[str, Tensor]
    ) -> NodeDraws:
        if not self.upstream or name not in self.upstream.plans or not draws.ranges:
            return draws
        free = self.upstream.of(name, facts, do)
        sharp = free.sharp | ~changed_rows(self.model, self.question, name, facts, do)
        # The declared couplings are among the free ones, unless a relation rules them out. Monte Carlo error
        # alone must not then leave their range outside.
        if not self.question.relations.keys() & set(self.upstream.plans[name].mediators):
            free = replace(free, bounds=sampling.hull(free.bounds, draws.ranges.bounds))
        return replace(draws, ranges=replace(free, sharp=sharp))


class _Step:
    """One node, for one block of rows, at each of the K configurations of its parents."""

    def __init__(
        self, run: Propagation, name: str, facts: dict[str, Tensor], do: dict[str, Tensor], world: dict[str, _Value]
    ) -> None:
        self.run, self.name, self.abduct = run, name, run.question.abduct
        parents = [world[key] for key in run.model.nodes[name].parents]
        self.chances = {key: chance for parent in parents for key, chance in parent.chances.items()}
        self.evidence = {key: logs for parent in parents for key, logs in parent.evidence.items()}
        self.inputs = Inputs(run.model, name, [parent.value for parent in parents], facts if self.abduct else None)
        self.x, size = self.inputs.x, (len(self.inputs.x), run.sampler.draws)
        self.shape = (*self.inputs.axes, *size)
        self.logs = sum(self.evidence.values(), self.x.new_zeros(size))
        self.before = self.logs.softmax(-1)
        joint = reduce(torch.mul, self.chances.values(), torch.ones_like(self.logs))
        self.chance = joint.sum_to_size(self.shape).reshape(-1, *size)
        self.normals, self.uniforms = run.sampler.random(name, self.x)
        self.marks = reduce(torch.logical_or, (parent.marks for parent in parents), self._marks(facts, do))
        if self.abduct:
            self.observed, self.same = facts[name], self.inputs.same

    def _marks(self, facts: dict[str, Tensor], do: dict[str, Tensor]) -> Tensor:
        """(2,N) whether the row is extrapolated here, and whether that is for lack of overlap."""
        model, weights = self.run.model, self.chance * self.before
        outside, lacking = (torch.zeros_like(weights[..., :1], dtype=torch.bool) for _ in range(2))
        for parent, values in zip(model.nodes[self.name].parents, self.inputs.values, strict=True):
            column = model.columns[parent]
            outside = outside | column.outside(values)
            if self.abduct:
                outside |= column.outside(facts[parent])[:, None]
            if parent in do and (overlap := model.overlap.get((self.name, parent))):
                absent = overlap.lacking(self.x[:, :, -len(values) :].mean(1).transpose(0, 1), column, do[parent])
                lacking |= (absent & (do[parent] != facts[parent]) if self.abduct else absent)[..., None]
        return torch.stack([(weights * mark).sum((0, 2)) > _OUTSIDE for mark in (outside | lacking, lacking)])

    def _draws(self, values: Tensor, logs: Tensor) -> NodeDraws:
        return NodeDraws(values, logs, self.marks[0], self.marks[1], self.x[:, 0, 0])

    def continuous(self, mechanism: Additive) -> tuple[NodeDraws, Tensor]:
        noise, fitted = 0.0 if self.abduct else mechanism.noise, None
        if not self.abduct:
            values = mechanism.means(self.x, self.normals)
            means = (self.chance * values).sum(0)
        else:
            fact = self.observed[:, None]
            if self.run.sampler.whole_functions:  # one function serves all rows, so no row's fact may bend it
                fitted, values = mechanism.means(self.x, self.normals).tensor_split([1])
                values = fact + (values - fitted)
            else:
                values = mechanism.transition(self.x, self.normals, self.observed)
            values = torch.where(self.same, fact, values)
            means = fact + (self.chance * (values - fact)).sum(0)
        scale = mechanism.column.scale  # squares of the user's units could overflow
        mean = means[:, :1] + ((means - means[:, :1]) * self.before).sum(-1, keepdim=True)
        spread = (self.chance * ((values - mean) / scale).square() * self.before).sum((0, 2))
        std = scale * (spread + (noise / scale) ** 2).sqrt()
        values = values.view(self.shape)
        if noise and self.name in self.run.mediators:
            values = values + noise * torch.special.ndtri(self._stratify())
        return replace(self._draws(means[None], self.logs), std=std, fitted=fitted), values

    def discrete(self, mechanism: Discrete) -> tuple[NodeDraws, Tensor]:
        scores = mechanism.scores(self.x, self.normals)
        laws = mechanism.law(scores)
        if not self.abduct:
            return self._draws(self._mixed(laws), self.logs), laws.view(-1, *self.shape)
        self.evidence[self.name], law = self._transition(mechanism, scores, self.observed)
        draws = self._draws(self._mixed(law), self.logs + self.evidence[self.name])
        return self._with_ranges(draws, mechanism, scores, laws), law.view(-1, *self.shape)

    def passed_on(self, result: Tensor) -> _Value:
        """What children see, given the node's values or, for a discrete one, its (C,...,N,S) law."""
        if self.name in self.run.axes:
            ndim = self.run.axes[self.name]
            self.chances[self.name] = result.view(-1, *[1] * (ndim - result.ndim), *self.shape)
            levels = torch.arange(len(result), device=result.device).view(-1, *[1] * (ndim - 1))
            result = levels.expand(*levels.shape[:-2], len(self.x), 1)
        elif self.run.model.classes(self.name):
            below = result.cumsum(0)[:-1]
            result = torch.stack([step < self._stratify() for step in below]).sum(0)
        return _Value(result, self.marks, self.chances, self.evidence)

    def _mixed(self, values: Tensor) -> Tensor:
        """(...,N,S) from (...,K,N,S), by the chance of each configuration."""
        return (values * self.chance).sum(-3) if self.chances else values[..., 0, :, :]

    def _stratify(self) -> Tensor:
        self.chances[None] = self.uniforms.new_full((STRATA, 1, 1), 1 / STRATA)
        return self.uniforms

    def _transition(self, mechanism: Discrete, scores: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        logs, law = mechanism.transition(scores, observed)
        if self.same.any():  # by definition, and not merely up to rounding
            factual = observed == torch.arange(len(law), device=law.device)[:, None]
            law = torch.where(self.same, factual[:, None, :, None].to(law.dtype), law)
        return logs, law

    def _with_ranges(self, draws: NodeDraws, mechanism: Discrete, scores: Tensor, laws: Tensor) -> NodeDraws:
        """The ranges over this node's coupling, with those upstream as declared."""
        after, p = draws.logs.softmax(-1), laws[:, 0]
        worlds = Worlds(self.observed, self.same, self.chance, self.before, after, p, laws[:, 1:])
        sharp, extra = torch.full_like(self.marks[0], None not in self.chances), {}
        if (relation := self.run.question.relations.get(self.name)) is None:
            found = worlds.unrestricted()
        else:
            found, deficiency, applied = worlds.restricted(relation)
            violation = torch.zeros_like(deficiency)
            for i, forbidden in enumerate(~relation.mask.to(p.device)):
                _, law = self._transition(mechanism, scores, torch.full_like(self.observed, i))
                violation += (law[forbidden].sum(0) * self.chance * p[i] * self.before).sum((0, 2))
            sharp &= applied
            extra = {"feasible": feasible(deficiency), "deficiency": deficiency, "violation": violation}
        result = CouplingRanges(worlds.total(found), sharp, self._mixed(worlds.of_each_draw(relation)), draws.logs)
        return replace(draws, fitted=p, ranges=result, under_relation=extra)
