"""What every solver has in common: no end is returned until the certificate check has proved it."""

from abc import ABC, abstractmethod

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.solvers import precision
from cwtorch.bounds.solvers.certificate import SIGNS, TOLERANCE, Proof, prove_ends
from cwtorch.bounds.solvers.program import Program, Solution
from cwtorch.bounds.solvers.transport import ROUNDING
from cwtorch.checks import whole_number
from cwtorch.errors import SolverError

_CAPPINGS = 32


def iteration_limit(max_iterations: int | None) -> int:
    return 2**62 if max_iterations is None else whole_number("max_iterations", max_iterations, 1)


class CheckedSolver(ABC):
    """A batch of programs, ready for any payoff.

    Args:
        lacking: (B,) by how much each deficiency exceeds its budget.
        rounding: the deficiency that the marginals' dtype can cause in a feasible program.

    Attributes:
        feasible: (B,) whether the budget covers the deficiency.
        shortfall: (B,) how far it falls short, within `rounding`, where it is taken to.
    """

    def __init__(self, program: Program, lacking: Floats, rounding: float) -> None:
        self.program, self.feasible = program, lacking <= max(rounding, ROUNDING)
        self.shortfall = np.where(self.feasible, np.maximum(lacking, 0), 0)

    @abstractmethod
    def solvable(self) -> Program:
        """The program without its `shortfall`, which a general solver would call infeasible."""

    @abstractmethod
    def _solve(self, payoffs: Floats, wanted: Flags) -> Solution:
        """What a solver claims for the `wanted` items."""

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
        if len(self.program.weights):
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
