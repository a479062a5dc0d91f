"""The gradient of the maximum error, which rests on one pixel of each cell and so needs no kernel."""

import torch
from torch import Tensor

from cwtorch_kernels.costs import reference
from cwtorch_kernels.inputs import Comparison


def peak_gradients(
    comparison: Comparison, grad: Tensor, peaks: Tensor, *, for_edit: bool, for_witnesses: bool
) -> reference.Gradients:
    """The gradients of Σ grad · costs, where `peaks` (B,Q,M) are the cells' worst pixels."""
    edited, (images, warps, _), (gain, bias, low, span) = (
        comparison.edited,
        comparison.witnesses,
        comparison.pixel_scale,
    )
    slopes = grad / (span if comparison.scales is None else span * comparison.scales[:, None])
    b, q, c = (torch.arange(size, device=peaks.device) for size in (*peaks.shape[:2], edited.shape[1]))
    b, q = b.view(-1, 1, 1, 1), q.view(-1, 1, 1)
    y, x = peaks[..., None] // edited.shape[3], peaks[..., None] % edited.shape[3]
    corners: list[tuple[tuple[Tensor, ...], Tensor]]
    if warps is None:
        corners = [((b, q, c, y, x) if images.dim() == 5 else (b, c, y, x), slopes.new_ones(()))]
    else:
        around = reference.taps(warps.T[:, :, None, None], y, x, *images.shape[-2:])
        corners = [((b, c, i, j), weight) for i, j, weight in around]
    seen = reference.blend([(images[place], weight) for place, weight in corners], low)
    gap = (edited[b, c, y, x].to(slopes.dtype) * gain + bias - seen).detach().nan_to_num(0, 0, 0)
    pull = slopes[..., None] * gap.sign() * (c == gap.abs().argmax(3, keepdim=True))
    to_edit = edited.new_zeros(edited.shape if for_edit else 0)
    to_witnesses = images.new_zeros(images.shape if for_witnesses else 0)
    if for_edit:
        to_edit.index_put_((b, c, y, x), (gain * pull).to(edited.dtype), accumulate=True)
    for place, weight in corners if for_witnesses else ():
        to_witnesses.index_put_(place, (-pull * weight).to(images.dtype), accumulate=True)
    return reference.Gradients(to_edit, to_witnesses)
