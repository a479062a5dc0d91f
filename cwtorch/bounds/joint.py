"""The sharp interval of a query on three or more regimes, whose features have one joint law."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cwtorch import states as labelled
from cwtorch.bounds import inputs, payoffs
from cwtorch.bounds.errors import InfeasibleError
from cwtorch.bounds.hall import first_infeasible, hall_deficiency
from cwtorch.bounds.joint_relation import Relations, admissible_cells, breaks_any, checked_relations
from cwtorch.bounds.query import budget_masses, refuse_large_batch, state_mask
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import Ends, conditional_ends, dense_plans
from cwtorch.bounds.solvers.checked import iteration_limit
from cwtorch.checks import choice
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import uncompiled

if TYPE_CHECKING:
    from cwtorch.bounds.solvers.joint import JointSolver

MAX_REGIMES = 20
MAX_STATES = 2_000
"""The most states of all regimes together. HiGHS's time grows about as their square."""


@dataclass(frozen=True, eq=False)
class JointBounds:
    """The identified interval over R regimes. Leading dimensions are the batch; an infeasible item holds NaN.

    Attributes:
        lower, upper: (...) float64, differentiable in the payoff and the laws.
        feasible: (...) whether any joint law meets the restrictions.
        deficiency: (...) the least share of units that must break a relation.
        caveat: why the interval may be too narrow, if a relation's origin gives a reason; or None.
        shape: each regime's number of states.
        cells: (R,E) each regime's state in the cells that could carry mass.
        flows: for each end, (...,E) the attaining joint law on those cells.
        potentials: for each end, a (...,K) tensor for each regime. They are as in `SharpBounds`.
        budget_prices: for each end, (...) how fast it moves outward as the budget grows from a value above 0.
    """

    lower: Tensor
    upper: Tensor
    feasible: Tensor
    deficiency: Tensor
    caveat: str | None
    shape: tuple[int, ...]
    cells: Tensor = field(repr=False)
    flows: Ends[Tensor] = field(repr=False)
    potentials: Ends[tuple[Tensor, ...]] = field(repr=False)
    budget_prices: Ends[Tensor] = field(repr=False)

    @cached_property
    def plans(self) -> Ends[Tensor]:
        """For each end, (...,K₀,K₁,…) the attaining joint law as a whole table."""
        return dense_plans(self.flows, tuple(self.cells), self.shape, self.feasible)


