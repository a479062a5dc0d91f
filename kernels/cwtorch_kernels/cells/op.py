"""The op that `reference.py` defines, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.cells import reference
from cwtorch_kernels.dispatch import Op, recorded

CELL_MOMENTS = Op(reference.cell_moments, reference.allocate, differentiable=True)
CELL_GRADIENT = Op(reference.cell_gradient, reference.allocate_gradient)


def needs_reference(tensor: Tensor) -> bool:
    """For the other ops of the adaptive loss and the aligned atlas, whose kernels are float32 and only go forward."""
    return recorded(tensor) or tensor.dtype == torch.float64


def cell_moments(
    edited: Tensor, witness: Tensor, *, keep: Tensor | None, side: int, ranges: tuple[float, ...] = (0.0, 1.0, 0.0, 1.0)
) -> Tensor:
    run = reference.cell_moments if torch.float64 in (edited.dtype, witness.dtype) else CELL_MOMENTS
    return run(edited, witness, keep, side=side, ranges=ranges)


def _setup(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs)
    ctx.side, ctx.ranges = keyword_only_inputs["side"], tuple(keyword_only_inputs["ranges"])


def _backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
    (cells, edited, witness, keep), ranges = ctx.saved_tensors, ctx.ranges
    # The reference can itself be differentiated, as `create_graph=True` needs.
    run = reference.cell_gradient if torch.is_grad_enabled() else CELL_GRADIENT
    to_edit = to_witness = None
    if ctx.needs_input_grad[0]:
        to_edit = run(slopes, cells, edited, witness, keep, side=ctx.side, ranges=ranges, of_witness=False)
        to_edit = to_edit.to(edited.dtype)
    if ctx.needs_input_grad[1]:
        swapped = *ranges[2:], *ranges[:2]
        to_witness = run(slopes, cells, witness, edited, keep, side=ctx.side, ranges=swapped, of_witness=True)
        to_witness = to_witness.to(witness.dtype)
    return to_edit, to_witness, None


CELL_MOMENTS.custom.register_autograd(_backward, setup_context=_setup)
