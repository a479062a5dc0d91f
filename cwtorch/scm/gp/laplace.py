"""The Laplace approximation: its mode f̂, its evidence, and that evidence's gradient.

evidence = log p(y | f̂) − ½ f̂ᵀ K⁻¹ f̂ − ½ log det(I + K W)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.scm.gp.covariances import Dense, LowRank, Sensitivity
from cwtorch.scm.gp.factor import Factor, blocks
from cwtorch.scm.gp.likelihoods import Likelihood, Terms

_MOST_STEPS = 200


@dataclass(frozen=True)
class Laplace:
    """The mode, as the weights of `covariance` and as (L,n) latent values, and the log posterior density there."""

    covariance: LowRank | Dense
    likelihood: Likelihood
    y: Tensor
    parameters: Tensor
    weights: Tensor
    f: Tensor
    terms: Terms
    density: float

    @property
    def low_rank(self) -> LowRank:
        """A search ends in this form, and all that follows it relies on that."""
        assert isinstance(self.covariance, LowRank)
        return self.covariance

    @cached_property
    def evidence(self) -> float:
        return self.density - float(self.covariance.log_determinant()) / 2

    def gradient(self, x: Tensor) -> tuple[Tensor, Iterator[Sensitivity]]:
        """The evidence's gradient in the likelihood's parameters, and in the kernel's values among the rows `x`."""
        (_, slope, curvature), covariance = self.terms, self.covariance
        if self.likelihood.is_quadratic:  # the parameter is the log of W⁻¹, and W does not depend on the mode
            own = (slope.square() / curvature + covariance.spread * curvature - 1).sum()[None] / 2
            return own, covariance.sensitivities(x, self.weights, slope)
        # The mode moves with the hyperparameters, and the determinant with the mode: `pull` is that effect.
        f, parameters = self.f.clone().requires_grad_(), self.parameters.clone().requires_grad_()
        live = self.likelihood.terms(f, self.y, parameters)
        determinant = (covariance.spread * live.curvature).sum() / -2
        (skew,) = torch.autograd.grad(determinant, f, retain_graph=True, materialize_grads=True)
        pull = covariance.solve(skew)
        shift = covariance.latents(pull)
        own = self.parameters
        if len(parameters):
            (own,) = torch.autograd.grad(live.value.sum() + determinant + (shift * live.slope).sum(), parameters)
        right = torch.cat([slope + skew - (curvature * shift).sum(1), slope])
        return own, covariance.sensitivities(x, torch.cat([self.weights, pull]), right)

    def parameter_posterior(self, prior: Tensor) -> tuple[Tensor, Tensor]:
        """A (P,P) root of the parameters' posterior covariance, and (P,Lm) how the mode moves with them.

        This is Laplace's method on weights and parameters together: the weights drop out by Schur's complement.
        """
        mixed, own = self.f.new_zeros(len(prior), self.weights.numel()), self.f.new_zeros(len(prior), len(prior))
        for rows in blocks(len(self.y), 256):
            f, parameters = self.f[:, rows].clone().requires_grad_(), self.parameters.clone().requires_grad_()
            value = self.likelihood.part(rows).terms(f, self.y[rows], parameters).value.sum()
            for k, slope in enumerate(torch.autograd.grad(value, parameters, create_graph=True)[0]):
                in_f, in_parameters = torch.autograd.grad(slope, (f, parameters), retain_graph=True)
                mixed[k] += (in_f @ self.low_rank.phi[:, rows].T).flatten()
                own[k] -= in_parameters
        response = torch.cholesky_solve(mixed.T, self.low_rank.root).T
        values, axes = torch.linalg.eigh(own - response @ mixed.T)
        precision = (axes * values.clamp_min(0)) @ axes.T + prior.diag()
        return torch.linalg.cholesky(precision.inverse()), response


class _Point(NamedTuple):
    weights: Tensor
    f: Tensor
    terms: Terms
    density: float


@torch.no_grad()
def find_mode(
    prior: Factor | Tensor,
    likelihood: Likelihood,
    y: Tensor,
    parameters: Tensor,
    near: Tensor | None = None,
    accuracy: float = 1e-10,
) -> Laplace:
    """Damped Newton steps on a strictly concave objective.

    Args:
        prior: a factor of K, or K itself.
        near: (L,n) latent values to start from.
        accuracy: the search ends when a step would gain less, in nats per 100 rows.
    """
    covariance_for = partial(LowRank, prior) if isinstance(prior, Factor) else partial(Dense, prior)
    terms_at = likelihood.given(y, parameters)

    def visit(weights: Tensor) -> _Point:
        f = covariance.latents(weights)
        terms = terms_at(f)
        return _Point(weights, f, terms, float(terms.value.sum() - covariance.penalty(weights, f) / 2))

    def peak(f: Tensor, terms: Terms) -> Tensor:
        return covariance.solve(terms.slope + (terms.curvature * f).sum(1))

    near = parameters.new_zeros(likelihood.latents, len(y)) if near is None else near
    terms = terms_at(near)
    covariance: LowRank | Dense = covariance_for(terms.curvature)
    here = visit(peak(near, terms))
    for _ in range(0 if likelihood.is_quadratic else _MOST_STEPS):
        covariance = covariance_for(here.terms.curvature)
        step = peak(here.f, here.terms) - here.weights
        move = covariance.latents(step)
        gain = (covariance.penalty(step, move) + (move[:, None] * here.terms.curvature * move).sum()) / 2
        if float(gain) < accuracy * (1 + len(y) / 100):
            break
        trials = (visit(here.weights + step / 2**halvings) for halvings in range(30))
        if (better := next((trial for trial in trials if trial.density > here.density), None)) is None:
            break  # the rest of the gain is below rounding
        here = better
    return Laplace(covariance, likelihood, y, parameters, *here)
