"""Checks every solution against weak duality, whichever solver gave it."""

from typing import NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.network import Network
from cwtorch.bounds.solvers.program import Index, Program, Solution
from cwtorch.errors import SolverError
from cwtorch_kernels.jit import kernel, run_ranges

TOLERANCE = 1e-9
"""The misplaced mass, and the duality gap as a share of the largest payoff, that a solution may have."""

WIDE = 1e3
"""Where the largest payoff is this many times an end, that tolerance says too little, and `precision` checks more."""

SIGNS = np.array([1.0, -1.0])
_NOISE = 2e-15  # the mass by which two marginals, each made to sum to 1, can differ


@kernel
def tighten(nodes: Index, cost: Floats, potentials: Floats, loose: Flags) -> None:
    """Set each `loose` potential to the most that f + g ≤ cost allows, one regime after another."""
    for regime in range(len(nodes)):
        limit = np.full(len(potentials), np.inf)
        for cell in range(len(cost)):
            node, room = nodes[regime, cell], cost[cell]
            if loose[node]:
                for other in range(len(nodes)):
                    if other > regime and loose[nodes[other, cell]]:  # that one gives way in its turn
                        room = np.inf
                    elif other != regime:
                        room -= potentials[nodes[other, cell]]
                limit[node] = min(limit[node], room)
        for state in range(len(potentials)):
            if limit[state] < np.inf:
                potentials[state] = limit[state]


@kernel
def _measure(
    start: int,
    stop: int,
    nodes: Index,
    low: Floats,
    high: Floats,
    exact: bool,
    payoffs: Floats,
    flows: Floats,
    potentials: Floats,
    found: Floats,
) -> None:
    """Fill `found` (7,B,2) with cost, misplaced mass, least reduced cost, gap, and three sizes: of the largest
    payoff, of the smallest other than 0, and of the largest potential.

    The gap is summed from the terms of complementary slackness, which are all near 0. As the difference of two long
    sums it would be lost in their rounding: potentials climb to K times the payoffs along a band.
    """
    sums = np.empty(low.shape[1])
    for task in range(start, stop):
        item, end = divmod(task, 2)
        payoff = payoffs[item % len(payoffs), end % payoffs.shape[1]]
        flow, potential, sign = flows[item, end], potentials[item, end], 1.0 - 2 * end
        if exact and high[item].min() == 0:  # an empty state's potential is free; the largest is its derivative
            tighten(nodes, sign * payoff, potential, high[item] == 0)
        sums[:] = 0
        cost = misplaced = gap = largest = total = highest = 0.0
        least = smallest = np.inf
        for edge in range(len(payoff)):
            reduced = sign * payoff[edge] - potential[nodes[0, edge]] - potential[nodes[1, edge]]
            for regime in range(2, len(nodes)):
                reduced -= potential[nodes[regime, edge]]
            size = abs(payoff[edge])
            least, largest = min(least, reduced), max(largest, size)
            smallest = min(smallest, size if size > 0 else np.inf)
            if flow[edge] != 0:
                for regime in range(len(nodes)):
                    sums[nodes[regime, edge]] += flow[edge]
                total += flow[edge]
                cost += sign * payoff[edge] * flow[edge]
                gap += reduced * flow[edge]
                misplaced += max(-flow[edge], 0)
        for node in range(len(sums)):
            misplaced += max(low[item, node] - sums[node], sums[node] - high[item, node], 0)
            gap += potential[node] * (sums[node] - (low[item, node] if potential[node] > 0 else high[item, node]))
            highest = max(highest, abs(potential[node]))
        found[0, item, end], found[1, item, end] = cost, misplaced + abs(total - 1)
        found[2, item, end], found[3, item, end] = least, gap
        found[4, item, end], found[5, item, end], found[6, item, end] = largest, smallest, highest


class Proof(NamedTuple):
    """Each array is (B,2)."""

    ends: Floats  # 0 for an infeasible item
    largest: Floats  # of the payoffs' sizes
    smallest: Floats  # of those other than 0
    uneven: bool  # whether any payoff is `WIDE` times 1, or times another


def priced(program: Program, payoffs: Floats, solution: Solution) -> tuple[Floats, Floats]:
    """The payoffs with the constraints' prices in them, and (B,2,C) how far the plans exceed each limit."""
    if not len(program.weights):
        return payoffs, np.zeros((len(program.low), 2, 0))
    charges = SIGNS[:, None] * (np.maximum(solution.prices, 0) @ program.weights)
    return payoffs + charges, solution.flows @ program.weights.T - program.limits[:, None]


