"""A relation as a bipartite network, and the most mass that it can carry.

Nodes are renumbered breadth-first from a far end, so that a banded relation is banded again however its
states were shuffled. A dense band or triangle is numbered along one of its edges instead.
Masses are 64-bit integers: no flow is ever almost zero.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch_kernels.jit import inlined, kernel
from cwtorch_kernels.threads import interrupted

Index = NDArray[np.uint32]  # unsigned, so that Numba does not test each subscript for a negative value

_NOISE = 1 << 11  # units of mass, about 1e-15 of the total, that the inputs' own rounding leaves over
_DENSE = 32  # arcs for each node
_PASSES = 16  # over all arcs, that single searches may add up to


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


@kernel
def _fill_incidence(tail: Index, head: Index, starts: Ints, incident: Index) -> None:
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
    _fill_incidence(rows, cols, starts, incident)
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
    _fill_incidence(net.tail, net.head, net.starts, net.incident)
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
def _augment(
    net: Network, source: int, flow: Ints, left: Ints, seen: Ints, via: Index, queue: Index
) -> tuple[int, int]:
    """One breadth-first search from `source`, sending mass to each node of the other side that has room.

    Marks what it reaches with `seen[-1]` and skips what bears that mark or a higher one.
    Returns the number of nodes reached, which are then in `queue`, and of arcs read.
    """
    side, mark = net.is_row[source], seen[-1]
    queue[0], seen[source] = source, mark
    at, end, read = 0, 1, 0
    while at < end:
        node = queue[at]
        at += 1
        read += net.starts[node + 1] - net.starts[node]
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
                return end, read
    return end, read


@inlined
def _find_levels(net: Network, flow: Ints, left: Ints, level: Ints, queue: Index) -> bool:
    """Each node's distance from the rows with mass left, or −1. Returns whether a column with room is reached."""
    at = end = 0
    for row in range(len(left)):
        level[row] = -1
        if net.is_row[row] and left[row]:
            level[row], queue[end] = 0, row
            end += 1
    has_room = False
    while at < end:
        node = queue[at]
        at += 1
        has_room |= not net.is_row[node] and left[node] > 0
        for k in range(net.starts[node], net.starts[node + 1]):
            arc = net.incident[k]
            if net.is_row[node] or flow[arc]:
                other = net.tail[arc] ^ net.head[arc] ^ node
                if level[other] < 0:
                    level[other], queue[end] = level[node] + 1, other
                    end += 1
    return has_room


@inlined
def _send_down_levels(net: Network, source: int, flow: Ints, left: Ints, level: Ints, tried: Ints, path: Index) -> None:
    """Send the mass of a row along paths of rising level. `tried` is each node's place among its arcs."""
    path[0], depth = source, 0
    while left[source] and depth >= 0:
        node = path[depth]
        if not net.is_row[node] and left[node]:
            amount = min(left[source], left[node])
            for step in range(1, depth, 2):
                amount = min(amount, flow[net.incident[tried[path[step]]]])
            for step in range(depth):
                flow[net.incident[tried[path[step]]]] += -amount if step % 2 else amount
            left[source] -= amount
            left[node] -= amount
            depth = 0
        elif tried[node] == net.starts[node + 1]:  # a dead end
            level[node], depth = -1, depth - 1
        else:
            arc = net.incident[tried[node]]
            other = net.tail[arc] ^ net.head[arc] ^ node
            if level[other] == depth + 1 and (net.is_row[node] or flow[arc]):
                depth += 1
                path[depth] = other
            else:
                tried[node] += 1


@kernel
def _finish_by_levels(net: Network, flow: Ints, left: Ints, level: Ints, queue: Index) -> None:
    """Make `flow` a maximum flow by Dinic's method, in which one search serves many paths."""
    while not interrupted() and _find_levels(net, flow, left, level, queue):
        tried = net.starts.copy()
        for node in range(len(left)):
            if level[node] == 0:
                _send_down_levels(net, node, flow, left, level, tried, queue)


@kernel
def max_flows(start: int, stop: int, net: Network, masses: Floats, unit: float, flows: Ints, stuck: Flags) -> None:
    """Fill `flows` (B,E), in arc order and in `unit`s, and `stuck` (B,N), the source side of a minimum cut.

    Rows and columns alike are filled in node order. Whatever still has room then lies just ahead, so in a
    banded network every search is short. Where searches turn out long, Dinic's method takes over.
    """
    nodes = len(net.state)
    left, seen = np.empty(nodes, np.int64), np.empty(nodes + 1, np.int64)
    via, queue = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    closed = np.iinfo(np.int64).max
    for item in range(start, stop):
        flow = flows[item]
        seen[:], allowance = 0, _PASSES * (len(flow) + nodes)
        for node in range(nodes):
            left[node] = round(masses[item, net.state[node]] / unit)
        for node in range(nodes):
            while left[node] and seen[node] != closed and allowance > 0:
                if seen[-1] % 16 == 15 and interrupted():
                    return
                before = left[node]
                seen[-1] += 1
                reached, read = _augment(net, node, flow, left, seen, via, queue)
                allowance -= read
                if left[node] == before:  # no later path can leave what this search reached
                    for k in range(reached):
                        seen[queue[k]] = closed
        if allowance <= 0:
            _finish_by_levels(net, flow, left, seen, queue)
        seen[:] = 0
        seen[-1] = 1
        for node in range(nodes):
            if net.is_row[node] and left[node] > _NOISE and not seen[node]:
                _augment(net, node, flow, left, seen, via, queue)
        for node in range(nodes):
            stuck[item, net.state[node]] = seen[node] > 0
