"""The most mass that a network can carry, and a cut that proves it."""

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.network import Network, network_kernel
from cwtorch.bounds.solvers.program import Index
from cwtorch_kernels.jit import inlined, kernel
from cwtorch_kernels.threads import interrupted

_NOISE = 1 << 11  # units of mass, about 1e-15 of the total, that the inputs' own rounding leaves over
_PASSES = 16  # over all arcs, that single searches may add up to
_CLOSED = np.iinfo(np.int64).max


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
def fill_by_levels(net: Network, flow: Ints, left: Ints, level: Ints, queue: Index) -> None:
    """Make `flow` a maximum flow by Dinic's method, in which one search serves many paths."""
    while not interrupted() and _find_levels(net, flow, left, level, queue):
        tried = net.starts.copy()
        for node in range(len(left)):
            if level[node] == 0 and not interrupted():
                _send_down_levels(net, node, flow, left, level, tried, queue)


@inlined
def fill_in_order(net: Network, flow: Ints, left: Ints, seen: Ints, via: Index, queue: Index) -> bool:
    """Add the masses `left` to `flow`, as far as short searches can. Returns whether it is then a maximum flow.

    Rows and columns alike are filled in node order. Whatever still has room then lies just ahead, so in a
    banded network every search is short. `seen` (N + 1,), `via` and `queue` (N,) are scratch.
    """
    seen[:], allowance = 0, _PASSES * (len(flow) + len(left))
    for node in range(len(left)):
        while left[node] and seen[node] != _CLOSED:
            if allowance <= 0 or (seen[-1] % 16 == 15 and interrupted()):
                return False
            before = left[node]
            seen[-1] += 1
            reached, read = _augment(net, node, flow, left, seen, via, queue)
            allowance -= read
            if left[node] == before:  # no later path can leave what this search reached
                for k in range(reached):
                    seen[queue[k]] = _CLOSED
    return True


@network_kernel
def max_flows(start: int, stop: int, net: Network, masses: Floats, unit: float, flows: Ints, stuck: Flags) -> None:
    """Fill `flows` (B,E), in arc order and in `unit`s, and `stuck` (B,N), the source side of a minimum cut."""
    nodes = len(net.state)
    left, seen = np.empty(nodes, np.int64), np.empty(nodes + 1, np.int64)
    via, queue = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    for item in range(start, stop):
        flow = flows[item]
        for node in range(nodes):
            left[node] = round(masses[item, net.state[node]] / unit)
        if not fill_in_order(net, flow, left, seen, via, queue):
            fill_by_levels(net, flow, left, seen, queue)
        if interrupted():
            return
        seen[:] = 0
        seen[-1] = 1
        for node in range(nodes):
            if net.is_row[node] and left[node] > _NOISE and not seen[node]:
                _augment(net, node, flow, left, seen, via, queue)
        for node in range(nodes):
            stuck[item, net.state[node]] = seen[node] > 0
