"""One `torch.library.custom_op` per op, with its backend chosen by the tensors' device."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")


@cache
def _backend(package: str, device: str, name: str) -> Callable[..., Any]:
    """Numba or Triton is imported when a tensor first needs it."""
    return cast(Callable[..., Any], getattr(import_module(f"{package}.{device}"), name))


def strides(tensor: Tensor | None, dims: int = 0) -> tuple[int, ...]:
    """Strides as kernels take them: 0 along a batch of one, which all pairs share, and `dims` zeros for None."""
    if tensor is None:
        return (0,) * dims
    steps = tensor.stride()
    return steps if tensor.shape[0] > 1 else (0, *steps[1:])


def member_strides(members: Tensor | None) -> tuple[int, ...]:
    """Strides by pair, role, row and column. A label map serves every role, so its stride by role is 0."""
    steps = strides(members, 3)
    return steps if len(steps) == 4 else (steps[0], 0, *steps[1:])


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def eager() -> bool:
    """Whether tensors hold values now, with no compiler, tracer or transform in between."""
    return not (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or transformed())


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, but only once something is being compiled: it takes a second to import."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        chosen: Callable[P, R] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **keywords)

    return call


class Op(Generic[P, R]):
    """An op whose body is `reference`. The `cpu` and `cuda` modules beside it hold kernels of the same name.

    Other devices run the reference.
    """

    def __init__(self, reference: Callable[P, R], fake: Callable[..., R]) -> None:
        self.reference = reference
        self.package, self.name = reference.__module__.rpartition(".")[0], reference.__name__
        self.custom = torch.library.custom_op(f"cwtorch::{self.name}", reference, mutates_args=())
        self.custom.register_fake(fake)
        for device in ("cpu", "cuda"):
            self.custom.register_kernel(device, self._launch)

    def _launch(self, *arguments: Any) -> Any:
        if arguments[0].is_cpu:
            return _backend(self.package, "cpu", self.name)(*arguments)
        with torch.cuda.device(arguments[0].device):  # Triton launches on the current device
            return _backend(self.package, "cuda", self.name)(*arguments)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        # The dispatcher costs more than the whole audit of a small pair, so it is skipped when it has no work.
        if eager() and not keywords and _plain(arguments):
            return self._launch(*arguments)  # type: ignore[no-any-return]
        if not torch.compiler.is_compiling() and transformed():  # or forward derivatives would be 0, in silence
            return self.reference(*arguments, **keywords)
        return cast(R, self.custom(*arguments, **keywords))


def _plain(arguments: tuple[Any, ...]) -> bool:
    """Whether a kernel can take these as they are. Only the first two arguments of an op can need a gradient."""
    for argument in arguments[:2]:
        if isinstance(argument, Tensor):
            recorded = argument.requires_grad and torch.is_grad_enabled()
            if recorded or type(argument) is not Tensor or argument.is_neg():
                return False
    return bool(arguments[0].is_cpu or arguments[0].is_cuda)
