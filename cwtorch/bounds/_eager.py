"""Keeps `torch.compile` out of code that works in NumPy and Numba."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, but only once something is being compiled: it takes a second to import."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        chosen: Callable[P, R] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **options)

    return call
