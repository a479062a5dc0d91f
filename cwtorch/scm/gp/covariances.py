"""The posterior covariance Σ = (K⁻¹ + W)⁻¹ of the training rows' latent values, for a curvature W of the likelihood.

It comes in two forms, which hold all the linear algebra of Laplace's method. Each writes the latent values as a
linear map of its own weights.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.scm.gp.factor import Factor, blocks
from cwtorch.scm.gp.kernels import Derivatives

Differentiate = Callable[[Tensor, Tensor], Derivatives]


class Sensitivity(NamedTuple):
    """The evidence's gradient in the covariances of `first` with `second`, or else in the variances of `first`."""

    first: Tensor
    second: Tensor | None
    gradient: Tensor


class LowRank:
    """f = wΦ with w ~ N(0, I), in O(n m²) time and O(n m) memory. The weights' precision is A = I + Φ W Φᵀ."""

    def __init__(self, factor: Factor, curvature: Tensor) -> None:
        self.factor, self.phi, self.curvature = factor, factor.features, curvature
        latents, rank = self.shape = len(curvature), len(self.phi)
        self.precision = torch.eye(latents * rank, dtype=curvature.dtype, device=curvature.device)
        parts = self.precision.view(latents, rank, latents, rank)
        for a, b in combinations_with_replacement(range(latents), 2):
            for rows in blocks(self.phi.shape[1], rank):
                parts[b, :, a].addmm_(self.phi[:, rows] * curvature[a, b, rows], self.phi[:, rows].T)
            if a != b:
                parts[a, :, b] = parts[b, :, a]
        self.root = torch.linalg.cholesky(self.precision)

    def latents(self, weights: Tensor) -> Tensor:
        return weights @ self.phi

    def penalty(self, weights: Tensor, f: Tensor) -> Tensor:
        """fᵀ K⁻¹ f."""
        return weights.square().sum()

    def solve(self, vectors: Tensor) -> Tensor:
        """The (...,L,m) weights of Σ times (...,L,n) vectors."""
        return _solve(self.root, vectors @ self.phi.T)

    def project(self, vectors: Tensor, rows: slice) -> Tensor:
        """What `among` needs of the part of (P,n) vectors that lies in these rows. Parts add up."""
        return vectors @ self.phi[:, rows].T

    def among(self, projected: Tensor) -> Tensor:
        """(P,P) V Σ Vᵀ, for one latent function, from the projection of V."""
        return projected @ _solve(self.root, projected).T

    def log_determinant(self) -> Tensor:
        """Of I + K W. As in Titsias's bound for regression, the variance that Φ leaves out enters to first order."""
        determinant: Tensor = 2 * self.root.diagonal().log().sum()
        return determinant + self.curvature.diagonal().sum(-1) @ self.factor.left_out

    @cached_property
    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.root).mT

    @cached_property
    def spread(self) -> Tensor:
        """(L,L,n) the posterior covariance of each row's latent values."""
        phi, (latents, rank) = self.phi, self.shape
        spread = torch.diag_embed(self.factor.left_out.expand(latents, -1).T, dim1=0, dim2=1)
        for rows in blocks(phi.shape[1], latents**2 * rank):
            turned = (self.inverse.reshape(-1, rank) @ phi[:, rows]).view(latents, rank, latents, -1)
            spread[..., rows] += turned.mul_(phi[:, None, rows]).sum(1)
        return spread

    def sensitivities(self, x: Tensor, left: Tensor, right: Tensor) -> Iterator[Sensitivity]:
        """Of Σ ½ leftᵀ K right − ½ log det(I + K W), for (R,m) weights of K times the left, and (R,n) right."""
        # The gradient in Φ is leftᵀ right + (I − A⁻¹) W Φ. Then Φ = root⁻¹ K(pivots, x) leads to the kernel.
        phi, (latents, rank), upper = self.phi, self.shape, self.factor.root.T
        eye = torch.eye(latents * rank, dtype=phi.dtype, device=phi.device)
        shrink = eye - self.inverse
        twice = (self.precision - eye - shrink).view(latents, rank, latents, rank)  # (I − A⁻¹)(A − I)
        inner = left.T @ (right @ phi.T) + twice.diagonal(0, 0, 2).sum(-1)
        shrink = shrink.view(latents, rank, latents, rank).transpose(0, 1).reshape(rank, -1)
        solved = torch.linalg.solve_triangular(upper, torch.cat([inner, left.T, shrink], 1), upper=True)
        inner, left, shrink = solved.tensor_split([rank, rank + len(left)], 1)
        pivots = x[self.factor.pivots]
        yield Sensitivity(pivots, pivots, torch.linalg.solve_triangular(upper, inner.T, upper=True) / -2)
        yield Sensitivity(x, None, self.curvature.diagonal().sum(-1) / -2)
        for rows in blocks(len(x), latents**2 * rank):
            weighted = (self.curvature[:, :, None, rows] * phi[:, rows]).flatten(0, 2)
            yield Sensitivity(pivots, x[rows], (left @ right[:, rows]).addmm_(shrink, weighted))

    def moves(self, derivatives: Differentiate, x: Tensor, weights: Tensor, slope: Tensor) -> Tensor:
        """(H,L,n) the derivatives of K times the (L,n) slope at the mode, with K = ΦᵀΦ."""
        root, pivots, parts = self.factor.root, x[self.factor.pivots], blocks(len(x), weights.numel())
        on_pivots = torch.linalg.solve_triangular(root, weights, upper=False, left=False)
        inward = -derivatives(pivots, pivots).times(on_pivots)
        for rows in parts:
            inward += derivatives(pivots, x[rows]).times(slope[:, rows])
        outward = torch.cat([derivatives(x[rows], pivots).times(on_pivots) for rows in parts], 1)
        outward += self.phi.T @ torch.linalg.solve_triangular(root, inward, upper=False)
        return outward.permute(2, 0, 1)


