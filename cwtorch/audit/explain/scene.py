"""The images of one pair, as its explanation needs them."""

from typing import NamedTuple

from torch import Tensor

from cwtorch.audit.roles import Roles


class Scene(NamedTuple):
    """What the picture shows. Images are (C,H,W), on the CPU, with black at 0 and white at 1."""

    source: Tensor
    source_title: str
    edited: Tensor
    roles: Roles
    keep: Tensor | None
    """(H,W): the audited pixels. None for all."""
    excess: Tensor | None = None
    """(H,W), for the adaptive loss: the error around each pixel, but for that of position, in the threshold's units."""
    expected: Tensor | None = None
    """The image of `witness`, NaN where it is not known. None for a convex atlas, or if only your code renders it."""
    witness: int = 0
    free: Tensor | None = None
    """(H,W): the mask or the found area, with its margin."""


class Margin(NamedTuple):
    """A `free_margin` that was tried, the blocked roles that it cleared, and whether the pair then passed."""

    size: int
    roles: list[int]
    accepted: bool
