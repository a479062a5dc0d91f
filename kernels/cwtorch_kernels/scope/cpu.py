"""The Numba kernel for the pixels that a mask keeps. `reference.py` describes the ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, fetch, load, spec, store
from cwtorch_kernels.jit import Kernel, Launch, specialised
from cwtorch_kernels.operands import Addresses, Steps, addresses, column_step, reading, steps
from cwtorch_kernels.scope.cpu_weights import prepare_weigh_roles
from cwtorch_kernels.scope.reference import FAINTEST_MARK

__all__ = ["prepare_keep_pixels", "prepare_weigh_roles"]

BYTES = 32
FLAGS = spec(torch.bool, lanes=BYTES)


@specialised
def _kernel(free_spec: str, floating: bool) -> Kernel:
    def keep_pixels(start: int, stop: int, scratch: View, sizes: View, f: Steps, c: Steps, at: Addresses) -> None:
        """Marks go into a plane with a clear margin, where they spread as in the reference."""
        height, width, down, across, pitch = sizes
        free, covered, out = buffer((at[0], f[0]), free_spec), buffer((at[1], c[0]), FLAGS), buffer((at[2], 0), FLAGS)
        plane, size = buffer((scratch[0], 0), FLAGS), (height + 2 * down) * pitch
        for b in range(start, stop):
            for slot in range(size if down else 0):
                plane[slot] = 0
            for y in range(height):
                for x in range(0, width, BYTES):
                    values = fetch(free, b * f[1] + y * f[2] + x * f[3])
                    marked = values > FAINTEST_MARK if floating else values != 0
                    store(plane, (y + down) * pitch + across + x, marked, width - x if down else BYTES)
            for reach, stride in ((down, pitch), (across, 1)):
                window = 1
                while window <= 2 * reach:
                    step = window if 2 * window <= 2 * reach + 1 else 2 * reach + 1 - window
                    for slot in range(0, size - step * stride, BYTES):
                        store(plane, slot, load(plane, slot) | load(plane, slot + step * stride), BYTES)
                    window += step
            for y in range(height):
                for x in range(0, width, BYTES):
                    kept = load(plane, y * pitch + x) == 0
                    kept = kept & (fetch(covered, b * c[1] + y * c[2] + x) != 0) if at[1] else kept
                    slot = (b * height + y) * width + x  # the next row overwrites the excess
                    store(out, slot, kept, stop * height * width - slot)

    return keep_pixels


@reading(("free", "covered"), free=4, covered=1)
def prepare_keep_pixels(free: Tensor, covered: Tensor | None, *, margin: int) -> Callable[..., Tensor]:
    shape, floating = free.shape, free.is_floating_point()
    (pairs, height, width), (down, across) = shape, (min(margin, size) for size in shape[1:])
    pitch = -(-(width + 2 * across) // BYTES) * BYTES
    kernel = _kernel(spec(free.dtype, torch.float32 if floating else None, column_step(free), BYTES), floating)
    run = Launch(kernel, pairs, free.numel(), (((height + 2 * down) * pitch + 2 * BYTES) // 8,))
    layouts = (height, width, down, across, pitch), steps(free), steps(covered, 3)

    def launch(free: Tensor, covered: Tensor | None) -> Tensor:
        keep = empty(shape, torch.bool)
        run(*layouts, addresses((free, covered, keep)))
        return keep

    return launch
