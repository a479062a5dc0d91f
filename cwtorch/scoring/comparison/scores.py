"""The numbers that are compared: every editor has a value for the same pairs, and a failure is never a good one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cwtorch.scoring.comparison.estimates import Floats
from cwtorch.scoring.comparison.joining import Joined
from cwtorch.scoring.results import NOTHING_TO_AUDIT, deciding_grade
from cwtorch.scoring.scales import countable, scale_of
from cwtorch.scoring.summary import UNCHANGED
from cwtorch.wording import first_few

Flags = NDArray[np.bool_]


class Metric(NamedTuple):
    values: Floats
    """(E,N), for all pairs."""
    counted: Flags
    """(N,): the pairs that its means cover."""
    seen: tuple[float, float]
    """The least and greatest value of any editor."""


def _is_wholly_masked(table: pa.Table) -> Flags:
    """Format 1 records no reason, but its audited share shows a mask over the whole image."""
    return np.asarray(table["reason"].is_null().to_numpy() & (table["audited"].to_numpy() == 0))


class Scores:
    """Each metric's values, and the notes on what was left out or filled in.

    Attributes:
        rated: (N,) the pairs in which every run had something to audit.
        valid: (E,N) the rated pairs with a real result.
        grades: (E,N) the grades that were held to the threshold, and infinity with no real result.
    """

    def __init__(self, joined: Joined, metrics: Sequence[str]) -> None:
        self.names, self.notes = list(joined.folders), []
        self.threshold = joined.folders[self.names[0]].run.threshold
        reasons = (pc.equal(table["reason"], NOTHING_TO_AUDIT).fill_null(False) for table in joined.tables)
        nothing = np.stack([each.to_numpy() for each in reasons])
        valid = joined.stacked("valid")
        nothing |= np.stack([_is_wholly_masked(table) for table in joined.tables]) & ~valid
        self.rated: Flags = np.asarray(~nothing.any(0))
        self.valid: Flags = valid & self.rated
        if not self.rated.all():
            self.notes.append(
                f"Pairs with nothing to audit, left out of acceptance and grade: {(~self.rated).sum():,}."
            )
        self.disputed: Flags = valid.any(0) & ~self.rated
        """(N,): the pairs that were left out although some run could audit them."""
        grades = deciding_grade({name: joined.stacked(name) for name in ("grade", "requested")})
        self.grades = np.where(self.valid, grades, np.inf)

        self.unchanged: Flags = self.valid & (joined.stacked("changed") <= UNCHANGED)
        if self.unchanged.any():
            self.notes.append(f"Edits that did nothing, which an audit does not reject: {self._whose(self.unchanged)}.")

        self.metrics = {"acceptance": Metric(joined.stacked("accepted").astype(float), self.rated, (0.0, 1.0))}
        self.metrics["grade"] = self._filled("grade", self.grades, self.rated)
        for name in metrics:
            values = joined.stacked(name)
            # With a real result and no value from any editor, the metric is undefined for the pair.
            counted = ~np.isnan(values).all(0) | (self.rated & ~valid.any(0))
            self.metrics[name] = self._filled(name, values, counted)
            if (capped := values > (most := scale_of(name).most) + 1e-3).any():
                self.notes.append(
                    f"{name} counts as {most:g} where it is higher, as for a perfect copy: {self._whose(capped)}."
                )

    def _filled(self, name: str, values: Floats, counted: Flags) -> Metric:
        values = countable(name, values)
        missing = np.isnan(values)
        if missing.all():
            return Metric(values, np.zeros_like(counted), (0.0, 0.0))
        least, most = float(np.nanmin(values)), float(np.nanmax(values))
        if name == "grade" and np.isfinite(self.threshold):
            most = max(most, self.threshold)
        worst = least if scale_of(name).higher_is_better else most
        if (failed := missing & counted).any():
            self.notes.append(
                f"A missing {name} counts as the worst of any editor, {worst:.4g}: {self._whose(failed)}."
            )
        values[missing] = worst
        return Metric(values, counted, (least, most))

    def _whose(self, flags: Flags, most: int = 5) -> str:
        counts = flags.sum(1)
        editors = [each for each in np.argsort(-counts, kind="stable") if counts[each]]
        return first_few(editors, most, show=lambda each: f"{counts[each]:,} from {self.names[each]!r}")


def cautions(joined: Joined, scores: Scores) -> list[str]:
    """Signs that the editors did not meet the same test."""
    found = []
    old = [name for name, folder in joined.folders.items() if folder.run.format == 1]
    if 0 < len(old) < len(joined.folders):
        found.append(
            f"The results of {first_few(old)} have format 1, from a cwtorch that graded some pairs differently. "
            "Audit them again before publishing this comparison."
        )
    if scores.disputed.any():
        found.append(
            f"Only some runs had nothing to audit in {scores.disputed.sum():,} of the pairs that are left out. "
            "Check that every editor was audited with the same masks."
        )
    if (both := scores.valid.all(0)).any():
        shares = joined.stacked("audited")[:, both].mean(1)
        if np.ptp(shares) > 0.05:
            least, most = (
                f"{shares[each]:.0%} for {scores.names[each]!r}" for each in (shares.argmin(), shares.argmax())
            )
            found.append(
                f"The audited share of an image is {least} and {most}. Other masks, or a crop, favour the editor "
                "of which less is seen."
            )
    return found
