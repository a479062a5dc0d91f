"""The ops that turn a mask into a scope. `reference.py` describes them. They pass no gradient."""

from torch import Tensor

from cwtorch_kernels.dispatch import Launches, Op
from cwtorch_kernels.inputs import Layout
from cwtorch_kernels.scope import reference
from cwtorch_kernels.scope.reference import Weights

KEEP_PIXELS = Op(reference.keep_pixels, reference.allocate_keep)
WEIGH_ROLES = Op(reference.weigh_roles, reference.allocate_weights, fields=Weights)


def keep_pixels(free: Tensor, *, covered: Tensor | None, margin: int, launches: Launches | None = None) -> Tensor:
    return KEEP_PIXELS(free, covered, margin=margin, launches=launches)


def weigh_roles(
    layout: Layout,
    *,
    full: Tensor,
    keep: Tensor | None = None,
    known: Tensor | None = None,
    min_support: float = 0.0,
    launches: Launches | None = None,
) -> Weights:
    tensors = full, layout.members, layout.boxes, keep, known
    return WEIGH_ROLES(*tensors, grid=layout.grid, min_support=min_support, launches=launches)
