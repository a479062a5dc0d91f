"""Connected areas in plain torch. This module defines the op."""

import torch
from torch import Tensor
from torch.nn import functional as F


def label_areas(mask: Tensor) -> Tensor:
    """(B,H,W) int32: for each pixel, the index in its image of the first pixel of its area.

    An area is a set of pixels with the same flag that touch by their sides, so holes are areas too. Unlike the kernels,
    this reads a flag on the host in each round.
    """
    labels = torch.arange(mask.shape[1] * mask.shape[2], device=mask.device).view(mask.shape[1:]).expand(mask.shape)
    flags, (height, width) = F.pad(mask.int(), (1, 1, 1, 1), value=-1), mask.shape[1:]
    while True:
        around, least = F.pad(labels, (1, 1, 1, 1)), labels
        for y, x in ((0, 1), (1, 0), (1, 2), (2, 1)):
            joined = flags[:, y : y + height, x : x + width] == mask
            least = torch.where(joined, least.minimum(around[:, y : y + height, x : x + width]), least)
        if torch.equal(least, labels):
            return labels.int().contiguous()
        # Each label takes the least that any of its pixels saw, so the rounds are few.
        least = least.flatten(1).scatter_reduce(1, labels.flatten(1), least.flatten(1), "amin")
        labels = least.gather(1, least).view(mask.shape)


def allocate(mask: Tensor) -> Tensor:
    return mask.new_empty(mask.shape, dtype=torch.int32)
