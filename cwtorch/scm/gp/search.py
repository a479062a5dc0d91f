"""The search for hyperparameters that maximise the Laplace evidence times their priors.

A point of a search holds the kernel's parameters, followed by the likelihood's.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.scm.gp.covariances import LowRank
from cwtorch.scm.gp.factor import factorise
from cwtorch.scm.gp.laplace import Laplace, find_mode
from cwtorch.scm.gp.likelihoods import Likelihood

Vector = NDArray[np.float64]

PILOT_ROWS = 2000
_MOST_WEIGHTS = 4096


class Hint(NamedTuple):
    """What a fit passes on to one for a similar kernel: any pivots, and its latent values."""

    pivots: Tensor | None = None
    f: Tensor | None = None

    @classmethod
    def of(cls, fit: Laplace) -> "Hint":
        return cls(fit.covariance.factor.pivots if isinstance(fit.covariance, LowRank) else None, fit.f)


class Search(ABC):
    """Fits `kernel` in place. `bounds` are those of its parameters."""

    def __init__(
        self, kernel: Any, bounds: list[tuple[float, float]], likelihood: Likelihood, tolerance: float, max_rank: int
    ) -> None:
        self.kernel, self.bounds, self.likelihood, self.tolerance = kernel, bounds, likelihood, tolerance
        self.max_rank = min(max_rank, _MOST_WEIGHTS // likelihood.latents)
        self.held: Tensor | None = None
        self.found: Vector = np.zeros(0)

    def run(self, x: Tensor, y: Tensor) -> Laplace:
        """Find a start, and for many rows a first optimum, on a sample of the rows; then finish on all."""
        pilot = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:PILOT_ROWS].to(x.device)
        if self.held is None:
            point = self._start(x[pilot], y[pilot], self.likelihood.start(y))
        else:
            point = np.append(self.found, self.held.tolist())
        if len(x) > 2 * PILOT_ROWS:
            point, _ = self._climb(point, x[pilot], y[pilot])
        point, best = self._climb(point, x, y)
        if best.pivots is not None and len(best.pivots) == self.max_rank < len(x):
            # At the limit pivots are never exchanged, so those chosen for the starting kernel are stale.
            point, best = self._climb(point, x, y)
        self.found = point[: len(self.bounds)]
        return self._exact_fit(point, x, y, best)

    def rerun(self, x: Tensor, fit: Laplace) -> Laplace:
        """Go on from the kernel last found, for the likelihood and outcomes of `fit`, whose parameters are held."""
        self.likelihood, self.held = fit.likelihood, fit.parameters
        return self.run(x, fit.y)

    def _limits(self, count: int) -> Vector:
        """(2,count) the least and greatest point."""
        if self.held is not None:
            return np.array(self.bounds + [(value, value) for value in self.held.tolist()]).T
        return np.array(self.bounds + [self.likelihood.bounds] * (count - len(self.bounds))).reshape(-1, 2).T

    def _exact_fit(self, point: Vector, x: Tensor, y: Tensor, near: Hint) -> Laplace:
        parameters = self._assign(x.new_tensor(point))
        tolerance = self.tolerance * self.likelihood.noise(parameters)
        is_small = near.pivots is None and len(x) <= self.max_rank  # LAPACK can then choose among all rows at once
        candidates = torch.arange(len(x), device=x.device) if is_small else near.pivots
        factor = factorise(self.kernel, x, tolerance, self.max_rank, candidates)
        return find_mode(factor, self.likelihood, y, parameters, near.f)

    @abstractmethod
    def _assign(self, point: Tensor) -> Tensor:
        """Set the kernel's parameters, and return the likelihood's."""

    @abstractmethod
    def _start(self, x: Tensor, y: Tensor, parameters: Tensor) -> Vector: ...

    @abstractmethod
    def _climb(self, start: Vector, x: Tensor, y: Tensor) -> tuple[Vector, Hint]: ...
