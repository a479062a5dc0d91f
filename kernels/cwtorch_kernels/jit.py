"""How Numba kernels are compiled and launched.

`parallel=True` kills forked DataLoader workers and changes torch's thread count, so kernels are serial,
release the GIL, and run over ranges of rows on torch's own threads. A second pool would share the cores with
those threads, which spin for milliseconds after every torch operation.

A launch returns only if every row was finished. Otherwise it raises: the kernel's error, or that of a signal's
handler. Launches share no memory, so any number of Python threads may make them at once.
"""

import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch

from cwtorch_kernels import internals, threads
from cwtorch_kernels.cache import compiled, digest

F = TypeVar("F", bound=Callable[..., Any])
Kernel = Callable[..., None]

THREAD_WORK = 1 << 18
"""Elementary operations below which waking a thread costs more than it saves."""
CHUNK_WORK = 1 << 29
"""The most that a thread does before it looks for Ctrl-C."""

_PROCESS = os.getpid()
_NATIVE = internals.numba_options(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
"""Options for a function that only native code calls, and that allocates no arrays."""


def kernel(function: F, **options: Any) -> F:
    """Compile `function` on first use, without the GIL, and keep the result on disk if possible."""
    return cast(F, compiled(function, **{"nogil": True, "error_model": "numpy", **options}))


def inlined(function: F) -> F:
    """A piece of a kernel. It is always inlined, so flags that its caller holds constant cost nothing."""
    return cast(F, internals.ignore_literals(numba.njit(forceinline=True, error_model="numpy", **_NATIVE)(function)))


def specialised(factory: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Turn a function that builds a kernel around constants into one that gives it ready to launch, once.

    The kernel's name covers the constants and the sources that it may inline.
    """

    @cache
    def build(*constants: object) -> Kernel:
        function = factory(*constants)
        folder = Path(factory.__code__.co_filename).parent
        key = repr(constants) + digest(folder, "reference.py", "fields.py", "cpu*.py", "../select/cpu_ranks.py")
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        return kernel(function, **_NATIVE)

    return build


_work = kernel(threads.work, **_NATIVE)
_enter: Any = kernel(threads.enter, **internals.numba_options(no_cfunc_wrapper=True))
_entries: dict[tuple[Kernel, Any], tuple[Kernel, int, int]] = {}


def _address(function: Any, *kinds: Any) -> int:
    function.compile(kinds)
    if function.overloads[kinds].signature.return_type != numba.none:
        raise TypeError(f"the kernel {function.__name__} must return None.")
    return internals.address_of(function, kinds)


def _entry(function: Kernel, offsets: tuple[int, ...], arguments: tuple[Any, ...]) -> tuple[Kernel, int, int]:
    """`threads.enter` for arguments of these types, and the addresses of `threads.work` and of the kernel."""
    key = function, internals.type_key()((offsets, arguments))
    if key not in _entries:
        if not numba.extending.is_jitted(function):
            raise TypeError(f"only a compiled kernel can run on torch's threads, not {function!r}.")
        word, blocks, given = numba.int64, numba.typeof(offsets), numba.typeof(arguments)
        address = _address(function, word, word, *([blocks] if offsets else []), *given)
        enter = _enter.compile((numba.types.UniTuple(word, threads.MAIN + 1), blocks, given))
        _entries[key] = enter, _address(_work, word), address
    return _entries[key]


@cache
def _python_entry(function: Kernel) -> Kernel:
    """Python cannot call a kernel that was compiled for native callers."""
    return cast(Kernel, numba.njit(lambda start, stop, arguments: function(start, stop, *arguments), nogil=True))


@lru_cache(256)
def _blocks(sizes: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Where blocks of `sizes` words begin, each at the start of a cache line, and the bytes of all."""
    *offsets, total = accumulate(((int(size) + 7) // 8 * 64 for size in sizes), initial=0)
    return tuple(offsets), total


class Launch:
    """A kernel with all but its arguments worked out, to be called often.

    `Launch(function, count, work, scratch)(*arguments)` calls `function(start, stop, blocks, *arguments)` on disjoint
    ranges that cover `count` rows. Every call must pass the same Numba types as the first, which is not checked.

    Args:
        work: about how many elementary operations all rows take together. It decides how many threads are used.
        scratch: sizes in 8-byte words. `blocks` holds the addresses of that much uninitialised memory, a thread's own.
            With no sizes, `blocks` is not passed.
        chunk: the most rows in a range. By default each thread gets one range; give fewer if rows differ in cost.
    """

    def __init__(
        self, function: Kernel, count: int, work: int, scratch: tuple[int, ...] = (), chunk: int | None = None
    ) -> None:
        self.function, self.count = function, count
        self.offsets, self.bytes = _blocks(scratch)
        self.threads = min(count, work // THREAD_WORK)
        self.chunk = max(1, min(chunk or count, count * CHUNK_WORK // max(work, 1)))
        self.entry: tuple[Kernel, int, int] | None = None

    def __call__(self, *arguments: Any) -> None:
        if not self.count:
            return
        if self.entry is None:
            if not internals.can_use_threads():
                self._run_serially(arguments)
                return
            self.entry = _entry(self.function, self.offsets, arguments)
        (enter, work, address), team, chunk = self.entry, 1, self.chunk
        # A forked child inherits OpenMP's record of its threads, but not the threads.
        if self.threads > 1 and os.getpid() == _PROCESS:
            team = min(self.threads, torch.get_num_threads())
            turns = -(-self.count // (chunk * team))
            chunk = -(-self.count // (turns * team))  # so that every thread gets as many ranges
        main = threading.main_thread().ident
        enter((work, address, self.count, chunk, team, self.bytes, main), self.offsets, arguments)

    def _run_serially(self, arguments: tuple[Any, ...]) -> None:
        """Through Numba's public interface alone. Ctrl-C takes effect between ranges."""
        scratch = torch.empty(self.bytes, dtype=torch.uint8)  # torch's memory begins at a cache line
        blocks = [tuple(scratch.data_ptr() + offset for offset in self.offsets)] if self.offsets else []
        call = _python_entry(self.function)
        for start in range(0, self.count, self.chunk):
            call(start, min(start + self.chunk, self.count), (*blocks, *arguments))


def run_ranges(function: Kernel, count: int, work: int, *arguments: Any) -> None:
    """Launch `function(start, stop, *arguments)` once."""
    Launch(function, count, work)(*arguments)


def run_with_scratch(function: Kernel, count: int, work: int, sizes: tuple[int, ...], *arguments: Any) -> None:
    """Launch `function(start, stop, blocks, *arguments)` once."""
    Launch(function, count, work, sizes)(*arguments)
