"""The most mass that a network can carry, and a cut that proves it."""

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.network import Network, network_kernel
from cwtorch.bounds.solvers.program import Index
from cwtorch_kernels.jit import inlined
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
def _find_levels(net: Network, flow: Ints, left: Ints, level: Ints, queue: Index) -> int:
    """Each node's distance to a column with room, or N. Returns how many reach one; `queue` has them, nearest first."""
    at = end = 0
    for node in range(len(left)):
        level[node] = len(left)
        if left[node] and not net.is_row[node]:
            level[node], queue[end] = 0, node
            end += 1
    while at < end:
        node = queue[at]
        at += 1
        for k in range(net.starts[node], net.starts[node + 1]):
            arc = net.incident[k]
            if not net.is_row[node] or flow[arc]:
                other = net.head[arc] if net.is_row[node] else net.tail[arc]
                if level[other] == len(left):
                    level[other], queue[end] = level[node] + 1, other
                    end += 1
    return end


@inlined
def _lowest_arc(net: Network, node: int, flow: Ints, level: Ints, unreachable: int) -> int:
    """The arc along which `node` can pass mass to the lowest neighbour. Its own level is set just above that."""
    lowest, best = unreachable - 1, 0
    for k in range(net.starts[node], net.starts[node + 1]):
        arc = net.incident[k]
        if net.is_row[node] or flow[arc]:
            other = net.head[arc] if net.is_row[node] else net.tail[arc]
            if level[other] < lowest:
                lowest, best = level[other], arc
                if lowest < level[node]:  # no neighbour can be lower
                    break
    level[node] = lowest + 1
    return best


@inlined
def _fill_by_levels(net: Network, flow: Ints, left: Ints, level: Ints, found: Index, queue: Index) -> None:
    """Make `flow` a maximum flow by the push-relabel method.

    A row sends its mass to its lowest column. If that is full, it turns out the mass of a still lower row, which then
    looks for room in its turn. Levels only underestimate the way to room, and are measured afresh now and then.
    """
    nodes = len(left)
    while not interrupted():
        at = waiting = 0
        for place in range(_find_levels(net, flow, left, level, found) - 1, -1, -1):
            if net.is_row[found[place]] and left[found[place]]:
                queue[waiting] = found[place]
                waiting += 1
        if not waiting:
            return
        allowance = len(flow) + nodes
        while waiting and allowance > 0:
            row, at, waiting = queue[at], (at + 1) % nodes, waiting - 1
            before = level[row]
            while left[row] and allowance > 0:
                arc = _lowest_arc(net, row, flow, level, nodes)
                if level[row] == nodes:
                    break
                if level[row] > before:  # it waits its turn: one that is cut off from room would climb to N
                    queue[(at + waiting) % nodes], waiting = row, waiting + 1
                    break
                col = net.head[arc]
                allowance -= (net.starts[row + 1] - net.starts[row] + net.starts[col + 1] - net.starts[col]) // 2
                if left[col]:
                    amount = min(left[row], left[col])
                    left[col] -= amount
                else:
                    back = _lowest_arc(net, col, flow, level, nodes)
                    if level[col] >= level[row]:
                        continue
                    amount, other = min(left[row], flow[back]), net.tail[back]
                    if not left[other]:
                        queue[(at + waiting) % nodes], waiting = other, waiting + 1
                    flow[back] -= amount
                    left[other] += amount
                flow[arc] += amount
                left[row] -= amount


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


@inlined
def fill(net: Network, flow: Ints, left: Ints, seen: Ints, via: Index, queue: Index) -> None:
    """Add as much of the masses `left` to `flow` as any flow can. The other arrays are as for `fill_in_order`."""
    if not fill_in_order(net, flow, left, seen, via, queue):
        _fill_by_levels(net, flow, left, seen, via, queue)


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
        fill(net, flow, left, seen, via, queue)
        if interrupted():
            return
        seen[:] = 0
        seen[-1] = 1
        for node in range(nodes):
            if net.is_row[node] and left[node] > _NOISE and not seen[node]:
                _augment(net, node, flow, left, seen, via, queue)
        for node in range(nodes):
            stuck[item, net.state[node]] = seen[node] > 0
