"""Checks what users pass. Nothing here repairs an input."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch import states as labelled
from cwtorch.checks import Probabilities, probabilities
from cwtorch.devices import CPU, to_device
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
    found = array(name, labelled.of_units(name, value, states))
    if found.ndim != 1:
        raise InputError(f"{name} has shape {found.shape}. Pass a flat list of state numbers.")
    if found.dtype == np.int64:  # as unsigned, a negative number is huge
        bad = found.view(np.uint64) >= states
    else:
        bad = ~((found >= 0) & (found < states) & (found == np.floor(found)))
    if np.count_nonzero(bad):
        raise InputError(f"{name}[{bad.argmax()}] is {found[bad][0]}. Pass whole state numbers from 0 to {states - 1}.")
    return found.astype(np.int64, copy=False)


def probability(name: str, value: Any, closed: bool) -> float:
    """One number between 0 and 1, with the ends allowed if `closed`."""
    number = array(name, value)
    if number.ndim or not (0 <= float(number) <= 1 if closed else 0 < float(number) < 1):
        allowed = "from 0 to 1" if closed else "above 0 and below 1, such as 0.05"
        raise InputError(f"{name} is {value!r}. Pass one number {allowed}.")
    return float(number)


def pairs(features0: Any, features1: Any, shape: tuple[int, int], names: tuple[str, str]) -> tuple[Ints, Ints]:
    """Two equally long lists of state numbers."""
    features0, features1 = labelled.same_rows(dict(zip(names, (features0, features1), strict=True)))
    rows, cols = indices(names[0], features0, shape[0]), indices(names[1], features1, shape[1])
    if len(rows) != len(cols):
        raise InputError(f"{names[0]} has {len(rows)} entries and {names[1]} {len(cols)}. Pass one of each per pair.")
    return rows, cols


def tensor(name: str, value: Any) -> Tensor:
    """`value` as a real tensor, with its dtype, device and graph if it has them."""
    if isinstance(value, Tensor) and not value.is_complex():
        return value
    found = array(name, value)
    # torch knows neither foreign byte orders nor long doubles.
    return torch.from_numpy(found.astype(found.dtype.newbyteorder("=") if found.itemsize <= 8 else float))


def device_of(*values: Any) -> torch.device:
    """Where results go: to the first input that is not on the CPU."""
    devices = (value.device for value in values if isinstance(value, Tensor))
    return next((device for device in devices if device.type != "cpu"), CPU)


def refuse_entries(name: str, values: NDArray[Any], bad: Flags, remedy: str) -> None:
    if bad.any():
        where = np.argwhere(bad)[0].tolist()
        raise InputError(f"{name}{where or ''} is {values[bad][0]}. {remedy}")


def marginal(name: str, value: Any) -> Probabilities:
    """(...,K) probabilities in float64 on the CPU, and the mass that their rounding can misplace."""
    return probabilities(name, tensor(name, value).cpu(), torch.float64)


def counts(name: str, value: Any) -> Floats:
    """(...,K) whole numbers with a positive total."""
    values = array(name, value).astype(np.float64)
    if not values.ndim or not values.shape[-1]:
        raise InputError(f"{name} has shape {values.shape}. Pass counts of shape (K,) or (B,K).")
    refuse_entries(name, values, ~(np.isfinite(values) & (values >= 0)), "Pass finite counts, none below 0.")
    remedy = "Pass whole numbers of units, not shares or weights."
    refuse_entries(name, values, values != np.floor(values), remedy)
    totals = values.sum(-1)
    remedy = "Each regime needs from 1 to 1e12 units."
    refuse_entries(f"the sum of {name}", totals, (totals < 1) | (totals > 1e12), remedy)
    return values


def batch_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    if not any(shapes.values()):
        return ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items() if shape)
        raise InputError(f"the batch sizes differ: {found}. Give each the same batch, or none.") from None


def flat(values: Tensor, batch: tuple[int, ...]) -> Tensor:
    """(...,X) as (B,X)."""
    if values.shape[:-1] != batch:
        values = values.expand(*batch, -1)
    return values.reshape(math.prod(batch), values.shape[-1])


def shaped(values: Any, batch: tuple[int, ...], device: torch.device) -> Tensor:
    """A result (B,...) in the batch shape and on the device of the inputs."""
    if len(batch) != 1:
        values = values.reshape((*batch, *values.shape[1:]))
    result = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return result if device == CPU else to_device(result, device)
