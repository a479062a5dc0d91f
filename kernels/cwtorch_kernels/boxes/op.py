"""The bounding-box op. `reference.py` describes it."""

from torch import Tensor

from cwtorch_kernels.boxes import reference
from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.inputs import Layout

LABEL_BOXES = Op(reference.label_boxes, reference.blank)


def label_layout(labels: Tensor, *, count: int) -> Layout:
    found = LABEL_BOXES(labels, count=count)
    return Layout(labels, boxes=found[..., :4].contiguous(), grid=(), area=found[..., 4].contiguous())
