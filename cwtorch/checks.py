"""Checks of plain arguments, with messages that name the argument, its value and the remedy."""

import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch.devices import widest_float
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


class Probabilities(NamedTuple):
    values: Tensor
    """(...,K) with sums of 1, on the given device and in the graph of the given tensor."""
    rounding: float
    """The mass that the rounding of the given numbers can have misplaced."""


def probabilities(name: str, given: Tensor, dtype: torch.dtype | None = None) -> Probabilities:
    """Check (...,K) probabilities, and divide the rounding out of their sums. Any other sum is refused.

    Args:
        dtype: of the result. By default that of `given`, or float32 if it is narrower.
    """
    if given.ndim == 0 or given.shape[-1] == 0 or given.is_complex():
        raise InputError(f"{name} was {described(given)}. Pass real probabilities of shape (K,) or (B,K).")
    if not given.is_floating_point():
        given = given.to(widest_float(given.device))
    values = given.to(dtype or torch.promote_types(given.dtype, torch.float32))
    totals = values.sum(-1, keepdim=True)
    stored, single = torch.finfo(given.dtype).eps, torch.finfo(torch.float32).eps
    if not values.numel():
        return Probabilities(values, stored)
    if not values.detach().min().item() >= 0:
        where = (~(values >= 0)).nonzero()[0].tolist()
        raise InputError(
            f"{name}{where} is {values[tuple(where)].item():g}. Pass finite probabilities, none below 0; "
            "apply softmax to logits."
        )
    # A softmax is computed in 32 bits and often widened afterwards, so 64 bits earn no tighter slack.
    slack = max(2 * stored + single * math.sqrt(given.shape[-1]), 1e-5)
    gaps = (totals.detach()[..., 0] - 1).abs()
    if (gap := gaps.max().item()) > slack:
        where = (gaps > slack).nonzero()[0].tolist()
        raise InputError(
            f"the sum of {name}{where or ''} is {totals[tuple(where)].item():.8g}. Pass probabilities that sum to 1 "
            "along the last axis: divide by the sum, or give counts to confidence_bounds."
        )
    return Probabilities(values / totals, max(stored, single) if gap > 1e-10 else stored)
