"""Intervals that cover the whole sharp interval when the marginals are estimated from counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.bounds import inputs, payoffs
from cwtorch.bounds.calibration import Budget
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.limits import cells
from cwtorch.bounds.limits.automatic import automatic_ends
from cwtorch.bounds.limits.dual import dual_ends
from cwtorch.bounds.query import (
    MAX_BATCH_CELLS,
    Assumptions,
    BoundsQuery,
    Constraint,
    budget_masses,
    by_label,
    conditions,
)
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import LEAST_GIVEN
from cwtorch.bounds.solvers.transport import ROUNDING
from cwtorch.checks import choice, whole_number
from cwtorch.devices import to_device
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import uncompiled

METHODS = ("auto", "clopper-pearson", "hoeffding", "dual")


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
    method: str = "auto",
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
        method: "auto" uses the limits that suit the payoff and the relation. "clopper-pearson", the paper's method,
            and "hoeffding" put a band around every state's share. "dual" bounds two means after a random split,
            which suits large samples and many states; it takes no `given` or `constraints`.
        seed: of the split that "dual" makes, as "auto" does for a custom payoff of no special form on many states.
            Fix it before seeing any result.

    >>> c = confidence_bounds([550, 350, 100], [200, 500, 300], "improvement", Relation.band(3, 1))
    >>> round(c.lower.item(), 2), round(c.upper.item(), 2), c.compatible.item()
    (0.44, 0.76, True)
    """
    choice("method", method, METHODS)
    alpha, seed = inputs.probability("alpha", alpha, closed=False), whole_number("seed", seed, least=0)
    counts0, counts1 = by_label({"counts0": counts0, "counts1": counts1}, payoff, relation, budget, given)
    samples = inputs.counts("counts0", counts0), inputs.counts("counts1", counts1)
    regimes = {"counts0": samples[0].shape, "counts1": samples[1].shape}
    device = inputs.device_of(counts0, counts1, payoff)
    query = BoundsQuery(regimes, payoff, relation, budget, device, given, constraints)
    if method == "dual" and (query.counted is not None or constraints):
        raise InputError("method is 'dual', which takes no given, conditional query or constraints. Use 'auto'.")
    beta = (query.relation.beta or 0.0) + (budget.beta if isinstance(budget, Budget) else 0.0)
    if alpha + beta >= 1:
        raise InputError(f"alpha is {alpha} and beta {beta}, which leaves no confidence. Lower one.")

    counts = query.side_by_side(*samples).numpy()
    if method == "auto":
        split_seed = None if isinstance(payoff, str) else seed
        ends, compatible, informative, deficiency = automatic_ends(query, counts, alpha, split_seed, solver)
    else:
        ends, compatible, informative, deficiency = _named_method(query, counts, alpha, method, seed, solver)
    if not informative.all():
        ends = np.where(informative[:, None], ends, _payoff_range(query, payoff))
    results = ends[:, 0], ends[:, 1], compatible, ~informative, deficiency
    lower, upper, passed, vacuous, lacking = map(query.shaped, results)
    unproved = query.relation.caveat and not isinstance(budget, Budget) and (query.budgets < 1).any()
    level = math.nan if unproved else 1 - alpha - beta
    return ConfidenceBounds(*query.assumptions(), lower, upper, passed, vacuous, lacking, level, method)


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
    solve = cells.programs(query, query.side_by_side(*samples).numpy(), cells.equal_tail(query, alpha))
    deficiency = query.shaped(solve.hall.deficiency)
    budgets = to_device(torch.from_numpy(budget_masses(budget)), query.device)
    inputs.batch_shape(counts=query.batch, budget=budgets.shape)
    return Compatibility(deficiency <= budgets + ROUNDING, deficiency)


def _named_method(
    query: BoundsQuery, counts: Floats, alpha: float, method: str, seed: int, solver: str
) -> tuple[Floats, Flags, Flags, Floats]:
    """(B,2) the ends; where they are compatible, and informative; and the deficiency."""
    solve = cells.programs(
        query, counts, cells.equal_tail(query, alpha), hoeffding=method == "hoeffding", solver=solver
    )
    if query.counted is not None:
        ends, shares, compatible = cells.ratios(solve, query.counted)
        informative = compatible & (shares[:, 0] >= LEAST_GIVEN)
    elif method == "dual":
        ends, compatible = dual_ends(query, counts, solve.feasible, alpha, seed), solve.feasible
        # Ends that cross prove that one of them is wrong, so nothing is lost by giving the payoff's range.
        informative = compatible & (ends[:, 0] <= ends[:, 1])
    else:
        ends, compatible = cells.ends(solve)
        informative = compatible
    return ends, compatible, informative, solve.hall.deficiency


def _payoff_range(query: BoundsQuery, payoff: Any) -> Floats:
    """(B,2) the least and greatest finite payoff in the rows of `given`, whatever the relation."""
    most = min(payoffs.SCANNED_CELLS, MAX_BATCH_CELLS // len(query.payoff))
    payoff = conditions(payoff, None, query.shape)[0]
    values, kept = payoffs.finite_values(payoff, query.support, query.given, query.device, most)
    ends = np.stack([np.where(kept, values, math.inf).min(-1), np.where(kept, values, -math.inf).max(-1)], -1)
    ends = np.where(kept.any(-1, keepdims=True), ends, [-math.inf, math.inf])
    return np.broadcast_to(ends, (*query.batch, 2)).reshape(-1, 2)
