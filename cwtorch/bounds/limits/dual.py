"""Confidence bounds from dual potentials, whose width does not pay for every cell. Proof: docs/dual.md.

A pilot quarter of the units makes every choice, and the rest is only averaged. Arrays list the rows, then the columns.
"""

import math

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import BoundsQuery
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.errors import InputError

MAX_UNITS = 10**9 - 1  # of NumPy's hypergeometric sampler
_ROUNDING = 1e-12  # of the payoff's range
_RADIUS = 0.5  # of the bands around the pilot's shares, in standard errors
_STAKES = 0.8 ** np.arange(-1, 7)  # as multiples of the stake that is best for a normal law


def dual_ends(query: BoundsQuery, counts: Floats, wanted: Flags, alpha: float, seed: int) -> Floats:
    """(B,2) both ends of the `wanted` items of `counts` (B,N), each wrong with probability at most α/2."""
    if (units := query.regime_totals(counts)[wanted].max(initial=0)) > MAX_UNITS:
        raise InputError(
            f"a regime has {units:,.0f} units, and method='dual' takes {MAX_UNITS:,}. "
            "Use method='auto', which is narrow at this size."
        )
    if not wanted.any():
        return np.zeros((len(counts), 2))
    pilot = np.zeros_like(counts)
    for item in np.flatnonzero(wanted):
        # With the seed alone, every sample's pilot would err in the same direction.
        rng = np.random.default_rng([seed, *counts[item].astype(np.int64)])
        regimes = np.split(counts[item].astype(np.int64), [query.shape[0]])
        pilot[item] = np.concatenate([rng.multivariate_hypergeometric(part, part.sum() // 4) for part in regimes])

    payoffs = query.payoff.detach().numpy()
    least, span = payoffs.min(1, keepdims=True), np.ptp(payoffs, axis=1, keepdims=True)
    costs = 1 + (payoffs - least) / np.where(span > 0, span, 1)  # from 1 to 2, where no end needs extra precision
    potentials, levels = _choose(query, costs, pilot, wanted)
    ends = [levels[:, end] + mean_bound(query, potentials[:, end], pilot, counts - pilot, alpha / 2) for end in (0, 1)]
    found: Floats = least + span * (np.stack([ends[0] - _ROUNDING, _ROUNDING - ends[1]], 1) - 1).clip(0, 1)
    return found


def _cautious(query: BoundsQuery, pilot: Floats) -> Floats:
    """The pilot's shares with half a unit more in every state, so that no unseen state looks free of risk."""
    return (pilot + 0.5) / query.regime_totals(pilot + 0.5)


def _choose(query: BoundsQuery, costs: Floats, pilot: Floats, wanted: Flags) -> tuple[Floats, Floats]:
    """(B,2,N) potentials f, g and (B,2) levels, with E f + E g + level ≤ the least of `costs`, and of their negative.

    They are those of the program over narrow bands around the pilot's shares. A band charges a potential for its size,
    which keeps it from chasing the pilot's noise.
    """
    laws = (pilot + 1e-9) / query.regime_totals(pilot + 1e-9)
    radii = _RADIUS * np.sqrt(_cautious(query, pilot) / query.regime_totals(pilot).clip(min=1))
    while True:  # bands that hold every law fit any relation that is not empty
        solve = Solver(query, (laws - radii).clip(min=0), (laws + radii).clip(max=1))
        if solve.feasible[wanted].all():
            break
        radii[~solve.feasible] *= 1.5
    solve.feasible = wanted
    solution = solve(costs[:, None])[1]

    # The level is recomputed, so the inequality holds however well the solver did.
    potentials, prices = solution.potentials, solution.prices.clip(min=0)
    slack = np.array([[1], [-1]]) * costs[:, None] + prices @ query.weights
    slack -= potentials[..., query.support.rows] + potentials[..., query.shape[0] + query.support.cols]
    return potentials, slack.min(-1) - (prices * query.limits[:, None]).sum(-1)


def mean_bound(query: BoundsQuery, potentials: Floats, pilot: Floats, rest: Floats, tail: float) -> Floats:
    """(B,) numbers that E f(Y₀) + E g(Y₁) reaches with probability 1 − `tail`, by a bet that the pilot sizes."""
    law, sizes = _cautious(query, pilot), query.regime_totals(rest)
    centres = query.regime_totals(law * potentials)
    returns, expected = (potentials - centres) / sizes, law * sizes
    normal = np.sqrt(-2 * math.log(tail) / (expected * returns**2).sum(1).clip(min=1e-30))
    largest = 0.99 / (-returns.min(1)).clip(min=1e-15)  # that cannot lose everything

    def gain(stakes: Floats, counts: Floats) -> Floats:
        found: Floats = ((np.log1p(stakes[:, None] * returns) * counts).sum(1) + math.log(tail)) / stakes
        return found

    stakes = np.minimum(np.multiply.outer(_STAKES, np.minimum(normal, largest)), largest)
    best = np.argmax([gain(each, expected) for each in stakes], axis=0)
    bounds: Floats = centres[:, 0] + centres[:, -1] + gain(stakes[best, np.arange(len(best))], rest)
    return bounds
