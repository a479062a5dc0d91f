"""The paper's method (Theorem 7): a band around each state's share, and the query's range over those laws."""

from typing import NamedTuple

import numpy as np

from cwtorch.bounds.calibration import clopper_pearson
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.limits.samples import Samples, side_by_side
from cwtorch.bounds.query import BoundsQuery
from cwtorch.bounds.sharp import LEAST_GIVEN
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.errors import SolverError


class Ranges(NamedTuple):
    """What a method finds for B items."""

    ends: Floats  # (B,2)
    compatible: Flags  # where the restrictions are not rejected
    informative: Flags  # where `ends` mean something
    deficiency: Floats
    shares: Floats | None = None  # (B,2) the range of the mass that is conditioned on


def equal_tail(query: BoundsQuery, alpha: float) -> float:
    """The chance for each of the 2(K₀ + K₁) limits to be wrong, by Bonferroni's correction."""
    return alpha / (2 * sum(query.shape))


def programs(
    query: BoundsQuery, samples: Samples, tail: Floats | float, *, hoeffding: bool = False, solver: str = "auto"
) -> Solver:
    """The programs over the bands. `tail` is one number, or (B,1)."""
    counts, most, units = side_by_side(samples)
    if hoeffding:
        radius = np.sqrt(-np.log(tail) / (2 * units))
        low, high = (counts / units - radius).clip(0, 1), (most / units + radius).clip(0, 1)
    else:
        low, high = clopper_pearson(counts, units, tail)
        if (most != counts).any():
            high = clopper_pearson(most, units, tail)[1]
    return Solver(query, low, high, name=solver)


def solved(solve: Solver) -> Ranges:
    """The range of the query over all laws within the solver's bands."""
    if solve.query.counted is not None:
        return _ratios(solve, solve.query.counted)
    ends, solution = solve(solve.query.payoff.detach().numpy()[:, None])
    return Ranges(ends, solution.feasible, solution.feasible, solve.hall.deficiency)


def _ratios(solve: Solver, counted: Flags) -> Ranges:
    """Both ends of numerator / denominator.

    An end is the r at which the extreme of numerator − r·denominator is 0. Dinkelbach's iteration finds it
    in a few linear programs, each of them checked, and gives the optimum of the Charnes–Cooper program.
    """
    rows, payoff = counted[:, None].astype(float), solve.query.payoff.detach().numpy()[:, None]
    shares, solution = solve(rows)
    compatible = solution.feasible.copy()
    solve.feasible = informative = compatible & (shares[:, 0] >= LEAST_GIVEN)
    found, sizes = np.zeros_like(shares), abs(payoff)
    for step in range(100):
        share = np.where(informative[:, None], (solution.flows * rows).sum(-1), 1)
        reached = (solution.flows * payoff).sum(-1) / share
        size = (solution.flows * sizes).sum(-1) / share
        if step and ((found - reached) * [1, -1] <= 1e-11 * size)[informative].all():
            return Ranges(found, compatible, informative, solve.hall.deficiency, shares)
        found = np.where(informative[:, None], reached, 0)
        _, solution = solve(payoff - found[..., None] * rows, scale=abs(found))
    raise SolverError("the conditional interval did not settle in 100 steps.")
