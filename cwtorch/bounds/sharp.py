"""The sharp interval of Theorem 6, with its proof and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cwtorch.bounds import inputs
from cwtorch.bounds.hall import require_feasible
from cwtorch.bounds.query import Assumptions, BoundsQuery, Constraint, refuse_large_batch, with_marginals
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers.certificate import TOLERANCE
from cwtorch.bounds.solvers.checked import CheckedSolver
from cwtorch.bounds.solvers.program import Solution
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.checks import choice
from cwtorch_kernels.dispatch import uncompiled

T = TypeVar("T")

LEAST_GIVEN = 1e-9
"""The least probability that can be conditioned on before rounding shows in the result."""


class Ends(NamedTuple, Generic[T]):
    lower: T
    upper: T


@dataclass(frozen=True, eq=False)
class SharpBounds(Assumptions):
    """The identified interval. Leading dimensions are the batch; an infeasible item holds NaN.

    Attributes:
        lower, upper: (...) float64, differentiable in the payoff and the marginals.
        feasible: (...) whether any coupling meets the restrictions.
        deficiency: (...) the Hall deficiency of the relation.
        support: the cells that could carry mass: the relation, or every cell under a budget.
        flows: for each end, (...,E) the attaining coupling on the cells of `support`.
        potentials: for each end, (f, g) with f(y) + g(y′) ≤ h(y, y′) on the relation (≥ for the upper end).
            The end equals f·μ₀ + g·μ₁, less (for the upper end, plus) `budget_prices` times the budget.
            Under `given` = B, h is h·1[y ∈ B] / μ₀(B). With constraints, their own terms are missing.
        budget_prices: for each end, (...) how fast it moves outward as the budget grows from a value above 0.
    """

    lower: Tensor
    upper: Tensor
    feasible: Tensor
    deficiency: Tensor
    support: Relation = field(repr=False)
    flows: Ends[Tensor] = field(repr=False)
    potentials: Ends[tuple[Tensor, Tensor]] = field(repr=False)
    budget_prices: Ends[Tensor] = field(repr=False)

    @cached_property
    def plans(self) -> Ends[Tensor]:
        """For each end, (...,K₀,K₁) the attaining coupling. It has no gradient: see `CouplingLayer`."""
        cells = tuple(map(torch.tensor, self.support.cells))
        return dense_plans(self.flows, cells, self.support.shape, self.feasible)


def dense_plans(flows: Ends[Tensor], cells: Sequence[Tensor], shape: tuple[int, ...], feasible: Tensor) -> Ends[Tensor]:
    """`flows` (...,E) on `cells` as whole tables, which are NaN where not `feasible`."""
    refuse_large_batch(feasible.numel() * math.prod(shape), "Read `flows`, which are sparse.")
    plans = flows.lower.new_zeros((2, *feasible.shape, *shape))
    index: tuple[Any, ...] = (..., *cells)
    plans[index] = torch.stack(flows)
    plans[:, ~feasible] = math.nan
    return Ends(*plans)


class _Envelope(torch.autograd.Function):
    """Optimal values, whose derivatives are the potentials and the plan."""

    @staticmethod
    def forward(ctx: Any, masses: Tensor, payoff: Tensor, ends: Tensor, *slopes: Tensor) -> Tensor:
        ctx.save_for_backward(*slopes)
        return ends.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def pulled(slope: Tensor) -> Tensor:
            return (grad[:, :1] * slope[:, 0]).addcmul_(grad[:, 1:], slope[:, 1])

        needed = zip(ctx.needs_input_grad, ctx.saved_tensors, strict=False)
        return *(pulled(slope) if need else None for need, slope in needed), None, None, None


def conditional_ends(
    solver: CheckedSolver, masses: Tensor, payoff: Tensor, condition: Tensor | None, on_infeasible: str
) -> tuple[Tensor, Solution]:
    """The ends (B,2) of `payoff` (1 or B, E), with their gradients, and the solution that proves them.

    Both are divided by the mass of the states in `condition` (B,N), and are NaN for an infeasible item.
    """
    share, divisor = None, np.ones((len(masses), 1))
    if condition is not None:
        share = (masses * condition).sum(1, keepdim=True)
        mass = share.detach().numpy()[:, 0]
        slight = mass < np.maximum(LEAST_GIVEN, 1e4 * solver.shortfall)
        if on_infeasible == "raise":
            remedy = "That is zero, or lost in rounding. Condition on states that occur."
            inputs.refuse_entries("the mass of given", mass, slight, remedy)
        solver.feasible &= ~slight
        share = share.where(torch.from_numpy(~slight)[:, None], 1.0)
        divisor = share.detach().numpy()
    proved, solution = solver(payoff.detach().numpy()[:, None], np.minimum(1e-5 * divisor, TOLERANCE))

    flows, potentials, prices, feasible = solution
    potentials[:, 1] *= -1
    ends = torch.from_numpy(proved)
    if masses.requires_grad or payoff.requires_grad:
        flows[~feasible] = potentials[~feasible] = 0
        slopes = torch.from_numpy(potentials), torch.from_numpy(flows)
        ends = _Envelope.apply(masses, payoff.expand(len(masses), -1), ends, *slopes)
    if share is not None:
        ends = ends / share
    if not feasible.all():
        ends = ends.masked_fill(torch.from_numpy(~feasible)[:, None], math.nan)
        flows, divisor = (
            np.where(feasible[:, None, None], flows, math.nan),
            np.where(feasible[:, None], divisor, math.nan),
        )
    return ends, Solution(flows, potentials / divisor[..., None], prices / divisor[..., None], feasible)


@uncompiled
def sharp_bounds(
    mu0: Any,
    mu1: Any,
    payoff: Any,
    relation: Relation | None = None,
    budget: Any = 0.0,
    *,
    given: Any = None,
    constraints: Sequence[Constraint] = (),
    on_infeasible: str = "raise",
    solver: str = "auto",
    max_iterations: int | None = None,
) -> SharpBounds:
    """The least and greatest Σ h(y, y′)·π(y, y′) over couplings π of the marginals, (16) and (17).

    Args:
        mu0, mu1: (K₀,) and (K₁,) laws of the feature in the two regimes, or batches of them.
        payoff: h, as (K₀,K₁), (B,K₀,K₁), a function of two index tensors, or a name such as "improvement".
            "sufficiency" is P(Y₁ > Y₀ | Y₀ is not the highest state), and "necessity" P(Y₁ > Y₀ | Y₁ is not the
            lowest). `given` replaces either condition, and for "necessity" holds states of Y₁.
        relation: the admissible pairs of states; None for all.
        budget: the mass allowed outside the relation: a number, a batch, or a calibrated `Budget`.
        given: condition on Y₀ being one of these states: their numbers, or a (K₀,) or (B,K₀) boolean mask.
        constraints: further linear knowledge about π.
        on_infeasible: "raise", or "flag" to give such items `feasible=False`, NaN and no gradient.
            Flagging also covers an item whose `given` states have no mass.
        solver: "simplex", "pot" or "highs". "auto" takes "highs" if there are constraints, else "simplex".
        max_iterations: pivots allowed for one end.

    Raises:
        InfeasibleError: no coupling meets the restrictions.
        SolverError: a solution could not be proved.

    >>> b = sharp_bounds([0.55, 0.35, 0.10], [0.2, 0.5, 0.3], "improvement", Relation.band(3, 1))
    >>> round(b.lower.item(), 6), round(b.upper.item(), 6)
    (0.55, 0.7)
    """
    choice("on_infeasible", on_infeasible, ("raise", "flag"))
    query, masses, rounding = with_marginals(mu0, mu1, payoff, relation, budget, given, constraints)
    known, k0 = masses.detach().numpy(), query.shape[0]
    solve = Solver(query, known, known, rounding, solver, max_iterations)
    if on_infeasible == "raise":
        require_feasible(solve, solve.feasible)

    ends, solution = conditional_ends(solve, masses, query.payoff, query.condition, on_infeasible)
    if on_infeasible == "raise":
        require_feasible(solve, solution.feasible)

    f, g = _ends(query, solution.potentials[..., :k0]), _ends(query, solution.potentials[..., k0:])
    prices = (
        solution.prices[..., 0] if query.budgeted else np.where(solution.feasible, 0, math.nan)[:, None].repeat(2, 1)
    )
    lower, upper = _ends(query, ends)
    return SharpBounds(
        *query.assumptions(),
        lower,
        upper,
        query.shaped(solution.feasible),
        query.shaped(solve.hall.deficiency),
        query.support,
        _ends(query, solution.flows),
        Ends((f.lower, g.lower), (f.upper, g.upper)),
        _ends(query, prices),
    )


def _ends(query: BoundsQuery, values: Any) -> Ends[Tensor]:
    return Ends(query.shaped(values[:, 0]), query.shaped(values[:, 1]))
