"""The Laplace approximation for f = wΦ with w ~ N(0, I): its mode, its evidence, and that evidence's gradient.

Each costs O(n m²) time and O(n m) memory. With A = I + Φ W Φᵀ and r the variance that Φ leaves out,

    evidence = log p(y | f̂) − ½ |ŵ|² − ½ log det A − ½ Σᵢ rᵢ tr Wᵢ.

The last term, as in Titsias's bound for regression, is the first-order effect of r on the determinant.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.scm.gp.factor import Factor, blocks
from cwtorch.scm.gp.kernels import Kernel, covariance, variance
from cwtorch.scm.gp.likelihoods import Likelihood, Terms

_MOST_STEPS = 200


class Hint(NamedTuple):
    """What a fit passes on to one for a similar kernel: its pivots, and its latent values with their terms."""

    pivots: Tensor
    f: Tensor
    terms: Terms


@dataclass(frozen=True)
class Laplace:
    """The (L,m) mode, the (L,n) latent values there, A as (Lm,Lm), and its Cholesky factor."""

    factor: Factor
    likelihood: Likelihood
    y: Tensor
    parameters: Tensor
    weights: Tensor
    f: Tensor
    terms: Terms
    precision: Tensor
    root: Tensor

    @property
    def evidence(self) -> float:
        left_out = self.terms.curvature.diagonal().sum(-1) @ self.factor.left_out
        fit = self.terms.value.sum() - self.weights.square().sum() / 2
        return float(fit - self.root.diagonal().log().sum() - left_out / 2)

    @property
    def hint(self) -> Hint:
        return Hint(self.factor.pivots, self.f, self.terms)

    @cached_property
    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.root).contiguous()

    @cached_property
    def spread(self) -> Tensor:
        """(L,L,n) the posterior covariance of each row's latent values."""
        phi, (latents, rank) = self.factor.features, self.weights.shape
        spread = torch.diag_embed(self.factor.left_out.expand(latents, -1).T, dim1=0, dim2=1)
        for rows in blocks(len(self.y), latents**2 * rank):
            turned = (self.inverse.view(-1, rank) @ phi[:, rows]).view(latents, rank, latents, -1)
            spread[..., rows] += turned.mul_(phi[:, None, rows]).sum(1)
        return spread

    def backward(self, kernel: Kernel | None, x: Tensor) -> Tensor:
        """Add the evidence's gradient to the parameters of any kernel, and return it for the likelihood's."""
        phi, (latents, rank) = self.factor.features, self.weights.shape
        _, slope, curvature = self.terms

        # The mode moves with the hyperparameters, and the determinant with the mode: `pull` is that effect.
        f, parameters = self.f.clone().requires_grad_(), self.parameters.clone().requires_grad_()
        live = self.likelihood.terms(f, self.y, parameters)
        determinant = -(self.spread * live.curvature).sum() / 2
        (skew,) = torch.autograd.grad(determinant, f, retain_graph=True, materialize_grads=True)
        pull = _solve(self.root, skew @ phi.T)
        shift = pull @ phi
        own = self.parameters
        if len(parameters):
            (own,) = torch.autograd.grad(live.value.sum() + determinant + (shift * live.slope).sum(), parameters)
        if kernel is None or not (free := [parameter for parameter in kernel.parameters() if parameter.requires_grad]):
            return own

        # The gradient in Φ is leftᵀ right + (I − A⁻¹) W Φ. Then Φ = root⁻¹ K(pivots, x) leads to the kernel.
        left = torch.cat([self.weights, pull])
        right = torch.cat([slope + skew - (curvature * shift).sum(1), slope])
        eye = torch.eye(latents * rank, dtype=phi.dtype, device=phi.device)
        shrink = eye - self.inverse
        twice = (self.precision - eye - shrink).view(latents, rank, latents, rank)  # (I − A⁻¹)(A − I)
        inner = left.T @ (right @ phi.T) + twice.diagonal(0, 0, 2).sum(-1)
        shrink = shrink.view(latents, rank, latents, rank).transpose(0, 1).reshape(rank, -1)
        stacked = torch.cat([inner, left.T, shrink], 1)
        upper = self.factor.root.T
        inner, left, shrink = torch.linalg.solve_triangular(upper, stacked, upper=True).tensor_split(
            [rank, rank + 2 * latents], 1
        )
        among = torch.linalg.solve_triangular(upper, inner.T, upper=True) / -2
        pivots = x[self.factor.pivots]
        total = (among * covariance(kernel, pivots, pivots)).sum()
        total = total - curvature.diagonal().sum(-1) @ variance(kernel, x) / 2
        for rows in blocks(len(x), latents**2 * rank):
            weighted = (curvature[:, :, None, rows] * phi[:, rows]).flatten(0, 2)
            cross = torch.addmm(left @ right[:, rows], shrink, weighted)
            (total + (cross * covariance(kernel, pivots, x[rows])).sum()).backward(inputs=free)
            total = phi.new_zeros(())
        return own

    def parameter_posterior(self, prior: Tensor) -> tuple[Tensor, Tensor]:
        """A (P,P) root of the parameters' posterior covariance, and (P,Lm) how the mode moves with them.

        This is Laplace's method on weights and parameters together: the weights drop out by Schur's complement.
        """
        mixed, own = self.f.new_zeros(len(prior), len(self.root)), self.f.new_zeros(len(prior), len(prior))
        for rows in blocks(len(self.y), 256):
            f, parameters = self.f[:, rows].clone().requires_grad_(), self.parameters.clone().requires_grad_()
            value = self.likelihood.part(rows).terms(f, self.y[rows], parameters).value.sum()
            for k, slope in enumerate(torch.autograd.grad(value, parameters, create_graph=True)[0]):
                in_f, in_parameters = torch.autograd.grad(slope, (f, parameters), retain_graph=True)
                mixed[k] += (in_f @ self.factor.features[:, rows].T).flatten()
                own[k] -= in_parameters
        response = torch.cholesky_solve(mixed.T, self.root).T
        values, axes = torch.linalg.eigh(own - response @ mixed.T)
        precision = (axes * values.clamp_min(0)) @ axes.T + prior.diag()
        return torch.linalg.cholesky(precision.inverse()), response


