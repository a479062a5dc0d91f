"""Hyperparameters by L-BFGS-B on the Laplace evidence times their priors, with its exact gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

from cwtorch.scm.gp.factor import factorise
from cwtorch.scm.gp.kernels import log_prior
from cwtorch.scm.gp.laplace import Hint, Laplace, find_mode
from cwtorch.scm.gp.likelihoods import Likelihood

Vector = NDArray[np.float64]

_PILOT_ROWS = 2000
_PILOT_RANK = 96
_MOST_WEIGHTS = 4096

# The data fix a named kernel's hyperparameters only to within about a nat, so their search need not be exact.
_SEARCH_NATS = 0.01
"""It ends with a step that gains less."""
_SEARCH_LEFT_OUT = 0.3
"""Its factors may leave out this much variance, over the noise's, in all rows together. The final one may not."""


@cache
def _scipy_blas() -> Any:
    return ThreadpoolController().select(prefix="libscipy_openblas")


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


class Search:
    """Fits `kernel` in place.

    Args:
        groups: (D,) for a named kernel, the parent of each column. A parent's columns share a length scale.
    """

    def __init__(
        self,
        kernel: Any,
        likelihood: Likelihood,
        tolerance: float,
        max_rank: int,
        groups: Tensor | None,
    ) -> None:
        self.kernel, self.likelihood, self.tolerance, self.groups = kernel, likelihood, tolerance, groups
        self.max_rank = min(max_rank, _MOST_WEIGHTS // likelihood.latents)
        self.held: Tensor | None = None
        self.slots: list[_Slot] = []
        self.bounds: list[tuple[float, float]] = []
        for name, raw, constraint in kernel.named_parameters_and_constraints():
            if raw.requires_grad:
                tied = groups if name.endswith("raw_lengthscale") else None
                index = torch.arange(raw.numel(), device=raw.device) if tied is None else tied
                self.slots.append(_Slot(raw, constraint, len(self.bounds) + index.view(raw.shape)))
                self.bounds += [self.slots[-1].bounds()] * (int(index.max()) + 1)

    def run(self, x: Tensor, y: Tensor) -> Laplace:
        """Find a start, and for many rows a first optimum, on a sample of the rows; then finish on all."""
        pilot = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_PILOT_ROWS].to(x.device)
        few, rank = (x[pilot], y[pilot]), min(self.max_rank, _PILOT_RANK)
        # SciPy's small calls would wake its own BLAS threads, which then spin against torch's.
        with _scipy_blas().limit(limits=1):
            point, *others = starts = list(self._starts(x, y))
            if others:
                point = max(starts, key=lambda start: self._fit(start, *few, rank, None).evidence)
            if len(x) > 2 * _PILOT_ROWS:
                point, _ = self._climb(point, *few)
            point, best = self._climb(point, x, y)
            if len(best.pivots) == self.max_rank < len(x):
                # At the limit pivots are never exchanged, so those chosen for the starting kernel are stale.
                point, best = self._climb(point, x, y)
            return self._fit(point, x, y, self.max_rank, best, final=True)

    def rerun(self, x: Tensor, fit: Laplace) -> Laplace:
        """Fit the kernel again for the likelihood and outcomes of `fit`, whose parameters are held."""
        self.likelihood, self.held = fit.likelihood, fit.parameters
        return self.run(x, fit.y)

    def _all_bounds(self, count: int) -> list[tuple[float, float]]:
        """Those of the kernel's parameters and the likelihood's, which are `count` in all."""
        if self.held is not None:
            return self.bounds + [(value, value) for value in self.held.tolist()]
        return self.bounds + [self.likelihood.bounds] * (count - len(self.bounds))

    def _starts(self, x: Tensor, y: Tensor) -> Iterator[Vector]:
        """A given kernel starts where it is. A named one tries a smooth function and a wiggly one."""
        parameters = self.likelihood.start(y) if self.held is None else self.held
        low, high = np.array(self._all_bounds(len(self.bounds) + len(parameters))).reshape(-1, 2).T
        for length in [None] if self.groups is None else [1.0, 0.25]:
            if length is not None:
                self.kernel.base_kernel.lengthscale = length * math.sqrt(len(self.bounds) - 1)
            point = x.new_zeros(len(self.bounds))
            for slot in self.slots:
                point[slot.index] = slot.encode()
            yield torch.cat([point, parameters]).cpu().numpy().clip(low, high)

    def _assign(self, point: Tensor) -> list[Tensor]:
        values = [slot.decode(point) for slot in self.slots]
        for slot, value in zip(self.slots, values, strict=True):
            slot.raw.detach().copy_(value.detach())
            slot.raw.grad = None
        return values

    def _fit(
        self, point: Vector, x: Tensor, y: Tensor, max_rank: int, near: Hint | None, final: bool = False
    ) -> Laplace:
        vector = x.new_tensor(point)
        self._assign(vector)
        parameters = vector[len(self.bounds) :]
        coarse = 0.0 if final or self.groups is None else _SEARCH_LEFT_OUT / len(x)
        tolerance = max(self.tolerance, coarse) * self.likelihood.noise(parameters)
        factor = factorise(self.kernel, x, tolerance, max_rank, near.pivots if near else None)
        return find_mode(factor, self.likelihood, y, parameters, near)

    def _gain(self, point: Vector, x: Tensor, y: Tensor, near: Hint | None) -> tuple[float, Vector, Hint]:
        """The evidence plus the log of any priors, and its gradient. The factor is freed on return."""
        fit = self._fit(point, x, y, self.max_rank, near)
        if not len(point):
            return fit.evidence, point, fit.hint
        vector = x.new_tensor(point).requires_grad_()
        values, parameters = self._assign(vector), vector[len(self.bounds) :]
        linear = fit.backward(self.kernel, x) @ parameters
        prior = x.new_zeros(()) if self.groups is None else log_prior(vector[: len(self.bounds)])
        for _, module, density, closure, _ in self.kernel.named_priors():
            prior = prior + density.log_prob(closure(module)).sum()
        if (precision := self.likelihood.precision(fit.parameters)) is not None:
            prior = prior - precision @ parameters.square() / 2
        if prior.requires_grad:
            prior.backward()
        for slot, value in zip(self.slots, values, strict=True):
            if slot.raw.grad is not None:
                linear = linear + (slot.raw.grad * value).sum()
        linear.backward()
        assert vector.grad is not None
        return fit.evidence + prior.item(), vector.grad.cpu().numpy(), fit.hint

    def _climb(self, start: Vector, x: Tensor, y: Tensor) -> tuple[Vector, Hint]:
        first, slope, best = self._gain(start, x, y, None)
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

        bounds = self._all_bounds(len(start))
        enough = max(1.0, len(x) / _PILOT_ROWS) ** 2 * 1e-5
        enough = (enough if self.groups is None else max(enough, _SEARCH_NATS)) / scale
        options = {"ftol": enough, "gtol": 1e-3 / scale, "maxls": 6, "maxiter": 300, "maxcor": 30}
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return best_point, best
