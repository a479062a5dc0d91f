"""Calibrating the adaptive loss: its scales on one part of the coherent pairs, and the threshold on the rest.

The scales then do not depend on the pairs that set the threshold, so split-conformal coverage holds as it stands.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from cwtorch.audit import calibration
from cwtorch.audit.evaluate.fitted import FittedVerdict
from cwtorch.audit.losses import Loss
from cwtorch.audit.losses.adaptive import TYPICAL_SCALES, Adaptive, Served
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import Verdict
from cwtorch.errors import InputError

T = TypeVar("T")

SCALE_SHARE, FEWEST_FOR_SCALES, MOST_FOR_SCALES = 0.3, 10, 200
DEVIATIONS = np.array([2.5, 2.5, 2.5, 2.5, 2.5, 2.0])
"""A scale lies this many deviations above the mean of the logarithms of the pairs' worst errors of its kind. So the
kinds share the false rejections about equally. Position has the shortest tail, and needs less."""
TYPICAL_DEVIATIONS, TYPICAL_WEIGHT = np.array([0.11, 0.18, 0.31, 0.17, 0.29, 0.19]), 60
"""Those deviations on photographs, and how many pairs they count for. A few dozen pairs estimate them poorly."""
LEAST_SCALE, MOST_SCALE = 0.02, 1.5
"""As a share of the typical scale, for pairs with no error at all; and of the largest error seen, for mixed ones."""
LEAST_UNIT = 0.5
ROUNDING = 1 + 1e-6
"""An audit computes a grade in float32, and a pair that ties with the threshold must pass there too."""


class ScaleSample(NamedTuple):
    """One coherent pair, audited with the uncalibrated loss."""

    excess: np.ndarray
    """(M,6), under the witness that was best with those scales. With others another may be better, so the grades that
    follow from it are upper bounds, and the threshold errs on the side of coverage."""
    shape: tuple[int, ...]
    """(C,H,W)."""


def are_fitted(loss: Loss) -> bool:
    """Whether the loss has scales. Its coherent pairs must then be audited with diagnostics."""
    return isinstance(loss, Adaptive)


def samples_of(verdict: Verdict, shape: Sequence[int]) -> list[ScaleSample]:
    """One for each pair, if the loss has scales."""
    if not isinstance(verdict, FittedVerdict) or verdict.errors is None:
        return []
    return [ScaleSample(excess, tuple(shape)) for excess in verdict.errors.excess.cpu().numpy()]


def calibrated(
    settings: Settings,
    grades: list[float],
    samples: Sequence[ScaleSample],
    *,
    units: list[Hashable],
    owners: list[int],
    actions: Sequence[str],
    coverage: Fraction,
    ids: Sequence[str] = (),
) -> tuple[Loss, float, dict[str, float] | None]:
    """The loss, with its scales fitted if it has any; and then what `calibration.thresholds` gives.

    With `ids`, one for each sample, the result does not depend on the order in which the pairs came.
    """
    exceptions = settings.exceptions
    if not are_fitted(settings.loss):
        return settings.loss, *calibration.thresholds(grades, units, owners, actions, coverage)
    calibration.check_complete(len(samples), units, owners)
    if ids:
        order = sorted(range(len(ids)), key=ids.__getitem__)
        samples, units, owners = _some(samples, order), _some(units, order), _some(owners, order)
    chosen = _for_scales(units or list(range(len(samples))), owners, coverage, "units" if units else "coherent pairs")
    worst = np.array([_tolerant(each.excess, exceptions) for each, flag in zip(samples, chosen, strict=True) if flag])
    logs = np.log(np.maximum(worst, LEAST_SCALE))
    deviations = np.average([logs.std(0, ddof=1), TYPICAL_DEVIATIONS], 0, weights=[len(logs), TYPICAL_WEIGHT])
    factors = np.minimum(np.exp(logs.mean(0) + DEVIATIONS * deviations), MOST_SCALE * np.exp(logs.max(0)))
    rest = np.flatnonzero(~chosen).tolist()
    grades = [ROUNDING * float(_tolerant((samples[pair].excess / factors).max(1), exceptions)) for pair in rest]
    units, owners = _some(units, rest), _some(owners, rest)
    threshold, by_action = calibration.thresholds(grades, units, owners, actions, coverage)
    # A change of units, which changes no decision: the threshold becomes 1, unless the pairs have next to no error.
    unit = 1.0 if by_action else max(threshold, LEAST_UNIT)
    loss = Adaptive((unit * factors * TYPICAL_SCALES).tolist(), Served.of({each.shape for each in samples}))
    return loss, threshold / unit, by_action


def _some(values: Sequence[T], pairs: list[int]) -> list[T]:
    """The values of some pairs, if there are any values."""
    return [values[pair] for pair in pairs] if values else []


def _tolerant(costs: np.ndarray, exceptions: int) -> np.ndarray:
    """What is left once the worst roles, along the first axis, are excused."""
    return np.sort(costs.astype(float), 0)[-1 - exceptions]  # type: ignore[no-any-return]


def _for_scales(units: list[Hashable], owners: list[int], coverage: Fraction, what: str) -> np.ndarray:
    """Flags on the pairs of some units, drawn with a fixed seed. Every action keeps enough units for its threshold."""
    actions_of: dict[Hashable, set[int]] = {}
    for unit, owner in zip(units, owners or [0] * len(units), strict=True):
        actions_of.setdefault(unit, set()).add(owner)
    distinct, needed = list(actions_of), math.ceil(coverage / (1 - coverage))
    left = Counter(action for own in actions_of.values() for action in own)
    wanted = min(max(round(SCALE_SHARE * len(distinct)), FEWEST_FOR_SCALES), MOST_FOR_SCALES)
    chosen: set[Hashable] = set()
    for index in np.random.default_rng(0).permutation(len(distinct)):
        own = actions_of[distinct[index]]
        if len(chosen) < wanted and all(left[action] > needed for action in own):
            chosen.add(distinct[index])
            left.subtract(own)
    if len(chosen) < FEWEST_FOR_SCALES:
        raise InputError(
            f"calibration has {len(distinct)} {what}. The adaptive loss needs at least {FEWEST_FOR_SCALES} for its "
            f"scales, and coverage={float(coverage)} needs {needed} more{' for each action' if owners else ''}. "
            "Add more, 100 or so in all, or lower the coverage."
        )
    return np.array([unit in chosen for unit in units])
