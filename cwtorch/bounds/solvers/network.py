"""A relation as a bipartite network, in the order of nodes that the solvers work along.

Nodes are renumbered breadth-first from a far end, so that a banded relation is banded again however its
states were shuffled. A dense band or triangle is numbered along one of its edges instead.
Masses and costs are 64-bit integers: no flow is ever almost zero, and no cost almost tied.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.program import Index
from cwtorch_kernels.cache import digest
from cwtorch_kernels.jit import F, inlined, kernel

COST_BITS = 61
"""The costs along any path sum to less than 2 to this power."""

_DENSE = 32  # arcs for each node


class Network(NamedTuple):
    """N nodes and E arcs from rows to columns, the arcs sorted by the later of their two nodes."""

    state: Index  # (N,) each node's row, or K₀ plus its column
    is_row: Flags  # (N,)
    edge: Index  # (E,) each arc's place in the relation
    tail: Index  # (E,)
    head: Index  # (E,)
    first: Ints  # (N + 1,) the first arc whose later node is this one
    starts: Ints  # (N + 2,) where each node's arcs begin in `incident`; the last entry is spare
    incident: Index  # (2E,)
    reach: int  # the mean distance between an arc's nodes
    along_edge: bool  # whether the nodes follow `edge_positions`

    @property
    def is_narrow(self) -> bool:
        """Whether it is long, and as narrow as its number of arcs allows, like a band."""
        nodes = len(self.state)
        return not self.along_edge and 16 * self.reach < nodes and self.reach * nodes < 4 * len(self.edge)

    @property
    def has_short_paths(self) -> bool:
        """Whether a few arcs lead from any node to any other, as in a scattered or a full relation."""
        return not self.along_edge and 8 * self.reach > len(self.state)


def network_kernel(function: F, **options: Any) -> F:
    """A kernel that uses pieces of this file or of `max_flow`. Numba's cache would not notice a change to them."""
    function.__qualname__ += "_" + digest(Path(__file__).parent, "network.py", "max_flow.py")[:16]
    return kernel(function, **options)


@kernel
def fill_incidence(tail: Index, head: Index, starts: Ints, incident: Index) -> None:
    starts[:] = 0
    for arc in range(len(tail)):
        starts[tail[arc] + 2] += 1
        starts[head[arc] + 2] += 1
    for node in range(len(starts) - 2):
        starts[node + 2] += starts[node + 1]
    for arc in range(len(tail)):
        for end in (tail[arc], head[arc]):
            incident[starts[end + 1]] = arc
            starts[end + 1] += 1


@kernel
def _breadth_first(tail: Index, head: Index, starts: Ints, incident: Index) -> Index:
    """All nodes, each component searched twice: the second time from where the first search ended."""
    order = np.empty(len(starts) - 2, np.uint32)
    visits = np.zeros(len(order), np.uint8)
    done = 0
    for seed in range(len(order)):
        if visits[seed]:
            continue
        order[done] = seed
        end = done + 1
        for sweep in (1, 2):
            order[done] = order[end - 1]
            visits[order[done]] = sweep
            at, end = done, done + 1
            while at < end < len(order):
                node = order[at]
                at += 1
                for arc in incident[starts[node] : starts[node + 1]]:
                    other = tail[arc] ^ head[arc] ^ node
                    if visits[other] < sweep:
                        visits[other] = sweep
                        order[end] = other
                        end += 1
        done = end
    return order


@kernel
def _renumber(rows: Index, cols: Index, net: Network) -> int:
    """Fill `net`, and return its reach. Returning arrays would turn Ctrl-C into a SystemError."""
    state, nodes = net.state, len(net.state)
    starts, incident = net.starts, net.incident  # by the old numbers at first
    fill_incidence(rows, cols, starts, incident)
    if not net.along_edge:
        for node, found in enumerate(_breadth_first(rows, cols, starts, incident)):
            state[node] = found
    place = np.empty(nodes, np.uint32)
    for node in range(nodes):
        place[state[node]] = node
    arcs = spans = net.first[0] = 0
    for node in range(nodes):
        for e in incident[starts[state[node]] : starts[state[node] + 1]]:
            row, col = place[rows[e]], place[cols[e]]
            if max(row, col) == node:
                net.edge[arcs], net.tail[arcs], net.head[arcs] = e, row, col
                arcs += 1
                spans += node - min(row, col)
        net.first[node + 1] = arcs
    fill_incidence(net.tail, net.head, net.starts, net.incident)
    return spans // max(arcs, 1)


