"""The named groups of arguments that several ops share.

Shapes: B pairs, Q witnesses, M roles, C×H×W images. R stands for B, or 1 where all pairs share a tensor; and K for Q,
or 1 where all witnesses do.
"""

from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """Roles on images of one size."""

    members: Tensor
    """(R,H,W) int32 labels, with -1 for no role; or (R,M,H,W) weights, bool or float32."""
    boxes: Tensor
    """(R,M,4) int32 top, bottom, left and right. They enclose the roles; an empty role has top ≥ bottom."""
    grid: tuple[int, ...]
    """(rows, columns), if the labels are cells in reading order with edges at floor(k · size / parts). Or else ()."""
    area: Tensor | None = None
    """(R,M) pixels in each role; None for weights."""


class Witnesses(NamedTuple):
    """Witness images, or the sources and the warps that a kernel applies to them."""

    images: Tensor
    """(B,Q,C,H,W); or (B,C,H,W), which is one witness, or the source of `warps`."""
    warps: Tensor | None = None
    """(Q,6): the edit's pixel (x, y) shows the source's point (w₀x + w₁y + w₂, w₃x + w₄y + w₅)."""
    shifts: tuple[int, ...] = ()
    """If every warp moves whole pixels, (w₅, w₂) of each in turn. Or else ()."""


class Scope(NamedTuple):
    """Which pixels are audited. Witness q is judged on those that are in `keep` and in `known[q]`."""

    layout: Layout
    keep: Tensor | None
    """(R,H,W) bool: the pixels that are in a role and not free, as bytes of 0 and 1. None for all."""
    known: Tensor | None
    """(Q,H,2) int32: in each row, the first column that a warp can predict and one past the last. None for all.

    With `shifts`, these are exactly the pixels whose source lies inside the picture.
    """
    support: Tensor
    """(R,K,M): each role's divisor, in the working dtype. It is 0 where no pixel is audited."""
    pixels: Tensor | None = None
    """(R,K,P) int32, whose sum over P is the number of audited pixels. None if that is all, and no role is empty."""
    least_pixels: Tensor | None = None
    """(R,) int32: a witness with fewer audited pixels explains nothing."""


class PixelScale(NamedTuple):
    """How the numbers in an edit and in its witnesses map onto the value range."""

    gain: float = 1.0
    bias: float = 0.0
    """gain · edit + bias is in the witnesses' numbers."""
    low: float = 0.0
    span: float = 1.0
    """Of the range, in the witnesses' numbers."""


class Comparison(NamedTuple):
    """A batch of edits and their witnesses, as the cost kernels take them."""

    edited: Tensor
    witnesses: Witnesses
    scope: Scope
    loss: str
    """"rmse", "mae" or "max"."""
    pixel_scale: PixelScale = PixelScale()
    scales: Tensor | None = None
    """(Q,): a divisor for each witness's costs."""
    check_range: bool = False
