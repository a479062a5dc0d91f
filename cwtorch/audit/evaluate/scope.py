"""Which pixels of a batch are audited, and how much each role weighs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas
from cwtorch.audit.images import check_device
from cwtorch.audit.roles import Layout, Roles, as_numbers, grid
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch_kernels.costs.op import costs_op

_WHOLE = grid(1, 1)


class Scope(NamedTuple):
    """R is the batch size, or 1 where all pairs are alike."""

    layout: Layout
    keep: Tensor | None
    """(R,H,W): the pixels that are in a role, not free, and known to every witness. None for all."""
    support: Tensor
    """(R,M): each role's divisor."""
    active: Tensor | None
    """(R,M): the roles with an audited pixel. None for all."""
    audited: Tensor
    """(R,): the share of the image that is audited."""


def checked_free(free: Any, edited: Tensor) -> Tensor | None:
    """`free` as (B,H,W). Any value other than 0 marks a pixel as free."""
    if free is None:
        return None
    pairs, _, height, width = edited.shape
    if not isinstance(free, Tensor) or free.shape not in ((pairs, height, width), (pairs, 1, height, width)):
        raise InputError(
            f"free was {described(free)}. Pass a mask of shape {pairs, height, width} or {pairs, 1, height, width}."
        )
    check_device("free", free, edited)
    return free[:, 0] if free.dim() == 4 else free


def check_roles(roles: Any, edited: Tensor | None = None) -> None:
    if not isinstance(roles, Roles):
        raise InputError(
            f"roles was {described(roles)}. Pass cw.grid(...), Roles.from_labels(...) or Roles.from_masks(...)."
        )
    if edited is not None:
        roles.check(edited.shape[0], edited.shape[2], edited.shape[3])


def grown(mask: Tensor, margin: int) -> Tensor:
    """Dilate (B,H,W) flags by a square that reaches `margin` pixels each way."""
    down, across = (min(margin, size) for size in mask.shape[1:])
    mask = torch.nn.functional.pad(mask, (across, across, down, down)) if margin else mask
    for dim, reach in ((1, down), (2, across)):
        window = 1
        while window <= 2 * reach:  # each pass doubles the window that a pixel stands for
            step = min(window, 2 * reach + 1 - window)
            size = mask.shape[dim] - step
            mask, window = mask.narrow(dim, 0, size) | mask.narrow(dim, step, size), window + step
    return mask


def _weigh(layout: Layout, keep: Tensor, dtype: torch.dtype) -> Tensor:
    """Each role's weight (R,M) on the pixels `keep`: their absolute error against black."""
    image = as_numbers(keep).expand(_larger(keep, layout.members), -1, -1)[:, None]
    black = image.new_zeros(image.shape[3]).expand(image.shape[0], 1, *image.shape[1:])
    ones = image.new_ones(1, layout.boxes.shape[1], dtype=dtype)
    members, boxes, table, _ = layout
    return costs_op(image, black, None, members, boxes, None, ones, None, "mae", table, False, [1.0, 0.0, 0.0, 1.0])[0][
        :, 0
    ]


def _larger(first: Tensor, second: Tensor) -> int:
    return second.shape[0] if first.shape[0] == 1 else first.shape[0]


def _unmasked(
    roles: Roles, atlas: Atlas | None, height: int, width: int, device: torch.device, dtype: torch.dtype
) -> tuple[Layout, Tensor | None, Tensor, bool]:
    """The layout, the pixels that are audited unless they are free, each role's full weight, and if a border is cut."""
    layout = roles.layout(height, width, device)
    members, known = layout.members, None if atlas is None else atlas.known(height, width, device)
    keep = None if known is None else known[None]
    if not layout.table:
        covered = members >= 0 if members.dim() == 3 else as_numbers(members).amax(1).bool()
        keep = covered if keep is None else covered & keep
    if layout.area is not None:
        full = layout.area.to(dtype)
    else:
        full = _weigh(layout, members.new_ones(1, height, width, dtype=torch.bool), dtype)
    return layout, keep, full, known is not None


def scope_of(
    roles: Roles,
    edited: Tensor,
    dtype: torch.dtype,
    free: Tensor | None,
    min_support: float,
    margin: int = 0,
    atlas: Atlas | None = None,
) -> Scope:
    """The scope of an audit of `edited`. `free` is (B,H,W), and `atlas` says which borders it cannot know."""
    height, width = edited.shape[2:]
    key = atlas, height, width, edited.device, dtype

    def build() -> Scope:
        layout, keep, full, bordered = roles.memo.get(key, lambda: _unmasked(roles, *key))
        if free is not None:
            fixed = ~grown(free.bool(), margin)
            keep = fixed if keep is None else fixed & keep
        if keep is None:
            whole = roles.cells is not None and roles.cells[0] <= height and roles.cells[1] <= width
            return Scope(layout, None, full.clamp(min=1), None if whole else full > 0, full.new_ones(1))
        weight = full if free is None and not bordered else _weigh(layout, keep, dtype)
        # A sliver's mean is noise, so it is diluted as if the role kept `min_support` of its weight.
        support = torch.where(weight > 0, torch.maximum(weight, min_support * full), 1)
        pixels = weight.sum(1) if layout.area is not None else _weigh(_WHOLE.layout(*key[1:4]), keep, dtype)[:, 0]
        return Scope(layout, keep, support, weight > 0, pixels / (height * width))

    return roles.memo.get((*key, min_support), build) if free is None else build()
