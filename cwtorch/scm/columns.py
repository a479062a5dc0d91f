"""A table's columns, with the user's own labels and units, as the numbers that a mechanism sees."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from unicodedata import normalize

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.io import tables
from cwtorch.io.labels import match, number, spelling
from cwtorch.wording import first_few

MAX_LEVELS = 100
MARGIN = 0.1
"""A value is far outside the training range when it passes an end by more than this share of the range."""


@dataclass(frozen=True)
class Numbers:
    """A continuous column: how it is standardised, and its training range."""

    centre: float
    scale: float
    low: float
    high: float
    rows: int
    width: ClassVar[int] = 1

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> "Numbers":
        low, high = float(values.min()), float(values.max())
        if low == high:
            return cls(low, abs(low) or 1.0, low, high, len(values))
        size = max(-low, high)
        unit = values / size  # or squares could overflow
        first, middle, last = np.quantile(unit, [0.1, 0.5, 0.9])
        # A few wild values would inflate the deviation, and squeeze the rest into a point.
        scale = np.clip((last - first) / 2 or np.inf, unit.std() / 1000, unit.std())
        return cls(float(middle * size), float(scale * size), low, high, len(values))

    @staticmethod
    def read(table: pd.DataFrame, name: str) -> NDArray[np.float64]:
        cells = tables.column(table, name)
        if cells.dtype.kind not in "biuf":
            return tables.numbers(table, name)
        values = cells.to_numpy(np.float64, na_value=np.nan)
        if (bad := np.isinf(values)).any():
            raise InputError(f"column {name!r}, {tables.some_rows(cells[bad])}: not finite. Correct the cells.")
        return values

    def features(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.scale).clamp(-1e30, 1e30)[..., None]

    def outside(self, values: Tensor) -> Tensor:
        margin = MARGIN * (self.high - self.low)
        return (values < self.low - margin) | (values > self.high + margin)


@dataclass(frozen=True)
class Levels:
    """A discrete column: its labels, whether they are ordered, and how many training rows had each."""

    labels: tuple[Hashable, ...]
    ordered: bool
    counts: tuple[int, ...] = ()

    def read(self, table: pd.DataFrame, name: str) -> NDArray[np.int64]:
        """Class numbers. A cell matches its own label, or else the one that only differs in spelling."""
        cells = tables.column(table, name)
        codes, found = pd.factorize(cells)
        numbers = np.array([*match(found, self.labels), -1], dtype=np.int64)[codes]
        if (bad := numbers < 0).any():
            raise InputError(
                f"column {name!r}, {tables.some_rows(cells[bad])}: not among its levels "
                f"{first_few(self.labels, 12)}. Correct the value, or declare that level and fit again."
            )
        return numbers

    @property
    def width(self) -> int:
        """How many columns `features` gives."""
        return 1 if self.ordered or len(self.labels) <= 2 else len(self.labels)

    def features(self, values: Tensor) -> Tensor:
        """An ordered or two-level column is its rank, on [−1, 1]. Any other has a column for each level."""
        count = len(self.labels)
        if self.width == 1:
            return (2 * values.double() / max(1, count - 1) - 1)[..., None]
        return math.sqrt(2) * (values[..., None] == torch.arange(count, device=values.device)).double()

    def outside(self, values: Tensor) -> Tensor:
        return torch.tensor(self.counts, device=values.device)[values] == 0


Column = Numbers | Levels


def declared_levels(levels: Any) -> tuple[Hashable, ...] | None:
    """The `levels` argument of a node, checked."""
    if levels is None:
        return None
    if isinstance(levels, str | set | frozenset | Mapping) or not isinstance(levels, Iterable):
        raise InputError(f"levels is {levels!r}. Pass a list of labels, lowest first if they have an order.")
    labels = tuple(levels.tolist() if hasattr(levels, "tolist") else levels)
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    plain = all(isinstance(label, Hashable) and pd.isna([label]).sum() == 0 for label in labels)
    if not plain or not 0 < len(set(labels)) == len(labels) <= MAX_LEVELS:
        raise InputError(f"levels is {first_few(labels, 12)}. List each level once, and at most {MAX_LEVELS}.")
    return labels


def found_levels(table: pd.DataFrame, name: str, ordered: bool) -> tuple[Hashable, ...]:
    """The levels of a column for which none were declared. Only numbers and ordered categories have an order."""
    cells = tables.column(table, name)
    if stored := table.attrs.get("levels", {}).get(cells.name):
        labels = list(stored)
    elif isinstance(cells.dtype, pd.CategoricalDtype) and (cells.dtype.ordered or not ordered):
        labels = cells.dtype.categories.tolist()
    elif (labels := cells.drop_duplicates().tolist()) and None not in map(number, labels):
        labels.sort(key=lambda label: number(label) or 0.0)
    elif ordered:
        raise InputError(
            f"the ordinal column {name!r} holds {first_few(labels, 12)}, which have no order. "
            "Declare its levels, from lowest to highest."
        )
    else:
        labels.sort(key=str)
    labels = list({normalize("NFC", x) if isinstance(x, str) else x: None for x in labels})
    if len(labels) > MAX_LEVELS:
        raise InputError(
            f"column {name!r} has {len(labels):,} levels, and the limit is {MAX_LEVELS}. "
            "Group them, or declare the node continuous."
        )
    spellings = [spelling(label.rstrip(".,;:") if isinstance(label, str) else label) for label in labels]
    if alike := [label for label, text in zip(labels, spellings, strict=True) if spellings.count(text) > 1]:
        raise InputError(
            f"column {name!r} has the labels {first_few(alike, 12)}, which differ only in spelling. "
            "Declare its levels: list one spelling to merge them, or each to keep them apart."
        )
    return tuple(labels)


def absent(table: pd.DataFrame, name: str, labels: Sequence[Hashable] | None) -> NDArray[np.bool_]:
    """Which cells are missing. Text such as NA is not, where it is one of `labels`."""
    cells = tables.column(table, name)
    if cells.dtype.kind in "biuf":
        return np.asarray(cells.isna())
    codes, found = pd.factorize(cells)
    distinct = pd.Series(np.asarray(found, dtype=object))
    empty = tables.missing(distinct) & ~distinct.isin(labels or ()).to_numpy()
    return np.append(empty, True)[codes]
