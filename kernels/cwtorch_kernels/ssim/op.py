"""The op that `reference.py` defines. It passes no gradient: for one, call `.reference`."""

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.ssim import reference

dissimilarity_op = Op(reference.dissimilarity, reference.allocate)
