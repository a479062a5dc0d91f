"""The images of one pair, as its explanation needs them."""

from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.audit.roles import Roles
from cwtorch_kernels.costs.reference import known_pixels, render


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


def with_warp(scene: Scene, *, source: Tensor, warp: Tensor, known: Tensor | None, best: int) -> Scene:
    """`scene` with the image of its witness, a `warp` of `source`, and with the pixels that the `best` witness knows.

    `known` is that of the scope, which `scene.keep` leaves out. This takes longer than an audit, so it is put off.
    """
    (_, height, width), audited = source.shape, scene.keep

    def keep_of(witness: int) -> Tensor | None:
        if known is None:
            return audited
        pixels = known_pixels(known[witness].cpu(), width)
        return pixels if audited is None else pixels & audited

    expected, keep = render(source, warp.cpu(), height, width, 0).float(), keep_of(scene.witness)
    return scene._replace(
        keep=keep_of(best), expected=expected if keep is None else expected.masked_fill(~keep, torch.nan)
    )


class Margin(NamedTuple):
    """A `free_margin` that was tried, the blocked roles that it cleared, and whether the pair then passed."""

    size: int
    roles: list[int]
    accepted: bool
