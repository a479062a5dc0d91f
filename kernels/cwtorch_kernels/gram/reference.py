"""Regional Gram matrices in plain torch. This module defines the op.

    edited   (B,C,H,W)
    basis    (B,K,C,H,W)
    members, boxes, keep    as for the cost op
    split    whether each channel gets its own matrix, with a plane of ones before the edit
    ranges   the low end and span of the edit's numbers, then of the basis's

The planes are the basis images and then the edit, as shares of their range.
"""

import torch
from torch import Tensor

from cwtorch_kernels.costs.reference import pool


def allocate(edited: Tensor, basis: Tensor, members: Tensor, boxes: Tensor, *rest: object) -> Tensor:
    split = bool(rest[1])
    planes = basis.shape[1] + 1 + split
    shape = edited.shape[0], boxes.shape[1], edited.shape[1] if split else 1, planes, planes
    return edited.new_empty(shape, dtype=torch.float64)


def gram(
    edited: Tensor, basis: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, split: bool, ranges: list[float]
) -> Tensor:
    """(B,M,G,P,P): each role's weighted sum of the product of every two planes. G is C if `split`, or else 1."""
    out = allocate(edited, basis, members, boxes, keep, split)
    edit, planes = (edited.double() - ranges[0]) / ranges[1], ((basis.double() - ranges[2]) / ranges[3]).unbind(1)
    planes = (*planes, torch.ones_like(edit), edit) if split else (*planes, edit)
    if keep is not None:
        planes = tuple(torch.where(keep[:, None], plane, 0) for plane in planes)
    for i, left in enumerate(planes):
        for j, right in enumerate(planes[: i + 1]):
            products = (left * right).flatten(2)
            for group, product in enumerate(products.unbind(1) if split else [products.sum(1)]):
                out[:, :, group, i, j] = out[:, :, group, j, i] = pool(product, members, boxes.shape[1], False)
    return out
