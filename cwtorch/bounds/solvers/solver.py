"""Chooses the solver for the programs of two regimes."""

from importlib.util import find_spec

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import BoundsQuery, refuse_large_program
from cwtorch.bounds.solvers import budget
from cwtorch.bounds.solvers.checked import CheckedSolver, iteration_limit
from cwtorch.bounds.solvers.program import Program, Solution
from cwtorch.bounds.solvers.transport import Transport
from cwtorch.checks import choice
from cwtorch.errors import InputError, SolverError


class Solver(CheckedSolver):
    """The programs of `query` for marginals from `low` to `high`.

    Attributes:
        hall: the maximum flow under the relation, with the deficiency.
    """

    def __init__(
        self,
        query: BoundsQuery,
        low: Floats,
        high: Floats,
        rounding: float = 0.0,
        name: str = "auto",
        max_iterations: int | None = None,
    ) -> None:
        choice("solver", name, ("auto", "simplex", "pot", "highs"))
        if name in ("simplex", "pot") and query.constrained:
            raise InputError(f"solver is {name!r}, which takes no constraints. Pass 'highs'.")
        self.name = name if name != "auto" else "highs" if query.constrained else "simplex"
        if self.name == "highs":
            refuse_large_program(len(query.support))
        if self.name == "pot" and find_spec("ot") is None:
            raise ImportError('solver="pot" needs POT. Install cwtorch with its `pot` extra, or leave `solver` out.')
        self.query, self.max_iterations = query, iteration_limit(max_iterations)
        self.hall = Transport(query.relation, low, high)
        program = Program(query.support, low, high, query.weights, query.limits)
        super().__init__(program, self.hall.deficiency - query.budgets, rounding)

    def solvable(self) -> Program:
        program = self.program
        if self.query.budgeted:
            limits = program.limits.copy()
            limits[:, 0] += self.shortfall
            return program._replace(limits=limits)
        if program.exact and program.support is self.query.relation:
            return program._replace(low=self.hall.carried, high=self.hall.carried)
        return program

    def _solve(self, payoffs: Floats, wanted: Flags) -> Solution:
        program = self.program
        if self.name == "highs":
            from cwtorch.bounds.solvers import highs

            solution = highs.solve(self.solvable(), payoffs, wanted, self.max_iterations)
            if not self.query.constrained and (solution.feasible != wanted).any():
                raise SolverError("HiGHS calls a program infeasible for which a feasible flow is known.")
            return solution
        if self.query.budgeted:
            return budget.solve(self.solvable(), self.query.relation, payoffs, wanted, self.name, self.max_iterations)
        hard = program.support is self.query.relation
        transport = self.hall if hard else Transport(self.query.support, program.low, program.high)
        return transport.solve(payoffs, wanted, self.name, self.max_iterations)
