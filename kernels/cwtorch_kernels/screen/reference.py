"""The all-pairs screen in plain torch. This module defines the op.

Shapes: S sources, N candidates, Q witnesses, M roles. `members`, `boxes`, `keep` and `loss` are those of the cost
op, by source.

    witnesses   (S,Q,C,H,W) and candidates (N,C,H,W), contiguous, of one dtype: float32 or float64
    limits      (S,Q,M,2): a cell surely passes if its pooled error is at most the first, and may if at most the second
    order       (S,M) int64: the order in which to try the roles. It affects only the speed
"""

import torch
from torch import Tensor

from cwtorch_kernels.costs.reference import pixel_errors, pool

REJECTED, UNSURE, ACCEPTED = range(3)


def screen(
    witnesses: Tensor,
    candidates: Tensor,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    limits: Tensor,
    order: Tensor,
    loss: str,
    exceptions: int,
) -> Tensor:
    """(S,N) uint8: whether some witness with finite errors passes in all roles but `exceptions`, or may."""
    states = blank(witnesses, candidates)
    for source, images in enumerate(witnesses):
        for image, bars in zip(images, limits[source], strict=True):
            gap = candidates - image if keep is None else torch.where(keep[source % len(keep)], candidates - image, 0)
            pooled = pool(pixel_errors(gap, loss), members[source % len(members), None], len(bars), loss == "max")
            passes = ((pooled[:, :, None] > bars).sum(1) <= exceptions) & pooled.isfinite().all(1, keepdim=True)
            states[source] = torch.maximum(states[source], passes.sum(1).byte())
    return states


def blank(witnesses: Tensor, candidates: Tensor, *_: object) -> Tensor:
    return witnesses.new_zeros(witnesses.shape[0], candidates.shape[0], dtype=torch.uint8)
