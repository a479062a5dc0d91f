"""A start for the simplex on a long, narrow network, from a few steps of an interior-point method.

The simplex solves stretches with the flow across their borders held fixed. With smooth marginals a poor flow at a
border changes the plan along the whole stretch, and the join then mends it one state at a time, in K pivots that
each cost K. An interior-point step moves the whole flow at once, for the price of one banded Cholesky factorisation.
A few steps bring every border close enough. Nothing rests on their accuracy: they only choose a feasible flow.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.max_flow import fill_in_order
from cwtorch.bounds.solvers.network import Network, network_kernel, node_masses
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.threads import interrupted

_STEPS = 30
_CENTRING = 0.2  # the share of the duality gap that a step aims to leave
# A join mends an error e in the flow over about e·N nodes, so these two are divided by N.
_GAP = 1000.0  # as a share of the largest payoff: close enough
_SPARE = 20.0  # the share of the flow that is taken back, as room to meet the marginals exactly
_UNPLACED = 1e-4  # of the first error in the marginals: close enough
_ENTRIES = 16  # of the matrix for each arc, beyond which the network is not narrow

_float_kernel = partial(network_kernel, fastmath={"reassoc", "contract", "arcp"})


class _Point(NamedTuple):
    """The method follows the path on which flow · slack is one multiple of `weight` at every arc."""

    weight: Floats  # (E,) in proportion to the masses nearby, so that light states are treated as heavy ones are
    flow: Floats  # (E,)
    slack: Floats  # (E,) the reduced cost, once the steps have made it so
    excess: Floats  # (E,) the reduced cost less `slack`
    supply: Floats  # (N,) negative at columns


class _Skyline(NamedTuple):
    """A symmetric matrix whose entry (i, j) is `values[offset[i] + j]`, for j from `lowest[i]` to i."""

    lowest: Ints
    offset: Ints
    values: Floats


@inlined
def _lay_out(net: Network, lowest: Ints, offset: Ints) -> int:
    """Fill the indices of the network's `_Skyline`, and return its number of entries."""
    entries = 0
    for node in range(len(lowest)):
        lowest[node] = node
        for arc in range(net.first[node], net.first[node + 1]):
            lowest[node] = min(lowest[node], np.int64(min(net.tail[arc], net.head[arc])))
        offset[node] = entries - lowest[node]
        entries += node - lowest[node] + 1
    return entries


@_float_kernel
def _solve_in_place(matrix: _Skyline, vector: Floats) -> None:
    """Replace `matrix` by its Cholesky factor, with reciprocals on the diagonal, and `vector` by the solution."""
    lowest, offset, values = matrix
    for i in range(len(vector)):
        row, diagonal = offset[i], values[offset[i] + i]
        rest, total = diagonal, vector[i]
        for j in range(lowest[i], i):
            entry = values[row + j]
            for k in range(max(lowest[i], lowest[j]), j):
                entry -= values[np.uint64(row + k)] * values[np.uint64(offset[j] + k)]
            values[row + j] = entry = entry * values[offset[j] + j]
            rest, total = rest - entry * entry, total - entry * vector[j]
        # A constant may be added to all potentials, so one pivot of each component is 0 but for rounding.
        values[row + i] = 1 / np.sqrt(rest) if rest > 1e-11 * diagonal else 0
        vector[i] = total * values[row + i]
    for i in range(len(vector) - 1, -1, -1):
        vector[i] = solved = vector[i] * values[offset[i] + i]
        for j in range(lowest[i], i):
            vector[np.uint64(j)] -= values[np.uint64(offset[i] + j)] * solved


