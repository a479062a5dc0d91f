"""The Numba kernel for connected areas: a forest in which every pixel points to an earlier one of its area."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cwtorch_kernels.areas.reference import allocate
from cwtorch_kernels.buffers import View, buffer
from cwtorch_kernels.cells.cpu import FLAGS, flat
from cwtorch_kernels.jit import inlined, run_ranges, specialised


@inlined
def _root(labels: Any, first: int, pixel: int) -> int:
    while labels[first + pixel] != pixel:
        labels[first + pixel] = pixel = labels[first + labels[first + pixel]]
    return pixel


@specialised
def _kernel() -> Callable[..., None]:
    def joined_pixels(start: int, stop: int, height: int, width: int, m: View, o: View) -> None:
        mask, labels = buffer(m, FLAGS), buffer(o, "int32:int32:1")
        for first in range(start * height * width, stop * height * width, height * width):
            for y in range(height):
                for pixel in range(y * width, (y + 1) * width):
                    at = first + pixel
                    beside = pixel > y * width and mask[at - 1] == mask[at]
                    labels[at] = labels[at - 1] if beside else pixel
                    if y and mask[at - width] == mask[at] and not (beside and mask[at - width - 1] == mask[at]):
                        ours, theirs = _root(labels, first, pixel), _root(labels, first, pixel - width)
                        labels[first + max(ours, theirs)] = min(ours, theirs)
            for at in range(first, first + height * width):
                labels[at] = labels[first + labels[at]]

    return joined_pixels


def label_areas(mask: Tensor) -> Tensor:
    out, mask = allocate(mask), mask.contiguous()
    run_ranges(_kernel(), len(mask), 32 * mask.numel(), *mask.shape[1:], flat(mask), flat(out))
    return out
