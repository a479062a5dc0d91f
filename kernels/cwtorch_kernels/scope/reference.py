"""Audited pixels and roles' divisors in plain torch. This module defines the ops; `inputs.py` has the shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch_kernels.costs.reference import known_pixels, pool

FAINTEST_MARK = 0.02
"""A float mask frees a pixel above this value. The tail of a sigmoid or a blur never quite reaches 0."""
BAND = 64
"""Audited pixels are counted in bands of this many rows, so that no GPU program has to read a whole mask."""


class Weights(NamedTuple):
    support: Tensor
    """(R,K,M), in the dtype of `full`."""
    pixels: Tensor
    """(R,K,⌈H/BAND⌉) int32."""


def keep_pixels(free: Tensor, covered: Tensor | None, *, margin: int) -> Tensor:
    """(B,H,W) bool: the `covered` pixels (R,H,W) with no free pixel in the square that reaches `margin` each way.

    `free` is (B,H,W), of any real dtype and strides. Flags and integers mark with any value but 0.
    """
    marked = free.float() > FAINTEST_MARK if free.is_floating_point() else free.bool()
    down, across = (min(margin, size) for size in free.shape[1:])
    marked = torch.nn.functional.pad(marked, (across, across, down, down))
    for dim, reach in ((1, down), (2, across)):
        window = 1
        while window <= 2 * reach:  # each pass doubles the window that a pixel stands for
            step = min(window, 2 * reach + 1 - window)
            size = marked.shape[dim] - step
            marked, window = marked.narrow(dim, 0, size) | marked.narrow(dim, step, size), window + step
    return (~marked if covered is None else covered & ~marked).contiguous()


def weigh_roles(
    full: Tensor,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    known: Tensor | None,
    *,
    grid: Sequence[int],
    min_support: float,
) -> Weights:
    """Each role's divisor under each witness, and how many pixels the witness is judged on.

    The divisor is the role's weight on the audited pixels, but at least `min_support` of its `full` weight (R,M), since
    a sliver's mean is noise. It is 0 if no pixel is left. A pixel in `keep` is counted whether or not it is in a role.
    """
    (height, width), weights, pixels = members.shape[-2:], [], []
    keep = members.new_ones(1, height, width, dtype=torch.bool) if keep is None else keep
    keep = keep.expand(_rows(members, keep), -1, -1)
    for rows in [None] if known is None else known.unbind():
        audited = keep if rows is None else keep & known_pixels(rows, width)
        weights.append(pool(audited.flatten(1).to(full.dtype), members, boxes.shape[1], largest=False))
        by_row = torch.nn.functional.pad(audited.sum(2), (0, -height % BAND))
        pixels.append(by_row.unflatten(1, (-1, BAND)).sum(2).int())
    weight = torch.stack(weights, 1)
    return Weights(torch.where(weight > 0, weight.maximum(min_support * full[:, None]), 0), torch.stack(pixels, 1))


def _rows(members: Tensor, keep: Tensor | None) -> int:
    return members.shape[0] if keep is None or keep.shape[0] == 1 else keep.shape[0]


def allocate_keep(free: Tensor, *_: object, **__: object) -> Tensor:
    return free.new_empty(free.shape, dtype=torch.bool)


def allocate_weights(
    full: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, known: Tensor | None, **_: object
) -> Weights:
    shape, bands = (_rows(members, keep), 1 if known is None else known.shape[0]), -(-members.shape[-2] // BAND)
    return Weights(full.new_empty(*shape, boxes.shape[1]), full.new_empty(*shape, bands, dtype=torch.int32))
