"""Sends a query's programs to a solver, and its answers to the certificate check."""

import numpy as np

from cwtorch.bounds import _priced
from cwtorch.bounds._certificate import TOLERANCE, certify
from cwtorch.bounds._flow import ROUNDING, Transport
from cwtorch.bounds._inputs import Floats
from cwtorch.bounds._program import Answer, Program
from cwtorch.bounds._query import Query, refuse_large_program
from cwtorch.checks import choice, whole_number
from cwtorch.errors import InputError, SolverError


class Solver:
    """The programs of `query` for marginals from `low` to `high`, ready for any payoff.

    Args:
        rounding: the deficiency that the marginals' dtype can cause in a feasible program.

    Attributes:
        hall: the maximum flow under the relation, with the deficiency.
        feasible: (B,) whether the budget covers that deficiency.
        shortfall: (B,) how far it falls short, within `rounding`, where it is taken to.
    """

    def __init__(
        self,
        query: Query,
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
        self.max_iterations = 2**62 if max_iterations is None else whole_number("max_iterations", max_iterations, 1)
        self.query, self.program = query, Program(query.support, low, high, query.weights, query.limits)
        self.hall = Transport(query.relation, low, high)
        lacking = (self.hall.deficiency - query.budgets).clip(min=0)
        self.feasible = lacking <= max(rounding, ROUNDING)
        self.shortfall = np.where(self.feasible, lacking, 0)

    def solvable(self) -> Program:
        """The program without its `shortfall`, which a general solver would call infeasible."""
        program = self.program
        if self.query.budgeted:
            limits = program.limits.copy()
            limits[:, 0] += self.shortfall
            return program._replace(limits=limits)
        if program.exact and program.support is self.query.relation:
            return program._replace(low=self.hall.carried, high=self.hall.carried)
        return program

    def __call__(self, payoffs: Floats, tolerance: Floats | float = TOLERANCE) -> tuple[Floats, Answer]:
        """The proved ends (B,2) for `payoffs` (1 or B, 1 or 2, E), and the answer that proves them."""
        program, payoffs = self.program, np.ascontiguousarray(payoffs)
        if self.name == "highs":
            from cwtorch.bounds import _convex

            answer = _convex.solve(self.solvable(), payoffs, self.feasible, self.max_iterations)
            if not self.query.constrained and (answer.feasible != self.feasible).any():
                raise SolverError("HiGHS calls a program infeasible for which a feasible flow is known.")
        elif self.query.budgeted:
            answer = _priced.solve(self.solvable(), payoffs, self.feasible, self.name, self.max_iterations)
        else:
            hard = program.support is self.query.relation
            transport = self.hall if hard else Transport(program.support, program.low, program.high)
            answer = transport.solve(payoffs, self.feasible, self.name, self.max_iterations)
        return certify(program, payoffs, answer, self.shortfall, tolerance), answer
