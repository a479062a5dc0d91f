"""Which pixels of a batch are audited, and how much each role weighs."""

from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.audit.roles import Roles, as_numbers
from cwtorch.audit.settings import Settings
from cwtorch_kernels.costs.reference import known_pixels
from cwtorch_kernels.dispatch import Launches
from cwtorch_kernels.inputs import Scope
from cwtorch_kernels.scope.op import keep_pixels, weigh_roles

LEAST_PIXELS = 32
"""No witness is judged on fewer pixels than this, or than one in this many of a tiny image."""


class Unmasked(NamedTuple):
    """What follows from the roles, the atlas and the size of the images."""

    scope: Scope
    full: Tensor
    """(R,M): each role's whole weight."""


def unmasked(
    settings: Settings, roles: Roles, size: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> Unmasked:
    """The scope with no free pixel. The roles keep it."""

    def build() -> Unmasked:
        layout, known = roles.layout(*size, device), settings.atlas.known(*size, device)
        members, count = layout.members, len(roles)
        covered = None if layout.grid else members >= 0 if members.dim() == 3 else as_numbers(members).amax(1).bool()
        if layout.area is None:
            support, pixels = weigh_roles(
                layout, full=members.new_zeros(len(members), count, dtype=dtype), keep=covered
            )
        else:
            support, pixels = layout.area[:, None].to(dtype), layout.area[:, None]
        full, least = support[:, 0], _least_pixels(pixels, settings.min_audited, size, is_whole=covered is None)
        if known is not None:
            support, pixels = weigh_roles(
                layout, full=full, keep=covered, known=known, min_support=settings.min_support
            )
        elif layout.grid and layout.grid[0] <= size[0] and layout.grid[1] <= size[1]:
            return Unmasked(Scope(layout, None, None, support, None, least), full)
        return Unmasked(Scope(layout, covered, known, support, pixels, least), full)

    return roles.memo.get((settings.atlas, size, device, dtype, settings.min_support, settings.min_audited), build)


def _least_pixels(pixels: Tensor, share: float, size: tuple[int, int], *, is_whole: bool) -> Tensor:
    """(R,): the floor on a witness's pixels, for roles that cover `pixels` (R,1,P); if `is_whole`, the whole image."""
    area = size[0] * size[1]
    fewest = min(LEAST_PIXELS, area / LEAST_PIXELS) if share else 1
    if is_whole:
        return pixels.new_full((1,), int(max(share * area, fewest, 1)))
    return (share * pixels.sum((1, 2))).clamp(min=max(fewest, 1)).int()


def masked(base: Unmasked, free: Tensor, *, margin: int, min_support: float, launches: Launches | None = None) -> Scope:
    """The scope without the `free` pixels (B,H,W), grown by `margin`."""
    layout, covered, known, _, _, least_pixels = base.scope
    keep = keep_pixels(free, covered=covered, margin=margin, launches=launches)
    weights = weigh_roles(layout, full=base.full, keep=keep, known=known, min_support=min_support, launches=launches)
    return Scope(layout, keep, known, weights.support, weights.pixels, least_pixels)


def of_witness(scope: Scope, witness: int) -> Scope:
    """The scope of one witness, with the pixels that it knows folded into `keep`."""
    if scope.known is None:
        return scope
    assert scope.pixels is not None
    keep = known_pixels(scope.known[witness, None], scope.layout.members.shape[-1])
    support, pixels = (each[:, witness, None].contiguous() for each in (scope.support, scope.pixels))
    keep = keep if scope.keep is None else keep & scope.keep
    return scope._replace(keep=keep, known=None, support=support, pixels=pixels)


def of_any_witness(scope: Scope) -> Scope | None:
    """A scope whose `keep` holds the pixels that some witness is judged on. None if all have the same pixels."""
    if scope.known is None:
        return None
    height, width = scope.layout.members.shape[-2:]
    first, end = scope.known.long().clamp(0, width).permute(2, 1, 0)
    spans = (first < end).int()
    edges = spans.new_zeros(height, width + 1).scatter_add(1, first, spans).scatter_add(1, end, -spans)
    keep = edges.cumsum(1)[None, :, :width] > 0
    return scope._replace(keep=keep if scope.keep is None else keep & scope.keep, known=None)
