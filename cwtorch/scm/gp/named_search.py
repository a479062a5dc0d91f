"""The search for a named kernel: Newton steps on the average information, with derivatives in closed form.

The kernel's parameters are its log variance, and then the log length scale of each parent.
"""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from cwtorch.scm.gp.covariances import LowRank
from cwtorch.scm.gp.factor import factorise
from cwtorch.scm.gp.kernels import Derivatives, TrendKernel, covariance
from cwtorch.scm.gp.laplace import Laplace, find_mode
from cwtorch.scm.gp.likelihoods import Likelihood
from cwtorch.scm.gp.search import Hint, Search, Vector

# Normal priors, as mean and deviation. Without them the evidence often concludes that a parent acts alike on every
# row, and is too sure of each.
_LOG_VARIANCE, _LOG_LENGTH = (0.0, 1.5), (1.0, 0.75)

# The data fix the hyperparameters only to within about a nat, so their search need not be exact.
_ENOUGH_NATS = 0.1
"""It ends when a step promises less."""
_LEFT_OUT = 0.3
"""Its factors may leave out this much variance, over the noise's, in all rows together. The final one may not."""
_MODE_ACCURACY = 1e-4

_FEW_ROWS = 256
"""Up to here, a factor saves less than it costs to find."""
_WIGGLY_PARENTS, _WIGGLY_RANK = 3, 96
_MOST_STEPS, _LONGEST_STEP = 100, 1.5


class _Visit(NamedTuple):
    """The log posterior of the hyperparameters at a point, its gradient, and an estimate of its negative Hessian."""

    point: Vector
    value: float
    slope: Vector
    curvature: Vector
    hint: Hint


