"""Dense linear programs and random instances, which share no code with the product."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog
from scipy.stats import binomtest

MU0, MU1 = [0.55, 0.35, 0.10], [0.2, 0.5, 0.3]
EXACT = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def interval(low, high, payoff, mask, budget=0.0, given=None, rows=(), limits=()):
    """Both ends, or None if infeasible. Charnes–Cooper: the variables are t·π and t, with t·π(given) = 1."""
    k0, k1 = mask.shape
    sums = np.vstack([np.kron(np.eye(k0), np.ones(k1)), np.kron(np.ones(k0), np.eye(k1))])
    weights = np.vstack([sums, -sums, 1.0 - mask.ravel(), *rows])
    tops = np.concatenate([high, -np.asarray(low), [budget], limits])
    counted = np.repeat(np.ones(k0) if given is None else given, k1)
    equal = [[*np.ones(k0 * k1), -1], [*counted, 0]]
    size = abs(payoff).max() or 1
    ends = []
    for sign in (1, -1):
        cost = [*(sign * counted * payoff.ravel() / size), 0]
        result = linprog(cost, np.c_[weights, -tops], 0 * tops, equal, [0, 1], options=EXACT)
        if result.status == 2:
            return None
        assert result.status == 0
        ends.append(sign * size * result.fun)
    return ends


def sharp(mu0, mu1, *rest, **more):
    masses = np.concatenate([mu0, mu1])
    return interval(masses, masses, *rest, **more)


def deficiency(mu0, mu1, mask):
    """By trying every set of rows."""
    sets = np.array(list(product([False, True], repeat=len(mu0))))
    return max(mu0[rows].sum() - mu1[mask[rows].any(0)].sum() for rows in sets)


def clopper_pearson(counts0, counts1, alpha):
    level = 1 - alpha / (len(counts0) + len(counts1))
    cells = [binomtest(int(k), int(sum(c))).proportion_ci(level) for c in (counts0, counts1) for k in c]
    return np.array(cells).T


class Case(NamedTuple):
    mu0: np.ndarray
    mu1: np.ndarray
    payoff: np.ndarray
    mask: np.ndarray


def case(seed, feasible=True, states=7):
    """A program with empty states, ties and unequal regimes. Its marginals are often only just feasible."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, states + 1, size=2)
    mask = rng.random(shape) < rng.choice([0.3, 0.6, 1.0])
    mask[tuple(rng.integers(shape))] = True
    plan = rng.integers(1, 4, shape) if rng.random() < 0.5 else rng.random(shape)
    plan = plan * (mask if feasible else 1) * (rng.random(shape) < rng.choice([0.3, 1.0]))
    plan = plan / plan.sum() if plan.any() else mask / mask.sum()
    payoff = rng.normal(size=shape) if rng.random() < 0.5 else rng.integers(2, size=shape).astype(float)
    return Case(plan.sum(1), plan.sum(0), payoff, mask)
