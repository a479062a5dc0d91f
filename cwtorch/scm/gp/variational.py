"""The remedy for classes that barely overlap, or have no rows.

There the posterior is skewed, so Laplace's Gaussian fits it poorly. Its draws misclassify the very rows that it
was fitted to: deep inside a separable class it predicts 0.6.
The Gaussian that is closest in Kullback–Leibler divergence (Opper and Archambeau 2009) does not. Its mean is the
mode, and its precision the curvature, of the likelihood averaged over each row's own posterior.
"""

import torch
from torch import Tensor

from cwtorch.scm.gp.factor import blocks, power
from cwtorch.scm.gp.laplace import Laplace, find_mode
from cwtorch.scm.gp.likelihoods import Likelihood, Terms

_SHORTFALL = 0.25
"""Nats by which the expected log likelihood may fall short of what Laplace's quadratic says it is."""

_MOST_ROUNDS = 30


class _Averaged(Likelihood):
    """`base` averaged over normal offsets to each row's latents, with the (L,L,n) root of their covariance."""

    def __init__(self, base: Likelihood, roots: Tensor, nodes: Tensor, weights: Tensor) -> None:
        self.base, self.roots, self.nodes, self.weights, self.latents = base, roots, nodes, weights, base.latents

    def part(self, rows: slice) -> Likelihood:
        return _Averaged(self.base, self.roots[..., rows], self.nodes, self.weights)

    def terms(self, f: Tensor, y: Tensor, parameters: Tensor) -> Terms:
        parts, count = [], len(self.weights)
        for rows in blocks(len(y), 4 * count * self.latents**2):
            moved = f[:, rows, None] + self.roots[..., rows].mT @ self.nodes
            terms = self.base.terms(moved.flatten(1), y[rows].repeat_interleave(count, 0), parameters)
            parts.append([term.unflatten(-1, (-1, count)) @ self.weights for term in terms])
        return Terms(*(torch.cat(part, -1) for part in zip(*parts, strict=True)))


@torch.no_grad()
def refined(fit: Laplace) -> Laplace:
    """`fit` itself where its quadratic holds, and otherwise the variational Gaussian for the same kernel."""
    if fit.likelihood.is_quadratic:
        return fit
    base, rule = fit.likelihood, _rule(fit.likelihood.latents, fit.f.device)
    roots = _roots(fit.covariance.spread)
    promised = fit.terms.value.sum() - (fit.covariance.spread * fit.terms.curvature).sum() / 2
    if promised - _Averaged(base, roots, *rule).terms(fit.f, fit.y, fit.parameters).value.sum() < _SHORTFALL:
        return fit
    step, last = 0.5, torch.zeros_like(roots)
    for _ in range(_MOST_ROUNDS):
        fit = find_mode(fit.low_rank.factor, _Averaged(base, roots, *rule), fit.y, fit.parameters, fit.f)
        change = _roots(fit.covariance.spread) - roots
        if change.norm() < 0.02 * roots.norm():
            break
        # Undamped, the variances swing to and fro.
        step = step / 2 if (change * last).sum() < 0 else min(0.5, 1.3 * step)
        roots, last = roots + step * change, change
    return fit


def _roots(spread: Tensor) -> Tensor:
    return power(spread.movedim(-1, 0), 0.5, 0.0).movedim(0, -1)


def _rule(latents: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(L,Q) nodes and (Q,) weights for a standard normal, exact for quadratics, that reach into its tails."""
    count, widen = 32 if latents == 1 else 128, 1 + 1 / latents
    points = torch.quasirandom.SobolEngine(latents).draw(count, dtype=torch.float64) + 0.5 / count
    half = torch.special.ndtri(points.T if latents > 1 else (1 + points.T) / 2) * widen
    nodes = torch.cat([half, -half], 1)
    weights = (nodes.square().sum(0) * (widen**-2 - 1) / 2).softmax(0)
    root = torch.linalg.cholesky((nodes * weights) @ nodes.T)
    return torch.linalg.solve_triangular(root, nodes, upper=False).to(device), weights.to(device)
