"""The checked arguments of one audit, and how they are cut into parts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from cwtorch.atlas.base import Atlas
from cwtorch.audit.roles import Roles

CHUNK_CELLS = 1 << 26
"""A batch is audited in parts of at most this many costs."""
CHUNK_VALUES = {"cpu": 1 << 20, "cuda": 1 << 26}
"""The same for values of the edit, where images are rendered."""


class Batch(NamedTuple):
    """The checked arguments of one call."""

    atlas: Atlas
    source: Tensor
    edited: Tensor
    roles: Roles
    free: Tensor | None
    """(B,H,W)."""
    action: Tensor | None
    """(B,) indices into `atlas.actions`."""

    @property
    def allowed(self) -> Tensor | None:
        """(B,Q) flags on the witnesses of each pair's requested action."""
        return None if self.action is None else self.action[:, None] == self.atlas.owner_indices(self.action.device)

    def take(self, rows: slice | Tensor) -> "Batch":
        """Some pairs of the batch."""
        free, action = (None if each is None else each[rows] for each in (self.free, self.action))
        return Batch(self.atlas, self.source[rows], self.edited[rows], self.roles[rows], free, action)

    def parts(self, renders: bool = False) -> Iterator["Batch"]:
        """The batch in pieces small enough that memory does not grow with its size. A loss, too, may render."""
        atlas, (pairs, channels, _, _) = self.atlas, self.edited.shape
        size = CHUNK_CELLS // (len(atlas.names) * len(self.roles) * atlas.cell_size(channels))
        if renders or atlas.renders or (atlas.convex and not self.edited.is_cpu):
            size = min(size, CHUNK_VALUES["cpu" if self.edited.is_cpu else "cuda"] // math.prod(self.edited.shape[1:]))
        size = max(size, 1)
        if pairs <= size:
            yield self
            return
        # One split has one backward pass, where each slice would allocate a gradient for the whole batch.
        for index, (source, edited) in enumerate(zip(self.source.split(size), self.edited.split(size), strict=True)):
            yield self.take(slice(index * size, (index + 1) * size))._replace(source=source, edited=edited)
