"""The units of a study, checked, and the two ways of splitting them into rows that train and rows that are scored."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cwtorch import states as labelled
from cwtorch.bounds import inputs
from cwtorch.bounds.covariates.table import Covariates, label_codes, read_covariates
from cwtorch.bounds.inputs import Floats, Ints
from cwtorch.bounds.relation import Relation
from cwtorch.checks import whole_number
from cwtorch.errors import InputError

MAX_STATES = 100
FOLDS = 5
PILOT = 10
"""The most clusters in the first block of a sequence, which nothing can be trained for."""
GROWTH = 1.5


class Split(NamedTuple):
    train: Ints
    test: Ints


@dataclass(frozen=True, eq=False)
class StudySample:
    """N units, none of weight 0.

    Attributes:
        arm, outcome: (N,) 0 or 1, and a state.
        table: the covariates. `given` holds them as they were passed, with unit n in row `rows[n]`.
        propensity: (N,) the chance of treatment, or None if it is unknown.
        clusters: (N,) numbers from 0 to G − 1. Without clusters, each unit has its own.
        weights: (N,) with a mean of 1.
    """

    arm: Ints
    outcome: Ints
    table: Covariates
    given: Any
    rows: Ints
    propensity: Floats | None
    clusters: Ints
    weights: Floats

    @property
    def cluster_count(self) -> int:
        return int(self.clusters.max()) + 1

    def totals(self, values: Any) -> Floats:
        """(G,) the weighted sum of `values` in each cluster."""
        return np.bincount(self.clusters, self.weights * values).astype(np.float64, copy=False)

    def folds(self, rng: np.random.Generator) -> list[Split]:
        """Each fold against all others. Clusters stay whole, and are dealt so that each fold has both arms."""
        shuffled = rng.permutation(self.cluster_count)
        treated = (self.totals(self.arm) / self.totals(1)).round(1)
        dealt = shuffled[treated[shuffled].argsort(kind="stable")]
        fold = (dealt.argsort() % FOLDS)[self.clusters]
        return [Split(np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in np.unique(fold)]

    def sequence(self, rng: np.random.Generator) -> list[Split]:
        """Growing blocks of clusters in a random order, each against those before it. The first is never scored."""
        place = rng.permutation(self.cluster_count)[self.clusters]
        splits, start = [], min(PILOT, math.ceil(self.cluster_count / 5))
        while start < self.cluster_count:
            stop = math.ceil(start * GROWTH)
            splits.append(Split(np.flatnonzero(place < start), np.flatnonzero((place >= start) & (place < stop))))
            start = stop
        return splits


def declared_states(outcome: Any, payoff: Any, relation: Any, states: Any) -> tuple[int, int] | None:
    """(K₀, K₁), if something other than the outcome's values says how many states there are."""
    if states is not None:
        return (whole_number("states", states, least=1),) * 2
    if isinstance(relation, Relation):
        return relation.shape
    if not (isinstance(payoff, str) or callable(payoff)):
        shape = inputs.array("payoff", labelled.matrix("payoff", payoff)).shape
        if len(shape) > 1:
            return shape[-2], shape[-1]
    values = getattr(outcome, "array", outcome)
    return (len(values.categories),) * 2 if getattr(values, "ordered", False) else None


def read_sample(shape: tuple[int, int] | None, **columns: Any) -> StudySample:
    """Check the arguments of `covariate_bounds` that have an entry for each unit. pandas objects pair by index."""
    treatment, outcome, covariates, propensity, clusters, weights = labelled.same_rows(columns)
    arm = inputs.array("treatment", treatment)
    if arm.ndim != 1:
        raise InputError(f"treatment has shape {arm.shape}. Pass a flat list of 0 and 1.")
    inputs.refuse_entries("treatment", arm, (arm != 0) & (arm != 1), "Pass 0 for control and 1 for treated.")
    arm, count = arm.astype(np.int64), len(arm)

    weights = np.ones(count) if weights is None else _per_unit("weights", weights, count)
    inputs.refuse_entries("weights", weights, ~(np.isfinite(weights) & (weights >= 0)), "Pass finite weights from 0.")
    rows = np.flatnonzero(weights)
    if propensity is not None:
        propensity = inputs.array("propensity", propensity)
        remedy = "Pass the chance of treatment, above 0 and below 1, or None to estimate it."
        inputs.refuse_entries("propensity", propensity, ~((propensity > 0) & (propensity < 1)), remedy)
        propensity = _per_unit("propensity", propensity if propensity.ndim else np.full(count, propensity), count)[rows]
        propensity = propensity.clip(1e-12, 1 - 1e-12)  # nearer than this, squares of scores could overflow
    codes = np.unique(_clusters(clusters, count)[rows], return_inverse=True)[1]
    for side, name in enumerate(("control", "treated")):
        if (found := len(np.unique(codes[arm[rows] == side]))) < 2:
            kind = "units" if clusters is None else "clusters"
            raise InputError(f"the number of {kind} in the {name} arm is {found}. Each arm needs at least 2.")
    table = read_covariates(covariates, count)
    weights = weights[rows] / weights.max()
    return StudySample(
        arm=arm[rows],
        outcome=_outcome(outcome, arm, shape)[rows],
        table=table if len(rows) == count else Covariates(table.numbers[rows], table.codes[rows]),
        given=covariates,
        rows=rows,
        propensity=propensity,
        clusters=codes,
        weights=weights / weights.mean(),
    )


def _per_unit(name: str, value: Any, count: int) -> Floats:
    values = inputs.array(name, value)
    if values.shape != (count,):
        raise InputError(f"{name} has shape {values.shape}, and there are {count} units. Pass one value for each.")
    return values.astype(np.float64)


def _outcome(outcome: Any, arm: Ints, shape: tuple[int, int] | None) -> Ints:
    if shape is not None and max(shape) > MAX_STATES:
        raise InputError(f"there are {max(shape)} states, and the limit is {MAX_STATES}. Use a coarser outcome.")
    if labelled.is_pandas(outcome) and (absent := int(np.sum(outcome.isna().to_numpy()))):
        raise InputError(
            f"outcome is missing in {absent} of the rows. Leave them out, if that is unrelated to its value."
        )
    values = _per_unit("outcome", labelled.of_units("outcome", outcome, max(shape or (0,))), len(arm))
    limits = np.take(shape or (MAX_STATES, MAX_STATES), arm)
    if (bad := ~((values >= 0) & (values < limits) & (values == np.floor(values)))).any():
        remedy = f"Pass whole state numbers from 0 to {limits[bad][0] - 1}; cut a measurement into classes first."
        inputs.refuse_entries("outcome", values, bad, remedy)
    return values.astype(np.int64)


def _clusters(clusters: Any, count: int) -> Ints:
    if clusters is None:
        return np.arange(count)
    codes = label_codes("clusters", clusters.tolist() if isinstance(clusters, Tensor) else clusters)
    if len(codes) != count:
        raise InputError(f"clusters has {len(codes)} entries, and there are {count} units. Pass a label for each.")
    if (codes < 0).any():
        raise InputError(f"clusters[{codes.argmin()}] is missing. Give a unit that is alone a label of its own.")
    return codes
