"""The training loss in plain torch. This module defines the ops; `inputs.py` has the shapes.

Each gives a value and its slopes together, so that a backward pass is one multiplication.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.select.fields import NOTHING_TO_AUDIT


class Sloped(NamedTuple):
    value: Tensor
    slopes: Tensor
    """The derivative of `value` by each entry of the op's first argument, and of its shape."""


def reduce_grades(grades: Tensor, reason: Tensor, counted: Tensor | None, *, hinge: float, reduction: str) -> Sloped:
    """The "mean" or "sum" (), or with "none" each (B,), of the grades' excess over `hinge`.

    A pair that is not `counted` (B,) bool, or has nothing to audit, costs 0 and is left out of the mean. A grade that
    is not finite costs NaN and has no slope. The sum is taken in a fixed order.
    """
    counted = reason != NOTHING_TO_AUDIT if counted is None else counted & (reason != NOTHING_TO_AUDIT)
    losses = torch.where(counted, torch.where(grades < torch.inf, (grades - hinge).relu(), torch.nan), 0)
    slopes = (losses > 0).to(grades.dtype)
    if reduction == "none":
        return Sloped(losses, slopes)
    divisor = counted.sum().clamp(min=1) if reduction == "mean" else 1
    return Sloped(losses.sum() / divisor, slopes / divisor)


def smooth_grades(
    costs: Tensor, support: Tensor | None, candidates: Tensor | None, *, exceptions: int, temperature: float
) -> Sloped:
    """The grade (B,) with its maximum and its minimum each replaced by a log-mean-exp; infinite where there is none.

    The maximum is over a witness's active roles, less the `exceptions` worst. The minimum is over the `candidates`
    (R,Q) bool, or all, that have finite costs and more active roles than exceptions. The result is never negative, and
    lies between grade − τ log M and grade + τ log Q. A kernel may leave any `exceptions` but 0 to this function.
    """
    counted = torch.ones_like(costs, dtype=torch.bool) if support is None else (support > 0).expand_as(costs)
    usable = (costs.isfinite() | ~counted).all(2) & (counted.sum(2) > exceptions)
    usable = usable if candidates is None else usable & candidates
    scaled = torch.where(counted & usable[:, :, None], costs, 0) / temperature
    if exceptions:
        counted = counted.scatter(2, torch.where(counted, scaled, -1).topk(exceptions).indices, False)
    worst, by_role = _log_mean_exp(scaled, counted)
    best, by_witness = _log_mean_exp(-worst, usable)
    slopes = torch.where(usable[:, :, None], by_witness[:, :, None] * by_role, 0)
    return Sloped(torch.where(usable.any(1), -temperature * best, torch.inf), slopes)


def _log_mean_exp(values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """With its slopes, over the flagged entries of the last axis; over all where none is, so slopes stay finite."""
    counted = counted | ~counted.any(-1, keepdim=True)
    values = torch.where(counted, values, -torch.inf)
    return values.logsumexp(-1) - counted.sum(-1).to(values.dtype).log(), values.softmax(-1)


def allocate_reduced(grades: Tensor, *_: object, reduction: str, **__: object) -> Sloped:
    return Sloped(grades.new_empty(grades.shape if reduction == "none" else ()), grades.new_empty(grades.shape))


def allocate_smoothed(costs: Tensor, *_: object, **__: object) -> Sloped:
    return Sloped(costs.new_empty(costs.shape[0]), costs.new_empty(costs.shape))
