"""Roles: the protected regions of an image."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cwtorch.checks import described, names_of, whole_number
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.boxes.op import label_layout
from cwtorch_kernels.dispatch import eager, is_plain, signature
from cwtorch_kernels.inputs import Layout

MAX_ROLES = 1 << 20


class Roles:
    """M regions, which one witness must explain together. Build them with `grid`, `from_labels` or `from_masks`.

    They keep their own copy of the data, and follow the images to any device.
    """

    def __init__(
        self, count: int, names: Sequence[str] | None, cells: tuple[int, int] | None, members: Tensor | None
    ) -> None:
        if not 1 <= count <= MAX_ROLES:
            raise InputError(f"that makes {count:,} roles. Use 1 to {MAX_ROLES:,}, numbered from 0 without large gaps.")
        self._count, self.cells, self._members = count, cells, members
        self._names = None if names is None else names_of("names", names, count)
        self.memo = Memo()

    @classmethod
    def from_labels(
        cls, labels: Any, names: Sequence[str] | None = None, *, count: int | None = None, sync: bool = True
    ) -> "Roles":
        """One role per label, from (H,W) or (B,H,W) integers. -1 belongs to no role.

        There are `count` roles: by default one per name, or else the largest label plus one. With `sync=False`
        the labels are not read on the host: `count` or `names` is needed, and labels out of range have no role.

        >>> len(Roles.from_labels([[0, 0, 2], [-1, 1, 1]]))
        3
        """
        labels = torch.as_tensor(labels)
        if labels.dim() not in (2, 3) or labels.is_floating_point() or labels.is_complex():
            raise InputError(f"labels was {described(labels)}. Pass integers of shape (H,W) or (B,H,W).")
        labels = labels[None] if labels.dim() == 2 else labels
        if not labels.dtype.is_signed:
            labels = labels.to(torch.int32 if labels.element_size() < 4 else torch.int64)
        count = len(names) if count is None and names is not None else count
        if count is None or (sync and eager()):
            low, high = map(int, labels.aminmax()) if labels.numel() else (0, 0)
            count = max(high + 1, 1) if count is None else count
            if low < -1 or high >= count:
                raise InputError(
                    f"labels run from {low} to {high}. Number the {count} roles from 0, and use -1 for none."
                )
        else:
            labels = torch.where((labels >= 0) & (labels < count), labels, -1)
        return cls(
            whole_number("count", count, 1),
            names,
            None,
            labels.to(torch.int32, copy=True, memory_format=torch.contiguous_format),
        )

    @classmethod
    def from_masks(cls, masks: Any, names: Sequence[str] | None = None, *, sync: bool = True) -> "Roles":
        """One role per mask, from (M,H,W) or (B,M,H,W). Masks may overlap, and may be non-negative weights.

        With `sync=False` the weights are not read on the host, and one that is negative or not finite counts as 0.
        """
        masks = torch.as_tensor(masks).detach()
        if masks.dim() not in (3, 4) or masks.is_complex():
            raise InputError(f"masks was {described(masks)}. Pass masks of shape (M,H,W) or (B,M,H,W).")
        masks = masks[None] if masks.dim() == 3 else masks
        masks = masks.to(
            torch.bool if masks.dtype == torch.bool else torch.float32,
            copy=True,
            memory_format=torch.contiguous_format,
        )
        if masks.is_floating_point() and not (sync and eager()):
            masks = masks.nan_to_num(0, 0, 0).clamp(min=0)
        elif masks.is_floating_point() and masks.numel():
            low, high = map(float, masks.aminmax())
            if not 0 <= low <= high < torch.inf:
                raise InputError(f"masks has weights from {low:g} to {high:g}. Pass finite weights, 0 or more.")
        return cls(masks.shape[1], names, None, masks)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return "grid({}, {})".format(*self.cells) if self.cells else f"<{self._count} roles>"

    def __getitem__(self, pairs: int | slice | Tensor) -> "Roles":
        """The roles of some pairs of the batch. Shared roles give themselves."""
        if self._members is None or len(self._members) == 1:
            return self
        rows = pairs.to(self._members.device) if isinstance(pairs, Tensor) else pairs
        return Roles(self._count, self._names, None, self._members[[rows] if isinstance(rows, int) else rows])

    __iter__ = None  # or Python would iterate with __getitem__, for ever

    @cached_property
    def names(self) -> tuple[str, ...]:
        if self.cells:
            return tuple(f"row {i}, column {j}" for i in range(self.cells[0]) for j in range(self.cells[1]))
        return self._names or tuple(f"role {index}" for index in range(self._count))

    @property
    def is_named(self) -> bool:
        """Whether the names are the user's own."""
        return self._names is not None

    def check(self, pairs: int, height: int, width: int) -> None:
        """Raise unless these roles fit such a batch."""
        if self._members is None:
            return
        if self._members.shape[-2:] != (height, width):
            size = "×".join(map(str, self._members.shape[-2:]))
            raise InputError(f"roles are for {size} images, but these are {height}×{width}. Resize one, or use a grid.")
        self.check_count(pairs)

    def check_count(self, pairs: int) -> None:
        if self._members is not None and len(self._members) not in (1, pairs):
            raise InputError(
                f"roles are for {len(self._members)} images, not {pairs}. Pass one set per pair, or one for all."
            )

    def signature(self) -> Hashable:
        """Roles with equal signatures can share an evaluator, unless it is None."""
        if self._members is not None and not is_plain(self._members):
            return None
        return self._count, self.cells, signature(self._members)

    def layout(self, height: int, width: int, device: torch.device) -> Layout:
        return self.memo.get((height, width, device), lambda: self._layout(height, width, device))

    def _layout(self, height: int, width: int, device: torch.device) -> Layout:
        if self._members is None:
            assert self.cells is not None
            return _grid_layout(*self.cells, height, width, device)
        members = self._members.to(device)
        if members.dim() == 3:
            return label_layout(members, count=self._count)
        weights = as_numbers(members)
        extents = [*_extent(weights.amax(3) > 0), *_extent(weights.amax(2) > 0)]
        return Layout(members, boxes=torch.stack(extents, 2).int(), grid=())

    def masks(self, height: int, width: int, roles: Sequence[int] | None = None) -> Tensor:
        """The weights (R,M,H,W) of all roles, or of those listed; R is 1 unless each image has its own."""
        device = torch.device("cpu") if self._members is None else self._members.device
        members = self.layout(height, width, device).members
        chosen = torch.tensor(list(range(self._count) if roles is None else roles), dtype=torch.int64, device=device)
        return members[:, chosen] if members.dim() == 4 else members[:, None] == chosen[:, None, None]

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON and tensors from which `restore` rebuilds the roles."""
        config = {"count": self._count, "names": self._names, "grid": self.cells}
        return config, {} if self._members is None else {"members": self._members}

    @classmethod
    def restore(cls, config: dict[str, Any], tensors: dict[str, Tensor]) -> "Roles":
        return cls(config["count"], config["names"], config["grid"] and tuple(config["grid"]), tensors.get("members"))


def grid(rows: int, columns: int | None = None) -> Roles:
    """Rectangles in reading order, on images of any size: edges lie at floor(k · H / rows), and likewise across.

    >>> grid(2, 3).masks(3, 7)[0, 5].int().tolist()
    [[0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 1]]
    """
    cells = whole_number("rows", rows, 1), whole_number("columns", rows if columns is None else columns, 1)
    return Roles(cells[0] * cells[1], None, cells, None)


def _grid_layout(rows: int, columns: int, height: int, width: int, device: torch.device) -> Layout:
    def cut(parts: int, size: int) -> tuple[Tensor, Tensor]:
        """The edges, and the part that each pixel lies in."""
        edges = torch.arange(parts + 1, device=device) * size // parts
        return edges.int(), ((torch.arange(1, size + 1, device=device) * parts - 1) // size).int()

    (ys, row), (xs, column) = cut(rows, height), cut(columns, width)
    boxes = torch.stack(torch.broadcast_tensors(ys[:-1, None], ys[1:, None], xs[:-1], xs[1:]), 2)
    labels, area = (row[:, None] * columns + column)[None], ys.diff()[:, None] * xs.diff()
    return Layout(labels, boxes=boxes.view(1, -1, 4), grid=(rows, columns), area=area.view(1, -1))


def as_numbers(masks: Tensor) -> Tensor:
    """Flags as bytes, which torch reduces many times faster; weights as they are."""
    if masks.dtype != torch.bool:
        return masks
    return masks.view(torch.uint8) if eager() else masks.to(torch.uint8)


def _extent(present: Tensor) -> tuple[Tensor, Tensor]:
    """The first and one past the last True along the last axis; (size, 0) where there is none."""
    size = present.shape[-1]
    index = torch.arange(size, device=present.device)
    return torch.where(present, index, size).amin(-1), torch.where(present, index + 1, 0).amax(-1)


def checked_roles(roles: Any) -> Roles:
    if not isinstance(roles, Roles):
        raise InputError(
            f"roles was {described(roles)}. Pass cw.grid(...), Roles.from_labels(...) or Roles.from_masks(...)."
        )
    return roles