class Dense:
    """f = wK for one latent function, in O(n³) time. It is the faster once a factor's rank would pass n / 3."""

    def __init__(self, matrix: Tensor, curvature: Tensor) -> None:
        self.matrix, self.curvature = matrix, curvature
        self.noise = 1 / curvature[0, 0].clamp_min(1e-8)
        self.root = matrix.clone().mT  # in LAPACK's order, so that it is factored in place
        self.root.diagonal().add_(self.noise)
        torch.linalg.cholesky(self.root, out=self.root)

    def latents(self, weights: Tensor) -> Tensor:
        return weights @ self.matrix

    def penalty(self, weights: Tensor, f: Tensor) -> Tensor:
        return (weights * f).sum()

    def solve(self, vectors: Tensor) -> Tensor:
        return _solve(self.root, vectors * self.noise)

    def project(self, vectors: Tensor, rows: slice) -> Tensor:
        whole = vectors.new_zeros(len(vectors), len(self.matrix))
        whole[:, rows] = vectors
        return whole

    def among(self, projected: Tensor) -> Tensor:
        return projected @ self.latents(self.solve(projected)).T

    def log_determinant(self) -> Tensor:
        determinant: Tensor = (self.root.diagonal().square() / self.noise).log().sum()
        return determinant

    @cached_property
    def inverse(self) -> Tensor:
        """Of K + W⁻¹."""
        return torch.cholesky_inverse(self.root).mT

    @cached_property
    def spread(self) -> Tensor:
        return (self.noise * (1 - self.noise * self.inverse.diagonal()))[None, None]

    def sensitivities(self, x: Tensor, left: Tensor, right: Tensor) -> Iterator[Sensitivity]:
        yield Sensitivity(x, x, torch.addmm(self.inverse, left.T, right, beta=-0.5, alpha=0.5))

    def moves(self, derivatives: Differentiate, x: Tensor, weights: Tensor, slope: Tensor) -> Tensor:
        return derivatives(x, x).times(weights).permute(2, 0, 1)


def _solve(root: Tensor, vectors: Tensor) -> Tensor:
    """As `torch.cholesky_solve`, which would spend most of its time on a copy of the root."""
    half = torch.linalg.solve_triangular(root, vectors.reshape(-1, len(root)).T, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(root.T, half, upper=True)
    return solved.T.reshape(vectors.shape)
