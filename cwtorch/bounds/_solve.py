"""Sends a query's programs to a solver, and its answers to the certificate check."""

import numpy as np

from cwtorch.bounds import _precision, _priced
from cwtorch.bounds._certificate import SIGNS, TOLERANCE, Proof, certify
from cwtorch.bounds._flow import ROUNDING, Transport
from cwtorch.bounds._inputs import Flags, Floats
from cwtorch.bounds._program import Answer, Program
from cwtorch.bounds._query import Query, refuse_large_program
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

    def __call__(
        self, payoffs: Floats, tolerance: Floats | float = TOLERANCE, scale: Floats | float = 0.0
    ) -> tuple[Floats, Answer]:
        """The proved ends (B,2) for `payoffs` (1 or B, 1 or 2, E), and the answer that proves them.

        Args:
            scale: (B,2) a size beside which the ends' errors must be small, if it is larger than the ends.
        """
        payoffs = np.ascontiguousarray(payoffs)
        answer = self._solve(payoffs, self.feasible)
        proof = certify(self.program, payoffs, answer, self.shortfall, tolerance)
        if self.query.constrained:
            _precision.check_constraints(self.program, answer)
        if proof.uneven and _precision.is_wide(proof, scale).any():
            proof, answer = self._sharpen(payoffs, answer, proof, tolerance, scale)
        return proof.ends, answer

    def _sharpen(
        self, payoffs: Floats, answer: Answer, proof: Proof, tolerance: Floats | float, scale: Floats | float
    ) -> tuple[Proof, Answer]:
        """Solve again, with huge payoffs capped, until the ends are proved beside their own size."""
        caps = proof.largest
        for attempt in range(_CAPPINGS + 1):
            errors = self.errors(payoffs, answer, _precision.is_wide(proof, scale))
            again = errors > _precision.AIM * _precision.sizes(proof, scale)
            if attempt == _CAPPINGS or not again.any():
                break
            lower_caps = _precision.caps(self.program, payoffs, answer, proof)
            if not (again := again & (2 * lower_caps < caps)).any():
                break
            caps = np.where(again, lower_caps, caps)
            capped = self._solve(payoffs.clip(-caps[..., None], caps[..., None]), again[:, 0] | again[:, 1])
            capped.flows[(capped.flows < _precision.STRAY_MASS) & (abs(payoffs) > caps[..., None])] = 0
            # Under constraints a capped cell can still be worth using, and the plan is then no better.
            again &= capped.feasible[:, None] & (SIGNS * ((capped.flows * payoffs).sum(-1) - proof.ends) <= errors)
            flows, potentials, prices = (np.where(again[..., None], capped[k], answer[k]) for k in range(3))
            merged = Answer(flows, potentials, prices, answer.feasible)
            try:
                proof, answer = certify(self.program, payoffs, merged, self.shortfall, tolerance), merged
            except SolverError:  # a huge gain that no plan can reach is ruled out only by potentials as huge
                break
        _precision.require(errors, proof, tolerance, scale)
        return proof, answer

    def errors(self, payoffs: Floats, answer: Answer, wanted: Flags) -> Floats:
        """(B,2) a bound on the error of each `wanted` end, for marginals without their `shortfall`."""
        program = self.program
        if self.shortfall.any():
            program = self.solvable()
            if program.exact:
                masses = np.where(self.shortfall[:, None] > 0, program.low, self.program.low)
                program = program._replace(low=masses, high=masses)
        return _precision.errors(program, payoffs, answer, wanted & answer.feasible[:, None])

    def _solve(self, payoffs: Floats, wanted: Flags) -> Answer:
        program = self.program
        if self.name == "highs":
            from cwtorch.bounds import _convex

            answer = _convex.solve(self.solvable(), payoffs, wanted, self.max_iterations)
            if not self.query.constrained and (answer.feasible != wanted).any():
                raise SolverError("HiGHS calls a program infeasible for which a feasible flow is known.")
            return answer
        if self.query.budgeted:
            return _priced.solve(self.solvable(), self.query.relation, payoffs, wanted, self.name, self.max_iterations)
        hard = program.support is self.query.relation
        transport = self.hall if hard else Transport(program.support, program.low, program.high)
        return transport.solve(payoffs, wanted, self.name, self.max_iterations)
