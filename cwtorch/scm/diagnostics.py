"""What a fit records of its training rows: where each parent's values occur, and observed against fitted shares."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from cwtorch.scm import draws
from cwtorch.scm.columns import MARGIN, Column, Levels
from cwtorch.scm.gp.factor import Factor, blocks
from cwtorch.scm.gp.laplace import find_mode
from cwtorch.scm.gp.likelihoods import Logistic
from cwtorch.scm.gp.products import column_pairs, products
from cwtorch.scm.mechanisms import Discrete

RARE = 0.05
"""A level lacks overlap where its chance, given the other parents, is below this part of its overall share."""

_MOST_ROWS = 2000
_REACH = 10.0
_PRIORS = ((0.1, 0.01), (3.0, 0.1), (3.0, 3.0))
"""Prior deviations of the weights on columns and on their products. The evidence chooses one pair."""


@dataclass(frozen=True)
class ParentOverlap:
    """Which values of one parent occur together with a node's other parents, by a quadratic regression on those.

    Attributes:
        pairs: (R,2) the features, as columns of the node's encoded parents.
        weights: (R,K) for the log odds of each level of a discrete parent, or (R,1) for a continuous one's mean.
        limits: (K,) the least log odds with overlap, or (2,) the least and greatest residual.
    """

    pairs: Tensor
    weights: Tensor
    limits: Tensor

    @classmethod
    def of(cls, x: Tensor, groups: Tensor, parent: int, column: Column, values: Tensor) -> "ParentOverlap":
        """For encoded rows `x` (n,D), whose columns belong to the parents `groups`, and that parent's values."""
        others = (groups != parent).nonzero()[:, 0]
        sample = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS].to(x.device)
        pairs = torch.cat([others.new_zeros(1), others + 1])[column_pairs(x[sample][:, others], groups[others])]
        features = products(x[sample], pairs, _REACH)
        if not isinstance(column, Levels):
            target, ridge = column.features(values), torch.eye(len(pairs)).to(x)
            weights = torch.linalg.solve(features.T @ features + ridge, features.T @ target[sample])
            fitted = torch.cat([products(x[rows], pairs, _REACH) @ weights for rows in blocks(len(x), len(pairs))])
            low, high = (target - fitted).aminmax()
            return cls(pairs, weights, torch.stack([low, high]) + MARGIN * (high - low) * x.new_tensor([-1, 1]))
        count = len(column.labels)
        odds = [_log_odds(features, pairs, values[sample] == level) for level in range(count == 2, count)]
        weights = torch.stack([-odds[0], odds[0]] if count == 2 else odds, 1)
        shares = x.new_tensor(column.counts) / len(x)
        return cls(pairs, weights, (RARE * shares).logit().where(shares > 0, torch.inf))

    def lacking(self, x: Tensor, column: Column, values: Tensor) -> Tensor:
        """(...,N) whether the parent's (N,) values are all but absent at the (...,N,D) encoded parents."""
        features = products(x, self.pairs, _REACH)
        if isinstance(column, Levels):
            return (features * self.weights.T[values]).sum(-1) < self.limits[values]
        residual = (column.features(values) - features @ self.weights)[..., 0]
        return (residual < self.limits[0]) | (residual > self.limits[1])


def _log_odds(features: Tensor, pairs: Tensor, present: Tensor) -> Tensor:
    """(R,) the weights of a logistic regression."""
    fits, none = [], features.new_zeros(0)
    for linear, quadratic in _PRIORS:
        scales = features.new_tensor([5.0, linear, quadratic])[(pairs > 0).sum(1)]
        factor = Factor(none, none, (features * scales).T, features.new_zeros(len(features)))
        fit = find_mode(factor, Logistic(), present.long(), none)
        fits.append((fit.evidence, fit.weights[0] * scales))
    return max(fits, key=lambda fit: fit[0])[1]


@dataclass(frozen=True)
class Shares:
    """A discrete node's training rows in G groups: by a parent's level, or by the quarter of its values.

    Attributes:
        edges: (G−1,) the greatest value of each group but the last; empty for a discrete parent.
        observed, fitted: (G,C) the counts of the node's levels, and those that the fit expects.
    """

    edges: Tensor
    observed: Tensor
    fitted: Tensor

    @classmethod
    def of(cls, column: Column, values: Tensor, outcomes: Tensor, laws: Tensor) -> "Shares":
        """For a parent's (n,) values, and the node's (n,) outcomes and (n,C) fitted laws."""
        if isinstance(column, Levels):
            edges, group, count = laws.new_zeros(0), values, len(column.labels)
        else:
            edges = values.sort().values[[len(values) * k // 4 for k in (1, 2, 3)]].unique()
            group, count = torch.bucketize(values, edges), len(edges) + 1
        seen = torch.nn.functional.one_hot(outcomes, laws.shape[1]).to(laws)
        return cls(edges, *(laws.new_zeros(count, laws.shape[1]).index_add_(0, group, each) for each in (seen, laws)))

    def holds_whole_groups(self, values: Tensor, outcomes: Tensor) -> bool:
        """Whether rows with these (N,) values of the parent and the node have each group's counts, or none of it."""
        group = torch.bucketize(values, self.edges) if len(self.edges) else values
        counts = torch.bincount(group * self.observed.shape[1] + outcomes, minlength=self.observed.numel())
        counts = counts.view_as(self.observed)
        return bool(((counts == self.observed).all(1) | (counts == 0).all(1)).all())

    def groups(self, column: Column) -> list[str]:
        """How each group's values of the parent read."""
        if isinstance(column, Levels):
            return [str(label) for label in column.labels]
        edges = [f"{edge:.4g}" for edge in self.edges.tolist()]
        between = [f"{low} to {high}" for low, high in pairwise(edges)]
        return [f"up to {edges[0]}", *between, f"above {edges[-1]}"]


@torch.no_grad()
def fitted_laws(mechanism: Discrete, x: Tensor, column: Column) -> Tensor:
    """(n,C) the posterior mean law at each of the encoded rows (n,D)."""
    assert isinstance(column, Levels)
    normals = draws.mirrored(sum(mechanism.normals(1)), 32, draws.stream(0, 0)).to(x.device)
    scores = (mechanism.scores(x[rows, None, None], normals) for rows in blocks(len(x), 32 * len(column.labels)))
    return torch.cat([mechanism.law(each)[:, 0].mean(-1).T for each in scores])
