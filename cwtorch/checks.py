"""Checks of plain arguments, with messages that name the argument, its value and the remedy."""

import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from cwtorch.errors import InputError


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool | float) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} was {value!r}. Pass a whole number that is at least {least}.")
    return operator.index(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    single = hasattr(value, "__float__") and not isinstance(value, str) and math.prod(getattr(value, "shape", ())) == 1
    if not single or not least <= float(value) <= most:
        raise InputError(f"{name} was {value!r}. Pass a number from {least:g} to {most:g}.")
    return float(value)


def names_of(name: str, values: Iterable[str], count: int | None = None, unique: bool = True) -> tuple[str, ...]:
    """`values` as a tuple of `count` strings."""
    names = tuple(values)
    if isinstance(values, str) or not names or not all(isinstance(each, str) for each in names):
        raise InputError(f"{name} was {values!r}. Pass a list of one or more strings.")
    if count is not None and len(names) != count:
        raise InputError(f"{name} has {len(names)} entries. Pass exactly {count}.")
    if unique and len(set(names)) < len(names):
        raise InputError(f"{name} has {Counter(names).most_common(1)[0][0]!r} more than once. Make each distinct.")
    return names


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of a few words."""
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, options))}.")
    return value
