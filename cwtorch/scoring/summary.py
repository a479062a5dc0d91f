"""The statistics of a result folder, gathered in one pass over its parts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cwtorch.audit import Reason
from cwtorch.io.outputs import PathLike
from cwtorch.scoring.intervals import Rate, percent, rate
from cwtorch.scoring.plan import Run
from cwtorch.scoring.results import NOTHING_TO_AUDIT, UNREADABLE, Folder, Row, deciding_grade
from cwtorch.scoring.scales import countable
from cwtorch.wording import first_few, printable

MOST_WORST, LISTED_ERRORS = 100, 10
UNCHANGED = 1 / 255
"""An edit whose `changed` is at most one grey level has done nothing."""
RATIO_EDGES = 10.0 ** (np.arange(-160, 161) / 40)
"""Bin edges for grades, as multiples of the threshold; one edge is exactly 1."""
SHARE_EDGES = np.arange(1, 20) / 20
UNRECORDED = "reason not recorded"
"""Stands for the reason of an invalid pair in format 1."""


@dataclass
class Tally:
    """Counts over some pairs. Rates are shares of `rated`, so a pair with an error lowers `acceptance`."""

    count: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    """The pairs that have no real result, by their `reason`."""
    _sums: Counter[str] = field(default_factory=Counter, repr=False)
    _units: Counter[Hashable] = field(default_factory=Counter, repr=False)
    """The rated pairs of each named unit."""

    def add(self, columns: dict[str, NDArray[Any]], rows: Any = slice(None)) -> None:
        units, reasons = columns["unit"][rows], columns["reason"][rows]
        self.count += len(units)
        self.reasons.update(filter(None, reasons))
        self._sums.update(
            {name: int(columns[name][rows].sum()) for name in ("accepted", "passes_locally", "patchwork", "failed")}
        )
        self._units.update(filter(None, units[reasons != NOTHING_TO_AUDIT]))

    @property
    def errors(self) -> int:
        """Pairs whose row has an `error`."""
        return self._sums["failed"]

    @property
    def invalid(self) -> int:
        """Pairs that were read but have no real result."""
        return self.reasons.total() - self.errors

    @property
    def nothing_to_audit(self) -> int:
        """Invalid pairs whose own mask leaves too little. That is no doing of the edit, so no rate counts them."""
        return self.reasons[NOTHING_TO_AUDIT]

    @property
    def rated(self) -> int:
        """The pairs that the rates are shares of: all but those with nothing to audit."""
        return self.count - self.nothing_to_audit

    @property
    def units(self) -> int:
        """The units of the rated pairs. A pair that names none is its own."""
        return len(self._units) + self.rated - self._units.total()

    def _rate(self, name: str) -> Rate:
        return rate(self._sums[name], self._units.values(), singles=self.rated - self._units.total())

    @property
    def acceptance(self) -> Rate:
        """The share that was accepted, with its confidence interval."""
        return self._rate("accepted")

    @property
    def local_acceptance(self) -> Rate:
        """The share in which each role fits some witness on its own."""
        return self._rate("passes_locally")

    @property
    def patchwork_rate(self) -> Rate:
        """The share that passes locally, but is rejected because no one witness fits all roles."""
        return self._rate("patchwork")

    def passes(self, least: float) -> bool:
        """Whether acceptance is at least `least`. With no rated pair it never is."""
        return self.rated > 0 and self._sums["accepted"] / self.rated >= least


@dataclass
class MaskCheck:
    """Tells from where the edits changed the images whether their masks mark the wrong side."""

    edited: int = 0
    """Pairs with a mask in which anything changed."""
    mostly_outside: int = 0
    """Those whose protected area changed more than twice as much as the masked one."""

    def add(self, changed: NDArray[np.float64], changed_outside: NDArray[np.float64]) -> None:
        edited = np.isfinite(changed + changed_outside) & (np.maximum(changed, changed_outside) > UNCHANGED)
        self.edited += int(edited.sum())
        self.mostly_outside += int((changed_outside > 2 * changed)[edited].sum())

    @property
    def looks_inverted(self) -> bool:
        return 2 * self.mostly_outside > self.edited

    def __str__(self) -> str:
        return (
            f"The masks look inverted: in {self.mostly_outside:,} of {self.edited:,} pairs the edit changed the "
            "protected area far more than the masked one. Check which colour marks the edited area."
        )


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


@dataclass
class RunningMean:
    """A metric over the pairs that have a value."""

    count: int = 0
    total: float = 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        self.count += int((~np.isnan(values)).sum())
        self.total += float(np.nansum(values))

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else float("nan")


class Summary(Tally):
    """A whole run. `print` gives its main figures.

    Attributes:
        acceptance, local_acceptance, patchwork_rate: each a `Rate`.
        by: for "action" and "group", a `Tally` for each value.
        metrics: for each metric of the run, its `mean` over the `count` pairs that have a value.
        found: with `free="find"`, the `mean` share of the picture that was freed, over `count` valid pairs.
        reasons: the number of pairs with no real result, for each reason.
        unchanged: valid pairs whose edit did nothing.
        resized: the number of pairs whose sizes were matched, for each way of matching them.
        skipped: the files in the input folders that were not read as images.
        masks: `masks.looks_inverted` says whether most edits changed the protected area, not the masked one.
        blocking: for each role, the valid pairs in which it exceeds the threshold.
        worst, failures: the rows with the highest grades, and the first with errors.
    """

    def __init__(self, run: Run, skipped: Sequence[str] = ()) -> None:
        super().__init__()
        self.run, self.skipped, self.unchanged, self.masks = run, tuple(skipped), 0, MaskCheck()
        self.resized: Counter[str] = Counter()
        self.by: dict[str, dict[str, Tally]] = {"action": defaultdict(Tally), "group": defaultdict(Tally)}
        self.metrics = {name: RunningMean() for name in run.metrics}
        self.found = RunningMean()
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
        reasons = np.where(valid, "", table["reason"].fill_null(UNRECORDED).to_numpy())
        columns |= {"reason": reasons, "passes_locally": local, "failed": failed}
        self.add(columns)
        for name, mean in self.metrics.items():
            mean.add(countable(name, table[name].to_numpy()))
        self.resized.update(table["resize"].drop_null().to_pylist())
        found = table["free_share"].to_numpy()
        self.found.add(found[valid])
        self.masks.add(np.where(np.isnan(found), columns["changed"], np.nan), table["changed_outside"].to_numpy())
        for name, tallies in self.by.items():
            members: dict[str, list[int]] = defaultdict(list)
            for row, label in enumerate(table[name].to_pylist() if table[name].null_count < len(table) else ()):
                members[label or ""].append(row)
            for label, rows in members.items():
                tallies[label].add(columns, rows)

        grades = deciding_grade(columns)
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
        units = "" if self.units == self.rated or self.nothing_to_audit else f" in {self.units:,} units"
        lines = [f"{self.count:,}{of} pairs{units}: {self.errors:,} with errors, {self.invalid:,} invalid"]
        rejected = Counter({why: n for why, n in self.reasons.items() if why not in (UNREADABLE, NOTHING_TO_AUDIT)})
        if self.nothing_to_audit:
            lines.append(f"Left out         {self.nothing_to_audit:,} with nothing to audit; {self.rated:,} remain")
        if rejected:
            label = "Invalid" if self.errors == self.reasons[UNREADABLE] else "No result"
            lines.append(f"{label:<16} {_counted(rejected)}; these count as not accepted")
        lines += [
            f"Accepted         {self.acceptance}",
            f"Pass locally     {self.local_acceptance}",
            f"Patchworks       {self.patchwork_rate}",
        ]
        if self.audited.counts.any():
            lines.append(f"Audited share    {percent(self.audited.mean)} of an image, on average")
        if self.found.count:
            lines.append(f"Found edit       {percent(self.found.mean)} of an image, on average; it is not audited")
        for name, each in self.metrics.items():
            over = "" if each.count == self.count else f", over the {each.count:,} pairs that have a value"
            lines.append(f"{'Mean ' + name:<16} {each.mean:.4g}{over}" if each.count else f"{'Mean ' + name:<16} n/a")
        if self.unchanged:
            lines.append(f"Unchanged        {self.unchanged:,} of the edits did nothing")
        if self.resized:
            lines.append(f"Sizes matched    {_counted(self.resized)}")
        if self.skipped:
            lines.append(skipped_note(self.skipped))
        if self.masks.looks_inverted:
            lines.append(str(self.masks))
        if self.run.calibrated_on:
            lines.append(printable(self.run.calibrated_on))
        # A file name may hold a terminal's control codes.
        return "\n".join(lines + [f"Error in {row['id']!r}: {printable(row['error'])}" for row in self.failures[:3]])


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.most_common())


def skipped_note(files: Sequence[str]) -> str:
    return f"Skipped {len(files):,} {'file' if len(files) == 1 else 'files'}, not read as images: {first_few(files)}"


def advice(reason: str) -> str:
    """One sentence on the cause of this reason."""
    known = {each.text: each.advice for each in Reason}
    return {**known, UNRECORDED: "Audit the pairs again to learn it."}.get(reason, "")


def summarize(folder: PathLike, *, partial: bool = False) -> Summary:
    """The statistics of a result folder. An unfinished run is refused unless `partial` is set."""
    found = Folder(folder)
    summary = Summary(found.run, [found.resolve(file) for file in found.run.skipped])
    for table in found.tables(partial):
        summary.include(table)
    return summary
