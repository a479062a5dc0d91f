"""The search for a named kernel: Newton steps on the average information, with derivatives in closed form.

The kernel's parameters are its log variance, and then the log length scale of each parent.
"""

import math
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from cwtorch.scm.gp.factor import factorise
from cwtorch.scm.gp.kernels import Derivatives, TrendKernel
from cwtorch.scm.gp.laplace import Laplace, find_mode
from cwtorch.scm.gp.likelihoods import Likelihood
from cwtorch.scm.gp.search import Hint, Search, Vector

# Normal priors, as mean and deviation. Without them the evidence often concludes that a parent acts alike on every
# row, and is too sure of each. A class says less about that than a number does, so it needs the firmer prior.
_LOG_VARIANCE, _LOG_LENGTH, _LOG_LENGTH_FOR_CLASSES = (0.0, 1.5), (1.0, 1.0), (1.0, 0.75)

# The data fix the hyperparameters only to within about a nat, so their search need not be exact.
_LEAST_NATS, _LAST_NATS = 0.1, 0.4
"""A step that promises less than the first is not taken, and one that promises less than the second is the last."""
_LEFT_OUT = 0.3
"""Its factors may leave out this much variance, over the noise's, in all rows together. The final one may not."""

_FEW_ROWS = 256
"""Up to here, a factor saves less than it costs to find."""
_WIGGLY_PARENTS, _WIGGLY_RANK = 3, 96
_MOST_STEPS, _LONGEST_STEP = 100, 1.5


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
        # A dense fit and its slopes need the same exponentials, and every dense fit the same trend.
        self.derivatives, self.linear = lru_cache(1)(partial(Derivatives, kernel)), lru_cache(1)(kernel.linear)

    def _assign(self, point: Tensor) -> Tensor:
        values = point.exp()
        self.derivatives.cache_clear()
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
        """A rough fit, which is dense if a factor would need a third of the rows as pivots."""
        parameters, rows = self._assign(x.new_tensor(point)), len(x)
        tolerance = max(self.tolerance, _LEFT_OUT / rows) * self.likelihood.noise(parameters)
        factor = partial(factorise, self.kernel, x, tolerance, hint=near.pivots)
        mode = partial(find_mode, likelihood=self.likelihood, y=y, parameters=parameters, near=near.f, accuracy=1e-4)
        if self.likelihood.latents == 1 and rows < 3 * max_rank:
            was_dense = near.f is not None and near.pivots is None
            if rows > _FEW_ROWS and not was_dense and len((small := factor(rows // 3)).pivots) < rows // 3:
                return mode(small)
            # Rounding in K can outweigh a tiny noise. A factor drops it.
            with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                return mode(self.derivatives(x, x).curve + self.linear(x))
        return mode(factor(max_rank))

    def _slopes(self, fit: Laplace, x: Tensor) -> tuple[Vector, Vector]:
        """The evidence's gradient, and an estimate of its negative Hessian. The kernel must be that of `fit`."""
        own, sensitivities = fit.gradient(x)
        slope = x.new_zeros(len(self.tied))
        for first, second, gradient in sensitivities:
            if second is None:
                slope[0] += self.kernel.outputscale * gradient.sum()
            else:
                slope += self.derivatives(first, second).dot(gradient)
        slope = slope @ self.tied
        information = self._information(fit, fit.covariance.moves(self.derivatives, x, fit.weights, fit.terms.slope))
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
        point, fit = start, self._fit(start, x, y, Hint(), self.max_rank)
        (low, high), (mean, precision) = self._limits(len(start)), self._prior(fit.parameters)
        last: tuple[Vector, Vector] | None = None

        def value(point: Vector, fit: Laplace) -> float:
            return fit.evidence - float(precision @ (point - mean) ** 2) / 2

        for _ in range(_MOST_STEPS):
            slope, curvature = self._slopes(fit, x)
            slope, curvature = slope - precision * (point - mean), curvature + np.diag(precision + 1e-6)
            if last is not None:
                curvature = _corrected(curvature, point - last[0], last[1] - slope)
            free, step = np.where(slope > 0, point < high, point > low), np.zeros(len(point))
            step[free] = np.linalg.solve(curvature[free][:, free], slope[free])
            if (promised := step @ slope / 2) < _LEAST_NATS:
                break
            step /= max(1, np.abs(step).max() / _LONGEST_STEP)
            last, to_beat, hint = (point, slope), value(point, fit), Hint.of(fit)
            for shortening in (1, 3, 9, 27):
                del fit  # or two factors would be held at once
                point = (last[0] + step / shortening).clip(low, high)
                fit = self._fit(point, x, y, hint, self.max_rank)
                if value(point, fit) > to_beat:
                    break
            else:
                return last[0], hint
            if promised < _LAST_NATS:
                break
        return point, Hint.of(fit)

    def _prior(self, parameters: Tensor) -> tuple[Vector, Vector]:
        """The mean and precision of a point."""
        length = _LOG_LENGTH if self.likelihood.is_quadratic else _LOG_LENGTH_FOR_CLASSES
        mean, deviation = np.transpose([_LOG_VARIANCE, *[length] * self.parents])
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
