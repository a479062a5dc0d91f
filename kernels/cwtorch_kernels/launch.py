"""Launches a Triton kernel repeatedly, with as little Python as possible."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

LONGEST_GRID = (2**31 - 1, 65535, 65535)


class Launcher:
    """A kernel with its grid and all its arguments but the first few, which are tensors, tuples of them, or None.

    The first call goes through Triton's JIT, which inspects every argument to find the right compiled kernel. Later
    calls go straight to that kernel, on the current stream, in under half the time. So each tensor must keep what the
    kernel was specialised on: its device, its dtype, whether it is None, and whether its address is a multiple of 16.
    Tensors of one `dispatch.signature` do, and so do fresh allocations; the slices of a tensor in a loop may not.

    Args:
        grid: one to three sizes.
        fixed: the kernel's other parameters by name, and options such as `num_warps`. They hold no tensor. A float is
            passed in 32 bits unless its parameter is annotated `tl.float64`. A tuple holds only tuples, or none: in a
            mixed one, Triton 3.6 turns a nested 1 into None after the kernel's first loop or branch. Nor can it
            compile `is None` on a tuple that holds None or 1.
    """

    __slots__ = ("_compiled", "_fixed", "_grid", "_kernel")

    def __init__(self, kernel: Any, grid: tuple[int, ...], /, **fixed: Any) -> None:
        if any(size > limit for size, limit in zip(grid, LONGEST_GRID, strict=False)):
            raise ValueError(f"A GPU cannot launch a grid of {grid}. Use a smaller batch.")
        if fixed.get("num_warps", 4) not in (1, 2, 4, 8, 16):  # the interpreter would not notice
            raise ValueError(f"num_warps was {fixed['num_warps']}, and must be 1, 2, 4, 8 or 16.")
        if mixed := [name for name, value in fixed.items() if _is_mixed(value)]:
            raise TypeError(f"{', '.join(mixed)} must hold only tuples, or none.")
        self._kernel, self._grid, self._fixed = kernel, (*grid, 1, 1)[:3], fixed
        self._compiled: tuple[Any, ...] | None = None

    def __call__(self, *tensors: Any) -> None:
        if self._compiled is None:
            self._launch_through_jit(tensors)
            return
        run, x, y, z, current_stream, device, function, metadata, fixed, _ = self._compiled
        # As `JITFunction.run` ends, but with no hooks for Triton's own profiler.
        run(x, y, z, current_stream(device), function, metadata, None, None, None, *tensors, *fixed)

    def _launch_through_jit(self, tensors: tuple[Any, ...]) -> None:
        compiled = self._kernel[self._grid](*tensors, **self._fixed)
        if compiled is None:  # Triton's interpreter
            return
        driver = triton.runtime.driver.active
        rest = self._kernel.params[len(tensors) :]
        self._compiled = (
            *(compiled.run, *self._grid, driver.get_current_stream, driver.get_current_device()),
            *(compiled.function, compiled.packed_metadata, tuple(self._fixed.get(p.name, p.default) for p in rest)),
            compiled,  # which unloads its code when it is collected
        )


def _is_mixed(value: Any) -> bool:
    if not isinstance(value, tuple):
        return False
    return len({isinstance(each, tuple) for each in value}) > 1 or any(map(_is_mixed, value))


def allocator(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
    """A function that gives uninitialised, contiguous tensors on the device of `like`, which it does not keep."""
    steps = torch.empty(shape, device="meta").stride()  # `empty_strided` is a quarter faster than `empty`
    return partial(torch.empty_strided, tuple(shape), steps, dtype=dtype or like.dtype, device=like.device)


def broadcast_strides(tensor: Tensor | None) -> tuple[int, ...]:
    """Strides with 0 along each axis of size 1, so that any index there reads its one entry."""
    if tensor is None:
        return (0,)
    return tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
