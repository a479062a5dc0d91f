"""The audit's definitions, evaluated by brute force in NumPy. Nothing here is shared with the product."""

import itertools
import math

import numpy as np


def tolerant_grade(table, roles, exceptions, witnesses=None):
    """Equation (5) on the set `roles`, by trying every set of exceptions: (grade, the first witness with it)."""
    best = (math.inf, 0)
    for witness in range(len(table)) if witnesses is None else witnesses:
        if not all(math.isfinite(table[witness][role]) for role in roles):
            continue
        for excused in itertools.combinations(roles, min(exceptions, len(roles))):
            best = min(best, (max((table[witness][role] for role in roles if role not in excused), default=0), witness))
    return best


def repair_number(table, roles, threshold, witnesses=None):
    """Equation (9): the fewest exceptions that give acceptance."""
    passing = (s for s in range(len(roles) + 1) if tolerant_grade(table, roles, s, witnesses)[0] <= threshold)
    return next(passing, len(table[0]))


def local_score(table, roles, exceptions):
    floors = [min((row[role] for row in table if math.isfinite(row[role])), default=math.inf) for role in roles]
    return sorted(floors)[-1 - exceptions]


def grid_weights(rows, columns, height, width):
    weights = np.zeros((rows * columns, height, width))
    for i, j in itertools.product(range(rows), range(columns)):
        down, across = (
            slice(k * size // n, (k + 1) * size // n) for k, size, n in ((i, height, rows), (j, width, columns))
        )
        weights[i * columns + j, down, across] = 1
    return weights


def regional_costs(edited, witnesses, weights, loss="rmse", free=None, min_support=0.25):
    """Images are in [0, 1]; `weights` is (M,H,W) or (B,M,H,W)."""
    edited, witnesses = np.asarray(edited, float), np.asarray(witnesses, float)
    weights = np.broadcast_to(np.asarray(weights, float), (len(edited), *np.shape(weights)[-3:]))
    costs = np.zeros((*witnesses.shape[:2], weights.shape[1]))
    for b, q, m in np.ndindex(costs.shape):
        audited = (weights[b, m] > 0) & (True if free is None else ~np.asarray(free[b]))
        if audited.any():
            gaps, weight = np.abs(edited[b] - witnesses[b, q])[:, audited], weights[b, m][audited]
            divisor = len(gaps) * max(weight.sum(), min_support * weights[b, m].sum())
            costs[b, q, m] = {
                "rmse": math.sqrt((weight * gaps**2).sum() / divisor),
                "mae": (weight * gaps).sum() / divisor,
                "max": gaps.max(),
            }[loss]
    return costs
