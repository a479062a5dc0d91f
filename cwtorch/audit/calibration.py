"""Split-conformal thresholds from the grades of coherent pairs."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from cwtorch.checks import number
from cwtorch.errors import InputError

LEAST_ACTION_THRESHOLD = 1e-6
"""Costs are divided by an action's threshold, so one that calibrates to 0 gets this instead."""

MOST_EXTRAPOLATION = 30
"""How many times its action's largest coherent grade a threshold may be. Beyond that it would reject nothing."""


def checked_coverage(coverage: Any) -> Fraction:
    """As the decimal that was typed, so that (n + 1) · coverage is not rounded up past a whole number."""
    if number("coverage", coverage, 0, 1) in (0, 1):
        raise InputError(f"coverage was {coverage}. Pass a share between 0 and 1, such as 0.975.")
    return Fraction(repr(float(coverage)))


def check_complete(pairs: int, units: Sequence[Hashable], owners: Sequence[int]) -> None:
    for name, values in (("unit", units), ("action", owners)):
        if len(values) not in (0, pairs):
            raise InputError(f"{name} was given for {len(values)} of {pairs} pairs. Pass it in every batch.")


def thresholds(
    grades: list[float], units: list[Hashable], owners: list[int], actions: Sequence[str], coverage: Fraction
) -> tuple[float, dict[str, float] | None]:
    """The threshold and, if pairs have `owners` among `actions`, each action's own, in whose units it is 1.

    With both `units` and `owners`, two statements hold with probability `coverage` each: a new unit passes in all of
    its actions together, and a new unit that has a given action passes in that one.
    """
    check_complete(len(grades), units, owners)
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
    if len(set(zip(units, owners, strict=False))) > len(set(units)):  # some unit has several actions
        joint = joint_thresholds(_worst_by_action(grades, units, owners, len(actions)), coverage)
        by_action = {action: max(by_action[action], found) for action, found in zip(actions, joint, strict=True)}
    return 1.0, by_action


WorstGrades = list[tuple[np.ndarray, np.ndarray]]
"""For each action, the numbers of the units that have it and their worst grades in it, from the largest grade down."""


def _worst_by_action(grades: list[float], units: list[Hashable], owners: list[int], actions: int) -> WorstGrades:
    numbers = {unit: index for index, unit in enumerate(dict.fromkeys(units))}
    worst: list[dict[int, float]] = [{} for _ in range(actions)]
    for pair in np.argsort(grades, kind="stable")[::-1]:
        worst[owners[pair]].setdefault(numbers[units[pair]], grades[pair])
    return [(np.array(list(own)), np.array(list(own.values()))) for own in worst]


def joint_thresholds(worst: WorstGrades, coverage: Fraction) -> list[float]:
    """A threshold per action, all of which a new exchangeable unit meets with probability at least `coverage`."""
    units = 1 + max(int(numbers.max()) for numbers, _ in worst)
    rank = math.ceil((units + 1) * coverage)
    if units + 1 - rank >= len(worst):
        return _peeled_thresholds(worst, cuts=units + 1 - rank)
    found = _scaled_thresholds(worst, units, rank)
    largest = [max(grades[0], LEAST_ACTION_THRESHOLD) for _, grades in worst]
    if any(threshold > MOST_EXTRAPOLATION * grade for threshold, grade in zip(found, largest, strict=True)):
        raise InputError(
            f"a few coherent pairs have grades far above the rest of their action, so {units} units give no useful "
            f"thresholds for {len(worst)} actions together. Check those pairs, lower the coverage, or bring "
            f"{math.ceil(len(worst) / (1 - coverage)) - 1} units."
        )
    return found


def _peeled_thresholds(worst: WorstGrades, cuts: int) -> list[float]:
    """The actions take turns to remove the worst remaining unit, whose grade becomes that action's threshold.

    These are Tukey's statistically equivalent blocks: each cut takes 1/(n+1) of the coverage, whatever the grades'
    distributions and however the actions depend on each other. Every action needs a cut.
    """
    found = [float(grades[0]) for _, grades in worst]
    queues = [zip(numbers.tolist(), grades.tolist(), strict=True) for numbers, grades in worst]
    removed: set[int] = set()
    for cut in range(cuts):
        action = cut % len(worst)
        for unit, grade in queues[action]:
            if unit not in removed:
                removed.add(unit)
                found[action] = grade
                break
    return found


def _scaled_thresholds(worst: WorstGrades, units: int, rank: int) -> list[float]:
    """For fewer cuts than actions: full conformal prediction on each unit's largest ratio of grade to action's scale.

    An action's scale is the grade with an eighth of the units above it, the new unit included, so no data is set
    aside to fit it. The new unit is unknown, but can only move that scale between two neighbouring grades, `low` and
    `high`. Each is used where it makes the threshold larger.
    """
    scales, ratios = [], np.zeros(units)
    for numbers, grades in worst:
        above = max(1, (len(grades) + 1) // 8)
        high, low = np.maximum(np.append(grades, 0)[above - 1 : above + 1], LEAST_ACTION_THRESHOLD)
        ratios[numbers] = np.maximum(ratios[numbers], grades / low)
        scales.append(float(high))
    factor = float(np.sort(ratios)[rank - 1])
    return [factor * scale for scale in scales]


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