@_float_kernel
def _step(net: Network, point: _Point, matrix: _Skyline, aim: float) -> tuple[float, float]:
    """One Newton step towards flow · slack = `aim` · weight. Returns the share taken of it, and the new gap."""
    weight, flow, slack, excess, supply = point
    matrix.values[:], change = 0, supply.copy()
    for arc in range(len(flow)):
        tail, head = np.int64(net.tail[arc]), np.int64(net.head[arc])
        conductance = flow[arc] / slack[arc]
        drift = aim * weight[arc] / slack[arc] - conductance * excess[arc]
        change[tail], change[head] = change[tail] - drift, change[head] + drift
        matrix.values[matrix.offset[tail] + tail] += conductance
        matrix.values[matrix.offset[head] + head] += conductance
        matrix.values[matrix.offset[max(tail, head)] + min(tail, head)] = -conductance
    _solve_in_place(matrix, change)
    primal = dual = 1.0  # the reciprocals of the step lengths, which keep flows and slacks above 0
    for arc in range(len(flow)):
        rise = (excess[arc] - change[net.tail[arc]] + change[net.head[arc]]) / slack[arc]
        primal = max(primal, 1.05 * (1 + rise - aim * weight[arc] / (flow[arc] * slack[arc])))
        dual = max(dual, -1.05 * rise)
    gap = total = 0.0
    for arc in range(len(flow)):
        rise = excess[arc] - change[net.tail[arc]] + change[net.head[arc]]
        flow[arc] += ((aim * weight[arc] - flow[arc] * rise) / slack[arc] - flow[arc]) / primal
        slack[arc] += rise / dual
        excess[arc] *= 1 - 1 / dual
        gap, total = gap + flow[arc] * slack[arc], total + weight[arc]
    return 1 / primal, gap / total


@inlined
def _begin(net: Network, payoff: Floats, end: int, masses: Ints, point: _Point) -> None:
    largest = 1e-280
    for value in payoff:
        largest = max(largest, abs(value))
    for node in range(len(masses)):
        point.supply[node] = masses[node] if net.is_row[node] else -masses[node]
    for arc in range(len(payoff)):
        tail, head = net.tail[arc], net.head[arc]
        sent = masses[tail] / (net.starts[tail + 1] - net.starts[tail])
        received = masses[head] / (net.starts[head + 1] - net.starts[head])
        point.weight[arc] = point.flow[arc] = weight = min(sent, received) + 1
        point.slack[arc], point.excess[arc] = 1, (1 - 2 * end) * payoff[net.edge[arc]] / largest - 1
        # A trace of mass on every arc, since the true marginals may leave the program no interior.
        point.supply[tail] += 1e-9 * weight
        point.supply[head] -= 1e-9 * weight


@network_kernel
def _round_into(net: Network, near: Floats, spare: float, masses: Ints, feasible: Ints) -> bool:
    """Replace `feasible` by an integer flow close to `near`, if short searches can give it exactly these `masses`."""
    flow, left = np.zeros_like(feasible), masses.copy()
    for arc in range(len(flow)):
        tail, head = net.tail[arc], net.head[arc]
        if near[arc] > 0:
            flow[arc] = min(np.int64(min((1 - spare) * near[arc], 2.0**62)), left[tail], left[head])
            left[tail], left[head] = left[tail] - flow[arc], left[head] - flow[arc]
    fill_in_order(
        net, flow, left, np.empty(len(left) + 1, np.int64), np.empty_like(net.state), np.empty_like(net.state)
    )
    if left.any():
        return False
    for arc in range(len(flow)):
        feasible[arc] = flow[arc]
    return True


@network_kernel
def move_towards_optimum(
    start: int, stop: int, net: Network, payoffs: Floats, unsolved: Flags, feasible_flows: Ints
) -> None:
    """Replace each of `feasible_flows` (B,2,E) that is `unsolved` by a better one with the same marginals, if found."""
    nodes, arcs = len(net.state), len(net.edge)
    lowest, offset, masses = np.empty(nodes, np.int64), np.empty(nodes, np.int64), np.empty(nodes, np.int64)
    entries = _lay_out(net, lowest, offset)
    if entries > _ENTRIES * arcs:
        return
    matrix = _Skyline(lowest, offset, np.empty(entries))
    point = _Point(np.empty(arcs), np.empty(arcs), np.empty(arcs), np.empty(arcs), np.empty(nodes))
    for task in range(start, stop):
        item, end = divmod(task, 2)
        if not unsolved[item, end]:
            continue
        node_masses(net, feasible_flows[item, end], masses)
        _begin(net, payoffs[item % len(payoffs), end % payoffs.shape[1]], end, masses, point)
        gap, unplaced, spare = 1.0, 1.0, min(_SPARE / nodes, 1e-3)
        for step in range(_STEPS):
            taken, gap = _step(net, point, matrix, _CENTRING * gap)
            unplaced *= 1 - taken
            is_close = (gap < min(_GAP / nodes, 1e-2) and unplaced < _UNPLACED) or step == _STEPS - 1
            if interrupted() or (is_close and _round_into(net, point.flow, spare, masses, feasible_flows[item, end])):
                break
            if is_close:
                spare = min(4 * spare, 1e-2)
