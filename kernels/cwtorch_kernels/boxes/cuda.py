"""The Triton kernel for label boxes. Only the two ends of a horizontal run of one label touch its box."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.boxes.reference import blank
from cwtorch_kernels.launch import Launcher

BLOCK = 1024


@triton.jit
def enclose(
    labels: tl.tensor, boxes: tl.tensor, size: tl.int64, count: int, height: int, width: int, BLOCK: tl.constexpr
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % width).to(tl.int32), (pixel // width % height).to(tl.int32)
    label = tl.load(labels + pixel, pixel < size, other=-1)
    counted = (label >= 0) & (label < count)
    starts = counted & (tl.load(labels + pixel - 1, counted & (x > 0), other=-1) != label)
    ends = counted & (tl.load(labels + pixel + 1, counted & (x < width - 1), other=-1) != label)
    box = boxes + 5 * (pixel // width // height * count + label)
    tl.atomic_min(box, y, starts, sem="relaxed")
    tl.atomic_max(box + 1, y + 1, starts, sem="relaxed")
    tl.atomic_min(box + 2, x, starts, sem="relaxed")
    tl.atomic_max(box + 3, x + 1, ends, sem="relaxed")
    tl.atomic_add(box + 4, tl.where(ends, x + 1, 0) - tl.where(starts, x, 0), starts | ends, sem="relaxed")


def prepare_label_boxes(labels: Tensor, count: int) -> Callable[..., Tensor]:
    size, (height, width) = labels.numel(), labels.shape[1:]
    run = Launcher(
        enclose, (triton.cdiv(size, BLOCK),), size=size, count=count, height=height, width=width, BLOCK=BLOCK
    )

    def launch(labels: Tensor, *_: object) -> Tensor:
        boxes = blank(labels, count)
        run(labels.contiguous(), boxes)
        return boxes

    return launch
