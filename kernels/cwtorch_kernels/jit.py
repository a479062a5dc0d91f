"""How Numba kernels are compiled and spread over threads.

`parallel=True` kills forked DataLoader workers and changes torch's thread count, so kernels are serial,
release the GIL, and run over ranges of rows on a pool of our own.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar, cast

import numba
import torch

F = TypeVar("F", bound=Callable[..., Any])

THREAD_WORK = 1 << 18
"""Elementary operations below which waking a thread costs more than it saves."""


def kernel(function: F, **options: Any) -> F:
    """Compile `function` on first use, without the GIL, and keep the result on disk where that is possible."""
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to
        return cast(F, numba.njit(**options)(function))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="cwtorch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads


def run_ranges(function: Callable[..., None], count: int, work: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on disjoint ranges that cover `count` rows.

    `work` estimates the elementary operations of all rows together, and decides how many threads to use.
    """
    threads = min(torch.get_num_threads(), count, work // THREAD_WORK)
    if threads <= 1:
        function(0, count, *arguments)
        return
    edges = [count * k // threads for k in range(threads + 1)]
    others = [_pool().submit(function, edges[k], edges[k + 1], *arguments) for k in range(1, threads)]
    try:
        function(0, edges[1], *arguments)
    finally:
        for other in others:
            other.result()