@torch.no_grad()
def find_mode(factor: Factor, likelihood: Likelihood, y: Tensor, parameters: Tensor, near: Hint | None) -> Laplace:
    """Damped Newton steps on a strictly concave objective, starting from the latent values of `near`."""
    phi = factor.features

    def visit(weights: Tensor) -> tuple[float, Tensor, Tensor, Terms]:
        f = weights @ phi
        terms = likelihood.terms(f, y, parameters)
        return float(terms.value.sum() - weights.square().sum() / 2), weights, f, terms

    here = visit(phi.new_zeros(likelihood.latents, len(phi)))
    if near is not None:
        target = near.terms.slope + (near.terms.curvature * near.f).sum(1)
        warm = visit(_solve(_precision(phi, near.terms.curvature)[1], target @ phi.T))
        here = warm if warm[0] > here[0] else here
    for _ in range(_MOST_STEPS):
        value, weights, f, terms = here
        precision, root = _precision(phi, terms.curvature)
        gradient = terms.slope @ phi.T - weights
        step = _solve(root, gradient)
        if float((gradient * step).sum()) < 1e-10 * (1 + len(y) / 100):
            break
        trials = (visit(weights + step / 2**halvings) for halvings in range(30))
        if (better := next((trial for trial in trials if trial[0] > value), None)) is None:
            break  # the rest of the gain is below rounding
        here = better
    return Laplace(factor, likelihood, y, parameters, weights, f, terms, precision, root)


def _precision(phi: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    latents, rank = len(curvature), len(phi)
    precision = torch.eye(latents * rank, dtype=phi.dtype, device=phi.device)
    parts = precision.view(latents, rank, latents, rank)
    for a, b in combinations_with_replacement(range(latents), 2):
        for rows in blocks(phi.shape[1], rank):
            parts[b, :, a].addmm_(phi[:, rows] * curvature[a, b, rows], phi[:, rows].T)
        if a != b:
            parts[a, :, b] = parts[b, :, a]
    return precision, torch.linalg.cholesky(precision)


def _solve(root: Tensor, vector: Tensor) -> Tensor:
    return torch.cholesky_solve(vector.reshape(-1, 1), root).view(vector.shape)
