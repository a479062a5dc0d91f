"""Log-concave likelihoods of n outcomes given (L,n) latent values and P parameters of their own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.scm.noise import log_normal_mass

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class Terms(NamedTuple):
    """Each row's log likelihood (n,), its gradient in the latents (L,n), and negative Hessian W (L,L,n)."""

    value: Tensor
    slope: Tensor
    curvature: Tensor


class Likelihood(ABC):
    latents = 1
    is_quadratic = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """Of each parameter."""

    @abstractmethod
    def terms(self, f: Tensor, y: Tensor, parameters: Tensor) -> Terms: ...

    def given(self, y: Tensor, parameters: Tensor) -> Callable[[Tensor], Terms]:
        """`terms` as a function of the latent values alone."""
        return lambda f: self.terms(f, y, parameters)

    def part(self, rows: slice) -> "Likelihood":
        """The likelihood of these rows alone."""
        return self

    def start(self, y: Tensor) -> Tensor:
        """(P,) where the search for the parameters begins."""
        return y.new_zeros(0, dtype=torch.float64)

    def rough_information(self, y: Tensor) -> Tensor:
        """(P,) roughly the evidence's curvature in each parameter, which sets the length of a search's steps."""
        return y.new_zeros(0, dtype=torch.float64)

    def precision(self, parameters: Tensor) -> Tensor | None:
        """(P,) of a centred normal prior, if the parameters have a posterior that queries average over."""
        return None

    def noise(self, parameters: Tensor) -> float:
        """The variance of the noise, against which the error of the low-rank factor is measured."""
        return 1.0


class Logistic(Likelihood):
    def terms(self, f: Tensor, y: Tensor, parameters: Tensor) -> Terms:
        sign = 2 * y - 1
        margin = sign * f
        miss = (-margin).sigmoid()
        value = torch.nn.functional.logsigmoid(margin[0])
        return Terms(value, sign * miss, (miss * (1 - miss))[None])


class Softmax(Likelihood):
    """Independent priors on C scores are independent priors on C − 1 orthonormal contrasts and on a mean.

    The mean cancels in the softmax, so only the contrasts are fitted.
    """

    def __init__(self, classes: int) -> None:
        self.latents = classes - 1

    def terms(self, f: Tensor, y: Tensor, parameters: Tensor) -> Terms:
        basis = contrasts(f)
        log_p = (basis @ f).log_softmax(0)
        p = log_p.exp()
        mean = basis.T @ p
        second = torch.einsum("cab,cn->abn", basis[:, :, None] * basis[:, None], p)
        return Terms(log_p.gather(0, y[None])[0], basis[y].T - mean, second - mean[:, None] * mean)


def contrasts(f: Tensor) -> Tensor:
    """(L+1,L) Helmert's basis, which turns (L,...) contrasts into scores."""
    k = torch.arange(1, len(f) + 1, dtype=f.dtype, device=f.device)
    rows = torch.arange(len(f) + 1, device=f.device)[:, None]
    return ((rows < k).to(f) - k * (rows == k)) / (k * (k + 1)).sqrt()


