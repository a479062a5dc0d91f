"""Which histories of one unit across three or more regimes are admissible, given relations between pairs of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cwtorch.bounds.inputs import Flags, Ints
from cwtorch.bounds.relation import Relation, allowed
from cwtorch.errors import InputError

Relations = dict[tuple[int, int], Relation]

MAX_CELLS = 2_000_000
"""The most cells of a joint law that get a variable."""


@dataclass(frozen=True, eq=False)
class JointSupport:
    """Cells of a table of `shape`, in the table's order. `cells` (R,E) holds each regime's state in each."""

    cells: tuple[Ints, ...]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.cells[0])

    @property
    def is_full(self) -> bool:
        return len(self) == math.prod(self.shape)


def checked_relations(relations: Any, shape: tuple[int, ...]) -> Relations:
    """Relations by pair of regimes. One `Relation` holds between each regime and the next."""
    if isinstance(relations, Relation):
        relations = {(regime, regime + 1): relations for regime in range(len(shape) - 1)}
    remedy = "Pass a dict from pairs of regimes to Relations, such as {(0, 1): Relation.monotone(K)}."
    if not isinstance(relations, Mapping | None):
        raise InputError(f"relations is a {type(relations).__name__}. {remedy}")
    checked = {}
    for pair, relation in (relations or {}).items():
        is_pair = isinstance(pair, tuple) and len(pair) == 2 and pair[0] != pair[1]
        if not is_pair or not all(regime in range(len(shape)) for regime in pair):
            raise InputError(f"relations has the key {pair!r}. Pass two different regimes from 0 to {len(shape) - 1}.")
        if not isinstance(relation, Relation):
            raise InputError(f"relations[{pair}] is a {type(relation).__name__}. {remedy}")
        first, second = map(int, pair)
        if relation.shape != (states := (shape[first], shape[second])):
            raise InputError(
                f"relations[{pair}] has {relation.shape} states, but those regimes have {states}. "
                f"Build it with states={states}."
            )
        checked[first, second] = relation
    return checked


def admissible_cells(shape: tuple[int, ...], relations: Relations) -> JointSupport:
    """The cells that keep every relation. They are listed one regime at a time, so the whole table is never formed."""
    cells: tuple[Ints, ...] = (np.arange(shape[0]),)
    for regime in range(1, len(shape)):
        links = [(min(pair), _from_earlier(pair, each)) for pair, each in relations.items() if max(pair) == regime]
        links.sort(key=lambda link: len(link[1]) / math.prod(link[1].shape))
        if links:  # the sparsest relation proposes the next states, and the others strike some out
            earlier, relation = links[0]
            starts = np.searchsorted(relation.rows, np.arange(shape[earlier] + 1))
            firsts, counts, states = starts[cells[earlier]], np.diff(starts)[cells[earlier]], relation.cols
        else:
            firsts, counts, states = 0 * cells[0], np.full_like(cells[0], shape[regime]), np.arange(shape[regime])
        if (count := counts.sum()) > MAX_CELLS:
            raise InputError(
                f"regimes 0 to {regime} would make a joint law of {count:,} cells, and the limit is {MAX_CELLS:,}. "
                "Use fewer states or regimes, or sparse relations between neighbouring regimes and budget=0."
            )
        following = states[np.arange(count) + np.repeat(firsts + counts - counts.cumsum(), counts)]
        cells = (*(np.repeat(each, counts) for each in cells), following)
        for earlier, relation in links[1:]:
            kept = allowed(relation, cells[earlier], cells[regime])
            cells = tuple(each[kept] for each in cells)
    return JointSupport(cells, shape)


def breaks_any(support: JointSupport, relations: Relations) -> Flags:
    """(E,) whether each cell breaks at least one relation."""
    broken = np.zeros(len(support), bool)
    for (first, second), relation in relations.items():
        broken |= ~allowed(relation, support.cells[first], support.cells[second])
    return broken


def _from_earlier(pair: tuple[int, int], relation: Relation) -> Relation:
    """The relation with the earlier regime in its rows."""
    rows, cols = relation.shape
    return relation if pair[0] < pair[1] else Relation.from_edges(relation.cols, relation.rows, (cols, rows))
