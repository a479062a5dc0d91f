"""Checks of the numbers that users pass to couplings, samplers and queries."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch import states
from cwtorch.errors import InputError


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
    given = tensor(name, value, like)
    if given.ndim == 0 or given.shape[-1] == 0:
        raise InputError(f"{name} has shape {tuple(given.shape)}. Pass (..., classes) probabilities.")
    p = given.to(torch.promote_types(given.dtype, torch.float32))
    total = p.sum(-1, keepdim=True)
    # Probabilities computed in 32 bits are often widened afterwards, so 64 bits earn no tighter slack.
    slack = max(2 * torch.finfo(given.dtype).eps, 1e-5)
    good = ((total - 1).abs() <= slack) & (p >= 0).all(-1, keepdim=True)
    if not good.all():
        bad = p.detach()[~good[..., 0]][0]
        raise InputError(
            f"{name} has a row with sum {float(bad.sum()):.6g} and least entry {float(bad.min()):.6g}. "
            "Pass probabilities along the last axis; apply softmax to logits."
        )
    return p / total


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


def device(value: torch.device | str) -> torch.device:
    """A device that can hold 64-bit floats."""
    try:
        return torch.empty(0, dtype=torch.float64, device=value).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device is {value!r}, which cannot be used here. Pass 'cpu' or 'cuda'.") from error
