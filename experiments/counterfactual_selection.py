"""Whether `average().outer` holds the true range when rows were chosen mildly by their outcomes.

python -m experiments.counterfactual_selection

Untreated rows of a binary trial are twice as likely to be chosen if their outcome is 1.
"""

import numpy as np
import pandas as pd

from cwtorch import scm
from experiments.counterfactual_coverage import EFFECTS, Trial, holds

FITS, TRAINING_ROWS, SIZES = 90, 1000, (20, 50, 100, 200)


def measure(seed):
    rng = np.random.default_rng(seed)
    trial = Trial("binary", list(EFFECTS.values())[seed % 3], rng.uniform(-1, 1, 5))
    table = trial.sample(TRAINING_ROWS, rng)
    model = scm.CausalModel(trial.nodes()).fit(table)
    chosen = table[(table["t"] == 0) & (rng.random(len(table)) < (1 + table["y"]) / 2)]
    for size in SIZES:
        rows = chosen.head(size)
        p, q = (trial.law(rows["x"].to_numpy(), rows["z"].to_numpy(), t)[:, 1] for t in (0, 1))
        # Units with the outcome in both worlds count twice, and the coupling decides how many there are.
        ends = [((q + both) / (1 + p)).mean() for both in (np.maximum(0, p + q - 1), np.minimum(p, q))]
        node = model.counterfactual(rows, {"t": 1})["y"]
        default, trusting = node.average(), node.average(sample=True)
        yield size, default.identified, holds(default.outer[1], *ends), holds(trusting.outer[1], *ends)


if __name__ == "__main__":
    lines = [line for seed in range(FITS) for line in measure(seed)]
    table = pd.DataFrame(lines, columns=["rows", "taken as a sample", "outer holds", "with sample=True"])
    print(table.groupby("rows").mean().round(3).to_string())