def prove_ends(
    program: Program,
    payoffs: Floats,
    solution: Solution,
    shortfall: Floats,
    tolerance: Floats | float = TOLERANCE,
) -> Proof:
    """The two ends of each feasible item, once proved to within `tolerance` times the largest payoff.

    For any potentials f, g and prices λ ≥ 0, every admissible plan costs at least

        Σ min(f·low, f·high) + Σ min(g·low, g·high) − λ·limits + min over cells of (c + λ·weights − f − g).

    With more regimes, each has a potential of its own. The last term charges any dual infeasibility to the gap between
    this bound and the plan's own cost. Where marginals are exact it is moved into f, so that the potentials left in
    `solution` are feasible.

    Args:
        shortfall: (B,) mass that the marginals' own rounding keeps any plan from placing.

    Raises:
        SolverError: a plan misplaces mass, or is not shown to be optimal.
    """
    support, (count, nodes) = program.support, program.low.shape
    prices, (costs, excess) = np.maximum(solution.prices, 0), priced(program, payoffs, solution)
    found = np.empty((7, count, 2))
    arguments = program.nodes, program.low, program.high, program.exact, costs, solution.flows, solution.potentials
    run_ranges(_measure, 2 * count, 4 * count * len(support), *arguments, found)
    cost, misplaced, least, gap, largest, smallest, highest = found
    with np.errstate(invalid="ignore"):
        if len(program.weights):
            cost, sizes = SIGNS * (solution.flows * payoffs).sum(-1), abs(payoffs)
            largest[:], smallest[:] = sizes.max(-1, initial=0), sizes.min(-1, initial=np.inf, where=sizes > 0)
            misplaced += np.maximum(excess, 0).sum(-1)
            gap -= (prices * excess).sum(-1)
            highest += prices.sum(-1)
        gap = abs(gap - least)

    allowed, spare = np.asarray(tolerance).reshape(-1, 1), 4 * shortfall[:, None]
    leverage = np.minimum(highest, nodes * largest)  # the most that a unit of misplaced mass can be worth
    proved = (misplaced <= allowed + spare) & (gap <= allowed * largest + (spare + _NOISE) * leverage + 1e-280)
    if (failed := solution.feasible[:, None] & ~proved).any():
        item, end = np.argwhere(failed)[0]
        raise SolverError(
            f"the {('lower', 'upper')[end]} end of program {item} is not proved: its plan misplaces "
            f"{misplaced[item, end]:.3g} of the mass, with a duality gap of {gap[item, end]:.3g}. "
            "Raise max_iterations if you set it; else try another solver or, in a layer, more smoothing."
        )
    uneven = bool(largest.max(initial=0) > WIDE * smallest.min(initial=1))
    if uneven:  # `least` can then be a huge cell's rounding, which would swamp the potentials of the others
        proved &= abs(least) <= WIDE * allowed * np.maximum(abs(cost), np.minimum(smallest, largest))
    if program.exact:
        solution.potentials[..., : support.shape[0]] += np.where(proved, least, 0)[..., None]
    ends = np.where(solution.feasible[:, None], SIGNS * cost, 0) + 0.0  # the sum turns −0 into 0
    return Proof(ends, largest, smallest, uneven)


@kernel
def _measure_cut(
    start: int, stop: int, net: Network, masses: Floats, unit: float, flows: Ints, cut: Flags, found: Floats
) -> None:
    """Fill `found` (B, N+2) with the mass carried at each state, the cut's value, and their disagreement."""
    for item in range(start, stop):
        carried, value, error = found[item], 0.0, 0.0
        for arc in range(len(net.tail)):
            row, col = net.state[net.tail[arc]], net.state[net.head[arc]]
            error += (cut[item, row] and not cut[item, col]) + (flows[item, arc] < 0)
            if flows[item, arc]:
                carried[row] += flows[item, arc] * unit
                carried[col] += flows[item, arc] * unit
        unsent = lost = 0.0
        for node in range(len(net.state)):
            state = net.state[node]
            mass = masses[item, state]
            error += max(carried[state] - mass, 0)
            unsent += (mass - carried[state]) * net.is_row[node]
            if cut[item, state]:  # Kahan's sum: over a million states, plain rounding would look like a deficiency
                term = (mass if net.is_row[node] else -mass) - lost
                lost, value = ((value + term) - value) - term, value + term
        carried[-2], carried[-1] = value, error + abs(unsent - value)


def prove_cut(net: Network, masses: Floats, unit: float, flows: Ints, cut: Flags) -> tuple[Floats, Floats]:
    """μ₀(A) − μ₁(R(A)) of each cut, once its flow proves that no set has more; and the flow's marginals."""
    found = np.zeros((len(masses), masses.shape[1] + 2))
    run_ranges(_measure_cut, len(masses), flows.size, net, masses, unit, flows, cut, found)
    if not (found[:, -1] <= TOLERANCE).all():
        raise SolverError(f"the maximum flow and the minimum cut differ by {found[:, -1].max():.3g}.")
    return found[:, -2], found[:, :-2]
