"""Intervals that cover the whole sharp interval when the marginals are estimated from counts (Theorem 7)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.bounds import inputs, payoffs
from cwtorch.bounds.calibration import Budget, clopper_pearson
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import MAX_BATCH_CELLS, Assumptions, BoundsQuery, Constraint, budget_masses, by_label
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import LEAST_GIVEN
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.bounds.solvers.transport import ROUNDING
from cwtorch.checks import choice, whole_number
from cwtorch.errors import InputError, SolverError
from cwtorch_kernels.dispatch import uncompiled

METHODS = ("clopper-pearson", "hoeffding", "dual")


@dataclass(frozen=True, eq=False)
class ConfidenceBounds(Assumptions):
    """An outer confidence interval. Leading dimensions are the batch.

    Attributes:
        lower, upper: (...) float64, with no gradient.
        compatible: (...) False where the counts reject the restrictions at level α.
        vacuous: (...) True where the interval is just the payoff's range: the restrictions were rejected,
            or the states in `given` may have no mass.
        deficiency: (...) a 1 − α lower confidence limit for the Hall deficiency.
        level: 1 − α − β, where β adds those of an outer relation and of a calibrated budget. NaN if the
            relation's β is unknown, as a projected one's is, and no calibrated budget stands in for it.
    """

    lower: Tensor
    upper: Tensor
    compatible: Tensor
    vacuous: Tensor
    deficiency: Tensor
    level: float
    method: str


@dataclass(frozen=True, eq=False)
class Compatibility:
    """A level-α test that the two laws have a coupling within the relation and the budget.

    Attributes:
        compatible: (...) False where that is rejected. True is no evidence that the relation holds.
        deficiency: (...) a 1 − α lower confidence limit for the Hall deficiency: the least budget that passes.
    """

    compatible: Tensor
    deficiency: Tensor


@uncompiled
def confidence_bounds(
    counts0: Any,
    counts1: Any,
    payoff: Any,
    relation: Relation | None = None,
    budget: Any = 0.0,
    alpha: float = 0.05,
    method: str = "clopper-pearson",
    *,
    given: Any = None,
    constraints: Sequence[Constraint] = (),
    seed: int = 0,
    solver: str = "auto",
) -> ConfidenceBounds:
    """An interval that contains the whole sharp interval with probability at least 1 − α, at any sample size.

    Units are drawn independently within each regime. Other arguments are those of `sharp_bounds`.

    Args:
        counts0, counts1: (K₀,) and (K₁,) units seen in each state, or batches of them.
        method: "clopper-pearson" or "hoeffding" put a band around every cell. "dual" bounds two means
            instead, and is narrower with many states; it takes no `given` or `constraints`.
        seed: of the split that "dual" makes. Fix it before seeing any result.

    >>> c = confidence_bounds([550, 350, 100], [200, 500, 300], "improvement", Relation.band(3, 1))
    >>> round(c.lower.item(), 6), round(c.upper.item(), 6), c.compatible.item()
    (0.407277, 0.755785, True)
    """
    choice("method", method, METHODS)
    alpha, seed = inputs.probability("alpha", alpha, closed=False), whole_number("seed", seed, least=0)
    if method == "dual" and (given is not None or constraints):
        raise InputError("method is 'dual', which takes no given or constraints. Use 'clopper-pearson'.")
    counts0, counts1 = by_label({"counts0": counts0, "counts1": counts1}, payoff, relation, budget, given)
    samples = inputs.counts("counts0", counts0), inputs.counts("counts1", counts1)
    regimes = {"counts0": samples[0].shape, "counts1": samples[1].shape}
    device = inputs.device_of(counts0, counts1, payoff)
    query = BoundsQuery(regimes, payoff, relation, budget, device, given, constraints)
    beta = (query.relation.beta or 0.0) + (budget.beta if isinstance(budget, Budget) else 0.0)
    if alpha + beta >= 1:
        raise InputError(f"alpha is {alpha} and beta {beta}, which leaves no confidence. Lower one.")

    solve = _solver(query, samples, alpha, method, solver)
    if query.counted is not None:
        ends, compatible, informative = _ratios(solve, query.counted)
    elif method == "dual":
        ends, compatible, informative = _dual(solve, samples, alpha, seed)
    else:
        ends, answer = solve(query.payoff.detach().numpy()[:, None])
        compatible = informative = answer.feasible
    if not informative.all():
        ends = np.where(informative[:, None], ends, _payoff_range(query, payoff))
    results = ends[:, 0], ends[:, 1], compatible, ~informative, solve.hall.deficiency
    lower, upper, passed, vacuous, deficiency = map(query.shaped, results)
    unproved = query.relation.caveat and not isinstance(budget, Budget) and (query.budgets < 1).any()
    level = math.nan if unproved else 1 - alpha - beta
    return ConfidenceBounds(*query.assumptions(), lower, upper, passed, vacuous, deficiency, level, method)


@uncompiled
def compatibility(
    counts0: Any, counts1: Any, relation: Relation, budget: Any = 0.0, alpha: float = 0.05
) -> Compatibility:
    """Test a relation against counts: is any pair of laws in the Clopper–Pearson region feasible under it?

    >>> compatibility([550, 350, 100], [200, 500, 300], Relation.band(3, 0)).compatible.item()
    False
    """
    alpha = inputs.probability("alpha", alpha, closed=False)
    counts0, counts1 = by_label({"counts0": counts0, "counts1": counts1}, "no-change", relation, budget)
    samples = inputs.counts("counts0", counts0), inputs.counts("counts1", counts1)
    regimes = {"counts0": samples[0].shape, "counts1": samples[1].shape}
    query = BoundsQuery(regimes, "no-change", relation, 0.0, inputs.device_of(counts0, counts1))
    deficiency = query.shaped(_solver(query, samples, alpha, "clopper-pearson").hall.deficiency)
    budgets = torch.from_numpy(budget_masses(budget)).to(query.device)
    inputs.batch_shape(counts=query.batch, budget=budgets.shape)
    return Compatibility(deficiency <= budgets + ROUNDING, deficiency)


def _solver(query: BoundsQuery, samples: Sequence[Floats], alpha: float, method: str, name: str = "auto") -> Solver:
    """The programs over a simultaneous region: each of the 2(K₀ + K₁) limits is wrong with equal chance."""
    tail, bands = alpha / (2 * sum(query.shape)), []
    for counts in samples:
        units = counts.sum(-1, keepdims=True)
        if method == "hoeffding":
            radius = np.sqrt(-math.log(tail) / (2 * units))
            bands.append(((counts / units - radius).clip(0, 1), (counts / units + radius).clip(0, 1)))
        else:
            bands.append(clopper_pearson(counts, units, tail))
    low, high = (query.side_by_side(*limits).numpy() for limits in zip(*bands, strict=True))
    return Solver(query, low, high, name=name)


def _ratios(solve: Solver, counted: Flags) -> tuple[Floats, Flags, Flags]:
    """Both ends of numerator / denominator, and where they are compatible and informative.

    An end is the r at which the extreme of numerator − r·denominator is 0. Dinkelbach's iteration finds it
    in a few linear programs, each of them checked, and gives the optimum of the Charnes–Cooper program.
    """
    rows, payoff = counted[:, None].astype(float), solve.query.payoff.detach().numpy()[:, None]
    shares, answer = solve(rows)
    compatible = answer.feasible.copy()
    solve.feasible = informative = compatible & (shares[:, 0] >= LEAST_GIVEN)
    ends, sizes = np.zeros_like(shares), abs(payoff)
    for step in range(100):
        share = np.where(informative[:, None], (answer.flows * rows).sum(-1), 1)
        ratios = (answer.flows * payoff).sum(-1) / share
        size = (answer.flows * sizes).sum(-1) / share
        if step and ((ends - ratios) * [1, -1] <= 1e-11 * size)[informative].all():
            return ends, compatible, informative
        ends = np.where(informative[:, None], ratios, 0)
        _, answer = solve(payoff - ends[..., None] * rows, scale=abs(ends))
    raise SolverError("the conditional interval did not settle in 100 steps.")


def _dual(solve: Solver, samples: Sequence[Floats], alpha: float, seed: int) -> tuple[Floats, Flags, Flags]:
    from cwtorch.bounds.dual import dual_ends

    query = solve.query
    ends = dual_ends(query, query.side_by_side(*samples).numpy(), solve.feasible, alpha, seed)
    # Ends that cross prove that one of them is wrong, so nothing is lost by giving the payoff's range.
    return ends, solve.feasible, solve.feasible & (ends[:, 0] <= ends[:, 1])


def _payoff_range(query: BoundsQuery, payoff: Any) -> Floats:
    """(B,2) the least and greatest finite payoff in the rows of `given`, whatever the relation."""
    most = min(payoffs.SCANNED_CELLS, MAX_BATCH_CELLS // len(query.payoff))
    values, kept = payoffs.finite_values(payoff, query.support, query.given, query.device, most)
    ends = np.stack([np.where(kept, values, math.inf).min(-1), np.where(kept, values, -math.inf).max(-1)], -1)
    ends = np.where(kept.any(-1, keepdims=True), ends, [-math.inf, math.inf])
    return np.broadcast_to(ends, (*query.batch, 2)).reshape(-1, 2)
