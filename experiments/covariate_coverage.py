"""Coverage of `covariate_bounds` in simulation. `python -m experiments.covariate_coverage [STUDIES] [REGEX]`."""

import re
import sys
import warnings
from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

import cwtorch as cw
from benchmarks.covariate_designs import Design, confounded, curved, useless


class Nonsense:
    """Sure of itself, and unrelated to the outcome."""

    def fit(self, x, y):
        self.slopes = np.random.default_rng(len(y)).normal(size=(x.shape[1], y.max() + 1))

    def predict_proba(self, x):
        return softmax(3 * x @ self.slopes, axis=1)


class Neighbours:
    """The shares among the five nearest training rows. It follows the noise, which ties the folds to each other."""

    def fit(self, x, y):
        self.x, self.indicators = x, np.eye(y.max() + 1)[y]

    def predict_proba(self, x):
        distances = (self.x**2).sum(1) - 2 * x @ self.x.T
        return self.indicators[distances.argpartition(4)[:, :5]].mean(1)


BASE = Design()
TIES = Design(signal=useless, effect=0, cuts=(0.5,))
DESIGNS = {
    "one strong covariate": BASE,
    "60 units": replace(BASE, units=60),
    "5,000 units": replace(BASE, units=5000),
    "non-linear signal": replace(BASE, signal=curved),
    "100 covariates": replace(BASE, columns=100),
    "a tenth treated": replace(BASE, propensity=0.1),
    "wrong model: nonsense": replace(BASE, options={"model": Nonsense()}),
    "wrong model: 5 neighbours": replace(BASE, options={"model": Neighbours()}),
    "edge: no effect, both ends at a kink": TIES,
    "edge: the same, 5 neighbours": replace(TIES, options={"model": Neighbours()}),
    "edge: the same, no covariates": replace(TIES, options={"covariates": None}),
    "edge: no effect, 7 states, no covariates": replace(
        TIES, cuts=tuple(np.arange(1, 7) / 7), options={"covariates": None}
    ),
    "edge: no effect, one strong covariate": replace(BASE, effect=0),
    "edge: 2% events, 200 units": Design(units=200, signal=useless, effect=0.3, cuts=(0.99,)),
    "edge: almost all improve, 100 units": Design(units=100, signal=useless, effect=4, cuts=(0.98,)),
    "binary, useless covariates": Design(signal=useless, effect=0.35, cuts=(0.17,)),
    "mean change, 100 units": replace(BASE, units=100, payoff="mean-change"),
    "monotone relation": replace(BASE, relation=cw.Relation.monotone(4)),
    "band relation, no change": replace(BASE, effect=0.5, relation=cw.Relation.band(4, 1), payoff="no-change"),
    "relation with a budget": replace(BASE, relation=cw.Relation.monotone(4), budget=0.05),
    "given the lowest state": replace(BASE, given=0),
    "weights": replace(BASE, oversampled=True),
    "60 clusters of 10": replace(BASE, cluster_size=10),
    "12 clusters of 50": replace(BASE, cluster_size=50),
    "12 clusters of 50, mean change": replace(BASE, cluster_size=50, payoff="mean-change"),
    "estimated: 30 clusters of 20": replace(BASE, cluster_size=20, known=False),
    "estimated: confounded": replace(BASE, propensity=confounded, known=False),
    "estimated: confounded, mean change": replace(BASE, propensity=confounded, known=False, payoff="mean-change"),
    "estimated: confounded, nonsense model": replace(
        BASE, propensity=confounded, known=False, options={"model": Nonsense()}
    ),
    "estimated: non-linear confounding": Design(
        units=2000, signal=curved, propensity=lambda x: expit(0.4 * curved(x).clip(-4, 4)), known=False
    ),
    "estimated: poor overlap": replace(BASE, propensity=lambda x: expit(3 * x[:, 0]), known=False),
    "estimated: poor overlap, mean change": replace(
        BASE, propensity=lambda x: expit(3 * x[:, 1]), known=False, payoff="mean-change"
    ),
    "finite: one strong covariate": replace(BASE, options={"finite_sample": True}),
    "finite: 60 units": replace(BASE, units=60, options={"finite_sample": True}),
    "finite: 5,000 units": replace(BASE, units=5000, options={"finite_sample": True}),
    "finite: edge, 5 neighbours": replace(TIES, options={"finite_sample": True, "model": Neighbours()}),
    "finite: unequal propensities, weights": replace(
        BASE, propensity=confounded, oversampled=True, options={"finite_sample": True}
    ),
}


def simulate(design, repeats):
    """(R,2) the intervals of `repeats` studies."""
    found = []
    for seed in range(repeats):
        bounds = cw.covariate_bounds(**design.draw(np.random.default_rng([1, seed])), seed=seed)
        found.append((bounds.lower.item(), bounds.upper.item()))
    return np.array(found)


def main(repeats="1000", pattern=""):
    warnings.simplefilter("ignore", cw.bounds.OverlapWarning)
    print("| Design | Studies | True bounds | Mean interval | Too high | Too low | Coverage |\n" + "|---" * 7 + "|")
    for name, design in DESIGNS.items():
        if re.search(pattern, name):
            found, (lower, upper) = simulate(design, int(repeats)), design.truth
            high, low = found[:, 0] > lower + 1e-9, found[:, 1] < upper - 1e-9
            ends = "[{:.3f}, {:.3f}] | [{:.3f}, {:.3f}]".format(lower, upper, *found.mean(0))
            rates = f"{high.mean():.3f} | {low.mean():.3f} | {1 - (high | low).mean():.3f}"
            print(f"| {name} | {len(found):,} | {ends} | {rates} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
