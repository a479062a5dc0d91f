"""A trial's bounds as words and as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cwtorch.cli.trial_findings import Analysis, ArmComparison, Interval, Intervals
from cwtorch.wording import first_few, printable

_HIGHER = "the share of units whose outcome is higher under {1} than under {0}"
QUERIES = {
    "improvement": _HIGHER,
    "harm": "the share of units whose outcome is lower under {1} than under {0}",
    "no-change": "the share of units whose outcome is the same under {1} as under {0}",
    "mean-change": "the mean of a unit's outcome under {1} less its outcome under {0}",
    "necessity": f"the probability of necessity: {_HIGHER}",
    "sufficiency": f"the probability of sufficiency: {_HIGHER}",
}


@dataclass(frozen=True, eq=False)
class TrialReport:
    """`relation_name` is the option as it was typed, and `restriction` its meaning."""

    analysis: Analysis
    comparisons: Sequence[ArmComparison]
    relation_name: str
    restriction: str

    def _levels(self, states: Iterable[int]) -> list[str]:
        return [self.analysis.trial.levels[state] for state in states]

    def question(self, comparison: ArmComparison) -> str:
        analysis, arms = self.analysis, [printable(arm) for arm in comparison.arms]
        words = QUERIES[analysis.query].format(*arms)
        if analysis.query == "mean-change" and analysis.trial.values is None:
            words += ", in levels"
        if analysis.condition:
            side, mask = analysis.condition
            levels = " or ".join(map(printable, self._levels(np.flatnonzero(mask))))
            if not analysis.given and mask.sum() > 2:
                levels = f"{('below', 'above')[side]} {printable(analysis.trial.levels[mask.argmin()])}"
            words += f", among units whose outcome under {arms[side]} would be {levels}"
        return words

    def method(self, *, worst_case: bool = False) -> str:
        if self.analysis.by_rows:
            return "covariates" if self.analysis.trial.covariates is not None else "weighted means"
        return "auto" if worst_case and self.analysis.method == "dual" else self.analysis.method

    def assumptions(self) -> list[str]:
        analysis, trial, free = self.analysis, self.analysis.trial, self.analysis.relation.is_full
        design = "Treatment was randomised"
        if analysis.propensity is not None:
            design += f" with a chance of {analysis.propensity:g}"
        elif trial.covariates is not None:
            design += ", or depends on nothing but the covariates"
        drawn = "units" if trial.clusters is None else f"the clusters of {printable(str(trial.clusters.name))}"
        words = [f"{design}, and {drawn} are independent draws from one population."]
        if trial.weights is not None:
            words.append(f"Weighted by {printable(str(trial.weights.name))}, the units represent that population.")
        if trial.covariates is not None:
            kinds = trial.covariates.dtypes.items()
            names = first_few(
                [str(name) if kind.kind == "f" else f"{name} (categories)" for name, kind in kinds], 12, show=printable
            )
            words.append(f"Treatment cannot change the covariates: {names}.")
        if analysis.by_rows:
            many = "units" if trial.clusters is None else "clusters"
            words.append(f"The confidence level is asymptotic: it holds as the number of {many} grows.")
        scale = f"The outcome's levels are, from lowest to highest: {' < '.join(map(printable, trial.levels))}."
        words.append(scale + ("" if trial.declared else " No other level can occur (declare any with --order)."))
        but = f", except for at most {100 * analysis.budget:g}% of units" if analysis.budget and not free else ""
        words.append(f"{self.restriction}{but}." + ("" if free else " The data can refute this, but never confirm it."))
        if any(comparison.worst_case for comparison in self.comparisons):
            words.append("Only where missing outcomes are dropped: they are missing completely at random.")
        return words + ["Rows with no arm are missing completely at random."] * bool(trial.unassigned)

    def notes(self, comparison: ArmComparison, *, worst_case: bool = False) -> list[str]:
        sharp, confidence = comparison.worst_case if worst_case and comparison.worst_case else comparison.observed
        notes, budget = [], self.analysis.budget
        if self.analysis.condition and not comparison.defined:
            side = ("control", "treated")[self.analysis.condition[0]]
            notes.append(f"No {side} unit has the given outcome, so the sample defines no sharp interval.")
        elif sharp is None and worst_case:
            notes.append("The sample is infeasible under the relation, whatever the missing outcomes were.")
        elif sharp is None:
            levels = ", ".join(map(printable, self._levels(comparison.hall.states.tolist())))
            notes.append(
                f"The sample's own marginals are infeasible under the relation: at least {comparison.hall.mass:.4f} "
                f"of the mass must break it (from the control levels {levels}), and the budget is {budget:g}."
            )
        if not confidence.compatible:
            notes.append(
                "The data reject the relation: sampling error cannot explain the conflict. The confidence "
                f"interval is therefore the query's whole range. A budget above {confidence.deficiency:.4f} "
                "would not be rejected."
            )
        elif confidence.vacuous:
            notes.append("The data do not narrow the confidence interval: it is the query's whole range.")
        elif sharp is None:
            notes.append("Sampling error can explain that, so the confidence interval stands.")
        return notes + ([confidence.caveat] if confidence.caveat else [])

    def as_json(self) -> dict[str, Any]:
        """One comparison's object; or, of several, a list of such objects and their joint level."""
        parts = [self._comparison_json(comparison) for comparison in self.comparisons]
        return parts[0] if len(parts) == 1 else {"level": 1 - self.analysis.alpha, "comparisons": parts}

    def _comparison_json(self, comparison: ArmComparison) -> dict[str, Any]:
        analysis, trial, used = self.analysis, self.analysis.trial, int(comparison.counts.sum())
        control, treated = (
            {"arm": arm, "counts": counts.astype(int).tolist(), "missing": int(missing)}
            for arm, counts, missing in zip(comparison.arms, comparison.counts, comparison.missing, strict=True)
        )
        observed, worst_case = self._intervals_json(comparison.observed, self.method()), None
        observed["sharp"]["deficiency"] = comparison.hall.mass.item()
        if comparison.worst_case:
            worst_case = self._intervals_json(comparison.worst_case, self.method(worst_case=True))
            worst_case["notes"] = self.notes(comparison, worst_case=True)
        return {
            "query": analysis.query,
            "question": self.question(comparison),
            "given": self._levels(np.flatnonzero(analysis.condition[1])) if analysis.condition else None,
            "levels": trial.levels,
            "control": control,
            "treated": treated,
            "rows": {"used": used, "missing": trial.missing, "other_arms": trial.complete - used},
            "relation": self.relation_name,
            "budget": analysis.budget,
            **observed,
            "worst_case": worst_case,
            "assumptions": self.assumptions(),
            "notes": self.notes(comparison),
        }

    def _intervals_json(self, intervals: Intervals, method: str) -> dict[str, Any]:
        (lower, upper), confidence = intervals.sharp or (None, None), intervals.confidence
        return {
            "sharp": {"lower": lower, "upper": upper, "feasible": intervals.sharp is not None},
            "confidence": {
                "lower": confidence.lower,
                "upper": confidence.upper,
                "level": 1 - self.analysis.pair_alpha,
                "method": method,
                "asymptotic": self.analysis.by_rows,
                "estimate": confidence.estimate,
                "compatible": confidence.compatible,
                "vacuous": confidence.vacuous,
            },
        }

    def as_text(self) -> str:
        analysis, pairs = self.analysis, len(self.comparisons)
        blocks = [self._comparison_text(comparison) for comparison in self.comparisons]
        if pairs > 1:
            blocks.insert(
                0,
                f"{pairs} comparisons of {len(analysis.trial.arms)} arms. Their confidence intervals all hold "
                f"together with probability {100 * (1 - analysis.alpha):.10g}%.",
            )
        return "\n\n".join([*blocks, "\n- ".join(["Assumptions:", *self.assumptions()])])

    def _comparison_text(self, comparison: ArmComparison) -> str:
        trial, (control, treated) = self.analysis.trial, map(printable, comparison.arms)
        sizes, missing = comparison.counts.sum(1).astype(int), comparison.missing.astype(int)
        rows = f"Units: {sizes[0]} in {control} (control), {sizes[1]} in {treated} (treated)."
        if missing.any():
            rows += f" With no outcome: {missing[0]} and {missing[1]} more."
        if len(self.comparisons) == 1:
            if trial.unassigned or not missing.any():
                rows += f" Rows dropped for a missing value: {trial.missing}."
            if others := trial.complete - sizes.sum():
                rows += f" Rows of other arms left out: {others}."
        lines = [rows, f"Query: {self.question(comparison)}.", ""]
        observed = [*self._interval_lines(comparison.observed, self.method()), *self.notes(comparison)]
        if not comparison.worst_case:
            return "\n".join(lines + observed)
        widest = self._interval_lines(comparison.worst_case, self.method(worst_case=True))
        lines.append("Whatever the missing outcomes were (no assumption):")
        lines += [f"  {line}" for line in (*widest, *self.notes(comparison, worst_case=True))]
        lines.append("With the missing outcomes dropped (assumes that they are missing completely at random):")
        return "\n".join(lines + [f"  {line}" for line in observed])

    def _interval_lines(self, intervals: Intervals, method: str) -> list[str]:
        adjusted, confidence = self.analysis.trial.covariates is not None, intervals.confidence
        title = "Sharp interval without covariates" if adjusted else "Sharp interval"
        lines = [f"{title}, taking the sample as exact: {_shown(intervals.sharp)}"]
        if adjusted and confidence.estimate:
            lines.append(f"Estimated bounds with covariates: {_shown(confidence.estimate)}")
        return [
            *lines,
            f"{self.level()} confidence interval ({method}): {_shown((confidence.lower, confidence.upper))}",
        ]

    def level(self) -> str:
        """That of one comparison."""
        return f"{100 * (1 - self.analysis.pair_alpha):.{10 if len(self.comparisons) == 1 else 5}g}%"


def _shown(interval: Interval | None) -> str:
    return "none" if interval is None else f"[{interval[0]:.4f}, {interval[1]:.4f}]"
