"""The search for a kernel that the user gives: L-BFGS-B, with the gradient from autograd."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from cwtorch.scm.gp.kernels import covariance, variance
from cwtorch.scm.gp.likelihoods import Likelihood
from cwtorch.scm.gp.search import PILOT_ROWS, Hint, Search, Vector


@dataclass(frozen=True)
class _Slot:
    """A kernel parameter's place in the search vector. A positive one is searched by its logarithm."""

    raw: Tensor
    constraint: Any
    index: Tensor

    @property
    def positive(self) -> bool:
        return self.constraint is not None and bool(self.constraint.lower_bound.min() >= 0)

    def decode(self, point: Tensor) -> Tensor:
        value = point[self.index]
        return self.constraint.inverse_transform(value.exp()) if self.positive else value

    def encode(self) -> Tensor:
        raw = self.raw.detach()
        return self.constraint.transform(raw).log() if self.positive else raw

    def bounds(self) -> tuple[float, float]:
        if self.constraint is None or (self.constraint.enforced and not self.positive):
            return -math.inf, math.inf
        low, high = float(self.constraint.lower_bound.max()), float(self.constraint.upper_bound.min())
        if not self.positive:
            return low, high
        return math.log(max(low, min(1e-5, high / 10))) + 1e-6, math.log(min(high, max(1e5, 10 * low))) - 1e-6


class GivenSearch(Search):
    """It starts where the kernel is, and keeps its priors, constraints and frozen parameters."""

    def __init__(self, kernel: Any, likelihood: Likelihood, tolerance: float, max_rank: int) -> None:
        super().__init__(kernel, [], likelihood, tolerance, max_rank)
        self.slots: list[_Slot] = []
        for _, raw, constraint in kernel.named_parameters_and_constraints():
            if raw.requires_grad:
                index = torch.arange(raw.numel(), device=raw.device).view(raw.shape)
                self.slots.append(_Slot(raw, constraint, len(self.bounds) + index))
                self.bounds += [self.slots[-1].bounds()] * raw.numel()

    def _start(self, x: Tensor, y: Tensor, parameters: Tensor) -> Vector:
        point = torch.cat([*(slot.encode().flatten() for slot in self.slots), parameters]).cpu().numpy()
        return point.clip(*self._limits(len(point)))

    def _assign(self, point: Tensor) -> Tensor:
        for slot in self.slots:
            slot.raw.detach().copy_(slot.decode(point))
            slot.raw.grad = None
        return point[len(self.bounds) :]

    def _gain(self, point: Vector, x: Tensor, y: Tensor, near: Hint) -> tuple[float, Vector, Hint]:
        """The evidence plus the log of any priors, and its gradient. The factor is freed on return."""
        fit = self._exact_fit(point, x, y, near)
        hint = Hint.of(fit)
        if not len(point):
            return fit.evidence, point, hint
        own, sensitivities = fit.gradient(x)
        for first, second, gradient in sensitivities if self.slots else ():
            values = variance(self.kernel, first) if second is None else covariance(self.kernel, first, second)
            if values.requires_grad:
                (values * gradient).sum().backward()
        vector = x.new_tensor(point).requires_grad_()
        parameters, prior = vector[len(self.bounds) :], x.new_zeros(())
        for _, module, density, closure, _ in self.kernel.named_priors():
            prior = prior + density.log_prob(closure(module)).sum()
        if (precision := self.likelihood.precision(fit.parameters)) is not None:
            prior = prior - precision @ parameters.square() / 2
        if prior.requires_grad:
            prior.backward()
        linear = own @ parameters
        for slot in self.slots:
            if slot.raw.grad is not None:
                linear = linear + (slot.raw.grad * slot.decode(vector)).sum()
        linear.backward()
        assert vector.grad is not None
        return fit.evidence + prior.item(), vector.grad.cpu().numpy(), hint

    def _climb(self, start: Vector, x: Tensor, y: Tensor) -> tuple[Vector, Hint]:
        first, slope, best = self._gain(start, x, y, Hint())
        if not len(start):
            return start, best
        # L-BFGS-B's first step is the gradient itself. Unscaled, it lands in a flat corner of the box.
        scale, highest, best_point = max(1.0, float(np.abs(slope).max())), first, start

        def loss(point: Vector) -> tuple[float, Vector]:
            nonlocal best, best_point, highest
            if np.array_equal(point, start):
                return 0.0, -slope / scale
            value, gradient, hint = self._gain(point, x, y, best)
            if value > highest:
                best, best_point, highest = hint, point.copy(), value
            return (first - value) / scale, -gradient / scale

        bounds = self._limits(len(start)).T
        enough = max(1.0, len(x) / PILOT_ROWS) ** 2 * 1e-5 / scale
        options = {"ftol": enough, "gtol": 1e-3 / scale, "maxls": 6, "maxiter": 300, "maxcor": 30}
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return best_point, best
