"""The op that `reference.py` defines."""

from torch import Tensor

from cwtorch_kernels.dispatch import Op, recorded
from cwtorch_kernels.features import reference

FEATURE_DISTANCE = Op(reference.feature_distance, reference.allocate)


def feature_distance(edit: Tensor, witness: Tensor) -> Tensor:
    """The kernels have no backward pass, so the reference runs where a gradient is needed."""
    return (reference.feature_distance if recorded(edit, witness) else FEATURE_DISTANCE)(edit, witness)
