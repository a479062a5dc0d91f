"""Which feature changes are admissible, and on whose word."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cwtorch import states as labelled
from cwtorch.bounds.inputs import Flags, Ints, array, pairs, probability
from cwtorch.checks import whole_number
from cwtorch.errors import InputError

States = int | tuple[int, int]

MAX_EDGES = 50_000_000
"""The most cells that a relation lists: about 5 GB while it is being solved."""


@dataclass(frozen=True, eq=False, repr=False)
class Relation:
    """The pairs (y, y′) of factual and counterfactual states that may carry mass. Use a constructor below.

    Wherever a constructor takes `states`, that is K, or (K₀, K₁) if the regimes differ.

    Attributes:
        rows, cols: (E,) the allowed pairs, sorted and without repeats, as read-only NumPy arrays.
        shape: (K₀, K₁).
        origin: where the relation came from, in words. Results repeat it.
        beta: the chance that it leaves out a truly admissible pair: 0 if it is declared, β for an
            estimated outer relation, and None if nothing is known, as for one seen on a finite panel.

    >>> Relation.band(3, 1).mask.int().tolist()
    [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    """

    PANEL: ClassVar[str] = "projected from a finite panel"

    rows: Ints
    cols: Ints
    shape: tuple[int, int]
    origin: str
    beta: float | None = 0.0

    def __post_init__(self) -> None:
        self.rows.flags.writeable = self.cols.flags.writeable = False

    @classmethod
    def full(cls, states: States) -> Relation:
        """No restriction."""
        shape = _shape(states)
        _refuse_beyond_limit(shape[0] * shape[1])
        rows, cols = np.indices(shape, np.int64).reshape(2, -1)
        return cls(rows, cols, shape, "no restriction")

    @classmethod
    def band(cls, states: States, width: int) -> Relation:
        """|y − y′| ≤ `width`."""
        width = whole_number("width", width, least=0)
        reach = min(width, 2 * MAX_EDGES)
        return cls._runs(states, lambda y, _: (y - reach, y + reach), f"declared: |y - y'| <= {width}")

    @classmethod
    def monotone(cls, states: States, *, increasing: bool = True) -> Relation:
        """y′ ≥ y, or y′ ≤ y with `increasing=False`."""
        if increasing:
            return cls._runs(states, lambda y, last: (y, 0 * y + last), "declared: y' >= y")
        return cls._runs(states, lambda y, _: (0 * y, y), "declared: y' <= y")

    @classmethod
    def from_mask(cls, mask: Any, *, origin: str = "declared") -> Relation:
        """The cells where a (K₀, K₁) mask of booleans, or of 0 and 1, is true."""
        cells = array("mask", labelled.matrix("mask", mask))
        if cells.ndim != 2 or not cells.size:
            raise InputError(f"mask has shape {cells.shape}. Pass a (K0, K1) matrix of booleans.")
        if cells.dtype != bool and not np.isin(cells, (0, 1)).all():
            raise InputError("mask holds values other than 0 and 1. Pass booleans, such as `scores <= cut`.")
        _refuse_beyond_limit(int(np.count_nonzero(cells)))
        rows, cols = np.nonzero(cells)
        return cls.from_edges(rows, cols, (cells.shape[0], cells.shape[1]), origin=origin)

    @classmethod
    def from_edges(cls, rows: Any, cols: Any, states: States, *, origin: str = "declared") -> Relation:
        """The pairs (rows[e], cols[e]), in any order; repeats count once.

        An `origin` that starts with `Relation.PANEL` marks a relation that may be too narrow.
        """
        shape = _shape(states)
        rows, cols = pairs(rows, cols, shape, ("rows", "cols"))
        _refuse_beyond_limit(len(rows))
        cells = rows * shape[1] + cols
        if (cells[1:] > cells[:-1]).all():
            rows, cols = rows.copy(), cols.copy()
        else:
            cells.sort()
            rows, cols = np.divmod(cells[np.diff(cells, prepend=-1) > 0], shape[1])
        return cls(rows, cols, shape, origin, None if origin.startswith(cls.PANEL) else 0.0)

    @classmethod
    def _runs(cls, states: States, ends: Callable[[Ints, int], tuple[Ints, Ints]], origin: str) -> Relation:
        """The relation whose row y is one run of columns, from `ends(y, K₁ − 1)`."""
        shape = _shape(states)
        y = np.arange(shape[0])
        first, last = ends(y, shape[1] - 1)
        first = first.clip(min=0)
        lengths = (last.clip(max=shape[1] - 1) - first + 1).clip(min=0)
        _refuse_beyond_limit(int(lengths.sum()))
        cols = np.arange(lengths.sum()) + np.repeat(first + lengths - lengths.cumsum(), lengths)
        return cls(np.repeat(y, lengths), cols, shape, origin)

    def outer(self, beta: float) -> Relation:
        """The same pairs, asserted to contain the true relation with probability at least 1 − `beta`.

        A confidence interval then has level 1 − α − β. Splitting a sample does not establish this claim.
        """
        beta = probability("beta", beta, closed=True)
        return Relation(self.rows, self.cols, self.shape, self.origin, beta)

    @property
    def mask(self) -> Tensor:
        """(K₀, K₁) booleans."""
        mask = np.zeros(self.shape, dtype=bool)
        mask[self.rows, self.cols] = True
        return torch.from_numpy(mask)

    @property
    def cells(self) -> tuple[Ints, Ints]:
        """`rows` and `cols`."""
        return self.rows, self.cols

    @property
    def is_full(self) -> bool:
        return len(self) == self.shape[0] * self.shape[1]

    @property
    def caveat(self) -> str | None:
        """Why a result under this relation may be too narrow, if its origin gives a reason."""
        if self.beta is not None or self.is_full:
            return None
        return (
            f"The relation was {self.origin}. It holds only the pairs seen, so it can be too narrow, "
            "and the interval with it."
        )

    def contains(self, rows: Any, cols: Any) -> Tensor:
        """(N,) whether each pair (rows[n], cols[n]) is allowed."""
        return torch.from_numpy(allowed(self, *pairs(rows, cols, self.shape, ("rows", "cols"))))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Relation({self.shape[0]}x{self.shape[1]} states, {len(self)} pairs, {self.origin})"


def allowed(relation: Relation, rows: Ints, cols: Ints) -> Flags:
    """`Relation.contains`, for state numbers that have been checked."""
    k0, k1 = relation.shape
    listed, asked = relation.rows * k1 + relation.cols, rows * k1 + cols
    if k0 * k1 > 64 * (len(listed) + len(asked)):  # a table of all cells would be mostly waste
        return np.append(listed, -1)[listed.searchsorted(asked)] == asked  # type: ignore[no-any-return]
    table = np.zeros(k0 * k1, bool)
    table[listed] = True
    return table.take(asked)


def resolve(relation: Relation | None, shape: tuple[int, int]) -> Relation:
    """The relation of a program with `shape` states; None is no restriction."""
    if relation is None:
        return Relation.full(shape)
    if not isinstance(relation, Relation):
        kind = type(relation).__name__
        raise InputError(f"relation is a {kind}. Pass a Relation, such as Relation.from_mask(mask), or None.")
    if relation.shape != shape:
        raise InputError(
            f"relation has {relation.shape} states, but the two regimes have {shape}. Build it with states={shape}."
        )
    return relation


def _shape(states: States) -> tuple[int, int]:
    pair = states if isinstance(states, tuple | list) and len(states) == 2 else (states, states)
    shape = whole_number("states", pair[0], least=1), whole_number("states", pair[1], least=1)
    if max(shape) > MAX_EDGES:
        raise InputError(f"states is {states}, and the limit is {MAX_EDGES:,}. Use a coarser feature.")
    return shape


def _refuse_beyond_limit(edges: int) -> None:
    if edges > MAX_EDGES:
        raise InputError(
            f"the relation would allow {edges:,} pairs of states, and the limit is {MAX_EDGES:,}. "
            "Use a coarser feature or a sparse relation, such as Relation.band."
        )
