"""How often the default 95% intervals of GP causal models hold the truth, in random trials with exact answers.

python -m experiments.counterfactual_coverage [--fits 100] [--seed 0] [--sizes 200 2000] [--outcomes binary ...]

Every fit has equations of its own. The score is a·x + b·sin(c·x) + d·z, plus the treatment's effect, which varies
with x by up to a half. The chance of treatment depends on x. Effects are in deviations of the outcome's noise.
"""

import argparse
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from cwtorch import couplings, scm

EFFECTS = {"none": 0.0, "weak": 0.2, "large": 1.0}
OUTCOMES = ("binary", "ordinal", "continuous", "polarised", "mediated")
CUTPOINTS = np.array([-1.0, 0.0, 1.0])
ROWS = 40
LOGISTIC_DEVIATION = np.pi / np.sqrt(3)


@dataclass(frozen=True)
class Trial:
    """A "polarised" outcome is ordinal. Its treatment multiplies the noise by 1 + effect, and shifts nothing.

    A "mediated" one is binary, and the treatment reaches it only through a binary mediator.
    """

    outcome: str
    effect: float
    coefficients: np.ndarray

    def score(self, x, z, t):
        a, b, c, d, varies = self.coefficients
        return a * x + b * np.sin((1.25 + 0.75 * c) * x) + d * z / 2 + t * self.effect * (1 + varies * np.tanh(x) / 2)

    def law(self, x, z, t):
        """(n,C) of the outcome, or of the mediator where there is one."""
        if self.outcome == "ordinal":
            below = ndtr(CUTPOINTS - self.score(x, z, t)[:, None])
        elif self.outcome == "polarised":
            below = ndtr((CUTPOINTS - self.score(x, z, 0)[:, None]) / (1 + self.effect * t + 0 * x)[:, None])
        else:
            below = expit(0.5 - LOGISTIC_DEVIATION * self.score(x, z, t))[:, None]
        return np.diff(below, prepend=0, append=1)

    @staticmethod
    def law_below_mediator(z, m):
        chance = expit(-1 + 2 * m + z / 2)
        return np.stack([1 - chance, chance], 1)

    def sample(self, n, rng):
        def drawn(law):
            return (rng.random((n, 1)) > law.cumsum(1)[:, :-1]).sum(1)

        x, z = rng.normal(size=(2, n))
        t = (rng.random(n) < expit(x / 2)).astype(int)
        table = pd.DataFrame({"x": x, "z": z, "t": t})
        if self.outcome == "continuous":
            return table.assign(y=self.score(x, z, t) + rng.normal(size=n))
        first = drawn(self.law(x, z, t))
        if self.outcome == "mediated":
            return table.assign(m=first, y=drawn(self.law_below_mediator(z, first)))
        return table.assign(y=first)

    def nodes(self):
        nodes, parents = {"x": scm.Root(), "z": scm.Root(), "t": scm.Root([0, 1])}, ["x", "z", "t"]
        if self.outcome == "mediated":
            return nodes | {"m": scm.Binary(parents, [0, 1]), "y": scm.Binary(["z", "m"], [0, 1])}
        if self.outcome in ("ordinal", "polarised"):
            return nodes | {"y": scm.Ordinal(parents, [0, 1, 2, 3])}
        return nodes | {"y": scm.Binary(parents, [0, 1]) if self.outcome == "binary" else scm.Continuous(parents)}

    def truth(self, rows):
        """For untreated rows under treatment: (N,C) counterfactual laws, (N,C,2) ranges and (N,C) treated laws."""
        x, z = rows["x"].to_numpy(), rows["z"].to_numpy()
        p, q, y = self.law(x, z, 0), self.law(x, z, 1), rows["y"].to_numpy()
        if self.outcome != "mediated":
            return *conditional(p, q, y), q
        m, each = rows["m"].to_numpy(), np.arange(len(rows))
        flips, flip_range = (found[each, 1 - m] for found in conditional(p, q, m))
        moved, moved_range = conditional(self.law_below_mediator(z, m), self.law_below_mediator(z, 1 - m), y)
        fact = np.eye(2)[y]
        corners = fact[..., None, None] + flip_range[:, None, :, None] * (moved_range - fact[..., None])[:, :, None]
        treated = sum(q[:, level, None] * self.law_below_mediator(z, level) for level in (0, 1))
        ends = np.stack([corners.min((2, 3)), corners.max((2, 3))], -1)
        return fact + flips[:, None] * (moved - fact), ends, treated


