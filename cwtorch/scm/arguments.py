"""Checks of the numbers that users pass to couplings, samplers and queries."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
import torch
from torch import Tensor

from cwtorch import checks, devices, states
from cwtorch.errors import InputError

P = ParamSpec("P")


def tensor(name: str, value: Any, like: Any = None) -> Tensor:
    """`value` as a real tensor. Arrays and lists go to the device of `like`; Python floats stay 64-bit."""
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(np.array(value), device=like.device if isinstance(like, Tensor) else None)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} is not an array of numbers ({error}). Pass a tensor.") from error
    if value.is_complex():
        raise InputError(f"{name} holds complex numbers. Pass real ones.")
    return value if value.is_floating_point() else value.double()  # type: ignore[no-any-return]


def law(name: str, value: Any, like: Any = None) -> Tensor:
    """(...,C) probabilities in at least 32 bits, with the rounding of their sums divided out."""
    return checks.probabilities(name, tensor(name, value, like)).values


def classes(name: str, value: Any, count: int, like: Tensor) -> Tensor:
    """Class numbers from 0 to `count` − 1, on the device of `like`."""
    given = tensor(name, states.of_units(name, value, count), like).to(like.device)
    bad = (given < 0) | (given >= count) | (given != given.floor())
    if bad.any():
        raise InputError(f"{name} holds {float(given[bad][0]):g}. Pass class numbers from 0 to {count - 1}.")
    return given.long()


def broadcast(**shapes: torch.Size) -> torch.Size:
    """The common batch shape of the named arguments."""
    try:
        return torch.Size(torch.broadcast_shapes(*shapes.values()))
    except RuntimeError as error:
        found = " and ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items())
        raise InputError(f"of batch shapes, {found}. Pass shapes that broadcast.") from error


def needs_float64(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For tensors on a device without float64, run `function` on the CPU and move its result back."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        given = (value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        home = next((device for device in given if devices.float64_device(device) != device), None)
        if home is None:
            return function(*args, **kwargs)

        def moved(value: Any) -> Any:
            return value.to(devices.CPU) if isinstance(value, Tensor) else value

        result = function(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
        return devices.to_device(result, home)

    return wrapper
