"""A coupling that gradients can pass through."""

import math
from functools import cached_property, reduce
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cwtorch.bounds import inputs
from cwtorch.bounds.hall import require_feasible
from cwtorch.bounds.query import BoundsQuery, budget_masses, refuse_large_batch, refuse_large_program, with_marginals
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers import precision
from cwtorch.bounds.solvers.certificate import SIGNS, prove_ends
from cwtorch.bounds.solvers.program import Solution
from cwtorch.bounds.solvers.solver import Solver
from cwtorch.checks import choice
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import uncompiled

# At Moreau's default of 1e-8, plans are too rough for finite differences to agree with their gradients.
_SETTINGS = {"tol_gap_abs": 1e-13, "tol_gap_rel": 1e-13, "tol_feas": 1e-13, "diff_method": "exact"}
_TOLERANCE = 1e-7


class CouplingLayer(nn.Module):
    """The coupling that minimises Σ h·π + (smoothing / 2)·Σ π², differentiable in marginals and payoff.

    Its Σ h·π is within smoothing / 2 of the sharp end. For gradients of the ends alone, `sharp_bounds` is
    exact and much faster. The cone program is built at the first call, and solved on the CPU.

    Args:
        relation: the admissible pairs of states; `Relation.full(K)` for all.
        budget: the mass allowed outside them.
        maximize: aim at the upper end instead.
        on_infeasible: "raise", or "flag" to give such items a plan of NaN and no gradient.

    >>> plan = CouplingLayer(Relation.band(3, 1))([0.55, 0.35, 0.10], [0.2, 0.5, 0.3], "improvement")
    >>> round(plan.triu(1).sum().item(), 4)
    0.55
    """

    def __init__(
        self,
        relation: Relation,
        smoothing: float = 1e-2,
        *,
        budget: Any = 0.0,
        maximize: bool = False,
        on_infeasible: str = "raise",
    ) -> None:
        super().__init__()
        if missing := [name for name in ("cvxpylayers", "moreau") if find_spec(name) is None]:
            raise ImportError(
                f"CouplingLayer needs {' and '.join(missing)}, which cwtorch installs only on platforms that have "
                "wheels for them. sharp_bounds works without, and its ends have exact gradients."
            )
        if not isinstance(relation, Relation):
            raise InputError(f"relation is {relation!r}. Pass a Relation; Relation.full(K) is no restriction.")
        if inputs.array("smoothing", smoothing).ndim or not 0 < smoothing < math.inf:
            raise InputError(f"smoothing is {smoothing}. Pass a number above 0, or use sharp_bounds.")
        if budget_masses(budget).ndim:
            raise InputError("budget has a batch. Pass one mass for the layer.")
        choice("on_infeasible", on_infeasible, ("raise", "flag"))
        refuse_large_program(math.prod(relation.shape) if float(budget) else len(relation))
        self.relation, self.smoothing, self.budget = relation, float(smoothing), float(budget)
        self.maximize, self.on_infeasible = maximize, on_infeasible

    @cached_property
    def _program(self) -> Any:
        """(marginals, cost / smoothing[, budget]) → plan, and the constraints' duals. It is not a submodule."""
        import cvxpy as cp
        from cvxpylayers.torch import CvxpyLayer

        from cwtorch.bounds.solvers.highs import incidence

        regimes = {"mu0": self.relation.shape[:1], "mu1": self.relation.shape[1:]}
        query = BoundsQuery(regimes, "no-change", self.relation, self.budget, torch.device("cpu"))
        sums = incidence(query.support)
        parameters = [cp.Parameter(size) for size in sums.shape]
        plan = cp.Variable(sums.shape[1], nonneg=True)
        constraints = [sums @ plan == parameters[0]]
        if query.budgeted:
            parameters.append(cp.Parameter(1))
            constraints.append(query.weights @ plan <= parameters[2])
        problem = cp.Problem(cp.Minimize(parameters[1] @ plan + cp.sum_squares(plan) / 2), constraints)
        outputs = [plan, *(constraint.dual_variables[0] for constraint in constraints)]
        settings = {"solver": "ipm", "ipm_settings": _SETTINGS}
        return CvxpyLayer(problem, parameters, outputs, solver="MOREAU", solver_args=settings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_program"}

    def extra_repr(self) -> str:
        return f"{self.relation}, smoothing={self.smoothing}, budget={self.budget}, maximize={self.maximize}"

    @uncompiled
    def forward(self, mu0: Any, mu1: Any, payoff: Any) -> Tensor:
        """(...,K₀,K₁) plans, in the inputs' dtype and on their device. Arguments are as for `sharp_bounds`.

        Raises:
            InfeasibleError: an item has no coupling. Unchecked, the cone solver would return numbers for it.
            SolverError: a plan could not be proved optimal.
        """
        query, masses, rounding = with_marginals(mu0, mu1, payoff, self.relation, self.budget)
        known = masses.detach().numpy()
        refuse_large_batch(len(known) * math.prod(query.shape), "Use a smaller batch, or fewer states.")
        solver = Solver(query, known, known, rounding)
        if self.on_infeasible == "raise":
            require_feasible(solver, solver.feasible)
        plans = masses.new_full((len(known), math.prod(query.shape)), math.nan)
        if solver.feasible.any():
            items = torch.from_numpy(np.flatnonzero(solver.feasible))
            cells = torch.from_numpy(query.support.rows * query.shape[1] + query.support.cols)
            plans[items] = 0
            plans[items[:, None], cells] = self._solve(solver, masses)
        dtypes = [x.dtype for x in (mu0, mu1, payoff) if isinstance(x, Tensor) and x.is_floating_point()]
        return query.shaped(plans.unflatten(1, query.shape).to(reduce(torch.promote_types, dtypes or [torch.float64])))

    def _solve(self, solver: Solver, masses: Tensor) -> Tensor:
        """(F,E) proved plans for the feasible items."""
        query, kept, program = solver.query, solver.feasible, solver.solvable()
        cost = (query.payoff * (-1 if self.maximize else 1) / self.smoothing).expand(len(kept), -1)
        if not query.budgeted:
            # Neither step moves the optimum, and the cone solver then sees costs of one size: potentials add a
            # constant, and a cell whose reduced cost exceeds the longest cycle's length stays empty.
            rows, cols = query.support.rows, query.support.cols + query.shape[0]
            potentials = solver(cost.detach().numpy()[:, None])[1].potentials[:, 0]
            reduced = cost - torch.from_numpy(potentials[:, rows] + potentials[:, cols])
            cost = reduced.clamp(max=sum(query.shape))
        arguments = [masses + (torch.from_numpy(program.low) - masses).detach(), cost]
        arguments += [torch.from_numpy(program.limits)] if query.budgeted else []
        flows, duals, *prices = self._program(*(values[torch.from_numpy(kept)] for values in arguments))

        # A plan is optimal exactly if it solves the linear program whose cost is the objective's gradient.
        solution = Solution.blank(program, kept)
        solution.flows[kept] = flows.detach().numpy()[:, None]
        solution.potentials[kept] = -duals.detach().numpy()[:, None]
        solution.prices[kept] = prices[0].detach().numpy()[:, None] if prices else 0
        slopes = (cost.detach().numpy()[:, None] + solution.flows) * SIGNS[:, None]
        proof = prove_ends(solver.program, slopes, solution, solver.shortfall, _TOLERANCE)
        if query.budgeted:  # its costs were not brought to one size
            errors = solver.errors(slopes, solution, precision.is_wide(proof, 1 / self.smoothing))
            precision.require(errors, proof, _TOLERANCE, 1 / self.smoothing)
        return torch.as_tensor(flows + (flows.clamp(min=0) - flows).detach())
