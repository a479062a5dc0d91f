"""The default model of a state given covariates: ridge regressions on growing sets of features, then a logistic link.

The targets are the indicators of Y > k. Each set of features (linear, a curve per column, products of two columns, and
random waves over several) is fitted to what the sets before it left, once for both arms and once for their difference.
The evidence sets each penalty, so a set that finds nothing fades out. A small logistic regression for each k turns the
sets' leave-one-out predictions into probabilities. All of it is linear algebra, with no search over settings.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from cwtorch.bounds.inputs import Floats, Ints

_STRENGTHS = np.logspace(-2.5, 5, 16)[:, None]  # candidate ratios of signal to noise, with equal prior weight
_CURVED_COLUMNS = 32
_LINK_PRIOR_MEAN, _LINK_PRIOR_PRECISION = 0.5, 2.0


def predict_laws(
    x: Floats, target: Ints, arm: Ints | None, weights: Floats, clusters: Ints, states: int, rng: np.random.Generator
) -> Floats:
    """(T,A,K) the law of `target` at the last T rows of `x`: in each of A = 2 arms, or A = 1 if `arm` is None.

    Args:
        x: (N+T,D) finite covariates, of which at least one varies among the N training rows.
        target, arm, weights, clusters: (N,) of the training rows.
    """
    fit = _Fit(target[:, None] > np.arange(states - 1), arm, weights / weights.mean(), clusters, len(x) - len(target))
    linear = _standardised(x, len(target))
    fit.add(linear, "linear")
    fit.link()  # so that the other sets are not spent on the logistic curve's own bend
    for features in _nonlinear(linear, fit, rng):
        fit.add(features, "non-linear")
    above = -np.sort(-fit.link(), axis=-1)
    return np.asarray(-np.diff(above, prepend=1, append=0, axis=-1))


def _standardised(x: Floats, count: int) -> Floats:
    """Columns of like size. Indicators keep their step, so that a rare level is shrunk more than a common one."""
    low, high = x[:count].min(0), x[:count].max(0)
    varies = high > low
    x = (x[:, varies] - low[varies]) / (high - low)[varies]
    two_valued = ((x[:count] == 0) | (x[:count] == 1)).all(0)
    return np.asarray(((x - x[:count].mean(0)) / np.where(two_valued, 0.5, x[:count].std(0))).clip(-5, 5))


def _nonlinear(linear: Floats, fit: "_Fit", rng: np.random.Generator) -> Iterator[Floats]:
    """Sets of features, each sized by the training rows and built on the columns that explain most."""
    count, targets = fit.count, fit.centred_targets
    strength = ((linear[:count].T @ targets) ** 2).sum(1)
    chosen = np.argsort(-strength, kind="stable")[:_CURVED_COLUMNS]
    columns, strength, curves = linear[:, chosen], strength[chosen], []
    waves = np.arange(1, np.clip(count ** (1 / 4), 3, 8) + 1, dtype=np.float32)
    ordered = np.sort(columns[:count], axis=0)[np.linspace(0, count - 1, 33).astype(int)]
    for place, quantiles in enumerate(ordered.T):
        if len(knots := np.unique(quantiles)) > 2:
            ranks = (quantiles.searchsorted(knots) + quantiles.searchsorted(knots, "right")) / (2 * len(quantiles))
            rank = np.interp(columns[:, place], knots, ranks)
            curves.append(np.cos(np.pi * rank[:, None].astype(np.float32) * waves) / waves)
            strength[place] += 4 * ((curves[-1][:count].T @ targets) ** 2).sum()
            columns[:, place] = (rank - 0.5) * 12**0.5
    if curves:
        yield np.concatenate(curves, axis=1, dtype=np.float64)
    if len(chosen) > 1:
        best = np.argsort(-strength, kind="stable")[: int(np.clip(count**0.5 / 3, 4, 16))]
        first, second = np.triu_indices(len(best), 1)
        yield columns[:, best[first]] * columns[:, best[second]]
        share = strength / (strength.sum() or 1) + 0.25 / len(chosen)
        size = int(np.clip(count / 20, 16, 128))
        frequencies = rng.normal(size=(len(chosen), size)) * np.sqrt(share)[:, None] * rng.uniform(0.7, 2.5, size)
        yield np.cos(columns @ frequencies + rng.uniform(0, 2 * np.pi, size), dtype=np.float32).astype(np.float64)


class _Fit:
    """The sets fitted so far to N training rows, for K − 1 targets.

    Attributes:
        residuals: (N,K−1) what is left of the targets.
        scores: for each kind of set, its leave-one-out predictions (N,K−1) and its predictions (T,A,K−1).
    """

    def __init__(self, targets: Any, arm: Ints | None, weights: Floats, clusters: Ints, tested: int) -> None:
        self.targets, self.weights, self.count, self.tested = targets, weights, len(weights), tested
        self.clusters = np.unique(clusters, return_inverse=True)[1]
        self.members = None
        if self.clusters.max() + 1 < self.count:
            self.members = csr_array((np.ones(self.count), (self.clusters, np.arange(self.count))))
        self.arm = np.zeros(self.count, np.int64) if arm is None else arm
        self.contrast = np.zeros(1) if arm is None else np.arange(2) - weights @ arm / self.count
        in_arm = (self.arm == np.arange(len(self.contrast))[:, None]) * weights
        shares = in_arm @ targets / in_arm.sum(1, keepdims=True).clip(min=1e-300)
        self.residuals: Floats = targets - shares[self.arm]
        self.centred_targets: Floats = self.residuals * weights[:, None]
        self.spread = weights @ self.residuals**2 / self.count + 0.01
        self.scores: dict[tuple[str, bool], tuple[Floats, Floats]] = {}

    def add(self, features: Floats, kind: str) -> None:
        features = features - self.weights @ features[: self.count] / self.count
        train, test = features[: self.count], features[self.count :]
        for differs in (False, True)[: len(self.contrast)]:
            factor = self.contrast if differs else np.ones(len(self.contrast))
            held_out, coefficients = self._ridge(train * factor[self.arm, None] if differs else train)
            self.residuals = self.residuals - held_out
            before = self.scores.get((kind, differs), (0.0, 0.0))
            predicted = (test @ coefficients)[:, None] * factor[:, None]
            self.scores[kind, differs] = before[0] + held_out, before[1] + predicted

    def _ridge(self, features: Floats) -> tuple[Floats, Floats]:
        """Predictions (N,K−1) of the residuals, each made without its own cluster, and the coefficients (M,K−1)."""
        scaled = features * np.sqrt(self.weights)[:, None]
        sizes, axes = np.linalg.eigh(scaled.T @ scaled)
        kept = sizes > 1e-9 * max(sizes[-1], 1)
        sizes, axes = sizes[kept], axes[:, kept]
        rotated, weighted = features @ axes, self.residuals * self.weights[:, None]
        signal = rotated.T @ weighted
        if self.members is None:
            squares = rotated**2
            noise = (weighted**2).sum(1) @ squares
        else:
            totals = [self.members @ (rotated * column[:, None]) for column in weighted.T]
            noise = sum((each**2).sum(0) for each in totals)
        gains = _shrinkage((signal**2).sum(1), noise + 1e-12, sizes) / sizes
        if self.members is None:
            leverage = self.weights * (squares @ gains)
            own = leverage[:, None] * self.residuals
        else:  # exact if a cluster's rows have the same features
            totals.append(self.members @ (rotated * self.weights[:, None]))
            parts = np.stack([(rotated * each[self.clusters]) @ gains for each in totals], axis=1)
            own, leverage = parts[:, :-1], parts[:, -1]
        coefficients = gains[:, None] * signal
        return (rotated @ coefficients - own) / (1 - leverage.clip(0, 0.9))[:, None], axes @ coefficients

    def link(self) -> Floats:
        """(T,A,K−1) P(Y > k) from the scores. The residuals become those of these probabilities."""
        arms = np.tile(self.contrast, self.tested)
        train = self._link_features([part for part, _ in self.scores.values()], self.contrast[self.arm])
        test = self._link_features([part.reshape(len(arms), -1) for _, part in self.scores.values()], arms)
        free = np.arange(train.shape[-1]) < 2  # the intercept and the arm
        prior, precision = np.where(free, 0, _LINK_PRIOR_MEAN), np.where(free, 0.05, _LINK_PRIOR_PRECISION)
        coefficients = np.zeros((len(train), len(free), 1))
        for _ in range(30):
            fitted = expit(train @ coefficients)[..., 0]
            slope = train.mT @ ((self.targets.T - fitted) * self.weights)[..., None]
            slope -= precision[:, None] * (coefficients - prior[:, None])
            curvature = (train.mT * (fitted * (1 - fitted) * self.weights)[:, None]) @ train + np.diag(precision)
            step = np.linalg.solve(curvature, slope)
            coefficients += step
            if (step * slope).sum(1).max() < 0.05:
                break
        self.residuals = self.targets - expit(train @ coefficients)[..., 0].T
        return np.asarray(expit(test @ coefficients)[..., 0].T.reshape(self.tested, len(self.contrast), -1))

    def _link_features(self, scores: list[Floats], arms: Floats) -> Floats:
        """(K−1,rows,F) a constant, the arm, and each score for this k and for all together, on the scale of logits."""
        columns = [np.ones(len(arms)), arms]
        for score in scores:
            columns += [(score / self.spread).T, score.sum(1) / self.spread.sum()]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)


def _shrinkage(signal: Floats, noise: Floats, sizes: Floats) -> Floats:
    """(M,) the share of each direction's least-squares fit to keep: its posterior mean over the prior's strength."""
    expected = _STRENGTHS * sizes**2 * noise.sum() / ((sizes**2).sum() or 1)
    evidence = -0.5 * (np.log(noise + expected) + signal / (noise + expected)).sum(1)
    posterior = np.exp(evidence - evidence.max())
    return np.asarray(posterior @ (expected / (noise + expected)) / posterior.sum())
