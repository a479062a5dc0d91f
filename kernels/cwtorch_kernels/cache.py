"""Numba's compiler and its cache on disk, made safe against damaged files and against Ctrl-C."""

import hashlib
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event


@cache
def digest(folder: Path, *patterns: str) -> str:
    """A hash of some source files. Numba notices changes to a kernel's own file only, not to those that it inlines."""
    sources = sorted(source for pattern in patterns for source in folder.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """One file for each compiled signature, which begins with a checksum. A stale or damaged one is compiled again.

    Numba's own files have no checksum, so it runs garbled machine code. They also share an index, in which two
    processes that compile at once can swap entries.
    """

    def _name(self, key: Any) -> str:
        return str(self._data_name_pattern.replace("{number:d}", hashlib.sha256(repr(key).encode()).hexdigest()[:16]))

    def _checksum(self, key: Any, payload: bytes) -> bytes:
        shared = digest(Path(__file__).parent, "jit.py", "threads.py", "simd.py", "buffers.py", "conversions.py")
        return hashlib.sha256(repr((key, self._version, self._source_stamp, shared)).encode() + payload).digest()

    def load(self, key: Any) -> Any:
        try:
            stored = Path(self._data_path(self._name(key))).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:32], stored[32:]
        try:
            return pickle.loads(payload) if checksum == self._checksum(key, payload) else None
        except (ImportError, AttributeError):  # the class of a named tuple among the arguments has moved
            return None

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        with self._open_for_write(self._data_path(self._name(key))) as file:
            file.write(self._checksum(key, payload) + payload)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's key pickles the closure, where a compiled piece has a new identifier in every process.

        Such a piece follows from the constants in its kernel's name, which `jit.specialised` puts there.
        """
        key = super()._index_key(signature, codegen)
        pieces = any(numba.extending.is_jitted(cell.cell_contents) for cell in self._py_func.__closure__ or ())
        return key[:2] if pieces else key

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process a compilation, and this one nothing
            super().save_overload(signature, data)


class _HeldInterrupt(event.Listener):  # type: ignore[misc]
    """Keeps Ctrl-C until the compiler begins its next pass."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.pending = handler, False

    def hold(self, *_: Any) -> None:
        self.pending = True

    def on_start(self, _: Any = None) -> None:
        if self.pending and threading.current_thread() is threading.main_thread():
            self.pending = False
            self.handler(signal.SIGINT, None)

    def on_end(self, _: Any) -> None:
        pass


@contextmanager
def _interrupts_between_passes() -> Iterator[None]:
    """LLVM calls back into Python through ctypes, which would drop a KeyboardInterrupt and leave the code unloaded."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = _HeldInterrupt(handler)
    try:
        signal.signal(signal.SIGINT, held.hold)
        with event.install_listener("numba:run_pass", held):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        held.on_start()


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, kept on disk if there is a folder to write to."""
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # Numba found no such folder
        dispatcher._cache = _Cache(function)
    dispatcher.compile = _interrupts_between_passes()(dispatcher.compile)
    return dispatcher
