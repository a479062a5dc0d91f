"""The checked arguments of one audit."""

from collections.abc import Hashable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.audit import images
from cwtorch.audit.roles import Roles, checked_roles
from cwtorch.checks import described
from cwtorch.devices import same_device
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import eager, is_plain, signature
from cwtorch_kernels.select.op import Tally

Free = Tensor | Literal["find"] | None


class PairBatch(NamedTuple):
    source: Tensor
    edited: Tensor
    roles: Roles
    free: Tensor | None = None
    """(B,H,W)."""
    action: int | Tensor | None = None
    """An index into `atlas.actions`: one for all pairs, or (B,)."""

    @property
    def source_name(self) -> str:
        return "source" if self.source.dim() == 4 else "witnesses"

    def take(self, rows: slice | Tensor) -> "PairBatch":
        """Some pairs of the batch."""
        free = None if self.free is None else self.free[rows]
        action = self.action[rows] if isinstance(self.action, Tensor) else self.action
        return PairBatch(self.source[rows], self.edited[rows], self.roles[rows], free, action)

    def split(self, size: int) -> Iterator[tuple[slice, "PairBatch"]]:
        """The batch in parts of `size` pairs, each after its rows."""
        # One split has one backward pass, where each slice would allocate a gradient for the whole batch.
        for index, (source, edited) in enumerate(zip(self.source.split(size), self.edited.split(size), strict=True)):
            rows = slice(index * size, (index + 1) * size)
            yield rows, self.take(rows)._replace(source=source, edited=edited)


class Request(NamedTuple):
    """What is asked of one audit."""

    threshold: float = 0.0
    diagnostics: bool = False
    check_range: bool = True
    """If not, a pair that is far out of range is graded like any other, as a training loss needs."""
    tally: Tally | None = None
    """A metric's running sums, to which the pairs are added."""


def should_find(free: Any) -> bool:
    """Whether `free` asks for the area to be found. Any other text is refused later, like any bad mask."""
    return isinstance(free, str) and free == "find"


def call_signature(source: Any, edited: Any, free: Any, roles: Any) -> Hashable:
    """What decides whether arguments are sound, and how they are evaluated. None where that cannot be kept."""
    if not (eager() and is_plain(source) and is_plain(edited) and (free is None or is_plain(free))):
        return None
    if free is None and roles is None:
        return signature(source), signature(edited)
    own_roles = roles.signature() if isinstance(roles, Roles) else None
    if roles is not None and own_roles is None:
        return None
    return signature(source), signature(edited), signature(free), own_roles


def check_arguments(source: Any, edited: Any, free: Any, roles: Any, *, dims: int, value_range: Range) -> None:
    """Raise unless these belong together. Sources have `dims` axes."""
    images.check_pairs("source" if dims == 4 else "witnesses", source, dims, edited, value_range)
    pairs, _, height, width = edited.shape
    checked_roles(roles).check(pairs, height, width)
    if free is None:
        return
    shapes = (pairs, height, width), (pairs, 1, height, width)
    if not isinstance(free, Tensor) or free.shape not in shapes or free.is_complex() or free.layout != torch.strided:
        raise InputError(f"free was {described(free)}. Pass a mask of shape {shapes[0]} or {shapes[1]}, or 'find'.")
    same_device(free=free, edited=edited)


def as_plane(free: Tensor | None) -> Tensor | None:
    """A checked mask as (B,H,W)."""
    return free[:, 0] if free is not None and free.dim() == 4 else free
