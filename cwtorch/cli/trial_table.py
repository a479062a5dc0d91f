"""A trial's table, as each unit's arm, level and design."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.errors import InputError
from cwtorch.io import tables
from cwtorch.io.labels import number, spelling
from cwtorch.wording import first_few

MAX_LEVELS = 1000
MAX_ARMS = 20
MISSING = -1
_NUMBER_LIKE = r"[-+−$€£¥ ]*[0-9.,' ]+(?:[eE][+-]?[0-9]+)?[%$€£¥]?"
_CONTROLS = {"control", "placebo", "untreated", "sham", "usual care", "no", "0"}


@dataclass(frozen=True, eq=False)
class Trial:
    """What a trial's table holds. Its units are the rows of the arms that are compared.

    Attributes:
        arms: their labels.
        pairs: the control and the treated arm of each comparison, as places in `arms`.
        levels: the outcome's levels, lowest first.
        values: (K,) the levels as numbers, if they are numbers.
        declared: whether the levels were declared, not read off the sample.
        arm, state: (N,) each unit's place in `arms`, and in `levels` or `MISSING`.
        covariates, clusters, weights: of each unit, if they were asked for.
        missing: rows of the whole table whose arm or outcome is missing.
        unassigned: those of them whose arm is.
        complete: the other rows.
    """

    arms: list[str]
    pairs: list[tuple[int, int]]
    levels: list[str]
    values: Floats | None
    declared: bool
    arm: Ints
    state: Ints
    covariates: pd.DataFrame | None
    clusters: "pd.Series[str] | None"
    weights: "pd.Series[float] | None"
    missing: int
    unassigned: int
    complete: int

    def state_of(self, level: str) -> int:
        """The number of a level."""
        names = _identities([*self.levels, level]).tolist()
        if names.index(names[-1]) == len(self.levels):
            raise InputError(f"{level!r} is not a level of the outcome. Its levels are {first_few(self.levels, 12)}.")
        return names.index(names[-1])

    def totals(self, pair: tuple[int, int], weights: Floats | None = None) -> Floats:
        """(2, K + 1) the units, or their `weights`, of two arms at each level, and then with no outcome."""
        size = len(self.levels) + 1
        found = np.bincount(self.arm * size + self.state % size, weights, len(self.arms) * size)
        return found.reshape(-1, size)[list(pair)].astype(float)


def read_trial(
    path: str | os.PathLike[str],
    treatment: str,
    outcome: str,
    *,
    order: Sequence[str] = (),
    control: str | None = None,
    treated: str | None = None,
    covariates: Sequence[str] = (),
    cluster: str | None = None,
    weights: str | None = None,
) -> Trial:
    """Read a table with one row per unit. Arguments are the command's options."""
    design = [*covariates, *(name for name in (cluster, weights) if name is not None)]
    table = tables.read_table(path, [treatment, outcome, *design])
    arms, outcomes = tables.column(table, treatment), tables.column(table, outcome)
    if arms.name == outcomes.name:
        raise InputError(f"treatment and outcome are both the column {arms.name!r}. Name two columns.")
    for name in design:
        if (label := tables.column(table, name).name) in (arms.name, outcomes.name):
            role = "treatment" if label == arms.name else "outcome"
            raise InputError(f"column {label!r} is the {role}. Leave it out of --covariates, --cluster and --weights.")
    order = order or table.attrs.get("levels", {}).get(outcomes.name) or ()
    unassigned, unseen = _absent(arms, [arm for arm in (control, treated) if arm]), _absent(outcomes, order)
    complete = ~unassigned & ~unseen
    if not complete.any():
        raise InputError(f"No row has both {arms.name!r} and {outcomes.name!r}. Check the columns.")
    labels, pairs = _comparisons(arms[complete], control, treated)
    arm = pd.Index(map(spelling, labels)).get_indexer(pd.Index(_spellings(arms)))
    kept = ~unassigned & (arm >= 0)

    seen, units = table[kept & ~unseen], table[kept]
    levels, values, states = _declared(seen, outcome, order) if order else _numeric(seen, outcome)
    state = np.full(len(units), MISSING)
    state[~unseen[kept]] = states
    return Trial(
        arms=labels,
        pairs=pairs,
        levels=levels,
        values=values,
        declared=bool(order),
        arm=arm[kept].astype(np.int64),
        state=state,
        covariates=pd.DataFrame(dict(_covariate(units, name) for name in covariates)) if covariates else None,
        clusters=None if cluster is None else _clusters(units, cluster),
        weights=None if weights is None else _weights(units, weights),
        missing=int((~complete).sum()),
        unassigned=int(unassigned.sum()),
        complete=int(complete.sum()),
    )


def _spellings(cells: "pd.Series[str]") -> "pd.Series[str]":
    return cells.map({cell: spelling(cell) for cell in cells.unique()})


def _absent(cells: "pd.Series[str]", declared: Sequence[str]) -> Flags:
    return tables.missing(cells) & ~_spellings(cells).isin([spelling(label) for label in declared]).to_numpy(bool)


