"""Whether `average()` holds the true range when rows were chosen mildly by their outcomes.

python -m experiments.counterfactual_selection

Untreated rows of a binary trial are twice as likely to be chosen if they have a favoured outcome. That is 1, or 1 where
x > 0 and 0 elsewhere, which leaves the overall shares nearly as they were. With none favoured, the rows are a sample.
"""

import numpy as np
import pandas as pd

from cwtorch import scm
from experiments.counterfactual_coverage import EFFECTS, Trial, holds

FITS, TRAINING_ROWS, SIZES = 90, 1000, (20, 50, 200)
WEIGHTS = {"none": lambda x: 1 + 0 * x, "1": lambda x: 2 + 0 * x, "by x": lambda x: 2.0 ** np.sign(x)}
"""How much likelier a row is to be chosen with the outcome 1 than with 0."""


def measure(seed):
    rng = np.random.default_rng(seed)
    trial = Trial("binary", list(EFFECTS.values())[seed % 3], rng.uniform(-1, 1, 5))
    table = trial.sample(TRAINING_ROWS, rng)
    model, untreated = scm.CausalModel(trial.nodes()).fit(table), table[table["t"] == 0]
    for favoured, weight in WEIGHTS.items():
        odds = weight(untreated["x"])
        chosen = untreated[rng.random(len(untreated)) < odds ** untreated["y"] / np.maximum(odds, 1)]
        for size in SIZES:
            rows = chosen.head(size)
            x, z = rows["x"].to_numpy(), rows["z"].to_numpy()
            p, q, extra = trial.law(x, z, 0)[:, 1], trial.law(x, z, 1)[:, 1], weight(x) - 1
            # The coupling decides how many units have the outcome in both worlds, and those count more or less.
            both = np.stack([np.maximum(0, p + q - 1), np.minimum(p, q)])
            ends = np.sort((q + extra * both) / (1 + extra * p), 0).mean(1)
            node = model.counterfactual(rows, {"t": 1})["y"]
            default, trusting, doubting = (node.average(sample=sample) for sample in (None, True, False))
            yield {
                "favoured": favoured,
                "rows": size,
                "identified": default.identified,
                "true width": ends[1] - ends[0],
                "width of bounds": default.bounds[1].diff().item(),
                "with sample=False": doubting.bounds[1].diff().item(),
                "outer holds": holds(default.outer[1], *ends),
                "with sample=True": holds(trusting.outer[1], *ends),
            }


if __name__ == "__main__":
    table = pd.DataFrame([line for seed in range(FITS) for line in measure(seed)])
    print(table.groupby(["favoured", "rows"], sort=False).mean().round(3).to_string())
