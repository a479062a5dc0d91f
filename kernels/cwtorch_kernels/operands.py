"""What the prepared launches of Numba kernels share: tensors as a fixed layout, and an address at each call."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from cwtorch_kernels.simd import LANES, WIDE

R = TypeVar("R")
Prepare = Callable[..., Callable[..., R]]
Steps = tuple[int, ...]
"""(elements from the first to past the last, *strides). An axis of one entry has a stride of 0, so it broadcasts."""
Addresses = tuple[int, ...]
ANY_STRIDES = -1


def steps(tensor: Tensor | None, dims: int = 1) -> Steps:
    """For None, the zeros of a tensor with `dims` axes."""
    if tensor is None:
        return (0,) * (1 + dims)
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum((size - 1) * step for size, step in axes), *(step if size > 1 else 0 for size, step in axes)


def addresses(tensors: Sequence[Tensor | None]) -> Addresses:
    """0 stands for None."""
    return tuple([0 if each is None else each.data_ptr() for each in tensors])


def lanes_for(working: torch.dtype) -> int:
    """The lanes in which to stream rows. Short rows take the same, since each choice is a kernel to compile."""
    return WIDE if working == torch.float32 else LANES


def column_step(tensor: Tensor) -> int:
    return tensor.stride(-1) if tensor.shape[-1] > 1 else 1


def readable(tensor: Tensor, widest_step: int) -> Tensor:
    """`tensor`, copied if the pixels of a row lie further apart than a kernel can read."""
    return tensor if 1 <= tensor.stride(-1) <= widest_step else tensor.clone(memory_format=torch.contiguous_format)


def reading(names: Sequence[str], *, changes: str = "", **widest_steps: int) -> Callable[[Prepare[R]], Prepare[R]]:
    """Decorate a `prepare` function, so that it and its launch get copies of the tensors that its kernel cannot read.

    A kernel reads contiguous tensors. Those of its `names` that are keywords here may have any strides but the last,
    which is at most the given step, or ANY_STRIDES. The tensor that it `changes` is copied back.
    """

    def decorate(prepare: Prepare[R]) -> Prepare[R]:
        def fits(name: str, tensor: Tensor | None) -> bool:
            widest = widest_steps.get(name, 0)
            return tensor is None or tensor.is_contiguous() or widest < 0 or 1 <= column_step(tensor) <= widest

        @wraps(prepare)
        def prepare_copies(*tensors: Any, **constants: Any) -> Callable[..., R]:
            copied = [not fits(name, tensor) for name, tensor in zip(names, tensors, strict=False)]
            if not any(copied):
                return prepare(*tensors, **constants)

            def copies(tensors: Sequence[Any]) -> list[Any]:
                return [each.contiguous() if copy else each for each, copy in zip(tensors, copied, strict=True)]

            launch = prepare(*copies(tensors), **constants)

            def launch_copies(*tensors: Any) -> R:
                given = copies(tensors)
                result = launch(*given)
                if changes and copied[at := names.index(changes)]:
                    tensors[at].copy_(given[at])
                return result

            return launch_copies

        return prepare_copies

    return decorate
