"""The Gram op. `reference.py` describes the arguments. It passes no gradient."""

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.gram import reference

gram_op = Op(reference.gram, reference.allocate)
