"""Clipped highlights, which no linear witness can follow."""

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of, shares
from cwtorch_kernels.costs.reference import SLACK

SATURATED = 0.98
"""The share of the range from which a value counts as clipped. Compression makes pure white wobble below 1."""
MISFIT = 0.15
"""A highlight is no excuse where the fitted witness, once clipped, misses the edit by this share of the range."""


def saturated(images: Tensor, value_range: Range) -> Tensor:
    """The pixels (B,H,W) at which any plane of (B,...,H,W) is clipped. A value far out of range is not."""
    (low, span), planes = scale_of(images, value_range), images.detach().flatten(1, -3)
    top = (planes if planes.is_floating_point() or planes.dtype == torch.uint8 else planes.float()).amax(1).float()
    return (top >= low + SATURATED * span) & (top <= low + (1 + SLACK) * span)


def unexplained(edited: Tensor, witness: Tensor, clipped_basis: Tensor, value_range: Range) -> Tensor:
    """The pixels (B,H,W) where clipping `witness` (B,C,H,W) would not give the edit.

    Where its basis was clipped already, (B,H,W), the scene may be brighter than the witness knows.
    """
    edit, predicted = (shares(each.detach(), value_range, torch.float32).clamp(max=1) for each in (edited, witness))
    excess = edit - predicted
    return ~((excess.amin(1) >= -MISFIT) & ((excess.amax(1) <= MISFIT) | clipped_basis))
