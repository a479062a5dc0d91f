"""A fitted process, and draws of it that are joint across a factual input and its counterfactual ones."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cwtorch.scm.gp.factor import blocks, pivoted_cholesky, power
from cwtorch.scm.gp.kernels import Kernel, covariance, variance
from cwtorch.scm.gp.laplace import Laplace
from cwtorch.scm.gp.variational import refined

JOINT_POINTS = 8
"""Up to this many inputs are drawn with their exact joint law."""


class Belief(NamedTuple):
    """Latent values at J inputs for each of B rows: mean (B,J,L) + loadings (B,J,L,Z) · standard normals."""

    mean: Tensor
    loadings: Tensor

    def draw(self, normals: Tensor, out: Tensor) -> Tensor:
        """Fill (L,J,N,S), where the B rows are N rows, or each draw of each row."""
        terms = torch.cat([self.mean[..., None], self.loadings], -1).transpose(0, 2)
        terms = terms.unflatten(2, (out.shape[2], -1))
        factors = torch.cat([torch.ones_like(normals[:1]), normals])
        if terms.shape[3] == 1:
            return torch.mm(terms.reshape(-1, len(factors)), factors, out=out.flatten(0, 2)).view_as(out)
        return torch.sum(terms * factors.T, -1, out=out)


@dataclass(frozen=True)
class Posterior:
    """All that queries need; its size does not grow with the training rows.

    With k(x) the covariances of x with the pivots, latent a has mean `weights`[a]·k(x), and its covariance with
    latent b at x′ is δ_ab k(x, x′) − (`projection`[a] k(x))·(`projection`[b] k(x′)).

    Attributes:
        pivots: (m,D) inputs.
        weights, projection: (L,m) and (L,R,m), with R ≤ Lm.
        parameters: (P,) of the likelihood. If they are uncertain Q = P, and else Q = 0: Q standard normals move
            them through `parameter_loadings` (P,Q), and the weights through `weight_loadings` (L,Q,m).
        evidence: the log marginal likelihood.
        left_out: the most prior variance that the factor misses at a training row, over the noise variance.
        refined: whether Laplace's Gaussian was a poor fit, and gave way to the variational one.
        gap_terms: (T,4) how an ordinal node's cutpoints depend on its parents; see `VaryingProbit`.
    """

    kernel: Kernel
    pivots: Tensor
    weights: Tensor
    projection: Tensor
    parameters: Tensor
    parameter_loadings: Tensor
    weight_loadings: Tensor
    evidence: Tensor
    left_out: Tensor
    refined: Tensor
    gap_terms: Tensor

    @classmethod
    def of(cls, laplace: Laplace, kernel: Kernel, x: Tensor, gap_terms: Tensor | None = None) -> "Posterior":
        fit, (latents, rank), count = refined(laplace), laplace.weights.shape, len(laplace.parameters)
        loadings, response = x.new_zeros(count, 0), x.new_zeros(count, latents * rank)
        if (prior := laplace.likelihood.precision(fit.parameters)) is not None:
            loadings, response = fit.parameter_posterior(prior)
        # A root of I − A⁻¹. The rounding in A⁻¹ grows with A.
        precision = fit.low_rank.precision
        shrink = torch.eye(len(precision)).to(x) - fit.low_rank.inverse
        columns, order = pivoted_cholesky(shrink, 1e-15 * float(precision.trace()))
        explained = columns[order.argsort()].T

        def on_pivots(on_features: Tensor) -> Tensor:
            parts = on_features.unflatten(1, (latents, rank)).transpose(0, 1)
            solved: Tensor = torch.linalg.solve_triangular(fit.low_rank.factor.root, parts, upper=False, left=False)
            return solved.contiguous()

        return cls(
            kernel.eval(),
            x[fit.low_rank.factor.pivots],
            on_pivots(fit.weights.view(1, -1))[:, 0],
            on_pivots(explained),
            fit.parameters,
            loadings,
            on_pivots(loadings.T @ response),
            x.new_tensor(laplace.evidence),
            fit.low_rank.factor.left_out.max() / laplace.likelihood.noise(fit.parameters),
            torch.tensor(fit is not laplace, device=x.device),
            x.new_zeros(0, 4) if gap_terms is None else gap_terms,
        )

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def normals(self, points: int) -> int:
        """Z: how many standard normals make one draw at this many inputs. The last Q move the parameters."""
        return min(points, JOINT_POINTS) * len(self.weights) + self.weight_loadings.shape[1]

    def draw(self, x: Tensor, normals: Tensor, out: Tensor) -> Tensor:
        """Fill (L,J,N,S) for inputs (N,S or 1,J,D) and normals (Z,S). Draws are joint within a row only."""
        return self.belief(x.flatten(0, 1)).draw(normals, out)

    @torch.no_grad()
    def belief(self, x: Tensor) -> Belief:
        """The posterior at inputs (B,J,D), of which the first in each row is the factual one.

        Past `JOINT_POINTS` inputs, each still has its exact joint law with the first, so no estimate is
        biased. Only the little variance that the best-placed inputs fail to explain is shared by the rest.
        """
        width = x.shape[1] * self.weights.numel() * len(self.weights)
        parts = [self._belief(x[rows]) for rows in blocks(len(x), width)]
        return Belief(*(torch.cat(part) for part in zip(*parts, strict=True)))

    def _project(self, x: Tensor) -> Tensor:
        """(B,J,L,1+Q+R) the mean, its loadings on the parameters' normals, and the projection."""
        flat = x.transpose(0, 1).flatten(0, 1)
        # A factual input repeats for each draw of a mediator, and a set value for each row.
        new = pad((flat[1:] != flat[:-1]).any(-1), (1, 0), value=True)
        maps = torch.cat([self.weights[:, None], self.weight_loadings, self.projection], 1)
        mapped = covariance(self.kernel, self.pivots, flat[new]).T @ maps.flatten(0, 1).T
        if len(mapped) < len(flat):
            mapped = mapped.index_select(0, new.cumsum(0) - 1)
        return mapped.view(x.shape[1], len(x), len(maps), -1).transpose(0, 1)

    def _belief(self, x: Tensor) -> Belief:
        (batch, points, _), latents = x.shape, len(self.weights)
        mean, moved, explained = self._project(x).tensor_split([1, 1 + self.weight_loadings.shape[1]], -1)
        eye = torch.eye(latents, dtype=x.dtype, device=x.device)
        prior = variance(self.kernel, x.flatten(0, 1)).reshape(batch, points, 1, 1)
        rest = prior * eye - _products(explained, explained)

        # A pivoted Cholesky factorisation for each row, a block of L columns at a time.
        loadings = x.new_zeros(batch, points, latents, 0)
        row = torch.arange(batch, device=x.device)[:, None]
        at: tuple[Tensor | slice, ...] = slice(None), slice(1)
        for _ in range(min(points, JOINT_POINTS) - 1):
            cross = covariance(self.kernel, x[at], x).mT[..., None] * eye
            cross = cross - _products(explained, explained[at]) - _products(loadings, loadings[at])
            column = _products(cross, power(rest[at], -0.5, 1e-12 * prior[at]))
            loadings = torch.cat([loadings, column], -1)
            rest = rest - _products(column, column)
            at = row, rest.diagonal(0, -2, -1).sum(-1).argmax(1, keepdim=True)
        return Belief(mean[..., 0].clone(), torch.cat([loadings, power(rest, 0.5, 1e-12 * prior), moved], -1))


def _products(first: Tensor, second: Tensor) -> Tensor:
    """first @ second.mT. Batched products of single rows are faster written out."""
    return (first * second).sum(-1, keepdim=True) if first.shape[-2] == 1 else first @ second.mT
