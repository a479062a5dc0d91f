"""`covariate_bounds` beside the `dualbounds` package, each with its default models. Install that package to run it."""

from functools import partial

import numpy as np

import cwtorch as cw
from benchmarks.covariate_designs import Design, confounded
from benchmarks.covariate_trials import by_dualbounds, trial
from benchmarks.harness import Contest


def overlapping(ours, theirs):
    """Both are confidence intervals for the same bounds, from different models, so they can only be near."""
    assert max(ours[0], theirs[0]) < min(ours[1], theirs[1]), (ours, theirs)


def contest(study, peer=True):
    def product():
        bounds = cw.covariate_bounds(**study)
        return bounds.lower.item(), bounds.upper.item()

    return Contest(product, {"dualbounds": partial(by_dualbounds, study)} if peer else {}, overlapping)


def table(device, name):
    return contest(trial(name))


def simulated(device, peer=True, **design):
    return contest(Design(**design).draw(np.random.default_rng(0)), peer)


CASES = {
    **{name: partial(table, name=name) for name in ("indo_rct", "nsw_mixtape", "opt")},
    "600 rows, estimated propensities": partial(simulated, propensity=confounded, known=False),
    "10,000 rows": partial(simulated, units=10_000),
    "100,000 rows": partial(simulated, units=100_000, peer=False),
    "100,000 rows, estimated propensities": partial(
        simulated, units=100_000, propensity=confounded, known=False, peer=False
    ),
    "100,000 rows, finite-sample": partial(simulated, units=100_000, options={"finite_sample": True}, peer=False),
    "100,000 rows, 50 covariates, 10 states": partial(
        simulated, units=100_000, columns=50, cuts=tuple(np.arange(1, 10) / 10), peer=False
    ),
    "1,000,000 rows": partial(simulated, units=1_000_000, peer=False),
}
