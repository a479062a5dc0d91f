"""The statistics of a result folder, gathered in one pass over its parts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cwtorch.bounds.calibration import clopper_pearson
from cwtorch.scoring.results import Folder, Row, Run
from cwtorch.storage import PathLike

MOST_WORST, LISTED_ERRORS = 100, 10
UNCHANGED = 1 / 255
"""An edit whose `changed` is at most one grey level has done nothing."""
RATIO_EDGES = 10.0 ** (np.arange(-160, 161) / 40)
"""Bin edges for grades, as multiples of the threshold; one edge is exactly 1."""
SHARE_EDGES = np.arange(1, 20) / 20


class Rate(NamedTuple):
    """`hits` out of all pairs, with a 95% interval."""

    hits: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{percent(self.rate)} ({percent(self.low)} to {percent(self.high)})"


def percent(share: float) -> str:
    """To one decimal, but never rounded to all or none.

    >>> percent(0.99999), percent(0.25), percent(1)
    ('99.9%', '25.0%', '100.0%')
    """
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}" if share == share else "n/a"


def rate(hits: int, sizes: Iterable[int], singles: int = 0) -> Rate:
    """A share of pairs, whose units have these `sizes`; `singles` more pairs are each their own unit.

    The interval is Clopper and Pearson's, on Kish's effective number of units, (Σn)² / Σn². It takes the pairs of a
    unit to be wholly dependent, and is the exact one when every unit has one pair.

    >>> print(rate(0, [100] * 10))
    0.0% (0.0% to 30.8%)
    """
    counts = np.fromiter(sizes, float)
    pairs = counts.sum() + singles
    if not pairs:
        return Rate(0, float("nan"), 0.0, 1.0)
    units = pairs**2 / (counts @ counts + singles)
    low, high = clopper_pearson(units * (hits / pairs), units, 0.025)
    return Rate(hits, float(hits / pairs), float(low), float(high))


@dataclass
class Tally:
    """Counts over some pairs. Rates are shares of them all, so a pair with an error lowers `acceptance`."""

    count: int = 0
    errors: int = 0
    invalid: int = 0
    """Pairs that were read but have no real result."""
    _sums: Counter[str] = field(default_factory=Counter, repr=False)
    _units: Counter[Hashable] = field(default_factory=Counter, repr=False)

    def add(self, columns: dict[str, NDArray[Any]], rows: Any = slice(None)) -> None:
        units = columns["unit"][rows]
        self.count += len(units)
        self.errors += int(columns["failed"][rows].sum())
        self.invalid += int(columns["invalid"][rows].sum())
        self._sums.update(
            {name: int(columns[name][rows].sum()) for name in ("accepted", "passes_locally", "patchwork")}
        )
        self._units.update(filter(None, units))

    def _rate(self, name: str) -> Rate:
        return rate(self._sums[name], self._units.values(), self.count - self._units.total())

    @property
    def units(self) -> int:
        return len(self._units) + self.count - self._units.total()

    @property
    def acceptance(self) -> Rate:
        return self._rate("accepted")

    @property
    def local_acceptance(self) -> Rate:
        return self._rate("passes_locally")

    @property
    def patchwork_rate(self) -> Rate:
        return self._rate("patchwork")


class Spread:
    """The mean and a histogram of a column. A bin holds its upper edge, and the outer bins are unbounded."""

    def __init__(self, edges: NDArray[np.float64]) -> None:
        self.edges, self.counts, self._total = edges, np.zeros(len(edges) + 1, np.int64), 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        values = values[np.isfinite(values)]
        self.counts += np.bincount(np.searchsorted(self.edges, values), minlength=len(self.counts))
        self._total += float(values.sum())

    @property
    def mean(self) -> float:
        return self._total / int(self.counts.sum()) if self.counts.any() else float("nan")


class Summary(Tally):
    """A whole run. `print` gives its main figures.

    Attributes:
        acceptance, local_acceptance, patchwork_rate: each a `Rate`.
        by: for "action" and "group", a `Tally` for each value.
        unchanged: valid pairs whose edit did nothing.
        blocking: for each role, the valid pairs in which it exceeds the threshold.
        worst, failures: the rows with the highest grades, and the first with errors.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.unchanged = run, 0
        self.by: dict[str, dict[str, Tally]] = {"action": defaultdict(Tally), "group": defaultdict(Tally)}
        self.blocking: Counter[int] = Counter()
        self.worst: list[Row] = []
        self.failures: list[Row] = []
        pivot = run.threshold if 0 < run.threshold < np.inf else 0.01
        self.accepted_grades, self.rejected_grades = Spread(pivot * RATIO_EDGES), Spread(pivot * RATIO_EDGES)
        self.audited, self.changed = Spread(SHARE_EDGES), Spread(UNCHANGED * RATIO_EDGES)

    def include(self, table: pa.Table) -> None:
        names = ("accepted", "valid", "patchwork", "grade", "requested", "local", "audited", "changed", "unit")
        columns = {name: table[name].to_numpy() for name in names}
        valid, accepted, failed = columns["valid"], columns["accepted"], table["error"].is_valid().to_numpy()
        # Costs are compared with the threshold in their own precision, which a row does not record.
        local = valid & (accepted | columns["patchwork"] | (columns["local"] <= self.run.threshold))
        columns |= {"failed": failed, "invalid": ~valid & ~failed, "passes_locally": local}
        self.add(columns)
        for name, tallies in self.by.items():
            members: dict[str, list[int]] = defaultdict(list)
            for row, label in enumerate(table[name].to_pylist() if table[name].null_count < len(table) else ()):
                members[label or ""].append(row)
            for label, rows in members.items():
                tallies[label].add(columns, rows)

        grades = np.where(np.isnan(columns["requested"]), columns["grade"], columns["requested"])
        self.accepted_grades.add(np.minimum(grades[accepted], self.run.threshold))
        self.rejected_grades.add(grades[valid & ~accepted])
        self.audited.add(columns["audited"][valid])
        self.changed.add(columns["changed"][valid])
        self.unchanged += int((columns["changed"][valid] <= UNCHANGED).sum())
        roles, counts = np.unique(table["blocked"].combine_chunks().flatten().to_numpy(), return_counts=True)
        self.blocking.update(dict(zip(roles.tolist(), counts.tolist(), strict=True)))

        highest = np.flatnonzero(valid)[np.argsort(-grades[valid], kind="stable")[:MOST_WORST]]
        self.worst = sorted([*self.worst, *table.take(highest).to_pylist()], key=deciding_grade, reverse=True)
        del self.worst[MOST_WORST:]
        self.failures += table.take(np.flatnonzero(failed)[: LISTED_ERRORS - len(self.failures)]).to_pylist()

    def __repr__(self) -> str:
        of = "" if self.count == self.run.count else f" of {self.run.count:,}"
        units = "" if self.units == self.count else f" in {self.units:,} units"
        lines = [
            f"{self.count:,}{of} pairs{units}: {self.errors:,} with errors, {self.invalid:,} invalid",
            f"Accepted         {self.acceptance}",
            f"Pass locally     {self.local_acceptance}",
            f"Patchworks       {self.patchwork_rate}",
            f"Audited share    {percent(self.audited.mean)} of an image, on average",
        ]
        lines += [f"Unchanged        {self.unchanged:,} of the edits did nothing"] * bool(self.unchanged)
        # A file name may hold a terminal's control codes.
        return "\n".join(lines + [f"Error in {row['id']!r}: {_printable(row['error'])}" for row in self.failures[:3]])


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def deciding_grade(row: Row) -> float:
    """The grade that was held to the threshold."""
    return float(row["grade"] if row.get("requested") is None else row["requested"])


def summarize(folder: PathLike, *, partial: bool = False) -> Summary:
    """The statistics of a result folder. An unfinished run is refused unless `partial` is set."""
    found = Folder(folder)
    summary = Summary(found.run)
    for table in found.tables(partial):
        summary.include(table)
    return summary
