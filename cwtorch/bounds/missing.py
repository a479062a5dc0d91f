"""The sharp interval when some outcomes are missing, for whatever reason."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from cwtorch.bounds.confidence import counted_query
from cwtorch.bounds.limits import cells
from cwtorch.bounds.limits.samples import side_by_side
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import Ends
from cwtorch.bounds.solvers.solver import Solver
from cwtorch_kernels.dispatch import uncompiled


@uncompiled
def bounds_with_missing(
    counts0: Any,
    counts1: Any,
    missing: Any,
    payoff: Any,
    relation: Relation | None = None,
    budget: Any = 0.0,
    *,
    given: Any = None,
) -> Ends[Tensor]:
    """The range of a query over every coupling, and over every state that the missing units could have had.

    It takes the sample as exact; `confidence_bounds(..., missing=missing)` also allows for sampling error. Both ends
    are NaN if no states for the missing units fit the relation, or if the states in `given` may have no mass.

    Args:
        counts0, counts1: (K₀,) and (K₁,) units seen in each state, or batches of them.
        missing: (2,) or (B,2) the units of each regime whose state is unknown.

    >>> lower, upper = bounds_with_missing([50, 40], [10, 80], (10, 10), "improvement")
    >>> round(lower.item(), 6), round(upper.item(), 6)
    (0.3, 0.6)
    """
    query, samples = counted_query(counts0, counts1, payoff, relation, budget, given=given, missing=missing)
    counts, most, units = side_by_side(samples)
    found = cells.solved(Solver(query, counts / units, most / units))
    ends = np.where(found.informative[:, None], found.ends, math.nan)
    return Ends(query.shaped(ends[:, 0]), query.shaped(ends[:, 1]))
