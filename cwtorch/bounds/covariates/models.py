"""What a split's training rows say about its other rows: the outcome's law in each arm, and the chance of treatment."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cwtorch import states as labelled
from cwtorch.bounds import inputs
from cwtorch.bounds.covariates.sample import Split, StudySample
from cwtorch.bounds.inputs import Floats, Ints
from cwtorch.errors import InputError

MAX_COLUMNS = 4096
"""The most columns that the default model takes. Its time grows as their cube."""

MAX_TRAINING_ROWS = 20_000
"""The default model trains on a random choice of at most this many rows. More would barely improve it."""


class _Task(NamedTuple):
    """A `target` (N,) of some `states`, to be predicted in each of some `arms`. `arm` (N,) is each unit's own."""

    target: Ints
    states: int
    arm: Ints
    arms: int


@dataclass(frozen=True)
class Learner:
    """A user's classifier, or None for the default model.

    Attributes:
        name: the argument that it came from.
        encode: whether a classifier gets the covariates as numbers, or as they were passed.
        least_rows: with fewer training rows than this, the default model stands in.
    """

    name: str
    model: Any
    encode: bool
    least_rows: int = 0

    def __post_init__(self) -> None:
        usable = all(hasattr(self.model, method) for method in ("fit", "predict_proba"))
        if self.model is not None and (not usable or isinstance(self.model, type)):
            raise InputError(
                f"{self.name} is {self.model!r}. Pass an object with fit and predict_proba, "
                "such as scikit-learn's LogisticRegression(), or None."
            )

    def outcome_laws(self, sample: StudySample, splits: list[Split], states: int, rng: np.random.Generator) -> Floats:
        """(N,2,K) each unit's law in both arms, with no zero. It is uniform for a unit that no split tests."""
        return self._laws(sample, splits, _Task(sample.outcome, states, sample.arm, 2), rng)

    def arm_chances(self, sample: StudySample, splits: list[Split], rng: np.random.Generator) -> Floats:
        """(N,2) each unit's chance of being in each arm, with no zero."""
        return self._laws(sample, splits, _Task(sample.arm, 2, np.zeros_like(sample.arm), 1), rng)[:, 0]

    def _laws(self, sample: StudySample, splits: list[Split], task: _Task, rng: np.random.Generator) -> Floats:
        laws = np.full((len(task.arm), task.arms, task.states), 1 / task.states)
        for split, own in zip(splits, rng.spawn(len(splits)), strict=True):
            default = self.model is None or len(split.train) < self.least_rows
            found = (self._by_default if default else self._by_classifier)(sample, split, task, own)
            # Half a unit more, spread over the states, so that none that is yet unseen looks free of risk.
            units = np.bincount(task.arm[split.train], minlength=task.arms)[:, None]
            laws[split.test] = (units * found + 0.5 / task.states) / (units + 0.5)
        return laws

    def _by_default(self, sample: StudySample, split: Split, task: _Task, rng: np.random.Generator) -> Floats:
        from cwtorch.bounds.covariates.default_model import predict_laws

        train, test = split
        shares = _shares(sample, train, task)
        if len(train) > MAX_TRAINING_ROWS:
            train = np.sort(rng.choice(train, MAX_TRAINING_ROWS, replace=False))
        x = sample.table.encode(train, test)
        if x.shape[1] > MAX_COLUMNS:
            raise InputError(
                f"covariates has {x.shape[1]:,} columns, and the default model takes {MAX_COLUMNS:,}. "
                f"Pass fewer, such as an embedding of each image, or a classifier as {self.name}."
            )
        if not np.ptp(task.target[train]) or (x[: len(train)] == x[0]).all():
            return shares
        arm = task.arm[train] if task.arms > 1 else None
        return predict_laws(x, task.target[train], arm, sample.weights[train], sample.clusters[train], task.states, rng)

    def _by_classifier(self, sample: StudySample, split: Split, task: _Task, rng: np.random.Generator) -> Floats:
        """One fit for each arm that shows several states."""
        train, test = split
        laws = np.tile(_shares(sample, train, task), (len(test), 1, 1))
        x = sample.table.encode(train, test) if self.encode else _as_given(sample, np.concatenate(split))
        if sample.given is None or (self.encode and not x.size):
            return laws
        for arm in range(task.arms):
            own = np.flatnonzero(task.arm[train] == arm)
            present, labels = np.unique(task.target[train[own]], return_inverse=True)  # some libraries allow no gaps
            if len(present) > 1:
                classifier, weights = _fresh(self.model, int(rng.integers(2**31))), sample.weights[train[own]]
                weighted = np.ptp(weights) > 0 and "sample_weight" in inspect.signature(classifier.fit).parameters
                options = {"sample_weight": weights / weights.mean()} if weighted else {}
                classifier.fit(_take(x, own), labels, **options)
                laws[:, arm] = self._predict(classifier, _take(x, np.arange(len(train), len(x))), present, task.states)
        return laws

    def _predict(self, classifier: Any, x: Any, present: Ints, states: int) -> Floats:
        """(T,K) the probabilities of a classifier whose labels stood for the states in `present`."""
        name = f"{self.name}'s predict_proba"
        found = inputs.array(name, classifier.predict_proba(x)).astype(np.float64)
        if found.shape not in ((len(x), len(present)), (len(x), states)):
            expected = len(x), len(present)
            raise InputError(f"{name} has shape {found.shape}. Return {expected}: a probability for each class.")
        bad = ~(np.isfinite(found) & (found >= 0)) | ~found.any(1, keepdims=True)
        inputs.refuse_entries(name, found, bad, "Return probabilities.")
        laws = np.zeros((len(x), states))
        if found.shape[1] == len(present):
            laws[:, present[np.asarray(getattr(classifier, "classes_", range(len(present))), int)]] = found
        else:
            laws[:] = found
        return np.asarray(laws / laws.sum(1, keepdims=True))


def _shares(sample: StudySample, train: Ints, task: _Task) -> Floats:
    """(A,K) the weighted shares of the states in each arm."""
    cells = task.arm[train] * task.states + task.target[train]
    counts = np.bincount(cells, sample.weights[train], task.arms * task.states).reshape(task.arms, -1) + 1e-300
    return np.asarray(counts / counts.sum(1, keepdims=True))


def _as_given(sample: StudySample, units: Ints) -> Any:
    return None if sample.given is None else _take(sample.given, sample.rows[units])


def _take(table: Any, rows: Ints) -> Any:
    if labelled.is_pandas(table):
        return table.iloc[rows]
    return table[rows] if hasattr(table, "shape") else [table[row] for row in rows]


def _fresh(model: Any, seed: int) -> Any:
    """A copy to fit. One from scikit-learn forgets any earlier fit, and gets the seed where it has none."""
    if not hasattr(model, "__sklearn_clone__"):
        return copy.deepcopy(model)
    model = model.__sklearn_clone__()
    unseeded = [key for key, value in model.get_params().items() if key.endswith("random_state") and value is None]
    model.set_params(**dict.fromkeys(unseeded, seed))
    return model
