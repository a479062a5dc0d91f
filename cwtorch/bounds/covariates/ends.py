"""Limits for both ends of a query's bounds, from a study that bounds costs between 0 and 1 from below."""

import numpy as np

from cwtorch.bounds.covariates.limits import Limit
from cwtorch.bounds.covariates.study import Study
from cwtorch.bounds.inputs import Floats
from cwtorch.bounds.query import BoundsQuery


def end_limits(study: Study, query: BoundsQuery, tail: float) -> tuple[Limit, Limit]:
    """A lower limit for the payoff, and one for its negative. Each is wrong with probability at most `tail`."""
    values = query.payoff.detach().numpy()[0]
    find = _mean_limit if query.counted is None else _conditional_limit
    return find(study, query, values, tail), find(study, query, -values, tail)


def least_deficiency(study: Study, query: BoundsQuery, tail: float) -> float:
    """A lower limit for the mass that must lie outside the relation, which is the bound of one more payoff."""
    if query.relation.is_full:
        return 0.0
    outside = 1 - _square(query.relation.mask.numpy())
    return min(max(study.lower_limit(outside, np.ones(outside.shape, np.bool_), 0, tail).lower, 0.0), 1.0)


def _mean_limit(study: Study, query: BoundsQuery, values: Floats, tail: float) -> Limit:
    """For the mean of `values` (E,) on the query's support."""
    least, span, cost = float(values.min()), float(np.ptp(values)), np.zeros(query.shape)
    cost[query.support.rows, query.support.cols] = (values - least) / (span or 1)
    budget = 0.0 if query.relation.is_full else float(query.budgets[0])
    found = study.lower_limit(_square(cost), _square(query.relation.mask.numpy()) > 0, budget, tail)
    return Limit(least + span * found.estimate, span * found.standard_error, least + span * found.lower)


def _conditional_limit(study: Study, query: BoundsQuery, values: Floats, tail: float) -> Limit:
    """For their mean given the condition, which exceeds r just if (values − r)·1[condition] has a positive mean."""
    from scipy.optimize import brentq

    assert query.counted is not None
    counted = query.counted[0]

    def excess(level: float) -> Limit:
        return _mean_limit(study, query, (values - level) * counted, tail)

    least, most = float(values[counted].min()), float(values[counted].max())
    if excess(least).lower <= 0:
        limit = least
    elif excess(most).lower >= 0:
        limit = most
    else:
        limit = brentq(lambda level: excess(level).lower, least, most, xtol=1e-4 * (most - least))
    found, share = excess(limit), max(_mean_limit(study, query, counted.astype(float), tail).estimate, 1e-9)
    return Limit(limit + found.estimate / share, found.standard_error / share, limit)


def _square(table: Floats) -> Floats:
    """(K,K) with zeros for the states that only one arm has."""
    return np.pad(table.astype(np.float64), [(0, max(table.shape) - size) for size in table.shape])