@uncompiled
def joint_bounds(
    laws: Sequence[Any],
    payoff: Any,
    relations: Relation | Mapping[tuple[int, int], Relation] | None = None,
    budget: Any = 0.0,
    *,
    given: Any = None,
    on_infeasible: str = "raise",
    max_iterations: int | None = None,
) -> JointBounds:
    """The least and greatest mean of h(Y₀, Y₁, Y₂, …) over all joint laws with these marginals.

    Every relation binds the same joint law, so the interval can be narrower than any made from pairs of regimes.

    Args:
        laws: the law of the feature in each of R regimes: (K,) or (B,K) each, and K may differ.
        payoff: h, as a function of R index tensors, or a table (K₀,K₁,…) or (B,K₀,K₁,…).
        relations: the admissible pairs of states, by pair of regimes: `{(0, 2): relation}` has the states of regime 0
            in its rows. A single `Relation` holds between each regime and the next.
        budget: the share of units that may break one or more relations: a number, a batch, or a calibrated `Budget`.
        given: condition on Y₀ being one of these states, as in `sharp_bounds`.
        on_infeasible: "raise", or "flag" to give such items `feasible=False`, NaN and no gradient.
        max_iterations: pivots allowed for one end.

    Raises:
        InfeasibleError: no joint law meets the restrictions, although each pair of regimes may have a coupling.
        SolverError: a solution could not be proved.

    The share of units that improve at both steps of a dose, if no step harms anyone:

    >>> laws = [0.6, 0.3, 0.1], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]
    >>> b = joint_bounds(laws, lambda y0, y1, y2: (y0 < y1) & (y1 < y2), Relation.monotone(3))
    >>> round(b.lower.item(), 6), round(b.upper.item(), 6)
    (0.1, 0.4)
    """
    from cwtorch.bounds.solvers.joint import JointSolver  # which loads HiGHS, as no audit should

    choice("on_infeasible", on_infeasible, ("raise", "flag"))
    named = _named_laws(laws)
    device = inputs.device_of(*named.values(), payoff)
    marginals, roundings = zip(*(inputs.marginal(name, law) for name, law in named.items()), strict=True)
    shape = tuple(law.shape[-1] for law in marginals)
    if sum(shape) > MAX_STATES:
        raise InputError(
            f"the laws have {sum(shape):,} states, and the limit is {MAX_STATES:,}. Use a coarser feature."
        )
    if isinstance(payoff, str):
        raise InputError(
            f"payoff is {payoff!r}, a name for two regimes. Pass a function of {len(shape)} index tensors."
        )
    pairs, budgets, condition = checked_relations(relations, shape), budget_masses(budget), state_mask(given, shape[0])
    support = admissible_cells(shape, {} if budgets.any() else pairs)
    values = payoffs.at_cells(payoff, support.cells, shape, device)
    batch = inputs.batch_shape(
        **{name: law.shape[:-1] for name, law in zip(named, marginals, strict=True)},
        payoff=values.shape[:-1],
        budget=budgets.shape,
        given=() if condition is None else condition.shape[:-1],
    )
    refuse_large_batch(math.prod(batch) * max(len(support), sum(shape)), "Split the batch.")
    masses = torch.cat([inputs.flat(law, batch) for law in marginals], dim=1)
    values, budgets = inputs.flat(values, batch if values.ndim > 1 else ()), np.full(batch, budgets).ravel()
    if condition is not None:
        condition = torch.nn.functional.pad(inputs.flat(condition, batch), (0, sum(shape[1:])))
        values = values * condition[:, support.cells[0]]

    outside = breaks_any(support, pairs if budgets.any() else {})
    known = masses.detach().numpy()
    solver = JointSolver(support, outside, known, budgets, sum(roundings), iteration_limit(max_iterations))
    if on_infeasible == "raise" and not solver.feasible.all():
        raise _infeasible(solver, batch, shape, pairs, budgets)
    ends, solution = conditional_ends(solver, masses, values, condition, on_infeasible)

    def shaped(values: Any) -> Tensor:
        return inputs.shaped(values, batch, device)

    def by_end(values: Any) -> Ends[Tensor]:
        return Ends(shaped(values[:, 0]), shaped(values[:, 1]))

    return JointBounds(
        *by_end(ends),
        feasible=shaped(solution.feasible),
        deficiency=shaped(solver.deficiency),
        caveat=next((relation.caveat for relation in pairs.values() if relation.caveat), None),
        shape=shape,
        cells=torch.from_numpy(np.stack(support.cells)).to(device),
        flows=by_end(solution.flows),
        potentials=Ends(*(each.split(shape, dim=-1) for each in by_end(solution.potentials))),
        budget_prices=by_end(solution.prices.sum(-1)),
    )


def _named_laws(laws: Any) -> dict[str, Any]:
    is_list = isinstance(laws, Sequence) or (isinstance(laws, Tensor | np.ndarray) and laws.ndim > 1)
    if not is_list or not 2 <= len(laws) <= MAX_REGIMES:
        raise InputError(f"laws is not a list of 2 to {MAX_REGIMES} laws. Pass one for each regime: [mu0, mu1, mu2].")
    named = {f"laws[{regime}]": law for regime, law in enumerate(laws)}
    labelled.same_scale(named)
    return dict(zip(named, labelled.laws(named), strict=True))


def _infeasible(
    solver: "JointSolver", batch: tuple[int, ...], shape: tuple[int, ...], pairs: Relations, budgets: Any
) -> InfeasibleError:
    index, item, preamble = first_infeasible(solver.feasible, batch)
    deficiency, laws = float(solver.deficiency[index]), np.split(solver.program.low[index], np.cumsum(shape[:-1]))
    alone = {pair: hall_deficiency(laws[pair[0]], laws[pair[1]], each).mass.item() for pair, each in pairs.items()}
    worst = max(alone, key=alone.__getitem__)
    cause = "Each relation can be kept alone, but not all together."
    if alone[worst] > budgets[index]:
        cause = f"The relation between regimes {worst[0]} and {worst[1]} alone needs {alone[worst]:.10g}."
    return InfeasibleError(
        f"{preamble}no joint law fits the relations: at least {deficiency:.10g} of the mass must break one, and the "
        f"budget is {budgets[index]:.10g}. {cause} Widen a relation, or allow a budget of at least that deficiency.",
        deficiency,
        item=item,
    )
