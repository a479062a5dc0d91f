"""Checks what users pass. Nothing here repairs an input."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def array(name: str, value: Any) -> NDArray[Any]:
    """`value` as a NumPy array of real numbers or booleans."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        result = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array ({error}). Pass one tensor, array or list.") from error
    if result.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {result.dtype} values. Pass real numbers.")
    return result


def indices(name: str, value: Any, states: int) -> Ints:
    """(N,) state numbers, each from 0 to `states` − 1."""
    found = array(name, value)
    if found.ndim != 1:
        raise InputError(f"{name} has shape {found.shape}. Pass a flat list of state numbers.")
    bad = (found < 0) | (found >= states)
    if found.dtype.kind == "f":
        bad |= found != np.floor(found)
    if bad.any():
        raise InputError(
            f"{name}[{bad.argmax()}] is {found[bad][0]}. Pass whole state numbers from 0 to {states - 1}."
        )
    return found.astype(np.int64, copy=False)


def probability(name: str, value: Any, closed: bool) -> float:
    """One number between 0 and 1, with the ends allowed if `closed`."""
    number = array(name, value)
    if number.ndim or not (0 <= number <= 1 if closed else 0 < number < 1):
        allowed = "from 0 to 1" if closed else "above 0 and below 1, such as 0.05"
        raise InputError(f"{name} is {value!r}. Pass one number {allowed}.")
    return float(number)
