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


class TrendKernel(kernels.ScaleKernel):  # type: ignore[misc]
    """A fitted variance times a correlation, plus a linear trend whose variance is never fitted.

    The evidence switches a weak parent off by giving it a very long length scale. The trend stays, so that
    parent's effect keeps the doubt that a regression would give it.
    """

    trend = TREND

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        first, second = (pad(x.clamp(-_TREND_REACH, _TREND_REACH), (0, 1), value=_INTERCEPT**0.5) for x in (x1, x2))
        if diag:  # each named correlation is 1 between a row and itself
            return torch.add(self.outputscale, (first * second).sum(-1), alpha=self.trend)
        is_rbf = isinstance(self.base_kernel, kernels.RBFKernel)
        curve = self._rbf(x1, x2) if is_rbf else super().forward(x1, x2, **options)
        return ((self.trend * first) @ second.mT).add_(curve)

    def _rbf(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The exponent comes from one matrix product, which takes a third of GPyTorch's passes over the result."""
        centre, lengths, scale = x1.mean(-2, keepdim=True), self.base_kernel.lengthscale, self.outputscale.log()
        a, b = (x1 - centre) / lengths, (x2 - centre) / lengths
        left = pad(torch.cat([a, scale - a.square().sum(-1, keepdim=True) / 2], -1), (0, 1), value=1.0)
        right = torch.cat([pad(b, (0, 1), value=1.0), b.square().sum(-1, keepdim=True) / -2], -1)
        exponent = left @ right.mT
        exponent.detach().clamp_max_(scale.detach())  # only rounding passes it, so the gradient stays as it is
        return exponent.exp_()


def named(name: str, columns: int, rows: int, trend: float = TREND) -> Kernel:
    """variance × the named correlation, with a length scale for each standardised column, plus the trend.

    A few rows can show neither that a function is flat nor that an outcome is certain. The limits on the
    variance keep the evidence from concluding either, which would give intervals of no width.
    """
    lengths = constraints.Interval(1e-2, 1e5, transform=None)
    scales = constraints.Interval(min(1.0, 10 / rows), min(1e4, 10 + rows**2), transform=None)
    base = NAMED[name](ard_num_dims=columns, lengthscale_constraint=lengths)
    kernel = TrendKernel(base, outputscale_constraint=scales).double()
    kernel.base_kernel.lengthscale, kernel.outputscale, kernel.trend = 1.0, 2.0, trend
    return kernel  # type: ignore[no-any-return]


def log_prior(logs: Tensor) -> Tensor:
    """Of a named kernel's log variance, followed by the log length scale of each parent.

    Without it the evidence often concludes that a parent acts alike on every row, and is too sure of each.
    """
    variance, lengths = (logs[0] + 1) / 1.5, logs[1:] - 1
    return -(variance.square() + lengths.square().sum()) / 2


def covariance(kernel: Kernel, first: Tensor, second: Tensor) -> Tensor:
    """(...,a,b) for inputs (...,a,D) and (...,b,D)."""
    if isinstance(kernel, TrendKernel):
        return kernel.forward(first, second)
    with settings.lazily_evaluate_kernels(False):
        return kernel(first, second).to_dense()  # type: ignore[no-any-return]


def variance(kernel: Kernel, x: Tensor) -> Tensor:
    """(n,) for inputs (n,D)."""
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
