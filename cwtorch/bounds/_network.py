"""A relation as a bipartite network, and the most mass that it can carry.

Nodes are renumbered breadth-first from a far end, so that a banded relation is banded again however its
states were shuffled. Masses are 64-bit integers: no flow is ever almost zero.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cwtorch.bounds._inputs import Flags, Floats, Ints
from cwtorch_kernels.jit import inlined, kernel
from cwtorch_kernels.threads import interrupted

Index = NDArray[np.uint32]  # unsigned, so that Numba does not test each subscript for a negative value

_NOISE = 1 << 11  # units of mass, about 1e-15 of the total, that the inputs' own rounding leaves over


class Network(NamedTuple):
    """N nodes and E arcs from rows to columns, the arcs sorted by the later of their two nodes."""

    state: Index  # (N,) each node's row, or K₀ plus its column
    is_row: Flags  # (N,)
    edge: Index  # (E,) each arc's place in the relation
    tail: Index  # (E,)
    head: Index  # (E,)
    first: Ints  # (N + 1,) the first arc whose later node is this one
    starts: Ints  # (N + 1,) where each node's arcs begin in `incident`
    incident: Index  # (2E,)
    reach: int  # the mean distance between an arc's nodes


@kernel
def _incidence(tail: Index, head: Index, nodes: int) -> tuple[Ints, Index]:
    starts = np.zeros(nodes + 2, np.int64)
    for arc in range(len(tail)):
        starts[tail[arc] + 2] += 1
        starts[head[arc] + 2] += 1
    for node in range(nodes):
        starts[node + 2] += starts[node + 1]
    incident = np.empty(2 * len(tail), np.uint32)
    for arc in range(len(tail)):
        for end in (tail[arc], head[arc]):
            incident[starts[end + 1]] = arc
            starts[end + 1] += 1
    return starts[:-1], incident


@kernel
def _breadth_first(tail: Index, head: Index, starts: Ints, incident: Index) -> Index:
    """All nodes, each component searched twice: the second time from where the first search ended."""
    order = np.empty(len(starts) - 1, np.uint32)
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
def _renumbered(rows: Index, cols: Index, nodes: int) -> tuple[Any, ...]:
    starts, incident = _incidence(rows, cols, nodes)
    state = _breadth_first(rows, cols, starts, incident)
    place = np.empty(nodes, np.uint32)
    for node in range(nodes):
        place[state[node]] = node
    edge, tail, head = np.empty_like(rows), np.empty_like(rows), np.empty_like(rows)
    first = np.zeros(nodes + 1, np.int64)
    arcs = spans = 0
    for node in range(nodes):
        for e in incident[starts[state[node]] : starts[state[node] + 1]]:
            row, col = place[rows[e]], place[cols[e]]
            if max(row, col) == node:
                edge[arcs], tail[arcs], head[arcs] = e, row, col
                arcs += 1
                spans += node - min(row, col)
        first[node + 1] = arcs
    starts, incident = _incidence(tail, head, nodes)
    return state, edge, tail, head, first, starts, incident, spans // max(arcs, 1)


def network(rows: Ints, cols: Ints, shape: tuple[int, int]) -> Network:
    state, *rest = _renumbered(rows.astype(np.uint32), cols.astype(np.uint32) + shape[0], sum(shape))
    return Network(state, state < shape[0], *rest)


@inlined
def _augment(net: Network, source: int, flow: Ints, left: Ints, seen: Ints, via: Index, queue: Index) -> int:
    """One breadth-first search from `source`, sending mass to each node of the other side that has room.

    Marks what it reaches with `seen[-1]` and skips what bears that mark or a higher one.
    Returns the number of nodes reached, which are then in `queue`.
    """
    side, mark = net.is_row[source], seen[-1]
    queue[0], seen[source] = source, mark
    at, end = 0, 1
    while at < end:
        node = queue[at]
        at += 1
        forward = net.is_row[node] == side
        for k in range(net.starts[node], net.starts[node + 1]):
            arc = net.incident[k]
            other = net.tail[arc] ^ net.head[arc] ^ node
            if seen[other] >= mark or not (forward or flow[arc]):
                continue
            seen[other], via[other], queue[end] = mark, arc, other
            end += 1
            if not (forward and left[other]):
                continue
            amount, step = min(left[source], left[other]), other
            while step != source:
                if net.is_row[step] == side:
                    amount = min(amount, flow[via[step]])
                step = net.tail[via[step]] ^ net.head[via[step]] ^ step
            step = other
            while step != source:
                flow[via[step]] += -amount if net.is_row[step] == side else amount
                step = net.tail[via[step]] ^ net.head[via[step]] ^ step
            left[source] -= amount
            left[other] -= amount
            if left[other] or not left[source]:  # done, or the path ran dry and needs a new search
                return end
    return end


@kernel
def max_flows(start: int, stop: int, net: Network, masses: Floats, unit: float, flows: Ints, stuck: Flags) -> None:
    """Fill `flows` (B,E), in arc order and in `unit`s, and `stuck` (B,N), the source side of a minimum cut.

    Rows and columns alike are filled in node order. Whatever still has room then lies just ahead, so in a
    banded network every search is short.
    """
    nodes = len(net.state)
    left, seen = np.empty(nodes, np.int64), np.empty(nodes + 1, np.int64)
    via, queue = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    closed = np.iinfo(np.int64).max
    for item in range(start, stop):
        flow = flows[item]
        seen[:] = 0
        for node in range(nodes):
            left[node] = round(masses[item, net.state[node]] / unit)
        for node in range(nodes):
            while left[node] and seen[node] != closed:
                if seen[-1] % 16 == 15 and interrupted():
                    return
                before = left[node]
                seen[-1] += 1
                reached = _augment(net, node, flow, left, seen, via, queue)
                if left[node] == before:  # no later path can leave what this search reached
                    for k in range(reached):
                        seen[queue[k]] = closed
        seen[:] = 0
        seen[-1] = 1
        for node in range(nodes):
            if net.is_row[node] and left[node] > _NOISE and not seen[node]:
                _augment(net, node, flow, left, seen, via, queue)
        for node in range(nodes):
            stuck[item, net.state[node]] = seen[node] > 0
