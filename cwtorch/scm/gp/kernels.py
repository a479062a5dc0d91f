"""GPyTorch kernels: the named ones, how any is evaluated, and how one is written down without pickle."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from gpytorch import constraints, kernels, settings
from torch import Tensor
from torch.nn.functional import pad

Kernel: TypeAlias = torch.nn.Module

NAMED: dict[str, Callable[..., Kernel]] = {
    "rbf": kernels.RBFKernel,
    "matern52": partial(kernels.MaternKernel, nu=2.5),
    "matern32": partial(kernels.MaternKernel, nu=1.5),
    "matern12": partial(kernels.MaternKernel, nu=0.5),
}

_MATERN_FALLOFF: dict[float, Callable[[Tensor], Tensor]] = {
    2.5: lambda r: 5 * (1 + 5**0.5 * r) / (3 + 3 * 5**0.5 * r + 5 * r**2),
    1.5: lambda r: 3 / (1 + 3**0.5 * r),
    0.5: lambda r: 1 / r.clamp_min(1e-6),
}
"""−k′(r) / (r k(r)) for each ν."""

# A file names classes from these lists alone. Each has the settings that its state leaves out.
_STOCK = {
    "AdditiveKernel": (),
    "ConstantKernel": (),
    "LinearKernel": ("ard_num_dims",),
    "MaternKernel": ("ard_num_dims", "nu"),
    "PeriodicKernel": ("ard_num_dims",),
    "PiecewisePolynomialKernel": ("ard_num_dims", "q"),
    "PolynomialKernel": ("power",),
    "ProductKernel": (),
    "RBFKernel": ("ard_num_dims",),
    "RQKernel": ("ard_num_dims",),
    "ScaleKernel": (),
}
_CONSTRAINTS = {"Positive": (), "GreaterThan": (0.0,), "LessThan": (1.0,), "Interval": (0.0, 1.0)}


TREND = 1.0
"""The prior variance of the slope in each encoded column."""

_INTERCEPT = 10.0
"""That of the intercept, over that of a slope: enough for the log odds of a rare level."""

_TREND_REACH = 10.0
"""The trend is level beyond this many deviations, so that one wild value cannot set its slope."""


def _trend_features(x: Tensor) -> Tensor:
    return pad(x.clamp(-_TREND_REACH, _TREND_REACH), (0, 1), value=_INTERCEPT**0.5)


class TrendKernel(kernels.ScaleKernel):  # type: ignore[misc]
    """A fitted variance times a correlation, plus a linear trend whose variance is never fitted.

    The evidence switches a weak parent off by giving it a very long length scale. The trend stays, so that
    parent's effect keeps the doubt that a regression would give it.
    """

    trend = TREND

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        first, second = _trend_features(x1), _trend_features(x2)
        if diag:  # each named correlation is 1 between a row and itself
            return torch.add(self.outputscale, (first * second).sum(-1), alpha=self.trend)
        curve = self.curve(x1, x2)
        if curve.ndim == 2:  # in one pass over the result
            return curve.addmm_(first, second.T, alpha=self.trend)
        return torch.add(curve, first @ second.mT, alpha=self.trend)

    def linear(self, x: Tensor) -> Tensor:
        """(n,n) the trend's part of the covariance of rows (n,D)."""
        features = _trend_features(x)
        return self.trend * features @ features.T

    def scaled(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        centre, lengths = x1.mean(-2, keepdim=True), self.base_kernel.lengthscale
        return (x1 - centre) / lengths, (x2 - centre) / lengths

    def curve(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The covariance without the trend."""
        if not isinstance(self.base_kernel, kernels.RBFKernel):
            return super().forward(x1, x2)  # type: ignore[no-any-return]
        # The exponent comes from one matrix product, which takes a third of GPyTorch's passes over the result.
        (a, b), scale = self.scaled(x1, x2), self.outputscale.log()
        left = pad(torch.cat([a, scale - a.square().sum(-1, keepdim=True) / 2], -1), (0, 1), value=1.0)
        right = torch.cat([pad(b, (0, 1), value=1.0), b.square().sum(-1, keepdim=True) / -2], -1)
        return (left @ right.mT).clamp_max_(scale).exp_()  # only rounding passes the limit


class Derivatives:
    """Those of a named kernel between rows (a,D) and (b,D), in the log variance and each column's log length scale.

    A length's derivative is −k′(r) / r times the squared difference in its column. That square expands into
    products, so no (a,b,D) array is formed.
    """

    def __init__(self, kernel: TrendKernel, first: Tensor, second: Tensor) -> None:
        self.a, b = kernel.scaled(first, second)
        self.powers = torch.cat([torch.ones_like(b[:, :1]), b, b.square()], 1)
        self.curve, self.falloff = kernel.curve(first, second), None
        if isinstance(kernel.base_kernel, kernels.MaternKernel):
            self.falloff = _MATERN_FALLOFF[kernel.base_kernel.nu](torch.cdist(self.a, b))

    def times(self, vectors: Tensor) -> Tensor:
        """(L,a,1+D) each derivative times (L,b) vectors."""
        vectors, weights = vectors[..., None], self.curve if self.falloff is None else self.curve * self.falloff
        return self._joined(self.curve @ vectors, weights @ (vectors * self.powers))

    def dot(self, matrix: Tensor) -> Tensor:
        """(1+D,) each derivative's inner product with an (a,b) matrix, which is overwritten."""
        in_variance = matrix.mul_(self.curve).sum(1, keepdim=True)
        weights = matrix if self.falloff is None else matrix.mul_(self.falloff)
        return self._joined(in_variance, weights @ self.powers).sum(0)

    def _joined(self, in_variance: Tensor, moments: Tensor) -> Tensor:
        zeroth, first, second = moments.tensor_split([1, 1 + self.a.shape[1]], -1)
        return torch.cat([in_variance, self.a * (self.a * zeroth - 2 * first) + second], -1)


def named(name: str, columns: int, rows: int, trend: float = TREND) -> TrendKernel:
    """variance × the named correlation, with a length scale for each standardised column, plus the trend.

    A few rows can show neither that a function is flat nor that an outcome is certain. The limits on the
    variance keep the evidence from concluding either, which would give intervals of no width.
    """
    lengths = constraints.Interval(1e-2, 1e5, transform=None)
    scales = constraints.Interval(min(1.0, 10 / rows), min(1e4, 10 + rows**2), transform=None)
    base = NAMED[name](ard_num_dims=columns, lengthscale_constraint=lengths)
    kernel = TrendKernel(base, outputscale_constraint=scales).double().requires_grad_(False)
    kernel.base_kernel.raw_lengthscale.fill_(1.0)
    kernel.raw_outputscale.fill_(2.0)
    kernel.trend = trend
    return kernel  # type: ignore[no-any-return]


def covariance(kernel: Kernel, first: Tensor, second: Tensor) -> Tensor:
    """(...,a,b) for inputs (...,a,D) and (...,b,D)."""
    if isinstance(kernel, TrendKernel):
        return kernel.forward(first, second)
    with settings.lazily_evaluate_kernels(False):
        return kernel(first, second).to_dense()  # type: ignore[no-any-return]


def variance(kernel: Kernel, x: Tensor) -> Tensor:
    """(n,) for inputs (n,D)."""
    if isinstance(kernel, TrendKernel):
        return kernel.forward(x, x, diag=True)
    return kernel(x, diag=True).to_dense()  # type: ignore[no-any-return]


def describe(kernel: Any) -> dict[str, Any] | None:
    """JSON from which `build` makes the same structure; None if it has custom code or priors."""
    name = type(kernel).__name__
    if name not in _STOCK or type(kernel) is not getattr(kernels, name) or any(kernel.named_priors()):
        return None
    parts = [describe(part) for part in getattr(kernel, "kernels", None) or kernel.children() if is_kernel(part)]
    limits = {}
    for parameter, value in kernel.named_parameters(recurse=False):
        constraint = kernel.constraint_for_parameter_name(parameter)
        limits[parameter] = [type(constraint).__name__, constraint.enforced, value.requires_grad]
        if type(constraint) not in [getattr(constraints, kind) for kind in _CONSTRAINTS]:
            return None
        if constraint._transform is not _constraint(type(constraint).__name__, constraint.enforced)._transform:
            return None
    options = {option: getattr(kernel, option) for option in _STOCK[name]}
    if kernel.active_dims is not None:
        options["active_dims"] = kernel.active_dims.tolist()
    return None if None in parts else {"class": name, "options": options, "parts": parts, "parameters": limits}


def build(recipe: dict[str, Any]) -> Kernel:
    """The kernel that `describe` wrote down, ready for its `state_dict`."""
    options = {option: recipe["options"].get(option) for option in (*_STOCK[recipe["class"]], "active_dims")}
    options = {option: value for option, value in options.items() if value is not None}
    kernel = getattr(kernels, recipe["class"])(*map(build, recipe["parts"]), **options)
    for parameter, (kind, enforced, free) in recipe["parameters"].items():
        kernel.register_constraint(parameter, _constraint(kind, enforced))
        getattr(kernel, parameter).requires_grad_(free)
    return kernel.double()  # type: ignore[no-any-return]


def is_kernel(value: Any) -> bool:
    return isinstance(value, kernels.Kernel)


def _constraint(kind: str, enforced: bool) -> Any:
    placeholders = _CONSTRAINTS[kind]
    return getattr(constraints, kind)(*placeholders, **({} if enforced else {"transform": None}))
