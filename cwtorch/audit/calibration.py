"""Split-conformal thresholds from the grades of coherent pairs."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor

from cwtorch.audit.verdict import Verdict
from cwtorch.checks import described, number
from cwtorch.errors import InputError

LEAST_ACTION_THRESHOLD = 1e-6
"""Costs are divided by an action's threshold, so one that calibrates to 0 gets this instead."""


def checked_coverage(coverage: Any) -> Fraction:
    """As the decimal that was typed, so that (n + 1) · coverage is not rounded up past a whole number."""
    if number("coverage", coverage, 0, 1) in (0, 1):
        raise InputError(f"coverage was {coverage}. Pass a share between 0 and 1, such as 0.975.")
    return Fraction(repr(float(coverage)))


def checked_units(unit: Any, pairs: int) -> list[Hashable]:
    if isinstance(unit, str) or not isinstance(unit, Iterable):
        raise InputError(f"unit was {unit!r}. Pass one identifier for each of the {pairs} pairs.")
    units = [each.tolist() if hasattr(each, "tolist") else each for each in unit]
    if len(units) != pairs or not all(
        isinstance(each, Hashable) and each is not None and each == each for each in units
    ):
        raise InputError(
            f"unit has {len(units)} entries for {pairs} pairs. Pass one identifier for each, with none missing."
        )
    return units


def batches(source: Any, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments of `calibrate` as mappings, with `source` and every key of `given`, which holds the defaults."""
    if isinstance(source, Tensor) or given["coherent"] is not None or not isinstance(source, Iterable):
        if given["coherent"] is None:
            raise InputError("coherent is missing. Pass edits that are known to be right, one for each source.")
        source = [{"source": source}]
    for each in [source] if isinstance(source, Mapping) else source:
        if not isinstance(each, Mapping) or "source" not in each:
            raise InputError(
                f"a batch was {described(each)} with no 'source'. Yield dicts with 'source' and 'coherent'."
            )
        yield {**given, **({"coherent": each["edited"]} if "edited" in each else {}), **each}


def finite_grades(verdict: Verdict, seen: int) -> list[float]:
    """The grades to calibrate on. `seen` pairs came before these."""
    grades = verdict.grade if verdict.requested is None else verdict.requested
    if invalid := (~grades.isfinite()).nonzero()[:, 0].add(seen).tolist():
        raise InputError(
            f"coherent has {len(invalid)} invalid pairs, first at {invalid[:5]}: they hold NaN or infinity, or have "
            "no more audited roles than exceptions. Remove or mend them."
        )
    return grades.tolist()


def thresholds(
    grades: list[float], units: list[Hashable], owners: list[int], actions: Sequence[str], coverage: Fraction
) -> tuple[float, dict[str, float] | None]:
    """The threshold and, if pairs have `owners` among `actions`, each action's own, in whose units it is 1."""
    for name, values in (("unit", units), ("action", owners)):
        if len(values) not in (0, len(grades)):
            raise InputError(f"{name} was given for {len(values)} of {len(grades)} pairs. Pass it in every batch.")
    if not owners:
        return conformal_threshold(grades, units or None, coverage), None
    groups: list[list[int]] = [[] for _ in actions]
    for pair, owner in enumerate(owners):
        groups[owner].append(pair)
    by_action = {}
    for action, pairs in zip(actions, groups, strict=True):
        own_units = [units[pair] for pair in pairs] if units else None
        found = conformal_threshold([grades[pair] for pair in pairs], own_units, coverage, f"action {action!r}")
        by_action[action] = max(found, LEAST_ACTION_THRESHOLD)
    return 1.0, by_action


def conformal_threshold(
    grades: Sequence[float],
    units: Sequence[Hashable] | None,
    coverage: Fraction,
    subject: str = "calibration",
) -> float:
    """The ⌈(n+1)·coverage⌉-th smallest grade, after taking each unit's worst.

    A new exchangeable unit then has all its grades at or below it with probability at least `coverage`.

    >>> conformal_threshold([0.3, 0.1, 0.4, 0.2], None, Fraction(3, 5))
    0.3
    """
    worst: dict[Hashable, float] = {}
    for unit, grade in zip(range(len(grades)) if units is None else units, grades, strict=True):
        worst[unit] = max(grade, worst.get(unit, grade))
    rank = math.ceil((len(worst) + 1) * coverage)
    if rank > len(worst):
        needed, what = math.ceil(coverage / (1 - coverage)), "coherent pairs" if units is None else "units"
        raise InputError(
            f"{subject} has {len(worst)} {what}, and coverage={float(coverage)} needs at least {needed}. "
            "Add more, or lower the coverage."
        )
    return sorted(worst.values())[rank - 1]