class Probit(Likelihood):
    """The outcome is the number of cutpoints below f + N(0, 1)."""

    def __init__(self, cutpoints: list[float]) -> None:
        self.fixed, self.classes = cutpoints, len(cutpoints) + 1

    def cutpoints(self, parameters: Tensor) -> Tensor:
        """(C−1,...) for (P,...) parameters."""
        return parameters.new_tensor(self.fixed).view(-1, *[1] * (parameters.ndim - 1))

    def cutpoints_at(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Broadcasts to (C−1,J,N,S), for (P,S) parameters and inputs (N,S or 1,J,D)."""
        return self.cutpoints(parameters)[:, None, None]

    def around(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's class, and the cutpoints below and above it. An open end has the nearest one."""
        cuts = self.cutpoints(parameters)
        return y, cuts[(y - 1).clamp_min(0)], cuts[y.clamp_max(len(cuts) - 1)]

    def terms(self, f: Tensor, y: Tensor, parameters: Tensor) -> Terms:
        return self.given(y, parameters)(f)

    def given(self, y: Tensor, parameters: Tensor) -> Callable[[Tensor], Terms]:
        around = self.around(y, parameters)

        def terms(f: Tensor) -> Terms:
            lower, upper, value, at_lower, at_upper = normal_interval(f, *around, self.classes)
            slope = at_lower - at_upper
            curvature = slope.square() + upper * at_upper - lower * at_lower
            return Terms(value[0], slope, curvature.clamp(0, 1)[None])

        return terms


class NormalInterval(NamedTuple):
    """The noise values that give a class, the log of their mass, and the density at each end over that mass."""

    lower: Tensor
    upper: Tensor
    log_mass: Tensor
    at_lower: Tensor
    at_upper: Tensor


def normal_interval(f: Tensor, y: Tensor, below: Tensor, above: Tensor, classes: int) -> NormalInterval:
    lower, upper = below - f, above - f
    # An open end stands 30 deviations out, where it has no mass and, unlike infinity, a gradient.
    lower = torch.where(y == 0, upper.detach().clamp_max(0) - 30, lower)
    upper = torch.where(y == classes - 1, lower.detach().clamp_min(0) + 30, upper)
    value = log_normal_mass(lower, upper)
    at_lower, at_upper = ((-z.square() / 2 - _LOG_ROOT_2PI - value).exp() for z in (lower, upper))
    return NormalInterval(lower, upper, value, at_lower, at_upper)


class LearnedProbit(Probit):
    """The parameters are one cutpoint, the anchor, and the logarithms of the gaps outward from it.

    The anchor is the cutpoint that splits the data most evenly. Anchored at a rare level, every other
    cutpoint would inherit that level's doubt.
    """

    bounds = (-15.0, 15.0)

    def __init__(self, classes: int, anchor: int) -> None:
        self.classes, self.anchor = classes, anchor

    def cutpoints(self, parameters: Tensor) -> Tensor:
        below, centre, above = parameters.tensor_split([self.anchor, self.anchor + 1])
        down = below.flip(0).exp().cumsum(0).flip(0)
        return torch.cat([centre - down, centre, centre + above.exp().cumsum(0)])

    def start(self, y: Tensor) -> Tensor:
        counts = torch.bincount(y, minlength=self.classes).double() + 0.5
        cuts = math.sqrt(2) * torch.special.ndtri(counts.cumsum(0)[:-1] / counts.sum())
        gaps = cuts.diff().log()
        return torch.cat([gaps[: self.anchor], cuts[self.anchor, None], gaps[self.anchor :]])

    def rough_information(self, y: Tensor) -> Tensor:
        """A gap is fixed by the rows inside it. The anchor trades with the kernel's intercept, so rows say little."""
        inside = 1.3 * torch.bincount(y, minlength=self.classes)[1:-1].double()
        return torch.cat([inside[: self.anchor], inside.new_tensor([0.1]), inside[self.anchor :]])

    def precision(self, parameters: Tensor) -> Tensor:
        """Weak, but enough to keep the cutpoints of a level with no rows finite and apart."""
        precision = torch.full_like(parameters, 2.0**-2)
        precision[self.anchor] = 10.0**-2
        return precision


class Gaussian(Likelihood):
    """The parameter is the log variance of the noise on a standardised outcome. Laplace's method is exact."""

    is_quadratic = True
    bounds = (math.log(1e-6), math.log(10))

    def start(self, y: Tensor) -> Tensor:
        return y.new_full((1,), math.log(0.3))

    def noise(self, parameters: Tensor) -> float:
        return math.exp(parameters.item())

    def terms(self, f: Tensor, y: Tensor, parameters: Tensor) -> Terms:
        precision, misfit = (-parameters).exp(), y - f
        slope = precision * misfit
        value = -(slope * misfit + parameters)[0] / 2 - _LOG_ROOT_2PI
        return Terms(value, slope, precision.expand(1, 1, len(y)))
