"""The primal-dual method, for payoffs that take only a few values.

Under such a payoff many arcs tie, and the simplex tries them one pivot at a time. Here one maximum flow uses all
arcs of reduced cost 0 at once. Shortest paths then move the potentials so that more arcs join them. Where paths are
short, as in a scattered or a dense relation, a few such phases place all the mass.
"""

import heapq

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.max_flow import fill
from cwtorch.bounds.solvers.network import (
    Network,
    fill_incidence,
    integer_costs,
    network_kernel,
    node_masses,
    write_potentials,
)
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.threads import interrupted

_MOST_VALUES = 8
_FAR = np.iinfo(np.int64).max


@inlined
def _has_few_values(payoff: Floats, values: Floats) -> bool:
    """Whether the distinct entries of `payoff` fit into `values`."""
    count = 0
    for value in payoff:
        known = False
        for k in range(count):
            known |= values[k] == value
        if not known:
            if count == len(values):
                return False
            values[count], count = value, count + 1
    return True


@inlined
def _first_potentials(net: Network, cost: Ints, potential: Ints) -> None:
    """Potentials under which no reduced cost is negative, and each row has an arc with 0."""
    for node in range(len(potential)):
        arcs = net.incident[net.starts[node] : net.starts[node + 1]]
        potential[node] = 0
        if net.is_row[node] and len(arcs):
            potential[node] = cost[arcs[0]]
            for arc in arcs:
                potential[node] = min(potential[node], cost[arc])


@network_kernel
def _fill_tight_arcs(net: Network, cost: Ints, potential: Ints, flow: Ints, left: Ints) -> None:
    """Add to `flow` as much of the masses `left` as the arcs of reduced cost 0 can carry."""
    arcs, count = np.empty(len(cost), np.uint32), 0
    for arc in range(len(cost)):
        arcs[count] = arc
        count += cost[arc] - potential[net.tail[arc]] + potential[net.head[arc]] == 0
    tail, head, carried = np.empty(count, np.uint32), np.empty(count, np.uint32), np.empty(count, np.int64)
    for k in range(count):
        tail[k], head[k], carried[k] = net.tail[arcs[k]], net.head[arcs[k]], flow[arcs[k]]
    starts, incident = np.empty_like(net.starts), np.empty(2 * count, np.uint32)
    fill_incidence(tail, head, starts, incident)
    tight = Network(net.state, net.is_row, arcs, tail, head, net.first, starts, incident, net.reach, net.along_edge)
    fill(tight, carried, left, np.empty(len(left) + 1, np.int64), np.empty_like(net.state), np.empty_like(net.state))
    for k in range(count):
        flow[arcs[k]] = carried[k]


@network_kernel
def _open_paths(net: Network, cost: Ints, potential: Ints, flow: Ints, left: Ints) -> None:
    """Give each column with room a path of reduced cost 0 from a row with mass left, by Dijkstra's method."""
    distance, heap, waiting, reached = np.full(len(left), _FAR), [(0, 0) for _ in range(0)], 0, 0
    for node in range(len(left)):
        if left[node] and net.is_row[node]:
            distance[node] = 0
            heap.append((0, node))
        waiting += left[node] > 0 and not net.is_row[node]
    while heap and waiting:
        reached, node = heapq.heappop(heap)
        if reached > distance[node]:
            continue
        waiting -= left[node] > 0 and not net.is_row[node]
        for arc in net.incident[net.starts[node] : net.starts[node + 1]]:
            if net.is_row[node] or flow[arc]:
                tail, head = net.tail[arc], net.head[arc]
                other = np.int64(head if net.is_row[node] else tail)
                further = reached + (cost[arc] - potential[tail] + potential[head])
                if further < distance[other]:
                    distance[other] = further
                    heapq.heappush(heap, (further, int(other)))
    for node in range(len(left)):
        potential[node] -= min(distance[node], reached)


@network_kernel
def primal_dual_ends(
    start: int,
    stop: int,
    net: Network,
    payoffs: Floats,
    unsolved: Flags,
    feasible_flows: Ints,
    unit: float,
    phases: int,
    flows: Floats,
    potentials: Floats,
) -> None:
    """As `simplex_ends`. A task stays unsolved if its payoff has many values, or it needs more than `phases`."""
    left, potential = np.empty(len(net.state), np.int64), np.empty(len(net.state), np.int64)
    cost, values = np.empty(len(net.edge), np.int64), np.empty(_MOST_VALUES)
    for task in range(start, stop):
        item, end = divmod(task, 2)
        payoff = payoffs[item % len(payoffs), end % payoffs.shape[1]]
        if not unsolved[item, end] or not _has_few_values(payoff, values):
            continue
        scale, flow = integer_costs(net, payoff, end, cost), np.zeros_like(cost)
        node_masses(net, feasible_flows[item, 0], left)
        _first_potentials(net, cost, potential)
        for _ in range(phases):
            _fill_tight_arcs(net, cost, potential, flow, left)
            if not left.any() or interrupted():
                break
            _open_paths(net, cost, potential, flow, left)
        if not left.any():
            unsolved[item, end] = False
            for arc in range(len(flow)):
                if flow[arc]:
                    flows[item, end, net.edge[arc]] = flow[arc] * unit
            write_potentials(net, potential, scale, potentials[item, end])
