"""The Numba kernel for `reference.is_miniature`. Nearly every picture is cleared by one look at its middle."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, prefetch, spec
from cwtorch_kernels.jit import Kernel, Launch, inlined, specialised
from cwtorch_kernels.operands import Steps, steps
from cwtorch_kernels.select.reference import OFF_GRID
from cwtorch_kernels.simd import LANES, absolute, bits, count, floor, lane, ramp_like

AHEAD = 16
"""How many pictures ahead a middle is prefetched."""


@inlined
def _is_miniature(values: Any, origin: int, sizes: View, s: Steps, lanes: int, limits: Any) -> bool:
    (low, reach, step, rounding), first, varies, off_grid = limits, lane(fetch(values, origin), 0), 0, 0
    for row in range(sizes[0] * sizes[1] * sizes[2]):
        at = origin + row // (sizes[1] * sizes[2]) * s[2] + row // sizes[2] % sizes[1] * s[3] + row % sizes[2] * s[4]
        for x in range(0, sizes[3], lanes):
            value = fetch(values, at + x * s[5])
            live, steps = ramp_like(values, int32(0)) < min(sizes[3] - x, lanes), (value - low) / step
            if count(live & (absolute(value - low) <= reach)) < count(live):
                return False
            varies |= bits(live & (value != first))
            off_grid |= bits(live & (absolute(steps - floor(steps + 0.5)) > absolute(value) * rounding + OFF_GRID))
    return varies != 0 and off_grid != 0


@specialised
def _kernel(source_spec: str, lanes: int) -> Kernel:
    real = getattr(np, source_spec.split(":")[1])

    def find_miniatures(
        start: int, stop: int, sizes: View, s: Steps, middle: int, limits: tuple[float, ...], source: int, out: int
    ) -> None:
        values, flags = buffer((source, s[0]), source_spec), buffer((out, 0), "uint8:int64:1")
        typed = real(limits[0]), real(limits[1]), real(limits[2]), real(limits[3])
        for b in range(start, stop):
            prefetch(values, (b + AHEAD) * s[1] + middle)
            bright = middle >= 0 and bits(absolute(fetch(values, b * s[1] + middle) - typed[0]) > typed[1]) != 0
            flags[b] = not bright and _is_miniature(values, b * s[1], sizes, s, lanes, typed)

    return find_miniatures


def prepare_miniatures(source: Tensor, origin: float, reach: float, step: float) -> Callable[[int, int], None]:
    """A launch that takes the addresses of `source` and of a byte for each of its pictures."""
    (extent, by_pair, *strides), (height, width) = steps(source), source.shape[-2:]
    axes: list[tuple[int, int]] = []  # (stride, size), from the innermost on, joined where memory runs on
    for stride, size in sorted(axis for axis in zip(strides, source.shape[1:], strict=True) if axis[0]):
        joins = axes and axes[-1][0] * axes[-1][1] == stride
        axes.append((axes[-1][0], axes.pop()[1] * size) if joins else (stride, size))
    outer_first = [*axes, *[(0, 1)] * 4][3::-1]
    lanes = LANES if outer_first[3][0] == 1 else 1
    # The first look takes a whole vector, so the memory from the middle of a row to its end must be the picture's.
    runs_on = strides[-1] * width <= outer_first[3][1] and strides[-1] * (width // 2) >= lanes
    middle = height // 2 * strides[-2] + width // 2 * strides[-1] if lanes == 1 or runs_on else -1
    kernel = _kernel(spec(source.dtype, torch.promote_types(source.dtype, torch.float32), lanes=lanes), lanes)
    run = Launch(kernel, len(source), 512 * len(source))
    sizes, layout = tuple(size for _, size in outer_first), (extent, by_pair, *(stride for stride, _ in outer_first))
    limits = float(origin), float(reach), float(step), torch.finfo(source.dtype).eps / 2 / step
    return lambda source, out: run(sizes, layout, middle, limits, source, out)
