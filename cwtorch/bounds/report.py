"""A trial's bounds as words, JSON and a picture."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cwtorch.bounds import payoffs
from cwtorch.bounds.confidence import confidence_bounds
from cwtorch.bounds.curve import budget_curve
from cwtorch.bounds.hall import hall_deficiency
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import sharp_bounds
from cwtorch.bounds.trial import Trial
from cwtorch.checks import choice
from cwtorch.errors import InputError
from cwtorch.io.outputs import save_figure

_QUERIES = {
    "improvement": "the share of units whose outcome is higher under {1} than under {0}",
    "harm": "the share of units whose outcome is lower under {1} than under {0}",
    "no-change": "the share of units whose outcome is the same under {1} as under {0}",
    "mean-change": "the mean of a unit's outcome under {1} less its outcome under {0}",
}


def parse_relation(text: str, states: int) -> tuple[Relation, str]:
    if text == "none":
        return Relation.full(states), "Nothing is assumed about how a unit's two outcomes are linked"
    if text in ("monotone", "decreasing"):
        rises = text == "monotone"
        words = f"Treatment never {'lowers' if rises else 'raises'} a unit's outcome"
        return Relation.monotone(states, increasing=rises), words
    if match := re.fullmatch(r"band:([0-9]{1,9})", text):
        width = int(match[1])
        words = f"Treatment moves a unit's outcome by at most {width} level{'s' * (width != 1)}"
        return Relation.band(states, width), words
    raise InputError(f"--relation is {text!r}. Pass none, monotone, decreasing, or band:W such as band:1.")


def printable(label: str) -> str:
    """A label from the table, with no way to steer a terminal."""
    return label if label.isprintable() else repr(label)


class Report:
    """The sharp and confidence intervals of one query about a trial. Arguments are the command's options."""

    def __init__(
        self,
        trial: Trial,
        query: str,
        relation: str,
        budget: float,
        given: Sequence[str],
        alpha: float,
        method: str,
        seed: int,
    ) -> None:
        choice("--query", query, _QUERIES)
        self.trial, self.query, self.budget, self.relation_name = trial, query, budget, relation
        self.relation, self.restriction = parse_relation(relation, len(trial.levels))
        self.given = sorted({trial.state(level) for level in given}) or None
        self.payoff: Any = query
        if query == "mean-change" and trial.values is not None:
            self.payoff = payoffs.change_in(trial.values)
        self.laws = trial.counts / trial.counts.sum(1, keepdims=True)
        asked = self.payoff, self.relation, budget
        self.sharp = sharp_bounds(self.laws[0], self.laws[1], *asked, given=self.given, on_infeasible="flag")
        self.confidence = confidence_bounds(
            trial.counts[0], trial.counts[1], *asked, alpha, method, given=self.given, seed=seed
        )
        self.hall = hall_deficiency(self.laws[0], self.laws[1], self.relation)
        self.defined = self.given is None or bool(trial.counts[0, self.given].any())

    def _levels(self, states: Sequence[int]) -> list[str]:
        return [self.trial.levels[state] for state in states]

    def question(self) -> str:
        words = _QUERIES[self.query].format(*map(printable, self.trial.arms))
        if self.query == "mean-change" and self.trial.values is None:
            words += ", in levels"
        if self.given:
            levels = " or ".join(map(printable, self._levels(self.given)))
            words += f", among units whose outcome under {printable(self.trial.arms[0])} would be {levels}"
        return words

    def assumptions(self) -> list[str]:
        trial, free = self.trial, self.relation.is_full
        scale = f"The outcome's levels are, from lowest to highest: {' < '.join(map(printable, trial.levels))}."
        but = f", except for at most {100 * self.budget:g}% of units" if self.budget and not free else ""
        words = [
            "Treatment was randomised, and units are independent draws from one population.",
            scale + ("" if trial.declared else " No other level can occur (declare any with --order)."),
            f"{self.restriction}{but}." + ("" if free else " The data can refute this, but never confirm it."),
        ]
        return words + ["Rows with a missing value are missing completely at random."] * bool(trial.missing)

    def notes(self) -> list[str]:
        notes = []
        if not self.defined:
            notes.append("No control unit has the given outcome, so the sample defines no sharp interval.")
        elif not self.sharp.feasible:
            levels = ", ".join(map(printable, self._levels(self.hall.states.tolist())))
            notes.append(
                f"The sample's own marginals are infeasible under the relation: at least {self.hall.mass:.4f} "
                f"of the mass must break it (from the control levels {levels}), and the budget is {self.budget:g}."
            )
        if not self.confidence.compatible:
            notes.append(
                "The data reject the relation: sampling error cannot explain the conflict. The confidence "
                f"interval is therefore the query's whole range. A budget above {self.confidence.deficiency:.4f} "
                "would not be rejected."
            )
        elif self.confidence.vacuous:
            notes.append("The data do not narrow the confidence interval: it is the query's whole range.")
        elif not self.sharp.feasible:
            notes.append("Sampling error can explain that, so the confidence interval stands.")
        return notes

    def as_json(self) -> dict[str, Any]:
        trial, sharp, confidence = self.trial, self.sharp, self.confidence
        return {
            "query": self.query,
            "question": self.question(),
            "given": self._levels(self.given) if self.given else None,
            "levels": trial.levels,
            "control": {"arm": trial.arms[0], "counts": trial.counts[0].tolist()},
            "treated": {"arm": trial.arms[1], "counts": trial.counts[1].tolist()},
            "rows": {"used": int(trial.counts.sum()), "missing": trial.missing, "other_arms": trial.others},
            "relation": self.relation_name,
            "budget": self.budget,
            "sharp": {
                "lower": sharp.lower.item() if sharp.feasible else None,
                "upper": sharp.upper.item() if sharp.feasible else None,
                "feasible": bool(sharp.feasible),
                "deficiency": self.hall.mass.item(),
            },
            "confidence": {
                "lower": confidence.lower.item(),
                "upper": confidence.upper.item(),
                "level": confidence.level,
                "method": confidence.method,
                "compatible": bool(confidence.compatible),
                "vacuous": bool(confidence.vacuous),
            },
            "assumptions": self.assumptions(),
            "notes": self.notes(),
        }

    def as_text(self) -> str:
        trial, sharp, confidence = self.trial, self.sharp, self.confidence
        (control, treated), sizes = map(printable, trial.arms), trial.counts.sum(1)
        rows = f"Units: {sizes[0]} in {control} (control), {sizes[1]} in {treated} (treated)."
        rows += f" Rows dropped for a missing value: {trial.missing}."
        rows += f" Rows of other arms left out: {trial.others}." * bool(trial.others)
        interval = f"[{sharp.lower:.4f}, {sharp.upper:.4f}]" if sharp.feasible else "none"
        lines = [
            rows,
            f"BoundsQuery: {self.question()}.",
            "",
            f"Sharp interval, taking the sample as exact: {interval}",
            f"{100 * confidence.level:.10g}% confidence interval ({confidence.method}): "
            f"[{confidence.lower:.4f}, {confidence.upper:.4f}]",
            *self.notes(),
            "",
            "Assumptions:",
            *(f"- {words}" for words in self.assumptions()),
        ]
        return "\n".join(lines)

    def plot(self, path: Path) -> None:
        """Draw the two arms' outcomes, and the intervals against the budget."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        states = np.arange(len(self.trial.levels))
        bars = [left.bar(states + 0.4 * k - 0.2, self.laws[k], 0.4, color=("0.6", "C2")[k]) for k in (0, 1)]
        ticks = states[:: 1 + len(states) // 13].tolist()
        left.set_xticks(ticks, [*map(printable, self._levels(ticks))], rotation=30, ha="right", parse_math=False)
        left.set_ylabel("share of the arm")
        control, treated = map(printable, self.trial.arms)
        for text in left.legend(bars, [f"control: {control}", f"treated: {treated}"]).get_texts():
            text.set_parse_math(False)

        label = f"{100 * self.confidence.level:.10g}% confidence interval"
        ends = self.confidence.lower.item(), self.confidence.upper.item()
        right.plot([self.budget] * 2, ends, "_-", color="C1", markersize=14, label=label)
        if self.defined:
            budget_curve(self.laws[0], self.laws[1], self.payoff, self.relation, given=self.given).plot(right)
        right.legend()
        figure.suptitle(textwrap.fill(self.question(), 100), parse_math=False)
        save_figure(figure, path, dpi=150)
