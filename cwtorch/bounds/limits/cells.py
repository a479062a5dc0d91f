"""The paper's method (Theorem 7): a band around each state's share, and the query's range over those laws."""

import numpy as np

from cwtorch.bounds.calibration import clopper_pearson
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import BoundsQuery
from cwtorch.bounds.sharp import LEAST_GIVEN
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.errors import SolverError


def equal_tail(query: BoundsQuery, alpha: float) -> float:
    """The chance for each of the 2(K₀ + K₁) limits to be wrong, by Bonferroni's correction."""
    return alpha / (2 * sum(query.shape))


def programs(
    query: BoundsQuery, counts: Floats, tail: Floats | float, *, hoeffding: bool = False, solver: str = "auto"
) -> Solver:
    """The programs over the bands around `counts` (B,N). `tail` is one number, or (B,1)."""
    units = query.regime_totals(counts)
    if hoeffding:
        radius = np.sqrt(-np.log(tail) / (2 * units))
        low, high = (counts / units - radius).clip(0, 1), (counts / units + radius).clip(0, 1)
    else:
        low, high = clopper_pearson(counts, units, tail)
    return Solver(query, low, high, name=solver)


def ends(solve: Solver) -> tuple[Floats, Flags]:
    """(B,2) the range of a query without `given`, and (B,) where any laws within the bands fit the restrictions."""
    found, solution = solve(solve.query.payoff.detach().numpy()[:, None])
    return found, solution.feasible


def ratios(solve: Solver, counted: Flags) -> tuple[Floats, Floats, Flags]:
    """(B,2) the ranges of a conditional query and of its denominator, and where the restrictions fit.

    An end is the r at which the extreme of numerator − r·denominator is 0. Dinkelbach's iteration finds it
    in a few linear programs, each of them checked, and gives the optimum of the Charnes–Cooper program.
    It means nothing where the denominator can be below `LEAST_GIVEN`.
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
            return found, shares, compatible
        found = np.where(informative[:, None], reached, 0)
        _, solution = solve(payoff - found[..., None] * rows, scale=abs(found))
    raise SolverError("the conditional interval did not settle in 100 steps.")


def quotients(numerators: Floats, denominators: Floats) -> Floats:
    """(...,2) the range of a ratio, from the ranges (...,2) of its numerator and of its positive denominator."""
    corners = numerators[..., None] / denominators[..., None, :]
    return np.stack([corners[..., 0, :].min(-1), corners[..., 1, :].max(-1)], -1)
