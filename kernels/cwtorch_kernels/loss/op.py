"""The ops of the training loss, with their gradients. `reference.py` describes them."""

from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.dispatch import Launches, Op, eager, recorded
from cwtorch_kernels.loss import reference
from cwtorch_kernels.loss.reference import Sloped

REDUCE_GRADES = Op(reference.reduce_grades, reference.allocate_reduced, fields=Sloped)
SMOOTH_GRADES = Op(reference.smooth_grades, reference.allocate_smoothed, fields=Sloped)


def reduce_grades(
    grades: Tensor,
    *,
    reason: Tensor,
    counted: Tensor | None,
    hinge: float,
    reduction: str,
    launches: Launches | None = None,
) -> Tensor:
    constants = {"hinge": hinge, "reduction": reduction}
    return _value(REDUCE_GRADES, (grades, reason, counted), constants, launches)


def smooth_grades(
    costs: Tensor, *, support: Tensor | None, candidates: Tensor | None, exceptions: int, temperature: float
) -> Tensor:
    return _value(SMOOTH_GRADES, (costs, support, candidates), {"exceptions": exceptions, "temperature": temperature})


def _value(
    op: Op[Sloped], tensors: tuple[Tensor | None, ...], constants: dict[str, Any], launches: Launches | None = None
) -> Tensor:
    if not eager():  # a compiler fuses the reference, and a transform follows it
        return op.reference(*tensors, **constants).value
    if not recorded(tensors[0]):
        return op(*tensors, **constants, launches=launches).value
    value: Tensor = _WithSlopes.apply(*tensors, op, constants, launches)
    return value


class _WithSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.op, ctx.constants, launches = arguments
        found: Sloped = ctx.op(*tensors, **ctx.constants, launches=launches)
        ctx.save_for_backward(found.slopes, *tensors)
        return found.value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True` needs slopes that can themselves be differentiated
            slopes = ctx.op.reference(*tensors, **ctx.constants).slopes
        return (grad[:, None, None] if slopes.dim() == 3 else grad) * slopes, *[None] * 5
