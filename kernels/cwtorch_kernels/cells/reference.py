"""Cell moments in plain torch. This module defines the ops; `inputs.py` has the shapes.

A cell is a square of `side` pixels. Those of the last row and column may reach past the image, where no pixel is kept.
Fitting a warp and the adaptive loss read the pixels only through these moments, so their other work does not grow with
the image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

KEPT, EDIT_VARIANCE, WITNESS_VARIANCE, ERROR_VARIANCE, MEANS = range(5)
"""The planes: the share of a cell that is kept; the variances of the two images and of their difference, each
averaged over channels; and then the C means of the edit and the C means of the witness."""


def block_sums(planes: Tensor, side: int) -> Tensor:
    """(B,P,H,W) summed over squares, as (B,P,⌈H/side⌉,⌈W/side⌉)."""
    padded = F.pad(planes, (0, -planes.shape[3] % side, 0, -planes.shape[2] % side))
    return F.avg_pool2d(padded, side, divisor_override=1)


def enlarged(planes: Tensor, side: int, height: int, width: int) -> Tensor:
    """(...,h,w) with each entry repeated over a square, cut to (...,height,width)."""
    squares = planes[..., :, None, :, None].expand(*planes.shape[:-1], side, planes.shape[-1], side)
    return squares.flatten(-2).flatten(-3, -2)[..., :height, :width]


def blurred(planes: Tensor, taps: Sequence[int]) -> Tensor:
    """Weighted sums over a window that is `taps` each way, with zeros outside."""
    (height, width), reach = planes.shape[-2:], len(taps) // 2
    planes = F.pad(planes, (reach,) * 4)
    for dim, size in ((-1, width), (-2, height)):
        first, *rest = (weight * planes.narrow(dim, at, size) for at, weight in enumerate(taps))
        planes = sum(rest, first)
    return planes


def means_of(cells: Tensor) -> tuple[Tensor, Tensor]:
    """The edit and the witness with a pixel for each cell."""
    edit, witness = cells[:, MEANS:].chunk(2, 1)
    return edit, witness


def cell_moments(edited: Tensor, witness: Tensor, keep: Tensor | None, *, side: int, ranges: Sequence[float]) -> Tensor:
    """(B,4+2C,h,w): the moments of the pixels in `keep`, in shares of the range. A cell with none holds zeros.

    `ranges` is the low end and span of the edit's numbers, then of the witness's. The result is float32 unless an image
    is float64.
    """
    dtype = _working_dtype(edited, witness)
    kept = (torch.ones_like(edited[:1, 0], dtype=torch.bool) if keep is None else keep)[:, None]
    edit = torch.where(kept, (edited.to(dtype) - ranges[0]) / ranges[1], 0)
    other = torch.where(kept, (witness.to(dtype) - ranges[2]) / ranges[3], 0)
    count = block_sums(kept.to(dtype), side)

    def mean(planes: Tensor) -> Tensor:
        return block_sums(planes, side) / count.clamp(min=1)

    def variance(planes: Tensor, means: Tensor) -> Tensor:
        centres = enlarged(means, side, *kept.shape[2:])
        return mean(torch.where(kept, planes - centres, 0).square().mean(1, keepdim=True))

    edit_means, other_means = mean(edit), mean(other)
    planes = [
        (count / side**2).expand(len(edit), -1, -1, -1),
        variance(edit, edit_means),
        variance(other, other_means),
        variance(edit - other, edit_means - other_means),
    ]
    return torch.cat([*planes, edit_means, other_means], 1).contiguous()


def cell_gradient(
    slopes: Tensor,
    cells: Tensor,
    image: Tensor,
    other: Tensor,
    keep: Tensor | None,
    *,
    side: int,
    ranges: Sequence[float],
    of_witness: bool,
) -> Tensor:
    """(B,C,H,W): the gradient in `image` of the sum of `slopes` · `cells`.

    `image` is the edit and `other` the witness, or the other way round; `ranges` has the numbers of `image` first.
    """
    channels, first = image.shape[1], int(of_witness)
    each = 1 / ((cells[:, KEPT, None] * side**2).clamp(min=1) * ranges[1])
    on_own, on_gap = (2 / channels * each * slopes[:, at, None] for at in (EDIT_VARIANCE + first, ERROR_VARIANCE))
    own, others = means_of(cells)[first], means_of(cells)[1 - first]
    constant = each * means_of(slopes)[first] - on_own * own - on_gap * (own - others)
    constant, on_own, on_gap = (enlarged(planes, side, *image.shape[2:]) for planes in (constant, on_own, on_gap))
    kept = (torch.ones_like(image[:1, 0], dtype=torch.bool) if keep is None else keep)[:, None]
    own = torch.where(kept, (image.to(cells.dtype) - ranges[0]) / ranges[1], 0)
    others = torch.where(kept, (other.to(cells.dtype) - ranges[2]) / ranges[3], 0)
    gradient = constant + on_own * own + on_gap * (own - others)
    # A pair with NaN has no slopes, and must get no gradient.
    return torch.where(kept & gradient.isfinite(), gradient, 0).contiguous()


def allocate_gradient(slopes: Tensor, cells: Tensor, image: Tensor, *_: object, **__: object) -> Tensor:
    return cells.new_empty(image.shape)


def _working_dtype(edited: Tensor, witness: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (edited.dtype, witness.dtype) else torch.float32


def allocate(edited: Tensor, witness: Tensor, keep: Tensor | None, *, side: int, **_: object) -> Tensor:
    pairs, channels, height, width = edited.shape
    shape = pairs, MEANS + 2 * channels, -(-height // side), -(-width // side)
    return edited.new_empty(shape, dtype=_working_dtype(edited, witness))
