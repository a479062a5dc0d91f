"""How far two marginals are from having a coupling inside a relation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from cwtorch.bounds.errors import InfeasibleError
from cwtorch.bounds.inputs import Flags
from cwtorch.bounds.query import with_marginals
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.bounds.solvers.transport import Transport
from cwtorch.wording import first_few
from cwtorch_kernels.dispatch import uncompiled


@dataclass(frozen=True, eq=False)
class Deficiency:
    """The Hall deficiency and its witness.

    Attributes:
        mass: (...) the least budget under which a coupling exists.
        mask: (...,K₀) the smallest set A of factual states that attains it; empty where `mass` is 0.
    """

    mass: Tensor
    mask: Tensor

    @property
    def states(self) -> Any:
        """The set A as a tensor of state numbers; for a batch, a list with one such tensor per item."""

        def numbers(mask: Tensor) -> Any:
            return mask.nonzero()[:, 0] if mask.ndim == 1 else [numbers(item) for item in mask]

        return numbers(self.mask)


@uncompiled
def hall_deficiency(mu0: Any, mu1: Any, relation: Relation) -> Deficiency:
    """δ = max over sets A of μ₀(A) − μ₁(R(A)), for marginals (K,) or (B,K), proved by a flow of mass 1 − δ.

    >>> d = hall_deficiency([0.55, 0.35, 0.10], [0.2, 0.5, 0.3], Relation.band(3, 0))
    >>> round(d.mass.item(), 6), d.states.tolist()
    (0.35, [0])
    """
    query, masses, _ = with_marginals(mu0, mu1, "no-change", relation)
    known = masses.detach().numpy()
    flow = Transport(query.relation, known, known)
    return Deficiency(query.shaped(flow.deficiency), query.shaped(flow.blocked))


def first_infeasible(feasible: Flags, batch: tuple[int, ...]) -> tuple[int, tuple[int, ...], str]:
    """The first such item's flat index, its index in the batch, and the words that begin a message about it."""
    index = int(feasible.argmin())
    item = tuple(int(k) for k in np.unravel_index(index, batch))
    words = f"{(~feasible).sum()} of {len(feasible)} programs are infeasible. In {list(item)}, "
    return index, item, words if batch else ""


def require_feasible(solver: Solver, feasible: Flags) -> None:
    """Raise `InfeasibleError` for the first item that is not `feasible`."""
    if feasible.all():
        return
    query = solver.query
    index, item, preamble = first_infeasible(feasible, query.batch)
    mass, states = float(solver.hall.deficiency[index]), np.flatnonzero(solver.hall.blocked[index]).tolist()
    if solver.feasible[index]:
        message = "no coupling of the marginals meets the constraints. Loosen or drop one."
    else:
        shown = first_few(states, 10)
        message = (
            f"no coupling of the marginals fits the relation ({query.relation.origin}): the factual states "
            f"{{{shown}}} hold {mass:.10g} more mass than the states they may reach, and the budget is "
            f"{query.budgets[index]:.10g}. Widen the relation, or allow a budget of at least that deficiency."
        )
    raise InfeasibleError(preamble + message, mass, states, item)
