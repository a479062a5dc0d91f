"""The bounding-box op. `reference.py` describes the arguments."""

from cwtorch_kernels.boxes import reference
from cwtorch_kernels.dispatch import Op

boxes_op = Op(reference.label_boxes, reference.blank)
