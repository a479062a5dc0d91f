"""Named payoffs h(y, y′). Each is a function of two index tensors, and the first four also go by name."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch import states
from cwtorch.bounds.inputs import Flags, Floats, Ints, tensor
from cwtorch.bounds.relation import Relation
from cwtorch.checks import choice, whole_number
from cwtorch.devices import CPU, to_float64
from cwtorch.errors import InputError

__all__ = ["change_in", "harm", "improvement", "mean_change", "no_change", "transition"]

Payoff = Callable[[Tensor, Tensor], Tensor]

SCANNED_CELLS = 4_000_000
"""The largest table that is read whole to find a payoff's range."""


def improvement(y0: Tensor, y1: Tensor) -> Tensor:
    """P(Y₁ > Y₀)."""
    return y1 > y0


def harm(y0: Tensor, y1: Tensor) -> Tensor:
    """P(Y₁ < Y₀)."""
    return y1 < y0


def no_change(y0: Tensor, y1: Tensor) -> Tensor:
    """P(Y₁ = Y₀)."""
    return y1 == y0


def mean_change(y0: Tensor, y1: Tensor) -> Tensor:
    """E[Y₁ − Y₀], in steps between states. The marginals fix it, unless it is conditional."""
    return y1 - y0


def change_in(values: Any) -> Payoff:
    """E[v(Y₁) − v(Y₀)], for one value per state."""
    scores = to_float64(tensor("values", states.per_state("values", values)), CPU)

    def payoff(y0: Tensor, y1: Tensor) -> Tensor:
        if scores.ndim != 1 or (len(y0) and max(y0.max(), y1.max()) >= len(scores)):
            raise InputError(f"values has shape {tuple(scores.shape)}. Pass one value for each state.")
        return scores[y1.cpu()] - scores[y0.cpu()]

    return payoff


class transition:  # lower case, as it is used like the functions beside it
    """P(Y₀ = source, Y₁ = target)."""

    def __init__(self, source: int, target: int) -> None:
        self.source, self.target = whole_number("source", source, least=0), whole_number("target", target, least=0)

    def __call__(self, y0: Tensor, y1: Tensor) -> Tensor:
        return (y0 == self.source) & (y1 == self.target)


# These work on NumPy arrays too, which spares a copy of the cells and a trip to the device.
NAMED: dict[str, Callable[[Any, Any], Any]] = {
    "improvement": improvement,
    "harm": harm,
    "no-change": no_change,
    "mean-change": mean_change,
}


def evaluate(
    payoff: Any,
    rows: Ints,
    cols: Ints,
    shape: tuple[int, int],
    device: torch.device,
    name: str = "payoff",
    finite: bool = True,
) -> Tensor:
    """(...,E) a matrix, function or name at the cells (rows, cols), in float64 on the CPU, with its graph."""
    if isinstance(payoff, str):
        choice(name, payoff.replace("_", "-"), NAMED)
        return torch.from_numpy(NAMED[payoff.replace("_", "-")](rows, cols).astype(float))
    if isinstance(payoff, transition) and (payoff.source >= shape[0] or payoff.target >= shape[1]):
        cell = (payoff.source, payoff.target)
        raise InputError(f"{name} is the transition {cell}, but the states are {shape}. Number them from 0.")
    return at_cells(payoff, (rows, cols), shape, device, name, finite)


def at_cells(
    payoff: Any,
    cells: Sequence[Ints],
    shape: tuple[int, ...],
    device: torch.device,
    name: str = "payoff",
    finite: bool = True,
) -> Tensor:
    """As `evaluate`, for a table or a function of any number of regimes. `cells` (R,E) holds each one's states."""
    if callable(payoff):
        values = tensor(name, payoff(*(torch.from_numpy(index.copy()).to(device) for index in cells)))
        if values.shape[-1:] != (len(cells[0]),):
            raise InputError(
                f"{name} returned shape {tuple(values.shape)} for {len(cells[0])} cells. "
                "Return one value per cell, as (E,) or (B,E)."
            )
    else:
        values = tensor(name, states.matrix(name, payoff))
        if values.shape[-len(shape) :] != shape:
            raise InputError(
                f"{name} has shape {tuple(values.shape)}, but the regimes have {shape} states. "
                f"Pass a table of that shape, a batch of them, or a function of {len(shape)} index tensors."
            )
        values, places = values.flatten(-len(shape)), cells[0]
        for index, size in zip(cells[1:], shape[1:], strict=True):
            places = places * size + index
        if len(places) != values.shape[-1] or (places[1:] <= places[:-1]).any():
            values = values.index_select(-1, torch.from_numpy(places).to(values.device))
    values = to_float64(values, CPU)
    if finite and not (good := np.isfinite(values.detach().numpy())).all():
        place = np.nonzero(~good)[-1][0]
        raise InputError(
            f"{name} is not finite at {tuple(int(index[place]) for index in cells)}. "
            "Pass finite values, and forbid a cell with a Relation, not with a large cost."
        )
    return values


def finite_values(
    payoff: Any, support: Relation, given: Tensor | None, device: torch.device, most: int = SCANNED_CELLS
) -> tuple[Floats, Flags]:
    """(...,X) the payoff whatever the relation, and flags on the values that are finite and in the rows of `given`.

    Of a table of more than `most` cells, only `support` and the first and last columns are read.
    """
    k0, k1 = support.shape
    if k0 * k1 <= most:
        rows, cols = np.divmod(np.arange(k0 * k1), k1)
    else:
        rows = np.concatenate([support.rows, np.tile(np.arange(k0), 2)])
        cols = np.concatenate([support.cols, np.repeat([0, k1 - 1], k0)])
    values = evaluate(payoff, rows, cols, support.shape, device, finite=False).detach().numpy()
    return values, np.isfinite(values) & (True if given is None else given.numpy(force=True)[..., rows])
