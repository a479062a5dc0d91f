"""Ctrl-C that cannot get lost during a run."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """End in KeyboardInterrupt if Ctrl-C comes at any time, and yield a check that raises it again.

    Python drops an interrupt that lands in a finaliser or in the hooks around a fork, and a library may turn one into
    another error, which would pass for an unreadable pair. So call the check before keeping any result. Forked workers
    leave the interrupt to this process, which ends them. A program's own signal handler is left alone.
    """
    owner, interrupted = os.getpid(), False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if os.getpid() == owner:
            interrupted = True
            raise KeyboardInterrupt

    def check() -> None:
        if interrupted:
            raise KeyboardInterrupt from None

    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield check
        return
    try:
        signal.signal(signal.SIGINT, handle)
        yield check
    except Exception:
        check()
        raise
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    check()
