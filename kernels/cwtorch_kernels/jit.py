"""How Numba kernels are compiled and spread over threads.

`parallel=True` kills forked DataLoader workers and changes torch's thread count, so kernels are serial,
release the GIL, and run over ranges of rows on torch's own threads. A second pool would share the cores with
those threads, which spin for milliseconds after every torch operation.
"""

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch

F = TypeVar("F", bound=Callable[..., Any])

THREAD_WORK = 1 << 18
"""Elementary operations below which waking a thread costs more than it saves."""

_PROCESS = os.getpid()
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.py_object)


def kernel(function: F, **options: Any) -> F:
    """Compile `function` on first use, without the GIL, and keep the result on disk if possible."""
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to
        return cast(F, numba.njit(**options)(function))


def inlined(function: F) -> F:
    """A piece of a kernel. It is always inlined, so flags that its caller holds constant cost nothing."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}
    return cast(F, numba.njit(forceinline=True, **options)(function))


def specialised(factory: Callable[..., Callable[..., None]]) -> Callable[..., Callable[..., None]]:
    """Turn a function that builds a kernel around constants into one that gives it compiled, once.

    Each variant gets a cache file of its own, because processes that add to a shared one can swap entries.
    Its name also covers the sources that the kernel inlines, whose changes Numba would not notice.
    """

    @cache
    def build(*constants: object) -> Callable[..., None]:
        function = factory(*constants)
        folder, shared = Path(factory.__code__.co_filename).parent, Path(__file__).parent
        sources = [shared / "simd.py", shared / "buffers.py", folder / "reference.py", *folder.glob("cpu*.py")]
        key = repr(constants).encode() + b"".join(source.read_bytes() for source in sorted(sources))
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(key).hexdigest()[:16]}"
        return kernel(function, no_cfunc_wrapper=True, _nrt=False)

    return build


@cache
def _parallel_for() -> Any:
    """`torch_parallel_for`, from torch's stable C interface."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Task, ctypes.py_object]
    return function


def run_ranges(function: Callable[..., None], count: int, work: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on disjoint ranges that cover `count` rows.

    `work` estimates the elementary operations of all rows together, and decides how many threads to use.
    """
    threads = min(count, work // THREAD_WORK)
    # A forked child inherits OpenMP's record of its threads, but not the threads.
    if threads <= 1 or torch.get_num_threads() == 1 or os.getpid() != _PROCESS:
        function(0, count, *arguments)
        return
    errors: list[BaseException] = []
    _parallel_for()(0, count, count // threads, _task, (function, arguments, errors))
    if errors:
        raise errors[0]


def run_with_scratch(
    function: Callable[..., None], count: int, work: int, sizes: tuple[int, ...], *arguments: Any
) -> None:
    """`run_ranges`, where `function` first takes the addresses of its own blocks of `sizes` 8-byte words."""

    if count and work < 2 * THREAD_WORK:
        scratch = _kept_scratch(sizes, threading.get_ident())
        function(0, count, scratch[0], *arguments)
    elif count:
        run_ranges(_with_scratch, count, work, function, sizes, arguments)


def _scratch(sizes: tuple[int, ...], thread: int = 0) -> tuple[tuple[int, ...], object]:
    """The blocks' addresses, each at the start of a cache line, and the memory that must be held meanwhile."""
    memory = np.empty(sum(sizes) + 8 * len(sizes), np.int64)
    at, addresses = memory.ctypes.data, []
    for size in sizes:
        addresses.append(at + -at % 64)
        at = addresses[-1] + 8 * size
    return tuple(addresses), memory


_kept_scratch = lru_cache(16)(_scratch)  # for small jobs; `thread` is there only to key this cache


def _with_scratch(start: int, stop: int, function: Callable[..., None], sizes: tuple[int, ...], arguments: Any) -> None:
    scratch = _scratch(sizes)
    function(start, stop, scratch[0], *arguments)


@_Task
def _task(start: int, stop: int, job: Any) -> None:
    function, arguments, errors = job
    try:
        function(start, stop, *arguments)
    except BaseException as error:  # it cannot cross the C frames, so the caller raises it
        errors.append(error)
