"""The op that `reference.py` defines."""

from torch import Tensor

from cwtorch_kernels.areas import reference
from cwtorch_kernels.dispatch import Op

LABEL_AREAS = Op(reference.label_areas, reference.allocate)


def label_areas(mask: Tensor) -> Tensor:
    return LABEL_AREAS(mask)
