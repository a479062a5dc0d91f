"""The solver for one joint law of three or more regimes."""

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.joint_relation import JointSupport
from cwtorch.bounds.solvers import highs
from cwtorch.bounds.solvers.certificate import prove_ends
from cwtorch.bounds.solvers.checked import CheckedSolver
from cwtorch.bounds.solvers.program import Program, Solution
from cwtorch.bounds.solvers.transport import ROUNDING
from cwtorch.errors import SolverError


def _largest_plans(support: JointSupport, masses: Floats, max_iterations: int) -> tuple[Floats, Floats]:
    """(B,) the least mass that a joint law with marginals `masses` (B,N) puts outside `support`, proved; and (B,N) the
    marginals of the rest.

    No marginal may be exceeded, and what is not placed goes to a spare cell, at a spare state of each regime. The
    leftovers have the same mass in every regime, so they can always be joined somewhere outside the support.
    """
    cells = tuple(np.append(each, spare) for each, spare in zip(support.cells, support.shape, strict=True))
    wider = JointSupport(cells, tuple(states + 1 for states in support.shape))
    high = np.insert(masses, np.cumsum(support.shape), 1.0, axis=1)
    program, costs = Program.flow(wider, np.zeros_like(high), high), np.zeros((1, 2, len(wider)))
    costs[0, 0, -1] = 1
    solution = _solved(program, costs, np.ones(len(masses), bool), max_iterations)
    deficiency = prove_ends(program, costs, solution, np.zeros(len(masses))).ends[:, 0]
    return np.where(deficiency > ROUNDING, deficiency, 0), solution.flows[:, 0, :-1] @ highs.incidence(support).T


def _solved(program: Program, payoffs: Floats, wanted: Flags, max_iterations: int) -> Solution:
    solution = highs.solve(program, payoffs, wanted, max_iterations)
    if (solution.feasible != wanted).any():
        raise SolverError("HiGHS calls a program infeasible for which a feasible plan is known.")
    return solution


class JointSolver(CheckedSolver):
    """Joint laws on `support` with marginals `masses` (B,N), and at most `budgets` (B,) on the cells `outside` (E,).

    Attributes:
        deficiency: (B,) the least budget under which there is one.
    """

    def __init__(
        self,
        support: JointSupport,
        outside: Flags,
        masses: Floats,
        budgets: Floats,
        rounding: float,
        max_iterations: int,
    ) -> None:
        self.deficiency, self.carried, self.max_iterations = np.zeros(len(masses)), masses, max_iterations
        inside = JointSupport(tuple(each[~outside] for each in support.cells), support.shape)
        if not inside.is_full:
            self.deficiency, self.carried = _largest_plans(inside, masses, max_iterations)
        program = Program.flow(support, masses, masses)
        if outside.any():
            program = program._replace(weights=outside[None].astype(float), limits=budgets[:, None])
        super().__init__(program, self.deficiency - budgets, rounding)

    def solvable(self) -> Program:
        if len(self.program.weights):
            return self.program._replace(limits=self.program.limits + self.shortfall[:, None])
        return self.program._replace(low=self.carried, high=self.carried)

    def _solve(self, payoffs: Floats, wanted: Flags) -> Solution:
        return _solved(self.solvable(), payoffs, wanted, self.max_iterations)
