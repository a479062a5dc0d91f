"""Sends a query's programs to a solver, and its solutions to the certificate check."""

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.query import BoundsQuery, refuse_large_program
from cwtorch.bounds.solvers import budget, precision
from cwtorch.bounds.solvers.certificate import SIGNS, TOLERANCE, Proof, prove_ends
from cwtorch.bounds.solvers.program import Program, Solution
from cwtorch.bounds.solvers.transport import ROUNDING, Transport
from cwtorch.checks import choice, whole_number
from cwtorch.errors import InputError, SolverError

_CAPPINGS = 32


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

    def __call__(
        self, payoffs: Floats, tolerance: Floats | float = TOLERANCE, scale: Floats | float = 0.0
    ) -> tuple[Floats, Solution]:
        """The proved ends (B,2) for `payoffs` (1 or B, 1 or 2, E), and the solution that proves them.

        Args:
            scale: (B,2) a size beside which the ends' errors must be small, if it is larger than the ends.
        """
        payoffs = np.ascontiguousarray(payoffs)
        solution = self._solve(payoffs, self.feasible)
        proof = prove_ends(self.program, payoffs, solution, self.shortfall, tolerance)
        if self.query.constrained:
            precision.check_constraints(self.program, solution)
        if proof.uneven and precision.is_wide(proof, scale).any():
            proof, solution = self._sharpen(payoffs, solution, proof, tolerance, scale)
        return proof.ends, solution

    def _sharpen(
        self, payoffs: Floats, solution: Solution, proof: Proof, tolerance: Floats | float, scale: Floats | float
    ) -> tuple[Proof, Solution]:
        """Solve again, with huge payoffs capped, until the ends are proved beside their own size."""
        caps = proof.largest
        for attempt in range(_CAPPINGS + 1):
            errors = self.errors(payoffs, solution, precision.is_wide(proof, scale))
            again = errors > precision.AIM * precision.sizes(proof, scale)
            if attempt == _CAPPINGS or not again.any():
                break
            lower_caps = precision.caps(self.program, payoffs, solution, proof)
            if not (again := again & (2 * lower_caps < caps)).any():
                break
            caps = np.where(again, lower_caps, caps)
            capped = self._solve(payoffs.clip(-caps[..., None], caps[..., None]), again[:, 0] | again[:, 1])
            capped.flows[(capped.flows < precision.STRAY_MASS) & (abs(payoffs) > caps[..., None])] = 0
            # Under constraints a capped cell can still be worth using, and the plan is then no better.
            again &= capped.feasible[:, None] & (SIGNS * ((capped.flows * payoffs).sum(-1) - proof.ends) <= errors)
            flows, potentials, prices = (np.where(again[..., None], capped[k], solution[k]) for k in range(3))
            merged = Solution(flows, potentials, prices, solution.feasible)
            try:
                proof, solution = prove_ends(self.program, payoffs, merged, self.shortfall, tolerance), merged
            except SolverError:  # a huge gain that no plan can reach is ruled out only by potentials as huge
                break
        precision.require(errors, proof, tolerance, scale)
        return proof, solution

    def errors(self, payoffs: Floats, solution: Solution, wanted: Flags) -> Floats:
        """(B,2) a bound on the error of each `wanted` end, for marginals without their `shortfall`."""
        program = self.program
        if self.shortfall.any():
            program = self.solvable()
            if program.exact:
                masses = np.where(self.shortfall[:, None] > 0, program.low, self.program.low)
                program = program._replace(low=masses, high=masses)
        return precision.errors(program, payoffs, solution, wanted & solution.feasible[:, None])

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
        transport = self.hall if hard else Transport(program.support, program.low, program.high)
        return transport.solve(payoffs, wanted, self.name, self.max_iterations)
