"""The selection op. `reference.py` describes the arguments. It passes no gradient."""

from cwtorch_kernels.certify import reference
from cwtorch_kernels.dispatch import Op

certify_op = Op(reference.certify, lambda costs, *rest: reference.allocate(costs, rest[-1]))
