"""Means over a query's rows within each posterior draw, and what the rows say of how they were chosen."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import one_hot

from cwtorch.scm import ranges
from cwtorch.scm.gp.factor import blocks
from cwtorch.scm.graph import FittedGraph, Question
from cwtorch.scm.inputs import Inputs
from cwtorch.scm.mechanisms import Additive, Discrete
from cwtorch.scm.propagation import NodeDraws, Propagation
from cwtorch.scm.upstream import changed_rows

LEAST_DRAWS = 256
LEAST_SAMPLE = 20
"""Fewer changed rows than this cannot show whether they were chosen by their outcomes."""

_FALSE_ALARM = 0.002


class Totals:
    """A second pass over the distinct rows of a query, with draws of whole functions. It runs on first use."""

    def __init__(
        self, model: FittedGraph, question: Question, facts: Mapping[str, Tensor], do: Mapping[str, Tensor]
    ) -> None:
        self.model, self.question, self.facts, self.do = model, question, facts, do

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        """A target's means: `values` (C,S) and `logs` (S,) as in `NodeDraws`.

        A discrete counterfactual has `ends` (2,C,S) and `end_logs` as in `CouplingRanges`, and the same for the factual
        level alone as `stay` (S,) and `stay_ends` (2,S).
        """
        return self._means[name]

    @cached_property
    def _distinct(self) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
        """The facts and settings of each distinct row, and its share of all rows."""
        _, first, counts = _grouped([*self.facts.values(), *self.do.values()])
        facts, do = ({name: x[first] for name, x in known.items()} for known in (self.facts, self.do))
        return facts, do, counts.double() / counts.sum()

    @cached_property
    def _run(self) -> Propagation:
        question = replace(self.question, draws=max(self.question.draws, LEAST_DRAWS))
        return Propagation(self.model, question, whole_functions=True)

    @cached_property
    def _means(self) -> dict[str, dict[str, Tensor]]:
        (facts, do, shares), totals = self._distinct, defaultdict[str, dict[str, Tensor]](dict)
        changed = {name: self.changed(name, distinct=True) for name in self.question.targets if self.question.abduct}
        for rows, name, draws in self._run.run(facts, do):
            terms = {"values": draws.values, "logs": draws.logs}
            if draws.ranges:
                own = facts[name][rows], torch.arange(len(draws.logs), device=shares.device)
                terms |= {"ends": draws.ranges.ends, "end_logs": draws.ranges.logs}
                terms |= {"stay": draws.values[own], "stay_ends": draws.ranges.ends[:, own[0], own[1]]}
            sums = {key: shares[rows] @ value for key, value in terms.items()}
            if self.question.abduct:
                sums |= self._residuals(name, draws, rows, shares[rows] * changed[name][rows])
            totals[name] = {key: totals[name].get(key, 0) + value for key, value in sums.items()}
        return dict(totals)

    def changed(self, name: str, distinct: bool = False) -> Tensor:
        facts, do = self._distinct[:2] if distinct else (self.facts, self.do)
        return changed_rows(self.model, self.question, name, facts, do)

    def _residuals(self, name: str, draws: NodeDraws, rows: slice, shares: Tensor) -> dict[str, Tensor]:
        """(C,F,S) residuals times F features of the parents and settings, and (C,F) their variance for one row."""
        facts, do, _ = self._distinct
        fitted, observed, mechanism = draws.fitted, facts[name][rows], self.model.mechanisms[name]
        assert fitted is not None
        if isinstance(mechanism, Additive):
            residuals = (observed[:, None] - fitted) / mechanism.noise
            variances = torch.ones_like(fitted[..., 0])
            typical = mechanism.column.features(fitted.mean(-1))[..., 0]
        else:
            residuals, typical = one_hot(observed, len(fitted)).T[..., None] - fitted, fitted.mean(-1)
            variances, typical = typical * (1 - typical), 2 * typical - 1
        known = [torch.ones_like(draws.x[:, :1]), draws.x]
        for key, values in do.items():  # a setting, too, can have been chosen by the outcome
            new, old = (self.model.columns[key].features(each[rows]) for each in (values, facts[key]))
            known += [new, (new - old).sign()]
        features = torch.cat([typical[:, None], torch.cat(known, 1).T.expand(len(fitted), -1, -1)], 1).clamp(-1, 1)
        variances = (features.square() * variances[:, None]) @ shares
        return {"residuals": (features * shares) @ residuals, "variances": variances}

    def _path(self, name: str) -> list[str]:
        return [*self.model.ancestors(name, self.question.targets), name]

    def imbalance(self, name: str) -> Tensor:
        """() how far a coupling can move a share, through outcomes that are in excess of the fitted laws or short.

        Each node on the path adds its largest imbalance: overall, or along one parent or setting.
        """
        return torch.stack([self[node]["residuals"].mean(-1).abs().sum(0).max() for node in self._path(name)]).sum()

    def are_fitted_rows(self, name: str) -> bool:
        """Whether the rows are the fitted ones, or whole groups of them such as an arm, and all are set alike.

        No outcome can then have chosen them. The fit kept each group's count of every level, which must match exactly.
        """
        model, targets = self.model, self.question.targets

        def is_upstream(node: str) -> bool:
            return node not in targets and not targets.intersection(model.ancestors(node, model.mechanisms))

        def is_set_alike(node: str) -> bool:
            """To one value, by one step, or by one map of the levels."""
            new, old = self.do[node], self.facts[node]
            if model.classes(node):
                follows_fact = len(_grouped([old, new])[1]) == len(old.unique())
            else:
                follows_fact = torch.allclose(new - old, (new - old)[0], atol=0)
            return bool((new == new[0]).all()) or (follows_fact and is_upstream(node))

        return all(map(is_set_alike, self.do)) and any(
            shares.holds_whole_groups(self.facts[parent], self.facts[node])
            for (node, parent), shares in model.shares.items()
            if node in self._path(name) and is_upstream(parent)
        )

    def looks_like_a_sample(self, name: str) -> bool:
        """Whether the changed rows' outcomes, here and at each mediator, are what the fitted laws would draw.

        Rows that were chosen by an outcome leave residuals that do not cancel: overall, or along a parent.
        """
        changed = self.changed(name)
        if changed.sum() < LEAST_SAMPLE:
            return False
        scores = []
        for node in self._path(name):
            if len(self.facts[node][changed].unique()) == 1:
                return False
            residuals, count = self[node]["residuals"] * len(changed), len(changed)
            # The added quarter is a continuity correction, for rare levels.
            variances = self[node]["variances"] * count + residuals.var(-1) + 0.25
            scores.append((residuals.mean(-1).abs() / variances.sqrt()).flatten())
        found = torch.cat(scores)
        return bool(found.max() < -ndtri(_FALSE_ALARM / 2 / len(found)))

    @torch.no_grad()
    def shared_couplings(self, name: str) -> tuple[Tensor, bool]:
        """How rows with equal parents, which share a coupling, narrow the mean range of a node below no mediator.

        Returns (2,C,1+S) additions to the two ends, for the fitted laws and then for each draw, and whether the
        result is sharp. Rows that go from A to B and from B to A also share a coupling, which is not used.
        """
        changed, parents = self.changed(name), self.model.nodes[name].parents
        facts, do = ({key: x[changed] for key, x in known.items()} for known in (self.facts, self.do))
        classes, sampler = self.model.classes(name), self._run.sampler
        mechanism = sampler.mechanisms[name]
        assert isinstance(mechanism, Discrete)
        gain = torch.zeros(2, classes, 1 + sampler.draws, dtype=torch.float64, device=changed.device)
        if not changed.any():
            return gain, True
        points = _grouped([torch.cat([facts[key], do.get(key, facts[key])]) for key in parents])[0].view(2, -1)
        group, first, _ = _grouped(list(points))
        counts = torch.bincount(group * classes + facts[name], minlength=len(first) * classes).view(-1, classes)
        mixed = ((counts > 0).sum(1) > 1).nonzero()[:, 0]
        for some in blocks(len(mixed), classes**2 * sampler.draws):
            known = {key: x[first[mixed[some]]] for key, x in facts.items()}
            values = [do.get(key, facts[key])[first[mixed[some]], None] for key in parents]
            x = Inputs(self.model, name, values, known).x
            laws = mechanism.law(mechanism.scores(x, sampler.random(name, x)[0]))
            p, q = torch.cat([laws.mean(-1, keepdim=True), laws], -1).clamp_min(ranges.TINY).unbind(1)
            gain += _joint_gain(p, q, counts[mixed[some]].T[..., None].double() / len(changed))
        return gain, _is_forest(points[:, first])


def _joint_gain(p: Tensor, q: Tensor, shares: Tensor) -> Tensor:
    """(2,C,S) joint less separate ends, summed over G groups with (C,G,S) laws and (C,G,1) shares of each level.

    A counterfactual level's chance is made up from the factual levels, each giving at most its own. The greatest
    share takes first from those that the rows over-represent most.
    """
    worth, none = (shares / p)[:, None], torch.zeros_like(p[:, None])
    joint = [sign * ranges.best_filling(sign * worth, none, p[:, None], q, 0) for sign in (-1, 1)]
    apart = [(worth * cell).sum(0, keepdim=True) for cell in ((p[:, None] + q - 1).clamp_min(0), q.minimum(p[:, None]))]
    return (torch.cat(joint) - torch.cat(apart)).sum(2)


def _grouped(columns: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """For rows that are equal in all (N,) columns: each row's group, and each group's first row and size."""
    table = np.stack([column.double().numpy(force=True) for column in columns], 1)
    found = np.unique(table, axis=0, return_index=True, return_inverse=True, return_counts=True)[1:]
    first, group, counts = (torch.as_tensor(x.ravel(), device=columns[0].device) for x in found)
    return group, first, counts


def _is_forest(edges: Tensor) -> bool:
    """Whether (2,E) pairs of inputs form no cycle, so that any couplings of the pairs fit into one joint law."""
    count = int(edges.max()) + 1
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges.numpy(force=True))), shape=(count, count))
    return bool(edges.shape[1] == count - connected_components(graph, directed=False)[0])