def conditional(p, q, observed):
    """The comonotone law given the observed level, and Fréchet's range."""
    each = np.arange(len(p))
    seen = p[each, observed, None]
    ends = np.stack([np.maximum(0, seen + q - 1), np.minimum(seen, q)], -1)
    return couplings.comonotone(p, q).numpy()[each, observed] / seen, ends / seen[..., None]


def holds(intervals, lower, upper=None):
    found = intervals.numpy()
    return (found[..., 0] <= lower + 1e-9) & ((lower if upper is None else upper) <= found[..., 1] + 1e-9)


def measure(trial, n, rng):
    """For each kind of interval, the share of them that hold the truth in one fit."""
    table = trial.sample(n, rng)
    model, untreated = scm.CausalModel(trial.nodes()).fit(table), table[table["t"] == 0].head(5 * ROWS)
    node = model.counterfactual(untreated, {"t": 1})["y"]
    fresh = model.interventional(untreated.head(ROWS), {"t": 1})["y"]
    if trial.outcome == "continuous":
        before, after = (trial.score(untreated["x"], untreated["z"], t).to_numpy() for t in (0, 1))
        truth = untreated["y"].to_numpy() + after - before
        return {
            "row": holds(node.credible, truth).mean(),
            "interventional": holds(fresh.credible, after[:ROWS]).mean(),
            "average": holds(node.average().credible, truth.mean()).mean(),
        }
    truth, ends, treated = trial.truth(untreated)
    # An interval that reaches 0 holds an impossible move for free. Under no effect all moves are, so the near count.
    near = np.abs(np.arange(truth.shape[1]) - untreated["y"].to_numpy()[:, None]) <= 1
    counted = (truth > 1e-9) & (truth < 1 - 1e-9) if trial.effect else near
    average, lowest = node.average(), (untreated["y"] == untreated["y"].min()).to_numpy()
    chosen = model.counterfactual(untreated[lowest].head(ROWS), {"t": 1})["y"].average()
    stay = ends[np.arange(len(ends)), untreated["y"]].mean(0)
    return {
        "row": holds(node.credible, truth)[counted].mean(),
        "interventional": holds(fresh.credible, treated[:ROWS]).mean(),
        "average": holds(average.credible, truth.mean(0)).mean(),
        "chosen": holds(chosen.credible, truth[lowest][:ROWS].mean(0))[:2].mean(),
        "bounds, row": holds(node.bounds, *ends.transpose(2, 0, 1)).mean(),
        "outer, row": holds(node.outer, *ends.transpose(2, 0, 1)).mean(),
        "outer, average": holds(average.outer, treated.mean(0)).mean(),
        "outer, chosen": holds(chosen.outer, *ends[lowest][:ROWS].mean(0).T).mean(),
        "outer, changed": holds(average.changed.outer, 1 - stay[1], 1 - stay[0]).mean(),
        "identified": average.identified,
    }


def study(fits, seed, sizes, outcomes):
    for fit, outcome, n, effect in product(range(seed, seed + fits), outcomes, sizes, EFFECTS):
        rng = np.random.default_rng([fit, OUTCOMES.index(outcome), n, list(EFFECTS).index(effect)])
        trial = Trial(outcome, EFFECTS[effect], rng.uniform(-1, 1, 5))
        yield {"outcome": outcome, "n": n, "effect": effect} | measure(trial, n, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first fit")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--outcomes", nargs="+", choices=OUTCOMES, default=OUTCOMES)
    results = pd.DataFrame(study(**vars(parser.parse_args())))
    for keys in ["outcome", "n", "effect"], ["outcome"]:
        print(results.groupby(keys, sort=False)[list(results)[3:]].mean().round(3).to_string(), end="\n\n")
