"""The cost op with its gradients. `reference.py` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from cwtorch_kernels.costs import reference
from cwtorch_kernels.dispatch import Op


def _fake(edited: Tensor, witnesses: Tensor, warps: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, boxes, _, support, _, loss, *_ = rest
    shape = (edited.shape[0], witnesses.shape[1] if warps is None else warps.shape[0], boxes.shape[1])
    return (
        support.new_empty(shape),
        support.new_empty(shape[0], dtype=torch.bool),
        support.new_empty(shape if loss == "peak" else 0, dtype=torch.int64),
    )


def _fake_backward(slopes: Tensor, edited: Tensor, witnesses: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    needs = rest[-1]
    return edited.new_empty(edited.shape if needs[0] else 0), witnesses.new_empty(witnesses.shape if needs[1] else 0)


costs_op = Op(reference.costs, _fake)
backward_op = Op(reference.costs_backward, _fake_backward)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:8], output[0], output[2])
    ctx.options = inputs[8:]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    edited, witnesses, warps, members, boxes, keep, support, wanted, costs, peaks = ctx.saved_tensors
    loss, table, whole, levels = ctx.options
    needs, span = list(ctx.needs_input_grad[:2]), levels[3]
    # A cell that is 0 or not finite has no slope, so gradients stay finite.
    regular = (costs > 0) & (costs < torch.inf)
    if loss == "max":
        peaks = costs_op(
            edited.detach(),
            witnesses.detach(),
            warps,
            members,
            boxes,
            keep,
            support,
            wanted,
            "peak",
            table,
            whole,
            levels,
        )[2]
    if loss in ("max", "peak"):
        slopes = torch.where(regular, grad / span, 0)
        grads = _at_peaks(slopes, peaks.clamp(min=0), edited, witnesses, warps, levels, needs)
    else:
        scale = (edited.shape[1] * span * (span if loss == "rmse" else 1)) * support[:, None]
        slopes = torch.where(regular, grad / scale, 0)
        slopes = slopes / torch.where(regular, costs, 1) if loss == "rmse" else slopes
        # The reference can itself be differentiated, as `create_graph=True` needs.
        run = reference.costs_backward if torch.is_grad_enabled() else backward_op
        grads = run(slopes, edited, witnesses, warps, members, boxes, keep, loss, table, whole, levels, needs)
    return *(each if need else None for each, need in zip(grads, needs, strict=True)), *[None] * 10


def _at_peaks(
    slopes: Tensor,
    peaks: Tensor,
    edited: Tensor,
    witnesses: Tensor,
    warps: Tensor | None,
    levels: list[float],
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    """Gradients of the maximum error, which rests on one pixel of each cell."""
    gain, bias, low, _ = levels
    b, q, c = (torch.arange(size, device=peaks.device) for size in (*peaks.shape[:2], edited.shape[1]))
    b, q = b.view(-1, 1, 1, 1), q.view(-1, 1, 1)
    y, x = peaks[..., None] // edited.shape[3], peaks[..., None] % edited.shape[3]
    if warps is None:
        corners = [((b, q, c, y, x), slopes.new_ones(()))]
    else:
        around = reference.taps(warps.T[:, :, None, None], y, x, *witnesses.shape[-2:])
        corners = [((b, torch.zeros_like(q), c, i, j), weight) for i, j, weight in around]
    seen = reference.blend([(witnesses[place], weight) for place, weight in corners], low)
    gap = (edited[b, c, y, x].to(slopes.dtype) * gain + bias - seen).detach().nan_to_num(0, 0, 0)
    pull = slopes[..., None] * gap.sign() * (c == gap.abs().argmax(3, keepdim=True))
    to_edit = edited.new_zeros(edited.shape if needs[0] else 0)
    to_witnesses = witnesses.new_zeros(witnesses.shape if needs[1] else 0)
    if needs[0]:
        to_edit.index_put_((b, c, y, x), (gain * pull).to(edited.dtype), accumulate=True)
    for place, weight in corners if needs[1] else ():
        to_witnesses.index_put_(place, (-pull * weight).to(witnesses.dtype), accumulate=True)
    return to_edit, to_witnesses


costs_op.custom.register_autograd(_backward, setup_context=_setup)