class NamedSearch(Search):
    """`groups` (D,) gives the parent of each column. A parent's columns share a length scale."""

    def __init__(
        self, kernel: TrendKernel, likelihood: Likelihood, tolerance: float, max_rank: int, groups: Tensor
    ) -> None:
        self.groups, self.parents = groups, int(groups.max()) + 1
        limits = [kernel.raw_outputscale_constraint, *[kernel.base_kernel.raw_lengthscale_constraint] * self.parents]
        bounds = [(math.log(each.lower_bound) + 1e-6, math.log(each.upper_bound) - 1e-6) for each in limits]
        super().__init__(kernel, bounds, likelihood, tolerance, max_rank)
        self.tied = one_hot(pad(groups + 1, (1, 0))).double()

    def _assign(self, point: Tensor) -> Tensor:
        values = point.exp()
        self.kernel.raw_outputscale.copy_(values[0])
        self.kernel.base_kernel.raw_lengthscale.copy_(values[1:][self.groups])
        return point[len(self.bounds) :]

    def _start(self, x: Tensor, y: Tensor, parameters: Tensor) -> Vector:
        """A function that is smooth but for each parent's own waves, unless one that is wiggly in all fits better."""

        def point(lengths: Tensor) -> Vector:
            guess = torch.cat([x.new_zeros(1), lengths.log(), parameters]).cpu().numpy()
            return guess.clip(*self._limits(len(guess)))

        smooth = x.new_full((self.parents,), math.exp(_LOG_LENGTH[0]))
        first = point(smooth.scatter_reduce(0, self.groups, _wave_lengths(x, y.double()), "amin"))
        if self.parents > _WIGGLY_PARENTS:
            return first
        wiggly, rank = point(torch.full_like(smooth, self.parents**0.5 / 4)), min(self.max_rank, _WIGGLY_RANK)
        return max(first, wiggly, key=lambda each: self._fit(each, x, y, Hint(), rank).evidence)

    def _fit(self, point: Vector, x: Tensor, y: Tensor, near: Hint, max_rank: int) -> Laplace:
        parameters, rows = self._assign(x.new_tensor(point)), len(x)
        may_be_dense = self.likelihood.latents == 1 and rows < 3 * max_rank
        is_dense = may_be_dense and (rows <= _FEW_ROWS or (near.f is not None and near.pivots is None))
        if not is_dense:
            tolerance = max(self.tolerance, _LEFT_OUT / rows) * self.likelihood.noise(parameters)
            factor = factorise(self.kernel, x, tolerance, rows // 3 if may_be_dense else max_rank, near.pivots)
            is_dense = may_be_dense and len(factor.pivots) == rows // 3
        prior = covariance(self.kernel, x, x) if is_dense else factor
        return find_mode(prior, self.likelihood, y, parameters, near.f, _MODE_ACCURACY)

    def _slopes(self, fit: Laplace, x: Tensor) -> tuple[Vector, Vector]:
        """The evidence's gradient, and an estimate of its negative Hessian. The kernel must be that of `fit`."""
        derivatives = lru_cache(1)(partial(Derivatives, self.kernel))
        own, sensitivities = fit.gradient(x)
        slope = x.new_zeros(len(self.tied))
        for first, second, gradient in sensitivities:
            if second is None:
                slope[0] += self.kernel.outputscale * gradient.sum()
            else:
                slope += derivatives(first, second).dot(gradient)
        slope = slope @ self.tied
        information = self._information(fit, fit.covariance.moves(derivatives, x, fit.weights, fit.terms.slope))
        # The information leaves out K's own curvature. For a long length l, K is linear in l⁻², which gives this.
        information.diagonal()[1 : len(slope)] += 2 * slope[1:].clamp_min(0)
        return torch.cat([slope, own]).cpu().numpy(), information.cpu().numpy()

    def _information(self, fit: Laplace, moves: Tensor) -> Tensor:
        """The average information ½ Vᵀ (K + W⁻¹)⁻¹ V, where V holds the derivatives of K + W⁻¹ times the slope.

        It is the mean of the observed and expected information, less their costly traces (Gilmour et al. 1995).
        """
        posterior, (_, slope, curvature) = fit.covariance, fit.terms
        moves = torch.tensordot(self.tied.T, moves, 1)
        if self.likelihood.is_quadratic:  # its parameter is the log of W⁻¹
            moves = torch.cat([moves, slope / curvature])
        weighted = (curvature * moves[:, None]).sum(2)
        information = weighted.flatten(1) @ (moves - posterior.latents(posterior.solve(weighted))).flatten(1).T / 2
        if self.likelihood.is_quadratic:
            return information
        own = self.likelihood.rough_information(fit.y) if self.held is None else torch.ones_like(self.held)
        return pad(information, (0, len(own), 0, len(own))) + pad(own, (len(information), 0)).diag()

    def _climb(self, start: Vector, x: Tensor, y: Tensor) -> tuple[Vector, Hint]:
        (low, high), (mean, precision) = self._limits(len(start)), self._prior(x.new_tensor(start[len(self.bounds) :]))

        def visit(point: Vector, near: Hint, to_beat: float) -> _Visit | None:
            fit = self._fit(point, x, y, near, self.max_rank)
            if (value := fit.evidence - float(precision @ (point - mean) ** 2) / 2) <= to_beat:
                return None
            slope, curvature = self._slopes(fit, x)
            hint = Hint(fit.covariance.factor.pivots if isinstance(fit.covariance, LowRank) else None, fit.f)
            return _Visit(point, value, slope - precision * (point - mean), curvature + np.diag(precision + 1e-6), hint)

        here = visit(start, Hint(), -math.inf)
        assert here is not None
        for _ in range(_MOST_STEPS):
            free, step = np.where(here.slope > 0, here.point < high, here.point > low), np.zeros(len(start))
            step[free] = np.linalg.solve(here.curvature[free][:, free], here.slope[free])
            if step @ here.slope / 2 < _ENOUGH_NATS:
                break
            step /= max(1, np.abs(step).max() / _LONGEST_STEP)
            trials = (visit((here.point + step / 3**k).clip(low, high), here.hint, here.value) for k in range(4))
            if (better := next(filter(None, trials), None)) is None:
                break
            curvature = _corrected(better.curvature, better.point - here.point, here.slope - better.slope)
            here = better._replace(curvature=curvature)
        return here.point, here.hint

    def _prior(self, parameters: Tensor) -> tuple[Vector, Vector]:
        """The mean and precision of a point."""
        mean, deviation = np.transpose([_LOG_VARIANCE, *[_LOG_LENGTH] * self.parents])
        given, zeros = self.likelihood.precision(parameters), np.zeros(len(parameters))
        return np.append(mean, zeros), np.append(deviation**-2, zeros if given is None else given.tolist())


def _corrected(curvature: Vector, step: Vector, fall: Vector) -> Vector:
    """The BFGS update for the slope's `fall` along `step`, with Powell's damping to keep it positive definite."""
    expected = curvature @ step
    if step @ fall < 0.2 * (along := step @ expected):
        fall = expected + (fall - expected) * 0.8 * along / (along - step @ fall)
    corrected: Vector = curvature - np.outer(expected, expected) / along + np.outer(fall, fall) / (step @ fall)
    return corrected


def _wave_lengths(x: Tensor, y: Tensor) -> Tensor:
    """(D,) for each column, the length scale of a clear wave in what a linear fit leaves of `y`, or else infinity.

    From a long length scale the evidence has no slope towards a short wave, so among many parents it would be missed.
    """
    linear, frequencies = pad(x.clamp(-10, 10), (0, 1), value=1.0), torch.arange(1, 9).to(x)
    phases = (x[:, :, None] * frequencies).flatten(1)
    columns = torch.cat([y[:, None], phases.cos(), phases.sin()], 1)
    ridge = 1e-3 * torch.eye(linear.shape[1]).to(x)
    columns -= linear @ torch.linalg.solve(linear.T @ linear + ridge, linear.T @ columns)
    residual, waves = columns[:, 0], columns[:, 1:]
    # Each sine's and cosine's gain in log likelihood. A short wave must gain more, since a wrong one costs more steps.
    gains = (residual @ waves).square() / (waves.square().sum(0) + 1) / (2 * residual.square().mean() + 1e-12)
    margin, best = (gains.view(2, x.shape[1], -1).sum(0) - 3 - 3 * frequencies.log()).max(1)
    return torch.where(margin > 0, 3 / (1 + frequencies[best]), torch.inf)