def _comparisons(
    cells: "pd.Series[str]", control: str | None, treated: str | None
) -> tuple[list[str], list[tuple[int, int]]]:
    """The arms that are compared, and the pairs of them: all that fit `control` and `treated`."""
    arms = {spelling(label): label for label in cells.value_counts().index[::-1]}  # the commonest spelling wins
    names = sorted(arms, key=lambda name: (name not in _CONTROLS, number(name) is None, number(name) or 0, name))
    found = f"column {cells.name!r} has, in rows with an outcome, the arms [{first_few(sorted(arms.values()), 12)}]"
    first, second = (None if label is None else spelling(label) for label in (control, treated))
    for label, name in ((control, first), (treated, second)):
        if name is not None and name not in arms:
            raise InputError(f"{label!r} is no arm: {found}.")
    if len(arms) < 2 or (first is not None and first == second):
        raise InputError(f"two different arms are needed, and {found}.")
    if first is not None and second is not None:
        return [arms[first], arms[second]], [(0, 1)]
    if len(arms) > MAX_ARMS:
        raise InputError(f"{found}, and the limit is {MAX_ARMS}. Choose two with --control and --treated.")
    if len(arms) > 2:
        _refuse_stray_arms(cells)
    places = range(len(names))
    if first is not None:
        pairs = [(names.index(first), k) for k in places if names[k] != first]
    elif second is not None:
        pairs = [(k, names.index(second)) for k in places if names[k] != second]
    elif len(arms) == 2 and len(_CONTROLS & set(arms)) != 1:
        raise InputError(f"{found}. Say which is the control with --control.")
    else:
        pairs = list(combinations(places, 2))
    return [arms[name] for name in names], pairs


def _refuse_stray_arms(cells: "pd.Series[str]") -> None:
    """A slip of the pen must not pass for one more arm, which would take rows and a share of α from the others."""
    names = _spellings(cells)
    sizes = names.value_counts()
    for name, size in zip(sizes.index, sizes, strict=True):
        larger = list(sizes.index[sizes >= 10 * size])
        if larger and (size < 3 or get_close_matches(name, larger, cutoff=0.75)):
            raise InputError(
                f"column {cells.name!r}, {tables.some_rows(cells[names == name])}: an arm this small may be a "
                "mistake. Correct the cells, or choose two arms with --control and --treated."
            )


def _is_text(cells: "pd.Series[str]") -> bool:
    """Whether most cells hold a letter, and not as an exponent. A few such cells among numbers are mistakes."""
    counts = cells.value_counts(sort=False)
    worded = counts[counts.index.str.contains(r"[^\W\d]")]
    return 2 * int(worded.sum()) > len(cells) and _as_numbers(counts.index.tolist()) is None


def _covariate(units: pd.DataFrame, name: str) -> "tuple[Any, pd.Series[Any]]":
    """A column's label, and its numbers or categories, with NaN where they are missing."""
    cells = tables.column(units, name)
    present = ~tables.missing(cells)
    if not present.any():
        raise InputError(f"column {cells.name!r} is empty. Leave it out of --covariates.")
    try:
        return cells.name, pd.Series(tables.numbers(units, name), cells.index)
    except InputError:
        if 2 * cells[present].str.fullmatch(_NUMBER_LIKE).sum() > present.sum():
            raise
    categories = _spellings(cells).where(present)
    if (distinct := categories.nunique()) > max(20, present.sum() / 2):
        raise InputError(
            f"column {cells.name!r} holds {distinct:,} different texts, as in {tables.some_rows(cells[present][:3])}, "
            "which are too many for categories. Save it as plain numbers, or leave it out of --covariates."
        )
    return cells.name, categories


def _clusters(units: pd.DataFrame, name: str) -> "pd.Series[str]":
    cells = tables.column(units, name)
    if (absent := tables.missing(cells)).any():
        rows = tables.some_rows(cells[absent])
        raise InputError(f"column {cells.name!r}, {rows}: no cluster. Give every unit one; it may be its own.")
    return _spellings(cells)


def _weights(units: pd.DataFrame, name: str) -> "pd.Series[float]":
    cells, weights = tables.column(units, name), tables.numbers(units, name)
    if (bad := ~(weights >= 0)).any():
        raise InputError(f"column {cells.name!r}, {tables.some_rows(cells[bad])}: no weight. Give each unit 0 or more.")
    return pd.Series(weights, cells.index, name=cells.name)


def _as_numbers(labels: Sequence[str]) -> Floats | None:
    try:
        values = tables.numbers(pd.DataFrame({"level": list(labels)}), "level")
    except InputError:
        return None
    return None if np.isnan(values).any() else values


def _identities(labels: Sequence[str]) -> "pd.Index[Any]":
    """Levels as numbers if all of them are, and otherwise as names."""
    values = _as_numbers(labels)
    return pd.Index([spelling(label) for label in labels] if values is None else values)


def _declared(table: pd.DataFrame, outcome: str, order: Sequence[str]) -> tuple[list[str], Floats | None, Ints]:
    cells, values = tables.column(table, outcome), _as_numbers(order)
    names = _identities(order)
    if not names.is_unique or "" in order or len(order) > MAX_LEVELS:
        raise InputError(f"the order is {first_few(order, 12)}. List each level once, and at most {MAX_LEVELS}.")
    states = names.get_indexer(pd.Index(_spellings(cells) if values is None else tables.numbers(table, outcome)))
    if (states < 0).any():
        raise InputError(
            f"column {cells.name!r}, {tables.some_rows(cells[states < 0])}: not among the levels "
            f"{first_few(order, 12)}. Add the level to --order, or correct the cells."
        )
    return list(order), values, states.astype(np.int64)


def _numeric(table: pd.DataFrame, outcome: str) -> tuple[list[str], Floats, Ints]:
    cells = tables.column(table, outcome)
    remedy = "list them from lowest to highest, as in --order low,middle,high."
    if _is_text(cells):
        raise InputError(
            f"column {cells.name!r} has the text levels {first_few(cells.unique().tolist(), 12)}: {remedy}"
        )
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
