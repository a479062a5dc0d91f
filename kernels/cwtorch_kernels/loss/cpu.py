"""The Numba kernels for the training loss. `reference.py` describes the ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, spec
from cwtorch_kernels.jit import Kernel, Launch, specialised
from cwtorch_kernels.loss import reference
from cwtorch_kernels.loss.reference import Sloped
from cwtorch_kernels.operands import ANY_STRIDES, Addresses, Steps, addresses, reading, steps
from cwtorch_kernels.select.fields import NOTHING_TO_AUDIT

FLAGS, DOUBLES = "uint8:int64:1", "float64:float64:1"


def _sloped(run: Launch, shapes: tuple[Any, Any], dtype: torch.dtype, *constants: Any) -> Callable[..., Sloped]:
    def launch(*tensors: Tensor | None) -> Sloped:
        found = Sloped(empty(shapes[0], dtype), empty(shapes[1], dtype))
        run(*constants, addresses((*tensors, *found)))
        return found

    return launch


@specialised
def _reduce_kernel(reals: str) -> Kernel:
    real = getattr(np, reals.split(":")[0])

    def reduce_grades(start: int, stop: int, pairs: int, hinge: float, summed: bool, mean: bool, at: Addresses) -> None:
        """One thread adds all the pairs, in order."""
        grades, reasons, counted = buffer((at[0], 0), reals), buffer((at[1], 0), FLAGS), buffer((at[2], 0), FLAGS)
        value, slopes, total, number = buffer((at[3], 0), reals), buffer((at[4], 0), reals), 0.0, 0
        for b in range(pairs):
            loss = real(0)
            if reasons[b] != NOTHING_TO_AUDIT and (at[2] == 0 or counted[b]):
                excess = grades[b] - real(hinge)
                loss, number = (excess if excess > 0 else loss) if grades[b] < np.inf else real(np.nan), number + 1
            slopes[b], total = loss > 0, total + loss
            if not summed:
                value[b] = loss
        divisor = number if mean and number else 1
        if summed:
            value[0] = total / divisor
        for b in range(pairs):
            slopes[b] /= divisor

    return reduce_grades


@reading(("grades", "reason", "counted"))
def prepare_reduce_grades(grades: Tensor, *_: Any, hinge: float, reduction: str) -> Callable[..., Sloped]:
    run, summed = Launch(_reduce_kernel(spec(grades.dtype)), 1, 0), reduction != "none"
    shapes = () if summed else grades.shape, grades.shape
    return _sloped(run, shapes, grades.dtype, len(grades), float(hinge), summed, reduction == "mean")


@specialised
def _smooth_kernel(reals: str, support_spec: str) -> Kernel:
    real = getattr(np, reals.split(":")[0])

    def smooth_grades(
        start: int, stop: int, scratch: View, sizes: View, temperature: float, s: Steps, c: Steps, at: Addresses
    ) -> None:
        (witnesses, roles), costs, support = sizes, buffer((at[0], 0), reals), buffer((at[1], 0), support_spec)
        candidates, value, slopes = buffer((at[2], 0), FLAGS), buffer((at[3], 0), reals), buffer((at[4], 0), reals)
        worsts, sums = buffer((scratch[0], 0), DOUBLES), buffer((scratch[1], 0), DOUBLES)
        for b in range(start, stop):
            best, usable = np.inf, 0
            for q in range(witnesses):
                cells, weights = (b * witnesses + q) * roles, b * s[1] + q * s[2]
                top, active, sound = real(-np.inf), 0, at[2] == 0 or candidates[b * c[1] + q * c[2]] != 0
                for role in range(roles):
                    if at[1] == 0 or support[weights + role * s[3]] > 0:
                        cost = costs[cells + role]
                        top, active, sound = cost if cost > top else top, active + 1, sound and abs(cost) < np.inf
                sound, total = sound and active > 0, 0.0
                for role in range(roles):
                    counts = sound and (at[1] == 0 or support[weights + role * s[3]] > 0)
                    slopes[cells + role] = math.exp((costs[cells + role] - top) / real(temperature)) if counts else 0
                    total += slopes[cells + role]
                sums[q], worsts[q] = total, top / temperature + math.log(total / active) if sound else np.inf
                best, usable = worsts[q] if worsts[q] < best else best, usable + sound
            total = 0.0
            for q in range(witnesses if usable else 0):
                worsts[q] = math.exp(best - worsts[q])
                total += worsts[q]
            value[b] = temperature * (best - math.log(total / usable)) if usable else np.inf
            for q in range(witnesses):
                scale = real(worsts[q] / (total * sums[q]) if sums[q] else 0)
                for cell in range((b * witnesses + q) * roles, (b * witnesses + q + 1) * roles):
                    slopes[cell] *= scale

    return smooth_grades


@reading(("costs", "support", "candidates"), support=ANY_STRIDES, candidates=ANY_STRIDES)
def prepare_smooth_grades(
    costs: Tensor, support: Tensor | None, candidates: Tensor | None, *, exceptions: int, temperature: float
) -> Callable[..., Sloped]:
    if exceptions:
        return partial(torch.no_grad()(reference.smooth_grades), exceptions=exceptions, temperature=temperature)
    pairs, witnesses, roles = costs.shape
    kernel = _smooth_kernel(spec(costs.dtype), spec(costs.dtype if support is None else support.dtype))
    run = Launch(kernel, pairs, 32 * costs.numel(), (witnesses, witnesses))
    constants = (witnesses, roles), float(temperature), steps(support, 3), steps(candidates, 2)
    return _sloped(run, (pairs, costs.shape), costs.dtype, *constants)
