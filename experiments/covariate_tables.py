"""Three public trials, with and without covariates. `python -m experiments.covariate_tables`.

If the `dualbounds` package is installed, its intervals are given too.
"""

from importlib.util import find_spec

import numpy as np

import cwtorch as cw
from benchmarks.covariate_trials import by_dualbounds, trial

SEEDS = 10


def by_cwtorch(study, seed, **options):
    found = cw.covariate_bounds(**study | options, seed=seed)
    return found.lower.item(), found.upper.item()


def main():
    methods = {
        "no covariates": lambda study, seed: by_cwtorch(study, seed, covariates=None),
        "covariates": by_cwtorch,
        "covariates, finite-sample": lambda study, seed: by_cwtorch(study, seed, finite_sample=True),
        **({"dualbounds": by_dualbounds} if find_spec("dualbounds") else {}),
    }
    print("| Table | Method | Seed 0 | Mean over seeds | Width, ± its deviation |\n" + "|---" * 5 + "|")
    for name in ("indo_rct", "nsw_mixtape", "opt"):
        study = trial(name)
        for method, run in methods.items():
            found = np.array([run(study, seed) for seed in range(SEEDS)])
            first, mean = ("[{:.3f}, {:.3f}]".format(*each) for each in (found[0], found.mean(0)))
            widths = found[:, 1] - found[:, 0]
            print(f"| `{name}` | {method} | {first} | {mean} | {widths.mean():.3f} ± {widths.std():.3f} |", flush=True)


if __name__ == "__main__":
    main()
