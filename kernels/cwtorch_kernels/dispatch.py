"""How a call of an op reaches a kernel, the dispatcher or the reference.

An op is a function in a folder's `reference.py`. It takes tensors, or None, by position and constants by keyword.
The `cpu` and `cuda` modules beside it may each hold one of:

    prepare_NAME(*tensors, **constants) -> launch    `launch(*tensors)` serves any tensors of the same `signature`
    NAME(*tensors, **constants)                      for an op whose set-up is too small to keep

A `launch` holds none of the tensors that it was prepared with, reads no value on the host, and may be called from
several threads and streams at once. With neither function, and on other devices, the reference runs.
"""

import inspect
import os
import shutil
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from types import GenericAlias, ModuleType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from cwtorch_kernels.internals import (
    dispatch_mode_active,
    forward_mode_active,
    func_transform_active,
    is_lazy_zero,
    jit_tracing,
)

P = ParamSpec("P")
R = TypeVar("R")

Launches = dict[Hashable, Any]
"""Where a caller keeps its ops' launches. By passing one, it promises the same signatures and constants each time."""
KEPT_LAUNCHES = 256
_PLAIN = (Tensor, torch.nn.Parameter)


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return func_transform_active() or forward_mode_active()


def eager() -> bool:
    """Whether tensors hold values now, with no compiler, tracer or transform in between."""
    return not (torch.compiler.is_compiling() or dispatch_mode_active() or jit_tracing() or transformed())


def recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these."""
    for each in tensors:  # `any` would take twice as long, in every audit
        if each is not None and each.requires_grad:
            return torch.is_grad_enabled()
    return False


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, but only once something is being compiled: it takes a second to import."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        chosen: Callable[P, R] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **keywords)

    return call


def is_plain(tensor: Any) -> bool:
    """Whether this is a tensor whose memory holds its values, as a subclass's or a lazy zero's need not."""
    return type(tensor) in _PLAIN and tensor.layout == torch.strided and not (tensor.is_neg() or is_lazy_zero(tensor))


def signature(tensor: Tensor | None) -> Hashable:
    """All that a prepared launch may assume about a tensor."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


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


@cache
def has_triton() -> bool:
    """Whether Triton can launch kernels here. If not, this warns, once."""
    try:
        driver = import_module("triton").runtime.driver
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):  # each new kernel may need one
            raise RuntimeError("failed to find C compiler")
        driver.active.get_current_target()  # which builds the driver
    except Exception as error:  # a missing package, compiler, header or library each raise their own kind
        warnings.warn(
            f"cwtorch runs plain torch on this GPU, which is slower, because Triton cannot be used ({error}). "
            "Install triton and a C compiler for the fused kernels.",
            stacklevel=2,
        )
        return False
    return True


def backend_of(device: torch.device) -> str | None:
    """The name of the modules that hold this device's kernels."""
    return "cpu" if device.type == "cpu" else "cuda" if device.type == "cuda" and has_triton() else None


@cache
def _module(package: str, backend: str) -> ModuleType | None:
    """Numba or Triton is imported when a tensor first needs it."""
    name = f"{package}.{backend}"
    return import_module(name) if find_spec(name) else None


def _on_device(launch: Callable[..., R], device: torch.device) -> Callable[..., R]:
    """Triton loads and launches a kernel on the current device."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return launch

    def switched(*tensors: Any, **constants: Any) -> R:
        with torch.cuda.device(device):
            return launch(*tensors, **constants)

    return switched


def _hashable(argument: Any) -> Hashable:
    if argument is None or isinstance(argument, Tensor):
        return signature(argument)
    return tuple(argument) if type(argument) is list else cast(Hashable, argument)


class Op(Generic[R]):
    """An op whose body is `reference`, registered as a `torch.library.custom_op`.

    Args:
        fake: gives uninitialised results for the same arguments.
        fields: the NamedTuple that the op returns, if it returns several tensors.
        mutates: the arguments that it changes in place.
        differentiable: whether `custom` is given a backward pass. Otherwise results carry no gradient, except under
            `torch.func` and forward-mode differentiation, where the reference runs.
    """

    def __init__(
        self,
        reference: Callable[..., R],
        fake: Callable[..., Any],
        *,
        fields: Any = None,
        mutates: Sequence[str] = (),
        differentiable: bool = False,
    ) -> None:
        self.reference, self.fields, self.differentiable = reference, fields, differentiable
        self.package, self.name = reference.__module__.rpartition(".")[0], reference.__name__
        self._launches: Launches = {}
        declared = inspect.signature(reference)

        @wraps(reference)
        def flattened(*arguments: Any, **keywords: Any) -> Any:
            result = self._kernel(arguments, keywords)(*arguments)
            return result if fields is None else tuple(getattr(result, name).clone() for name in fields._fields)

        if fields is not None:
            vars(flattened)["__signature__"] = declared.replace(
                return_annotation=GenericAlias(tuple, (Tensor,) * len(fields._fields))
            )
        self.custom = torch.library.custom_op(f"cwtorch::{self.name}", flattened, mutates_args=mutates)
        self.custom.register_fake(fake if fields is None else lambda *given, **named: tuple(fake(*given, **named)))

    def __call__(self, *tensors: Tensor | None, launches: Launches | None = None, **constants: Any) -> R:
        if launches is None:
            return self._route(tensors, constants)(*tensors)
        launch = launches.get(self)
        if launch is None:
            launch = launches[self] = self._route(tensors, constants)
        return launch(*tensors)

    def prepare(self, backend: str | None, *tensors: Any, **constants: Any) -> Callable[..., R]:
        """The launch of one backend, "cpu" or "cuda", whatever the tensors' device."""
        module = None if backend is None else _module(self.package, backend)
        if prepare := getattr(module, f"prepare_{self.name}", None):
            return cast(Callable[..., R], prepare(*tensors, **constants))
        return partial(getattr(module, self.name, torch.no_grad()(self.reference)), **constants)

    def _route(self, tensors: tuple[Tensor | None, ...], constants: dict[str, Any]) -> Callable[..., R]:
        if not torch.compiler.is_compiling() and transformed():  # a custom op's forward derivative is 0, in silence
            return partial(self.reference, **constants)
        direct = eager() and all(each is None or is_plain(each) for each in tensors)
        if direct and not (self.differentiable and recorded(*tensors)):
            return self._kernel(tensors, constants)  # the dispatcher costs more than a small audit
        return partial(self._dispatched, **constants)

    def _dispatched(self, *tensors: Tensor | None, **constants: Any) -> R:
        given = [each if self.differentiable or each is None else each.detach() for each in tensors]
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in constants.items()}
        result = self.custom(*given, **plain)
        return cast(R, result if self.fields is None else self.fields(*result))

    def _kernel(self, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., R]:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        device = tensors[0].device
        backend = backend_of(device) if all(map(Tensor.numel, tensors)) else None
        constants = {name: tuple(value) if type(value) is list else value for name, value in constants.items()}
        key = backend, *map(_hashable, arguments), *constants.items()
        launch = self._launches.get(key)
        if launch is None:
            prepared = _on_device(self.prepare, device)(backend, *arguments, **constants)
            if len(self._launches) >= KEPT_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = _on_device(prepared, device)
        return launch
