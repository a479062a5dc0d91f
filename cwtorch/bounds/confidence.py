"""Intervals that cover the whole sharp interval when the marginals are estimated from counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.bounds import inputs
from cwtorch.bounds.limits import cells
from cwtorch.bounds.limits.automatic import automatic_ranges
from cwtorch.bounds.limits.dual import dual_ends
from cwtorch.bounds.limits.samples import Samples, samples_of, side_by_side
from cwtorch.bounds.query import (
    Assumptions,
    BoundsQuery,
    Constraint,
    budget_masses,
    by_label,
)
from cwtorch.bounds.relation import Relation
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
    missing: Any = (0, 0),
    seed: int = 0,
    solver: str = "auto",
) -> ConfidenceBounds:
    """An interval that contains the whole sharp interval with probability at least 1 − α, at any sample size.

    Units are independent draws. For "auto" and "dual" the proof also needs the two regimes' samples to be independent
    of each other. "auto" allows for two samples of the same units whose states rise and fall together; for any other
    dependence, pass method="clopper-pearson". Other arguments are those of `sharp_bounds`.

    Args:
        counts0, counts1: (K₀,) and (K₁,) units seen in each state, or batches of them.
        method: "auto" uses the limits that suit the payoff and the relation. "clopper-pearson", the paper's method,
            and "hoeffding" put a band around every state's share. "dual" bounds two means after a random split,
            which suits large samples and many states; it takes no `given`, `constraints` or `missing`.
        missing: (2,) or (B,2) further units of each regime, whose state is unknown. Nothing is assumed about them.
        seed: of the split that "dual" makes, as "auto" does for a custom payoff of no special form on many states.
            Fix it before seeing any result.

    >>> c = confidence_bounds([550, 350, 100], [200, 500, 300], "improvement", Relation.band(3, 1))
    >>> round(c.lower.item(), 2), round(c.upper.item(), 2), c.compatible.item()
    (0.44, 0.76, True)
    """
    choice("method", method, METHODS)
    alpha, seed = inputs.probability("alpha", alpha, closed=False), whole_number("seed", seed, least=0)
    query, samples = counted_query(
        counts0, counts1, payoff, relation, budget, given=given, constraints=constraints, missing=missing
    )
    level = query.level(alpha, budget)
    if method == "auto":
        found = automatic_ranges(query, samples, alpha, None if isinstance(payoff, str) else seed, solver)
    elif method == "dual":
        found = _dual(query, samples, alpha, seed, solver)
    else:
        tail = cells.equal_tail(query, alpha)
        found = cells.solved(cells.programs(query, samples, tail, hoeffding=method == "hoeffding", solver=solver))
    ends = found.ends
    if not found.informative.all():
        ends = np.where(found.informative[:, None], ends, query.payoff_range(payoff))
    results = ends[:, 0], ends[:, 1], found.compatible, ~found.informative, found.deficiency
    lower, upper, passed, vacuous, lacking = map(query.shaped, results)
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
    query, samples = counted_query(counts0, counts1, "no-change", relation, 0.0)
    deficiency = query.shaped(cells.programs(query, samples, cells.equal_tail(query, alpha)).hall.deficiency)
    budgets = to_device(torch.from_numpy(budget_masses(budget)), query.device)
    inputs.batch_shape(counts=query.batch, budget=budgets.shape)
    return Compatibility(deficiency <= budgets + ROUNDING, deficiency)


def counted_query(
    counts0: Any,
    counts1: Any,
    payoff: Any,
    relation: Relation | None,
    budget: Any,
    *,
    given: Any = None,
    constraints: Sequence[Constraint] = (),
    missing: Any = (0, 0),
) -> tuple[BoundsQuery, Samples]:
    """A query and its samples, checked, from a user's arguments."""
    counts0, counts1 = by_label({"counts0": counts0, "counts1": counts1}, payoff, relation, budget, given)
    first, second = inputs.counts("counts0", counts0), inputs.counts("counts1", counts1)
    regimes, device = {"counts0": first.shape, "counts1": second.shape}, inputs.device_of(counts0, counts1, payoff)
    query = BoundsQuery(regimes, payoff, relation, budget, device, given, constraints)
    return query, samples_of(query, first, second, missing)


def _dual(query: BoundsQuery, samples: Samples, alpha: float, seed: int, solver: str) -> cells.Ranges:
    counts, most, _ = side_by_side(samples)
    if query.counted is not None or query.constrained or (most != counts).any():
        raise InputError(
            "method is 'dual', which takes no given, conditional query, constraints or missing units. Use 'auto'."
        )
    test = cells.programs(query, samples, cells.equal_tail(query, alpha), solver=solver)
    ends = dual_ends(query, counts, test.feasible, alpha, seed)
    # Ends that cross prove that one of them is wrong, so nothing is lost by giving the payoff's range.
    return cells.Ranges(ends, test.feasible, test.feasible & (ends[:, 0] <= ends[:, 1]), test.hall.deficiency)
