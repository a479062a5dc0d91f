"""A two-armed trial's table, as counts over ordered levels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cwtorch.bounds.inputs import Floats, Ints
from cwtorch.errors import InputError
from cwtorch.io import tables
from cwtorch.io.labels import key

MAX_LEVELS = 1000
_CONTROLS = {"control", "placebo", "untreated", "sham", "usual care", "false", "no", "0"}


@dataclass(frozen=True, eq=False)
class Trial:
    """What a trial's table holds.

    Attributes:
        arms: the control's label and the treatment's.
        levels: the outcome's levels, lowest first.
        values: (K,) the levels as numbers, if they are numbers.
        declared: whether the levels were declared, not read off the sample.
        counts: (2,K) units by arm and level.
        missing: rows dropped because their arm or outcome is missing.
        others: rows of further arms.
    """

    arms: tuple[str, str]
    levels: list[str]
    values: Floats | None
    declared: bool
    counts: Ints
    missing: int
    others: int

    def state(self, level: str) -> int:
        """The number of a level."""
        names = _identities([*self.levels, level]).tolist()
        if names.index(names[-1]) == len(self.levels):
            raise InputError(f"{level!r} is not a level of the outcome. Its levels are {_listed(self.levels)}.")
        return names.index(names[-1])


def read_trial(
    path: str | os.PathLike[str],
    treatment: str,
    outcome: str,
    order: Sequence[str] | None = None,
    control: str | None = None,
    treated: str | None = None,
) -> Trial:
    """Count a table with one row per unit.

    Args:
        order: every level, lowest first. Text levels need it, unless a Parquet file orders them itself.
        control, treated: the arms. Of two, one named like "control", "placebo" or 0 is the control.
    """
    table = tables.read_table(path, [treatment, outcome])
    arms, outcomes = tables.column(table, treatment), tables.column(table, outcome)
    if arms.name == outcomes.name:
        raise InputError(f"treatment and outcome are both the column {arms.name!r}. Name two columns.")
    order = order or table.attrs.get("levels", {}).get(outcomes.name)
    absent = _absent(arms, [arm for arm in (control, treated) if arm]) | _absent(outcomes, order or ())
    if absent.all():
        raise InputError(f"No row has both {arms.name!r} and {outcomes.name!r}. Check the columns.")
    labels = _pick_arms(arms[~absent], control, treated)
    side = _names(arms).map({_name(label): k for k, label in enumerate(labels)})
    kept = ~absent & side.notna().to_numpy()

    levels, values, states = _declared(table[kept], outcome, order) if order else _numeric(table[kept], outcome)
    counts = np.zeros((2, len(levels)), np.int64)
    np.add.at(counts, (side[kept].to_numpy(int), states), 1)
    return Trial(labels, levels, values, bool(order), counts, int(absent.sum()), int((~absent & ~kept).sum()))


def _name(label: str) -> str:
    """What two spellings of one arm or level share: `Some` and `some`, or `1` and `1.0`."""
    name = key(label)
    whole, mark, zeros = name.replace(",", ".").partition(".")
    return whole if mark and whole.lstrip("-").isdigit() and zeros in ("0", "00") else name


def _names(cells: "pd.Series[str]") -> "pd.Series[str]":
    return cells.map({cell: _name(cell) for cell in cells.unique()})


def _absent(cells: "pd.Series[str]", declared: Sequence[str]) -> np.typing.NDArray[np.bool_]:
    return tables.missing(cells) & ~_names(cells).isin([_name(label) for label in declared]).to_numpy(bool)


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:12])) + (f" and {len(labels) - 12} more" if labels[12:] else "")


def _pick_arms(cells: "pd.Series[str]", control: str | None, treated: str | None) -> tuple[str, str]:
    arms = {_name(label): label for label in cells.value_counts().index[::-1]}  # the commonest spelling wins
    found = f"column {cells.name!r} has, in rows with an outcome, the arms [{_listed(sorted(arms.values()))}]"
    named = [None if label is None else _name(label) for label in (control, treated)]
    for label, name in zip((control, treated), named, strict=True):
        if name is not None and name not in arms:
            raise InputError(f"{label!r} is no arm: {found}.")
    if len(arms) < 2 or (named[0] and named[0] == named[1]):
        raise InputError(f"two different arms are needed, and {found}.")
    if len(arms) > 2 and None in named:
        raise InputError(f"{found}. Choose two with --control and --treated.")
    if named == [None, None]:
        if len(controls := _CONTROLS & set(arms)) != 1:
            raise InputError(f"{found}. Say which is the control with --control.")
        named[0] = controls.pop()
    first, second = (arms[name or next(other for other in arms if other not in named)] for name in named)
    return first, second


def _as_numbers(labels: Sequence[str]) -> Floats | None:
    try:
        values = tables.numbers(pd.DataFrame({"level": list(labels)}), "level")
    except InputError:
        return None
    return None if np.isnan(values).any() else values


def _identities(labels: Sequence[str]) -> "pd.Index[Any]":
    """Levels as numbers if all of them are, and otherwise as names."""
    values = _as_numbers(labels)
    return pd.Index([_name(label) for label in labels] if values is None else values)


def _declared(table: pd.DataFrame, outcome: str, order: Sequence[str]) -> tuple[list[str], Floats | None, Ints]:
    cells, values = tables.column(table, outcome), _as_numbers(order)
    names = _identities(order)
    if not names.is_unique or "" in order or len(order) > MAX_LEVELS:
        raise InputError(f"the order is {_listed(order)}. List each level once, and at most {MAX_LEVELS}.")
    states = names.get_indexer(pd.Index(_names(cells) if values is None else tables.numbers(table, outcome)))
    if (states < 0).any():
        raise InputError(
            f"column {cells.name!r}, {tables.some_rows(cells[states < 0])}: not among the levels "
            f"{_listed(order)}. Add the level to --order, or correct the cells."
        )
    return list(order), values, states.astype(np.int64)


def _numeric(table: pd.DataFrame, outcome: str) -> tuple[list[str], Floats, Ints]:
    cells = tables.column(table, outcome)
    remedy = "list them from lowest to highest, as in --order low,middle,high."
    if cells.str.contains(r"[^\W\d]").mean() > 0.5 and _as_numbers(cells.unique().tolist()) is None:
        raise InputError(f"column {cells.name!r} has the text levels {_listed(cells.unique().tolist())}: {remedy}")
    try:
        numbers = tables.numbers(table, outcome)
    except InputError as error:
        raise InputError(f"{error} If they are levels, {remedy}") from error
    values = np.unique(numbers)
    if len(values) == 1:  # with no second level, every interval would be a point
        raise InputError(f"column {cells.name!r} is {values[0]:.15g} in every row. If it has other levels, {remedy}")
    if (values == np.floor(values)).all() and abs(values).max() < 2**53:
        # A grade that nobody got is still a level, and a step of the scale.
        step = np.gcd.reduce(np.diff(values).astype(np.int64))
        if np.ptp(values) / step < 2 * len(values):
            values = np.arange(values[0], values[-1] + step / 2, step)
    if len(values) > MAX_LEVELS:
        raise InputError(
            f"column {cells.name!r} has {len(values):,} levels, and the limit is {MAX_LEVELS:,}. "
            "Group it into classes that were chosen before seeing the outcomes."
        )
    return [f"{value:.15g}" for value in values], values, np.searchsorted(values, numbers)
