"""The one statement of the coupling program in cvxpy, and its solution by HiGHS."""

import warnings
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.sparse import csr_array

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers.program import Program, Solution
from cwtorch.errors import SolverError

# HiGHS's tolerances are absolute and stop at 1e-10, so masses and costs are scaled up to meet them.
_MASS, _COST = 2.0**10, 2.0**14
_TOLERANCES = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}


def incidence(support: Relation) -> Any:
    """(N,E) the sparse matrix that takes a plan to its row sums and then its column sums."""
    nodes = np.concatenate([support.rows, support.cols + support.shape[0]])
    edges = np.tile(np.arange(len(support)), 2)
    return csr_array((np.ones(len(nodes)), (nodes, edges)), shape=(sum(support.shape), len(support)))


def couplings(sums: Any, low: Any, high: Any, total: float = 1.0) -> tuple[Any, list[Any]]:
    """A plan, and the constraints that hold `sums @ plan` at `low`, or between `low` and `high`."""
    plan = cp.Variable(sums.shape[1], nonneg=True)
    if low is high:
        return plan, [sums @ plan == low]
    return plan, [sums @ plan <= high, sums @ plan >= low, cp.sum(plan) == total]


def run(problem: Any, solver: str, **options: Any) -> str:
    """Solve with a named solver, and return cvxpy's status. The caller judges it, so nothing is warned."""
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve(solver=solver, **options)
    except cp.SolverError as error:
        raise SolverError(f"{solver} failed: {error}") from error
    return str(problem.status)


def solve(program: Program, payoffs: Floats, feasible: Flags, max_iterations: int) -> Solution:
    """Both ends for `payoffs` (1 or B, 1 or 2, E). Items that HiGHS finds infeasible are marked so."""
    solution, sums = Solution.blank(program, feasible), incidence(program.support)
    weights = csr_array(program.weights)
    options = {"simplex_iteration_limit": min(max_iterations, 2**31 - 1), "presolve": "off", **_TOLERANCES}
    for item in np.flatnonzero(feasible):
        low = _MASS * program.low[item]
        plan, marginals = couplings(sums, low, low if program.exact else _MASS * program.high[item], _MASS)
        extra = [weights @ plan <= _MASS * program.limits[item]] if len(program.weights) else []
        for end in (0, 1):
            cost = (1 - 2 * end) * payoffs[item % len(payoffs), end % payoffs.shape[1]]
            scale = (abs(cost).max() or 1.0) / _COST
            problem = cp.Problem(cp.Minimize(cost / scale @ plan), marginals + extra)
            status = run(problem, cp.HIGHS, **options)
            if status == cp.INFEASIBLE and end == 0:
                solution.feasible[item] = False
                break
            if status != cp.OPTIMAL:
                raise SolverError(f"HiGHS stopped with status {status!r}. Raise max_iterations if you set it.")
            solution.flows[item, end] = plan.value.clip(min=0) / _MASS
            floor = 0 if program.exact else marginals[1].dual_value
            solution.potentials[item, end] = scale * (floor - marginals[0].dual_value)
            solution.prices[item, end] = scale * extra[0].dual_value if extra else 0
    return solution
