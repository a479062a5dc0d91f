"""The Numba kernel for label boxes. It visits each horizontal run of one label once."""

from collections.abc import Callable

from numba import int32
from torch import Tensor

from cwtorch_kernels.boxes.reference import blank
from cwtorch_kernels.buffers import View, buffer, fetch, view
from cwtorch_kernels.jit import run_ranges, specialised
from cwtorch_kernels.simd import LANES, bits, lowest, ramp


@specialised
def _kernel() -> Callable[..., None]:
    def enclose(start: int, stop: int, count: int, height: int, width: int, v: View, out: View) -> None:
        labels, boxes = buffer(v, "int32:int32:1"), buffer(out, "int32:int64:1")
        for row in range(start * height, stop * height):
            y, left, first = row % height, 0, row // height * count
            for x in range(0, width, LANES):
                columns, at = ramp(int32(x)), row * width + x
                ends = bits(fetch(labels, at) != fetch(labels, at + 1)) & bits(columns < width) | bits(
                    columns == width - 1
                )
                while ends:
                    right, ends = x + lowest(ends) + 1, ends & (ends - 1)
                    label = labels[row * width + left]
                    if 0 <= label < count:
                        box = 5 * (first + label)
                        boxes[box], boxes[box + 1] = min(boxes[box], y), y + 1
                        boxes[box + 2], boxes[box + 3] = min(boxes[box + 2], left), max(boxes[box + 3], right)
                        boxes[box + 4] += right - left
                    left = right

    return enclose


def label_boxes(labels: Tensor, count: int) -> Tensor:
    labels, boxes = labels.contiguous(), blank(labels, count)
    run_ranges(_kernel(), len(labels), labels.numel(), count, *labels.shape[1:], view(labels), view(boxes))
    return boxes
