"""Ordinal cutpoints whose gaps depend on the parents.

With shared cutpoints a parent can only shift an outcome. It cannot polarise it, moving units from the middle levels
to both ends. So the logarithm of each gap gets a few terms: a weight, times a feature of the parents, times a cosine
across the gaps. The first cosine is constant, and stretches all gaps alike.

Each column keeps that first term under a narrow prior, so that a spread which the data cannot settle stays in doubt.
The evidence widens that prior and admits other terms.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cwtorch.scm.gp.factor import blocks
from cwtorch.scm.gp.laplace import Laplace, find_mode
from cwtorch.scm.gp.likelihoods import LearnedProbit, normal_interval
from cwtorch.scm.gp.products import column_pairs, products
from cwtorch.scm.gp.search import Search

LEAST_SCALE = 0.1
"""The prior deviation of a term that the evidence did not ask for."""

_SCALES = (0.15, 0.3, 0.6)
_NATS_TO_WIDEN, _NATS_TO_ADMIT = 1.0, 3.0
_MOST_COSINES, _MOST_TERMS = 10, 400
_REACH = 2.5
_DENSE_SHARE = 0.7
"""Where the rank passes this share of the rows, Newton's steps are faster on the whole covariance."""


class VaryingProbit(LearnedProbit):
    """The parameters are those of `LearnedProbit`, and then a weight for each term.

    An outcome is a row of 1 + D numbers: the class, and the encoded parents.

    Args:
        gap_terms: (T,4) for each term its cosine, the two columns of its feature, and its prior deviation.
    """

    def __init__(self, classes: int, anchor: int, gap_terms: Tensor) -> None:
        super().__init__(classes, anchor)
        self.gap_terms = gap_terms
        self.pairs, self.feature = gap_terms[:, 1:3].long().unique(dim=0, return_inverse=True)
        places = (torch.arange(classes - 2).to(gap_terms) + 0.5) / (classes - 2)
        cosines = torch.cos(math.pi * places[:, None] * gap_terms[:, 0])
        self.shapes = torch.cat([cosines[:anchor], torch.zeros_like(cosines[:1]), cosines[anchor:]])

    def cutpoints(self, parameters: Tensor) -> Tensor:
        """Where every encoded parent is 0."""
        return super().cutpoints(parameters[: self.classes - 1])

    def cutpoints_at(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self.cutpoints(self._local(parameters, x))

    def _local(self, parameters: Tensor, x: Tensor) -> Tensor:
        """(C−1,J,N,S) each input's own parameters of a `LearnedProbit`."""
        shared, weights = parameters.tensor_split([self.classes - 1])
        summed = weights.new_zeros(len(shared), len(self.pairs), weights.shape[1])
        summed = summed.index_add(1, self.feature, self.shapes[:, :, None] * weights)
        local = shared[:, None, None] + torch.einsum("crs,nsjr->cjns", summed, products(x, self.pairs, _REACH))
        return local.clamp(*self.bounds)  # many terms can add up to a gap so wide that rounding swallows the others

    def around(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._around(y, self._local(parameters[:, None], y[:, None, None, 1:])[:, 0, :, 0])

    def _around(self, y: Tensor, local: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        classes, cuts = y[:, 0].long(), self.cutpoints(local)
        below, above = (cuts.gather(0, (classes[None] - k).clamp(0, len(cuts) - 1))[0] for k in (1, 0))
        return classes, below, above

    def precision(self, parameters: Tensor) -> Tensor:
        return torch.cat([super().precision(parameters[: self.classes - 1]), self.gap_terms[:, 3] ** -2])

    def information(self, fit: Laplace) -> Tensor:
        """(P,P) the Gauss–Newton curvature of the log likelihood in the parameters, with the function refitted."""
        count, posterior = len(fit.parameters), fit.covariance
        own, mixed = fit.f.new_zeros(count, count), fit.f.new_zeros(count, fit.weights.shape[1])
        for rows in blocks(len(fit.y), count):
            y = fit.y[rows]
            local = self._local(fit.parameters[:, None], y[:, None, None, 1:])[:, 0, :, 0].requires_grad_()
            classes, *cuts = self._around(y, local)
            features = products(y[:, 1:], self.pairs, _REACH).T[self.feature]
            slopes = [torch.autograd.grad(cut.sum(), local, retain_graph=True)[0] for cut in cuts]
            below, above = (torch.cat([slope, self.shapes.T @ slope * features]) for slope in slopes)
            ends = normal_interval(fit.f[0, rows], classes, cuts[0].detach(), cuts[1].detach(), self.classes)
            across = -ends.at_lower * ends.at_upper
            for_below = below * ends.at_lower * (ends.at_lower - ends.lower) + above * across
            for_above = above * ends.at_upper * (ends.at_upper + ends.upper) + below * across
            own += for_below @ below.T + for_above @ above.T
            mixed += posterior.project(for_below + for_above, rows)
        values, axes = torch.linalg.eigh(own - posterior.among(mixed))
        curvature: Tensor = (axes * values.clamp_min(0)) @ axes.T
        return curvature


def with_varying_gaps(fit: Laplace, search: Search, x: Tensor, groups: Tensor) -> tuple[Laplace, Tensor]:
    """Refit a `LearnedProbit` of three or more classes with the terms that its data ask for, and list those."""
    shared = fit.likelihood
    assert isinstance(shared, LearnedProbit)
    terms, sets = _candidates(x, groups, shared.classes - 2)
    every, own = VaryingProbit(shared.classes, shared.anchor, terms), shared.classes - 1
    parameters = torch.cat([fit.parameters, x.new_zeros(len(terms))])
    fit, scales = replace(fit, y=torch.cat([fit.y[:, None], x], 1)), x.new_zeros(len(terms))
    # The choice rests on a quadratic model of the evidence, so after a large move it is made again.
    for _ in range(3):
        before, scales = scales, _choose_scales(replace(fit, likelihood=every, parameters=parameters), every, sets)
        if torch.equal(before, scales):
            break
        chosen = torch.cat([terms[:, :3], scales[:, None]], 1)[scales > 0]
        used = torch.cat([scales.new_ones(own), scales]) > 0
        likelihood = VaryingProbit(shared.classes, shared.anchor, chosen)
        fit = _climb(fit, likelihood, parameters[used])
        if scales.max() <= LEAST_SCALE:
            break
        if ((scales > LEAST_SCALE) & (before <= LEAST_SCALE)).any():  # a new term can ask for another function
            fit = _climb(search.rerun(x, fit), likelihood, fit.parameters)
        parameters = torch.zeros_like(parameters).masked_scatter(used, fit.parameters)
    return fit, chosen


def _candidates(x: Tensor, groups: Tensor, gaps: int) -> tuple[Tensor, list[list[int]]]:
    """All terms with their least scales, and the sets of them that enter together."""
    pairs, parent = column_pairs(x, groups)[1:].tolist(), [-1, *groups.tolist()]
    cosines = range(max(1, min(gaps, _MOST_COSINES, _MOST_TERMS // len(pairs))))
    terms = [(k, a, b, LEAST_SCALE if k == a == 0 else 0.0) for k in cosines for a, b in pairs]
    sets: dict[tuple[bool, int, int], list[int]] = {}
    for place, (k, a, b, _) in enumerate(terms):
        sets.setdefault((k > 0, parent[a], parent[b]), []).append(place)
    return x.new_tensor(terms), list(sets.values())


def _choose_scales(fit: Laplace, every: VaryingProbit, sets: list[list[int]]) -> Tensor:
    """(T,) prior deviations, 0 for a term that stays out, by forward selection on the evidence."""
    own, scales = every.classes - 1, every.gap_terms[:, 3].clone()
    curvature = every.information(fit)
    slope = fit.gradient(fit.y)[0] + curvature @ fit.parameters  # at parameters of 0

    def integrate_out(places: list[int], precision: Tensor) -> None:
        nonlocal curvature, slope
        response = torch.linalg.solve(curvature[places][:, places] + precision.diag(), curvature[places]).T
        slope, curvature = slope - response @ slope[places], curvature - response @ curvature[places]

    def best_scale(members: list[int]) -> tuple[float, float]:
        """The nats that the set gains over its absence, beyond those required, and the scale that gains them."""
        places, always_there = [own + k for k in members], bool(scales[members[0]])
        values, axes = torch.linalg.eigh(curvature[places][:, places])
        variances = slope.new_tensor(_SCALES)[:, None] ** 2
        growth = 1 + variances * values.clamp_min(0)
        evidence = ((slope[places] @ axes) ** 2 * variances / growth - growth.log()).sum(1) / 2
        gain, best = evidence.max(0)
        required = _NATS_TO_WIDEN if always_there else _NATS_TO_ADMIT
        return float(gain) - required, _SCALES[int(best)]

    integrate_out(list(range(own)), every.precision(fit.parameters)[:own])
    waiting = list(sets)
    while waiting:
        (gain, scale), members = max((best_scale(members), members) for members in waiting)
        if gain < 0:
            break
        waiting.remove(members)
        scales[members] = scale
        integrate_out([own + k for k in members], scales[members] ** -2)
    return scales


def _climb(near: Laplace, likelihood: VaryingProbit, parameters: Tensor) -> Laplace:
    """Damped Newton steps in the parameters, on the evidence times their prior."""
    prior, factor = likelihood.precision(parameters), near.low_rank.factor
    is_dense = len(factor.pivots) > _DENSE_SHARE * len(near.y)
    covariance = factor.features.T @ factor.features if is_dense else factor

    def visit(parameters: Tensor, near: Laplace) -> tuple[float, Laplace]:
        fit = find_mode(covariance, likelihood, near.y, parameters, near.f, accuracy=1e-5)
        return fit.evidence - float(prior @ parameters.square()) / 2, fit

    value, fit = visit(parameters, near)
    for _ in range(30):
        slope = fit.gradient(fit.y)[0] - prior * fit.parameters
        step = torch.linalg.solve(likelihood.information(fit) + prior.diag(), slope)
        is_last = float(slope @ step) < 0.1
        step /= step.abs().max().clamp_min(1)
        trials = (visit(fit.parameters + step / 2**halvings, fit) for halvings in range(6))
        if (better := next((trial for trial in trials if trial[0] > value), None)) is None:
            break
        value, fit = better
        if is_last:
            break
    return find_mode(factor, likelihood, fit.y, fit.parameters, fit.f, accuracy=1e-5) if is_dense else fit
