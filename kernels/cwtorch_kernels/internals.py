"""Every use of an interface that torch or Numba may change without notice.

Each is looked up by name. Where one is gone, a slower route through public interfaces gives the same results.
Numba is imported only by the functions that need it.
"""

import copy
import ctypes
import pkgutil
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


class _RefusesTransforms(torch.autograd.Function):
    """Having no `setup_context`, it raises under a `torch.func` transform."""

    @staticmethod
    def forward(context: Any) -> None:
        return None


def _raises(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except RuntimeError:
        return True
    return False


def _tracing_mode() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or type(torch.empty(0)) is not Tensor  # a fake tensor


def _map_containers(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, each in value.items():
            mapped[key] = _map_containers(kind, function, each)
        return mapped
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_map_containers(kind, function, each) for each in value)
    return function(value) if isinstance(value, kind) else value


_knows_dual_level = _find("torch.autograd.forward_ad:_current_level") is not None
_knows_exporting_flag = _find("torch.compiler:_is_exporting_flag") is not None
_graph_task = _find("torch._C:_current_graph_task_id")
_map_only = _find("torch.utils._pytree:tree_map_only", _map_containers)

func_transform_active: Callable[[], bool] = _find(
    "torch._C:_are_functorch_transforms_active", lambda: _raises(_RefusesTransforms.apply)
)
"""Whether `torch.func.vmap`, `grad` or their like is running."""
dispatch_mode_active: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack", _tracing_mode)
"""Whether a `TorchDispatchMode` is watching the operations."""
jit_tracing: Callable[[], bool] = _find("torch._C:_is_tracing", _find("torch.jit:is_tracing", lambda: False))
"""Whether `torch.jit.trace`, which is deprecated, is recording."""
is_lazy_zero: Callable[[Tensor], bool] = _find(
    "torch:Tensor._is_zerotensor", lambda tensor: tensor.numel() > 0 and not tensor.data_ptr()
)
"""Whether this is one of autograd's zeros that have no memory."""


def forward_mode_active() -> bool:
    """Whether forward-mode differentiation is running."""
    if _knows_dual_level:
        return forward_ad._current_level >= 0
    return not _raises(forward_ad.make_dual, torch.zeros(()), torch.zeros(()))


def tracing_mode_active() -> bool:
    """Whether tensors are fake, or `make_fx` is recording."""
    return bool(dispatch_mode_active()) and _tracing_mode()


def exporting() -> bool:
    """Whether `torch.export` is running. In torch 2.11, the public function also says so under `torch.compile`."""
    return torch.compiler._is_exporting_flag if _knows_exporting_flag else torch.compiler.is_exporting()


def in_backward_pass() -> bool:
    if _graph_task is None:
        from torch.utils.module_tracker import ModuleTracker

        return bool(ModuleTracker().is_bw)
    return bool(_graph_task() != -1)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to the tensors in its lists, tuples and dicts."""
    return _map_only(Tensor, function, value)


def torch_parallel_for() -> Any:
    """The C function that runs a callback on torch's threads, or None if this build has none to be found."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    try:
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))["torch_parallel_for"]
    except (OSError, AttributeError):
        return None


@cache
def can_use_threads() -> bool:
    """Whether `threads.py` has all that it needs. If not, this warns, once, and kernels run serially."""
    needed = [
        "callconv:RETCODE_USEREXC",
        "callconv:excinfo_ptr_t",
        "callconv:CPUCallConv.return_status_propagate",
        "codegen:JITCodeLibrary.get_pointer_to_function",
        "funcdesc:FunctionDescriptor.llvm_func_name",
    ]
    usable = torch_parallel_for() is not None and all(_find(f"numba.core.{name}") is not None for name in needed)
    if not usable:
        warnings.warn("cwtorch's CPU kernels run on one thread with these versions of torch and Numba.", stacklevel=2)
    return usable


