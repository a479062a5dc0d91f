"""Holds an end to its own size, where some payoffs are far larger.

Solvers resolve costs to a share of the largest, and `prove_ends` measures the gap against it. One penalty of 1e18 then
hides every payoff of 1 from both.
"""

import numpy as np

from cwtorch.bounds.errors import PrecisionError
from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.solvers.certificate import TOLERANCE, WIDE, Proof, priced
from cwtorch.bounds.solvers.program import Index, Program, Solution
from cwtorch_kernels.jit import kernel, run_ranges

AIM = 1e-7
"""The error, as a share of the end, above which a program is solved again with its payoffs capped."""

STRAY_MASS = 1e-15
"""What the marginals' rounding can push into a cell that their exact values would leave empty."""

_EPS = 2.0**-52


def sizes(proof: Proof, scale: Floats | float) -> Floats:
    """(B,2) what an end's error should be small beside: the end or, near 0, the smallest payoff up to 1."""
    return np.maximum(np.maximum(abs(proof.ends), scale), np.minimum(proof.smallest, 1))


def is_wide(proof: Proof, scale: Floats | float) -> Flags:
    return proof.largest > WIDE * sizes(proof, scale)


def caps(program: Program, payoffs: Floats, solution: Solution, proof: Proof) -> Floats:
    """(B,2) a payoff so large that no cycle through the cells in use can repay it, so larger ones act alike."""
    used = np.where(solution.flows >= STRAY_MASS, abs(payoffs), 0).max(-1, initial=0)
    return 4 * program.low.shape[1] * np.maximum(used, np.minimum(proof.smallest, 1))  # type: ignore[no-any-return]


@kernel
def _measure_errors(
    start: int,
    stop: int,
    nodes: Index,
    low: Floats,
    high: Floats,
    exact: bool,
    payoffs: Floats,
    flows: Floats,
    potentials: Floats,
    wanted: Flags,
    found: Floats,
) -> None:
    sums, slack, reduced = np.empty(low.shape[1]), np.empty(low.shape[1]), np.empty(nodes.shape[1])
    for task in range(start, stop):
        item, end = divmod(task, 2)
        if not wanted[item, end]:
            continue
        payoff = payoffs[item % len(payoffs), end % payoffs.shape[1]]
        flow, potential, sign = flows[item, end], potentials[item, end], 1.0 - 2 * end
        sums[:], slack[:], error = 0, np.inf, 0.0
        for edge in range(len(payoff)):
            reduced[edge], is_open = sign * payoff[edge], True
            for regime in range(len(nodes)):
                reduced[edge] -= potential[nodes[regime, edge]]
                is_open &= high[item, nodes[regime, edge]] != 0
            for regime in range(len(nodes) if is_open else 0):
                slack[nodes[regime, edge]] = min(slack[nodes[regime, edge]], reduced[edge])
        level = 0.0 if exact else slack.min()  # the price of the total mass, which exact marginals imply
        for edge in range(len(payoff)):
            if flow[edge] != 0:
                error += abs((reduced[edge] - level) * flow[edge])
                for regime in range(len(nodes)):
                    sums[nodes[regime, edge]] += flow[edge]
        for node in range(len(sums)):
            mass = low[item, node] if potential[node] > 0 else high[item, node]
            error += abs(potential[node]) * (abs(sums[node] - mass) + _EPS * high[item, node])
            if slack[node] < np.inf:
                error += abs(slack[node] - level) * low[item, node]
        found[item, end] = error


def errors(program: Program, payoffs: Floats, solution: Solution, wanted: Flags) -> Floats:
    """(B,2) how far each `wanted` end may be from the truth, rounding included; 0 for the others.

    Every term of the duality gap counts with its absolute value, so that none can cancel another. To them are added
    what the rounding of each state's mass is worth at its potential, and its mass times its least reduced cost, which
    shows a state that is too light for the solver's integers but has a payoff to make up for it.
    """
    costs, excess = priced(program, payoffs, solution)
    found, work = np.zeros(wanted.shape), 4 * int(wanted.sum()) * len(program.support)
    arguments = program.nodes, program.low, program.high, program.exact, costs, solution.flows, solution.potentials
    run_ranges(_measure_errors, wanted.size, work, *arguments, wanted, found)
    return np.where(wanted, found + abs(solution.prices * excess).sum(-1), 0)


def require(errors: Floats, proof: Proof, tolerance: Floats | float, scale: Floats | float) -> None:
    """Refuse an error above `WIDE` times the tolerance, beside the end or, near 0, beside 1."""
    floor = np.maximum(np.minimum(proof.largest, 1), 1e-6 * np.minimum(proof.smallest, proof.largest))
    relative, absolute = max(np.max(tolerance), TOLERANCE), np.reshape(tolerance, (-1, 1))
    allowed = WIDE * np.maximum(relative * np.maximum(abs(proof.ends), scale), absolute * floor)
    if (failed := ~(errors <= allowed)).any():
        item, end = np.argwhere(failed)[0]
        raise PrecisionError(
            f"beside a payoff of {proof.largest[item, end]:.3g}, rounding could move the {('lower', 'upper')[end]} end "
            f"of program {item} by {errors[item, end]:.3g}. Bring the payoffs closer in size, and forbid a cell "
            "with a Relation, not with a large cost."
        )


def check_constraints(program: Program, solution: Solution) -> None:
    """Refuse a plan that breaks a limit by little beside the constraint's largest weight, but by much beside itself."""
    weights, limits = abs(program.weights), program.limits[:, None]
    smallest = weights.min(-1, initial=1, where=weights > 0)
    allowed = WIDE * TOLERANCE * np.maximum(np.maximum(solution.flows @ weights.T, abs(limits)), smallest)
    broken = (solution.flows @ program.weights.T - limits > allowed) & (smallest < 1 / WIDE)
    if broken[solution.feasible].any():
        raise PrecisionError("a constraint's weights differ too much in size for its limit to be held. Even them out.")