def network(rows: Ints, cols: Ints, shape: tuple[int, int], positions: Ints | None = None) -> Network:
    """`positions` (N,) orders the nodes, in place of the breadth-first search."""
    nodes, arcs = sum(shape), len(rows)
    state = np.empty(nodes, np.uint32) if positions is None else positions.argsort(kind="stable").astype(np.uint32)
    edge, tail, head = (np.empty(arcs, np.uint32) for _ in range(3))
    first, starts = np.empty(nodes + 1, np.int64), np.empty(nodes + 2, np.int64)
    incident, is_row = np.empty(2 * arcs, np.uint32), np.empty(nodes, bool)
    net = Network(state, is_row, edge, tail, head, first, starts, incident, 0, along_edge=positions is not None)
    reach = _renumber(rows.astype(np.uint32), cols.astype(np.uint32) + shape[0], net)
    np.less(state, shape[0], out=is_row)
    return net._replace(reach=reach)


def edge_positions(rows: Ints, cols: Ints, shape: tuple[int, int], masses: Floats, *, near_only: bool) -> Ints | None:
    """(N,) places along the diagonal edge of a dense relation that `masses` (B,N) may press against, if it has one.

    Two similar laws under y′ ≥ y keep all their mass near that edge. The program is then a narrow band in effect,
    which a breadth-first search cannot see. With `near_only`, an edge counts only if the laws' mean step is near it.
    """
    if len(rows) < _DENSE * sum(shape) or len(rows) == shape[0] * shape[1] or not len(masses):
        return None
    y0, y1 = np.arange(shape[0]), np.arange(shape[1])
    starts = np.unique(np.searchsorted(rows, np.arange(shape[0] + 1)))
    firsts, lasts = (cols[cells] - rows[cells] for cells in (starts[:-1], starts[1:] - 1))
    extremes = (firsts, firsts.min()), (lasts, lasts.max())
    edges = [int(step) for steps, step in extremes if 4 * (steps == step).sum() >= len(steps)]
    if len(edges) == 2 or near_only:
        mu0, mu1 = np.split(masses.sum(0), [shape[0]])
        shift = (mu1 @ y1) / mu1.sum() - (mu0 @ y0) / mu0.sum()
        edges = [step for step in edges if 16 * abs(shift - step) < lasts.max() - firsts.min()]
    return np.concatenate([y0, y1 - edges[0]]) if edges else None


@inlined
def integer_costs(net: Network, payoff: Floats, end: int, cost: Ints) -> float:
    """Fill `cost`, in arc order, with what this `end` minimises. Returns the power of two that it is scaled by."""
    largest = 1e-280
    for edge in range(len(payoff)):
        largest = max(largest, abs(payoff[edge]))
    scale = math.ldexp(1.0, COST_BITS - math.frexp(largest)[1] - math.frexp(len(net.state))[1])
    for arc in range(len(cost)):
        cost[arc] = np.rint(payoff[net.edge[arc]] * (-scale if end else scale))
    return scale


@inlined
def write_potentials(net: Network, potential: Ints, scale: float, by_state: Floats) -> None:
    """From reduced costs of cost − potential[tail] + potential[head] to the f and g of cost − f − g."""
    for node in range(len(net.state)):
        by_state[net.state[node]] = potential[node] / (scale if net.is_row[node] else -scale)


@inlined
def node_masses(net: Network, flow: Ints, masses: Ints) -> None:
    """Fill `masses` with the marginals of `flow`."""
    masses[:] = 0
    for arc in range(len(flow)):
        if flow[arc]:
            masses[net.tail[arc]] += flow[arc]
            masses[net.head[arc]] += flow[arc]
