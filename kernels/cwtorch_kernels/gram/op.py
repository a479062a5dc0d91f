"""The Gram op. `reference.py` describes it. It passes no gradient."""

from torch import Tensor

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.gram import reference
from cwtorch_kernels.inputs import Layout

GRAM = Op(reference.gram, reference.allocate)


def role_grams(
    edited: Tensor, basis: Tensor, layout: Layout, *, keep: Tensor | None, split: bool, ranges: tuple[float, ...]
) -> Tensor:
    return GRAM(edited, basis, layout.members, layout.boxes, keep, split=split, ranges=ranges)
