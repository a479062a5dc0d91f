"""Three public trials as studies for `covariate_bounds`, and the `dualbounds` package's interval for any study."""

import warnings

import numpy as np
import pandas as pd

from benchmarks.harness import public_data


def trial(name):
    """The arguments of `covariate_bounds`. The chance of treatment is taken to be the share that was treated."""
    rows = pd.read_csv(public_data() / "tables" / f"{name}.csv")
    if name == "indo_rct":
        treated, outcome = rows["rx"] == "1_indomethacin", rows["outcome"] == "0_no"
        columns = ["age", "risk", "gender", "site"]
    elif name == "nsw_mixtape":
        treated, outcome, columns = rows["treat"], rows["re78"] > 0, ["age", "educ", "black", "hisp", "re75"]
    else:
        rows = rows.dropna(subset="V5.PD.avg")
        treated, outcome = rows["Group"] == "T", 3 - pd.cut(rows["V5.PD.avg"], [0, 2.25, 2.5, 3, np.inf], labels=False)
        columns = ["BL.PD.avg", "BL..BOP", "Clinic"]
    return {
        "treatment": treated.astype(int),
        "outcome": outcome.astype(int),
        "covariates": rows[columns],
        "payoff": "improvement",
        "propensity": treated.mean(),
        "states": int(outcome.max()) + 1,
    }


def by_dualbounds(study, seed=0):
    """Its folds are runs of rows, so the rows are shuffled first: a table sorted by arm would spoil them."""
    from dualbounds.generic import DualBounds

    order = np.random.default_rng(seed).permutation(len(study["treatment"]))
    known = study["propensity"]
    with warnings.catch_warnings(action="ignore"):
        found = DualBounds(
            f=lambda y0, y1, x: y0 < y1,
            outcome=np.asarray(study["outcome"])[order],
            treatment=np.asarray(study["treatment"], int)[order],
            covariates=pd.get_dummies(pd.DataFrame(study["covariates"]).rename(columns=str), dtype=float).iloc[order],
            propensities=None if known is None else np.broadcast_to(known, order.shape)[order],
        ).fit(verbose=False, suppress_warning=True)
    return tuple(np.clip(found.cis, 0, 1))
