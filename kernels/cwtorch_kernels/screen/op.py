"""The all-pairs screen. `reference.py` describes the arguments."""

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.screen import reference

screen_op = Op(reference.screen, reference.blank)