def numba_options(**options: Any) -> dict[str, Any]:
    """Those of these undocumented options that Numba knows. They only shorten compilation and calls."""
    return {name: value for name, value in options.items() if _find(f"numba.core.options:DefaultOptions.{name}")}


@cache
def type_key() -> Callable[[Any], Any]:
    """A function of a value, whose result is equal for values of one Numba type."""
    import numba

    return _find("numba._dispatcher:compute_fingerprint", numba.typeof)  # type: ignore[no-any-return]


def target() -> tuple[str, str]:
    """The triple of the processor that Numba compiles for, and its features. With none, kernels are generic."""
    from llvmlite import binding

    try:
        triple, _, features = _find("numba.core.registry:cpu_target").target_context.codegen().magic_tuple()
    except (AttributeError, ValueError):
        return binding.get_process_triple(), ""
    return triple, features


def ignore_literals(dispatcher: Any) -> Any:
    """Have calls from other Numba functions share one compilation, which Numba would repeat for each constant.

    It does so even for a variable that only starts as a constant. LLVM folds constants all the same.
    """
    from numba import types

    def plain(kind: Any) -> Any:
        if type(kind) in (types.Tuple, types.UniTuple):
            return types.Tuple([plain(each) for each in kind])
        return kind.literal_type if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral) else kind

    if template := getattr(dispatcher, "get_call_template", None):
        dispatcher.get_call_template = lambda kinds, named: template(tuple(map(plain, kinds)), named)
    return dispatcher


def address_of(function: Any, kinds: tuple[Any, ...]) -> int:
    """Where the machine code of a compiled function lies, for arguments of these types."""
    result = function.overloads[kinds]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def raise_again(context: Any, builder: Any, address: Any) -> None:
    """Generate code that returns with the exception whose record another Numba function left at `address`."""
    callconv = _find("numba.core.callconv")
    status = SimpleNamespace(
        code=callconv.RETCODE_USEREXC, excinfoptr=builder.inttoptr(address, callconv.excinfo_ptr_t)
    )
    context.call_conv.return_status_propagate(builder, status)


@cache
def _disk_cache() -> Any:
    """Numba's cache with other files and keys, or None if its parts are not the ones that this overrides."""
    import numba

    base, dumps = _find("numba.core.caching:FunctionCache"), _find("numba.core.serialize:dumps")
    if dumps is None or not hasattr(base, "_index_key"):
        return None

    class Cache(base):  # type: ignore[misc,valid-type]
        def __init__(self, function: Callable[..., Any], files: Callable[..., Any]) -> None:
            super().__init__(function)
            if not hasattr(self, "_cache_file"):
                raise AttributeError("_cache_file")
            stamp = numba.__version__, self._impl.locator.get_source_stamp()
            self._cache_file = files(Path(self.cache_path), self._impl.filename_base, stamp=stamp, dumps=dumps)
            self._cells = function.__closure__ or ()

        def _index_key(self, signature: Any, codegen: Any) -> Any:
            """Numba's key pickles the closure, where a compiled piece has a new identifier in every process.

            Such a piece follows from the constants in its kernel's name, which `jit.specialised` puts there.
            """
            key = super()._index_key(signature, codegen)
            return key[:2] if any(numba.extending.is_jitted(cell.cell_contents) for cell in self._cells) else key

        def save_overload(self, signature: Any, data: Any) -> None:
            with suppress(OSError):  # a full disk costs the next process a compilation, and this one nothing
                super().save_overload(signature, data)

    return Cache


def keep_on_disk(dispatcher: Any, files: Callable[..., Any]) -> None:
    """Have Numba keep a function's machine code in `files`. Failing that, each process compiles it again."""
    if (kind := _disk_cache()) is not None:
        with suppress(RuntimeError, AttributeError):  # there is no folder to write to, or the cache has changed
            dispatcher._cache = kind(dispatcher.py_func, files)
