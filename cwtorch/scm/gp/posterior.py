"""A fitted process, and draws of it that are joint across a factual input and its counterfactual ones."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.scm.gp.factor import blocks, whiten
from cwtorch.scm.gp.kernels import Kernel, covariance, variance
from cwtorch.scm.gp.laplace import Laplace

JOINT_POINTS = 8
"""Up to this many inputs are drawn with their exact joint law."""


class Belief(NamedTuple):
    """Latent values at J inputs for each of B rows: mean (B,J,L) + loadings (B,J,L,Z) · standard normals."""

    mean: Tensor
    loadings: Tensor


@dataclass(frozen=True)
class Posterior:
    """All that queries need; its size does not grow with the training rows.

    Attributes:
        pivots: (m,D) inputs, and `root` the Cholesky factor of their covariance.
        weights: (L,m) the mode, and `spread` (Lm,Lm) the inverse of the Cholesky factor of its precision.
        parameters: (P,) of the likelihood. If Q = P they are uncertain, and else Q = 0: Q standard normals
            move them through `parameter_loadings` (P,Q), and the mode through `weight_loadings` (Q,Lm).
        left_out: the most prior variance that the factor misses at a training row, over the noise variance.
    """

    kernel: Kernel
    pivots: Tensor
    root: Tensor
    weights: Tensor
    spread: Tensor
    parameters: Tensor
    parameter_loadings: Tensor
    weight_loadings: Tensor
    evidence: Tensor
    left_out: Tensor

    @classmethod
    def of(cls, fit: Laplace, kernel: Kernel, x: Tensor) -> "Posterior":
        loadings, response = x.new_zeros(len(fit.parameters), 0), x.new_zeros(len(fit.parameters), len(fit.root))
        if (prior := fit.likelihood.precision(fit.parameters)) is not None:
            loadings, response = fit.parameter_posterior(prior)
        return cls(
            kernel.eval(),
            x[fit.factor.pivots],
            fit.factor.root.contiguous(),
            fit.weights,
            whiten(fit.root, torch.eye(len(fit.root), dtype=x.dtype, device=x.device)).contiguous(),
            fit.parameters,
            loadings,
            loadings.T @ response,
            x.new_tensor(fit.evidence),
            fit.factor.left_out.max() / fit.likelihood.noise(fit.parameters),
        )

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def normals(self, points: int) -> int:
        """Z: how many standard normals make one draw at this many inputs. The last Q move the parameters."""
        return min(points, JOINT_POINTS) * len(self.weights) + len(self.weight_loadings)

    @torch.no_grad()
    def belief(self, x: Tensor) -> Belief:
        """The posterior at inputs (B,J,D), of which the first in each row is the factual one.

        Past `JOINT_POINTS` inputs, each still has its exact joint law with the first, so no estimate is
        biased. Only the little variance that the best-placed inputs fail to explain is shared by the rest.
        """
        width = x.shape[1] * self.weights.numel() * len(self.weights)
        parts = [self._belief(x[rows]) for rows in blocks(len(x), width)]
        return Belief(*(torch.cat(part) for part in zip(*parts, strict=True)))

    def _belief(self, x: Tensor) -> Belief:
        (batch, points, _), (latents, rank) = x.shape, self.weights.shape
        flat = x.flatten(0, 1)
        phi = whiten(self.root, covariance(self.kernel, self.pivots, flat)).T.contiguous()
        mean = (phi @ self.weights.T).view(batch, points, latents)
        moved = (phi @ self.weight_loadings.view(-1, rank).T).view(batch, points, -1, latents).mT
        lifted = phi @ self.spread.view(-1, latents, rank).permute(2, 1, 0).flatten(1)
        lifted = lifted.view(batch, points, latents, -1)
        eye = torch.eye(latents, dtype=x.dtype, device=x.device)
        prior = variance(self.kernel, flat).view(batch, points, 1, 1)
        phi = phi.view(batch, points, rank)
        rest = _products(lifted, lifted) + (prior - phi.square().sum(-1)[..., None, None]) * eye

        # A pivoted Cholesky factorisation for each row, a block of L columns at a time.
        loadings = x.new_zeros(batch, points, latents, 0)
        pivot = x.new_zeros(batch, dtype=torch.long)
        row = torch.arange(batch, device=x.device)
        for _ in range(min(points, JOINT_POINTS) - 1):
            at = row[:, None], pivot[:, None]
            left_out = covariance(self.kernel, x[at], x).mT - (phi * phi[at]).sum(-1, keepdim=True)
            cross = _products(lifted, lifted[at]) + left_out[..., None] * eye - _products(loadings, loadings[at])
            column = _products(cross, _power(rest[at], -0.5, 1e-12 * prior[at]))
            loadings = torch.cat([loadings, column], -1)
            rest = rest - _products(column, column)
            pivot = rest.diagonal(0, -2, -1).sum(-1).argmax(1)
        return Belief(mean, torch.cat([loadings, _power(rest, 0.5, 1e-12 * prior), moved], -1))


def _products(first: Tensor, second: Tensor) -> Tensor:
    """first @ second.mT. Batched products of single rows are faster written out."""
    return (first * second).sum(-1, keepdim=True) if first.shape[-2] == 1 else first @ second.mT


def _power(matrices: Tensor, exponent: float, floor: Tensor) -> Tensor:
    """A power of symmetric matrices, with eigenvalues up to `floor` taken for rounding and dropped."""
    if matrices.shape[-1] == 1:
        return torch.where(matrices > floor, matrices.pow(exponent), 0)
    values, axes = torch.linalg.eigh(matrices)
    result: Tensor = (axes * torch.where(values[..., None, :] > floor, values[..., None, :] ** exponent, 0)) @ axes.mT
    return result
