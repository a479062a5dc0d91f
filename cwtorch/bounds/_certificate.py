"""Checks every answer against weak duality, whichever solver gave it."""

import numpy as np

from cwtorch.bounds._inputs import Flags, Floats, Ints
from cwtorch.bounds._network import Network
from cwtorch.bounds._program import Answer, Program
from cwtorch.errors import SolverError
from cwtorch_kernels.jit import kernel, run_ranges

TOLERANCE = 1e-9
"""The misplaced mass, and the duality gap as a share of the largest payoff, that an answer may have."""


@kernel
def tighten(rows: Ints, cols: Ints, cost: Floats, potentials: Floats, loose: Flags) -> None:
    """Set each `loose` potential to the most that f + g ≤ cost allows. `cols` count on from the rows."""
    limit = np.full(len(potentials), np.inf)
    for edge in range(len(rows)):
        if loose[rows[edge]] and not loose[cols[edge]]:
            limit[rows[edge]] = min(limit[rows[edge]], cost[edge] - potentials[cols[edge]])
    potentials[:] = np.where(limit < np.inf, limit, potentials)
    for edge in range(len(rows)):
        if loose[cols[edge]]:
            limit[cols[edge]] = min(limit[cols[edge]], cost[edge] - potentials[rows[edge]])
    potentials[:] = np.where(limit < np.inf, limit, potentials)


@kernel
def _measure(
    start: int,
    stop: int,
    rows: Ints,
    cols: Ints,
    low: Floats,
    high: Floats,
    payoffs: Floats,
    flows: Floats,
    potentials: Floats,
    found: Floats,
) -> None:
    """Fill `found` (5,B,2) with cost, misplaced mass, least reduced cost, dual value and largest cost."""
    sums = np.empty(low.shape[1])
    for task in range(start, stop):
        item, end = divmod(task, 2)
        payoff = payoffs[item % len(payoffs), end % payoffs.shape[1]]
        flow, potential, sign = flows[item, end], potentials[item, end], 1.0 - 2 * end
        if high[item].min() == 0:  # an empty state's potential is free; the largest is its derivative
            tighten(rows, cols, sign * payoff, potential, high[item] == 0)
        sums[:] = 0
        cost = misplaced = dual = largest = total = 0.0
        least = np.inf
        for edge in range(len(rows)):
            row, col = np.uint64(rows[edge]), np.uint64(cols[edge])
            least = min(least, sign * payoff[edge] - potential[row] - potential[col])
            largest = max(largest, abs(payoff[edge]))
            if flow[edge] != 0:
                sums[row] += flow[edge]
                sums[col] += flow[edge]
                total += flow[edge]
                cost += sign * payoff[edge] * flow[edge]
                misplaced += max(-flow[edge], 0)
        for node in range(len(sums)):
            misplaced += max(low[item, node] - sums[node], sums[node] - high[item, node], 0)
            dual += potential[node] * (low[item, node] if potential[node] > 0 else high[item, node])
        for k, value in enumerate((cost, misplaced + abs(total - 1), least, dual, largest)):
            found[k, item, end] = value


def certify(
    program: Program,
    payoffs: Floats,
    answer: Answer,
    shortfall: Floats,
    tolerance: Floats | float = TOLERANCE,
) -> Floats:
    """(B,2) the two ends of each feasible item, once proved; 0 for the others.

    For any potentials f, g and prices λ ≥ 0, every admissible plan costs at least

        Σ min(f·low, f·high) + Σ min(g·low, g·high) − λ·limits + min over cells of (c + λ·weights − f − g).

    The last term charges any dual infeasibility to the gap between this bound and the plan's own cost.
    Where marginals are exact it is moved into f, so that the potentials left in `answer` are feasible.

    Args:
        shortfall: (B,) mass that the marginals' own rounding keeps any plan from placing.

    Raises:
        SolverError: a plan misplaces mass, or is not shown to be optimal.
    """
    support, (count, nodes) = program.support, program.low.shape
    signs, excess = np.array([1.0, -1.0]), np.zeros((count, 2, 0))
    priced, prices = payoffs, answer.prices.clip(min=0)
    if len(program.weights):
        priced = payoffs + signs[:, None] * (prices @ program.weights)
        excess = answer.flows @ program.weights.T - program.limits[:, None]
    found = np.empty((5, count, 2))
    rows, cols = support.rows, support.cols + support.shape[0]
    arguments = rows, cols, program.low, program.high, priced, answer.flows, answer.potentials, found
    run_ranges(_measure, 2 * count, 4 * count * len(rows), *arguments)
    cost, misplaced, least, dual, largest = found
    with np.errstate(invalid="ignore"):
        gap = abs(cost - (prices * excess).sum(-1) - dual - least)
    if len(program.weights):
        cost, largest = signs * (answer.flows * payoffs).sum(-1), abs(payoffs).max(-1, initial=0) + 0 * gap
    misplaced += excess.clip(min=0).sum(-1)

    allowed, spare = np.reshape(tolerance, (-1, 1)), 4 * shortfall[:, None]
    leverage = np.minimum(abs(answer.potentials).max(-1) + prices.sum(-1), nodes * largest) if spare.any() else 0
    proved = (misplaced <= allowed + spare) & (gap <= allowed * largest + spare * leverage + 1e-280)
    if (failed := answer.feasible[:, None] & ~proved).any():
        item, end = np.argwhere(failed)[0]
        raise SolverError(
            f"the {('lower', 'upper')[end]} end of program {item} is not proved: its plan misplaces "
            f"{misplaced[item, end]:.3g} of the mass, with a duality gap of {gap[item, end]:.3g}. "
            "Raise max_iterations if you set it; else try another solver or, in a layer, more smoothing."
        )
    if program.exact:
        answer.potentials[..., : support.shape[0]] += np.where(proved, least, 0)[..., None]
    return np.where(answer.feasible[:, None], signs * cost, 0) + 0.0  # the sum turns −0 into 0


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
        unsent = 0.0
        for node in range(len(net.state)):
            state = net.state[node]
            mass = masses[item, state]
            error += max(carried[state] - mass, 0)
            unsent += (mass - carried[state]) * net.is_row[node]
            value += (mass if net.is_row[node] else -mass) * cut[item, state]
        carried[-2], carried[-1] = value, error + abs(unsent - value)


def certify_cut(net: Network, masses: Floats, unit: float, flows: Ints, cut: Flags) -> tuple[Floats, Floats]:
    """μ₀(A) − μ₁(R(A)) of each cut, once its flow proves that no set has more; and the flow's marginals."""
    found = np.zeros((len(masses), masses.shape[1] + 2))
    run_ranges(_measure_cut, len(masses), flows.size, net, masses, unit, flows, cut, found)
    if not (found[:, -1] <= TOLERANCE).all():
        raise SolverError(f"the maximum flow and the minimum cut differ by {found[:, -1].max():.3g}.")
    return found[:, -2], found[:, :-2]
