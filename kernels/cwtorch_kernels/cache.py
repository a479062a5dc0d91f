"""Numba's compiler and its cache on disk, made safe against damaged files and against Ctrl-C."""

import gc
import hashlib
import pickle
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from cwtorch_kernels import internals

_INLINED_EVERYWHERE = ("jit.py", "threads.py", "simd.py", "buffers.py", "conversions.py", "internals.py")


@cache
def digest(folder: Path, *patterns: str) -> str:
    """A hash of some source files. Numba notices changes to a kernel's own file only, not to those that it inlines."""
    sources = sorted(source for pattern in patterns for source in folder.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


class _CheckedFiles:
    """One file for each compiled signature, which begins with a checksum. A stale or damaged one is compiled again.

    Numba's own files have no checksum, so it runs garbled machine code. They also share an index, in which two
    processes that compile at once can swap entries.
    """

    def __init__(self, folder: Path, stem: str, *, stamp: Any, dumps: Callable[[Any], bytes]) -> None:
        self.folder, self.stem, self.stamp, self.dumps = folder, stem, stamp, dumps

    def _path(self, key: Any) -> Path:
        return self.folder / f"{self.stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _checksum(self, key: Any, payload: bytes) -> bytes:
        shared = digest(Path(__file__).parent, *_INLINED_EVERYWHERE)
        return hashlib.sha256(repr((key, self.stamp, shared)).encode() + payload).digest()

    def load(self, key: Any) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:32], stored[32:]
        try:
            return pickle.loads(payload) if checksum == self._checksum(key, payload) else None
        except (ImportError, AttributeError):  # the class of a named tuple among the arguments has moved
            return None

    def save(self, key: Any, data: Any) -> None:
        payload, path = self.dumps(data), self._path(key)
        draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(self._checksum(key, payload) + payload)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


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


@contextmanager
def _without_collection() -> Iterator[None]:
    """The compiler makes so many objects that full garbage collections would take a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, kept on disk if there is a folder to write to."""
    dispatcher = internals.ignore_literals(numba.njit(**options)(function))
    internals.keep_on_disk(dispatcher, _CheckedFiles)
    dispatcher.compile = _without_collection()(_interrupts_between_passes()(dispatcher.compile))
    return dispatcher
