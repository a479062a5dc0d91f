"""The op that `reference.py` defines. It passes no gradient: for one, call `.reference`."""

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.features import reference

feature_distance_op = Op(reference.feature_distance, reference.allocate)
