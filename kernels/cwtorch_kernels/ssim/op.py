"""The dissimilarity op with its gradients. `reference.py` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.ssim import reference

DISSIMILARITY = Op(reference.dissimilarity, reference.allocate, differentiable=True)
DISSIMILARITY_BACKWARD = Op(reference.dissimilarity_backward, reference.allocate_backward)


def dissimilarity(edited: Tensor, witnesses: Tensor, *, norms: Tensor, ranges: tuple[float, ...]) -> Tensor:
    return DISSIMILARITY(edited, witnesses, norms, ranges=ranges)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.ranges = inputs[3]


def _backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
    (edited, witnesses, norms), needs = ctx.saved_tensors, ctx.needs_input_grad
    # The reference can itself be differentiated, as `create_graph=True` needs.
    run = reference.dissimilarity_backward if torch.is_grad_enabled() else DISSIMILARITY_BACKWARD
    to_edit, to_witnesses = run(slopes, edited, witnesses, norms, ranges=ctx.ranges, both_sides=needs[1])
    return (
        to_edit.to(edited.dtype) if needs[0] else None,
        to_witnesses.to(witnesses.dtype) if needs[1] else None,
        None,
        None,
    )


DISSIMILARITY.custom.register_autograd(_backward, setup_context=_setup)
