"""A primal network simplex that solves short stretches of a network first, and then joins them.

A pivot rewrites the potentials of a subtree, which in a banded network is a large part of all nodes. Here
nearly all pivots happen while the trees are still small: stretches of nodes are solved with the flow across
their borders held fixed, and neighbours are merged in pairs until one stretch is the whole network.

Costs are 64-bit integers and the trees are strongly feasible, so the method cannot cycle.
"""

import math
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.network import COST_BITS, Network, integer_costs, network_kernel, write_potentials
from cwtorch.bounds.solvers.program import Index
from cwtorch_kernels.jit import inlined, kernel
from cwtorch_kernels.threads import interrupted

Node = int | np.uint32

_UNBOUNDED = np.iinfo(np.int64).max


class _Forest(NamedTuple):
    """The basis. Node N is a root from which every tree hangs by an artificial arc."""

    parent: Index
    arc: Index  # to the parent
    flow: Ints  # on that arc
    up: Flags  # whether that arc points to the parent
    depth: Ints
    after: Index  # the next node in preorder, in a ring
    before: Index
    potential: Ints  # an arc's reduced cost is cost − potential[tail] + potential[head]


@inlined
def _link(tree: _Forest, first: Node, second: Node) -> None:
    tree.after[first], tree.before[second] = second, first


@inlined
def _rehang(tree: _Forest, node: Node, top: Node, anchor: Node, arc: int, flow: int, up: bool, shift: int) -> int:
    """Cut off the subtree of `top`, make `node` its root, and hang it from `anchor` by `arc`. Returns its size."""
    root = np.uint32(len(tree.parent) - 1)
    stem, parent = np.uint32(node), np.uint32(anchor)
    size = 0
    gap, last, resume, moved = tree.before[top], root, root, root
    while True:
        depth = tree.depth[stem]
        deeper = tree.depth[parent] + 1 - depth
        if stem != node:
            _link(tree, last, stem)
        walker = stem
        while True:
            size += 1
            tree.depth[walker] += deeper
            tree.potential[walker] += shift
            last, walker = walker, tree.after[walker]
            if walker == moved:  # the subtree of the stem's child has gone ahead
                walker = resume
                _link(tree, last, walker)
            if tree.depth[walker] <= depth:
                break
        above = tree.parent[stem]
        tree.parent[stem] = parent
        arc, tree.arc[stem] = tree.arc[stem], arc
        flow, tree.flow[stem] = tree.flow[stem], flow
        up, tree.up[stem] = not tree.up[stem], up
        resume = walker
        if stem == top:
            break
        moved, parent, stem = stem, stem, above
    _link(tree, gap, resume)
    _link(tree, last, tree.after[anchor])
    _link(tree, anchor, node)
    return size


@inlined
def _pivot(tree: _Forest, arc: int, tail: int, head: int, reduced: int, flow: int, more: bool) -> int:
    """Send `more` (or less) along `arc`, which carries `flow`, until an arc of its cycle is empty.

    Returns the number of nodes that moved.
    """
    source, target = (np.uint32(tail), np.uint32(head)) if more else (np.uint32(head), np.uint32(tail))
    # Of the arcs that empty first, the last from the apex in the direction of travel must leave.
    down, rise = source, target
    down_room, rise_room = (_UNBOUNDED if more else flow), _UNBOUNDED
    down_top = rise_top = root = np.uint32(len(tree.parent) - 1)
    while down != rise:
        if tree.depth[down] >= tree.depth[rise]:
            if tree.up[down] and tree.flow[down] < down_room:
                down_room, down_top = tree.flow[down], down
            down = tree.parent[down]
        else:
            if not tree.up[rise] and tree.flow[rise] <= rise_room:
                rise_room, rise_top = tree.flow[rise], rise
            rise = tree.parent[rise]
    amount = min(down_room, rise_room)
    if amount:
        for node, change in ((source, -amount), (target, amount)):
            while node != down:
                tree.flow[node] += change if tree.up[node] else -change
                node = tree.parent[node]
    node, top, anchor = (target, rise_top, source) if rise_room <= down_room else (source, down_top, target)
    if top == root:  # the arc itself ran empty
        return 0
    flow += amount if more else -amount
    return _rehang(tree, node, top, anchor, arc, flow, node == tail, reduced if node == tail else -reduced)


@inlined
def _steepest(
    net: Network, tree: _Forest, cost: Ints, low: int, begin: int, end: int, best: int, entering: int
) -> tuple[int, int]:
    """The least reduced cost below `best`, and its arc, among these arcs between nodes from `low` on."""
    for k in range(begin, end):
        arc = np.uint32(k)
        reduced = cost[arc] - tree.potential[net.tail[arc]] + tree.potential[net.head[arc]]
        if reduced < best and min(net.tail[arc], net.head[arc]) >= low:
            best, entering = reduced, k
    return best, entering


@inlined
def _descend(net: Network, tree: _Forest, cost: Ints, low: int, begin: int, end: int, pivots: int) -> int:
    """Pivot until no arc from `begin` to `end` between nodes from `low` on improves. Returns pivots left.

    Blocks of arcs are searched in a scattered order, and for as long as a pivot has lately taken.
    """
    block = max(16, int(math.sqrt(end - begin)))
    blocks = (end - begin + block - 1) // block
    stride = max(1, int(0.382 * blocks))
    while math.gcd(stride, blocks) > 1:
        stride += 1
    at = effort = 0
    while pivots > 0:
        if interrupted():
            return 0
        best = arc = seen = 0
        while seen < blocks and not (best and seen * block >= effort):
            first = begin + at * block
            best, arc = _steepest(net, tree, cost, low, first, min(first + block, end), best, arc)
            at, seen = (at + stride) % blocks, seen + 1
        if not best:
            break
        scarce = (seen - 4) * block > effort
        while best and pivots > 0:
            moved = _pivot(tree, arc, net.tail[arc], net.head[arc], best, 0, True)
            effort, pivots, best = effort + (moved - effort) // 8, pivots - 1, 0
            if scarce:  # the next improvement is then most likely beside this one
                best, arc = _steepest(net, tree, cost, low, max(begin, arc - block), min(end, arc + block), 0, 0)
    return pivots


@inlined
def _open(net: Network, tree: _Forest, pending: Ints, low: int, high: int) -> None:
    """Start a stretch afresh: its flow goes through the root, at a cost that drives it out again."""
    for arc in range(net.first[low], net.first[high]):
        tail, head = net.tail[arc], net.head[arc]
        if pending[arc] and min(tail, head) >= low:
            tree.flow[tail] += pending[arc]
            tree.flow[head] += pending[arc]
            tree.up[head], tree.potential[head], pending[arc] = False, -(1 << COST_BITS), 0


@inlined
def _join(net: Network, tree: _Forest, cost: Ints, pending: Ints, low: int, seam: int, high: int) -> None:
    """Bring the flow that crosses `seam` into the basis."""
    for arc in range(net.first[seam], net.first[high]):
        tail, head = net.tail[arc], net.head[arc]
        if pending[arc] and min(tail, head) >= low and not interrupted():
            reduced = cost[arc] - tree.potential[tail] + tree.potential[head]
            _pivot(tree, arc, tail, head, reduced, pending[arc], reduced < 0)
            pending[arc] = 0


@inlined
def _optimise(
    net: Network, tree: _Forest, cost: Ints, pending: Ints, length: int, reach: int, pivots: int, patience: int
) -> bool:
    """Make `tree` an optimal basis, from stretches of `length` nodes and the feasible flow `pending`.

    Returns False if it gave up, since one join's pivots times its nodes exceeded a `patience` above 0.
    """
    nodes = len(net.state)
    for node in range(nodes + 1):
        tree.parent[node], tree.flow[node], tree.up[node] = nodes, 0, True
        tree.depth[node], tree.potential[node] = node < nodes, 0
        _link(tree, node, node + 1 if node < nodes else 0)
    for low in range(0, nodes, length):
        high = min(low + length, nodes)
        _open(net, tree, pending, low, high)
        pivots = _descend(net, tree, cost, low, net.first[low], net.first[high], pivots)
    while length < nodes:
        for seam in range(length, nodes, 2 * length):
            low, high = seam - length, min(seam + length, nodes)
            _join(net, tree, cost, pending, low, seam, high)
            radius, left, right = 32 + 4 * reach, seam, seam
            spare = max(0, pivots - patience // (high - low)) if patience else 0
            while left > low or right < high:  # what can improve is mostly near the seam
                left, right = max(low, seam - radius), min(high, seam + radius)
                pivots = spare + _descend(net, tree, cost, low, net.first[left], net.first[right], pivots - spare)
                radius *= 4
            if spare and pivots == spare:
                return False
        length *= 2
    return True


@kernel
def _flow_reach(net: Network, flow: Ints) -> int:
    """The distance between its nodes within which a quarter of the flow stays."""
    carried, total = np.zeros(len(net.state), np.int64), 0
    for arc in range(len(flow)):
        if flow[arc]:
            carried[abs(np.int64(net.tail[arc]) - np.int64(net.head[arc]))] += flow[arc]
            total += flow[arc]
    reach = within = 0
    while within + carried[reach] < total // 4:
        within, reach = within + carried[reach], reach + 1
    return reach


@network_kernel
def simplex_ends(
    start: int,
    stop: int,
    net: Network,
    payoffs: Floats,
    unsolved: Flags,
    feasible_flows: Ints,
    unit: float,
    pivots: int,
    patience: int,
    flows: Floats,
    potentials: Floats,
) -> None:
    """Minimise ± `payoffs` (1 or B, 1 or 2, E) over flows with the marginals of `feasible_flows` (B, 1 or 2, E).

    Task 2b is the lower end of item b and task 2b + 1 its upper end. For each task that is `unsolved` (B,2), clears
    that flag and fills `flows` (B,2,E), which must be zero, and `potentials` (B,2,N), both in the relation's order.
    After `pivots` pivots a task stops where it is, and the certificate check refuses it. A task that runs out of
    `patience` is left unsolved.
    """
    nodes = len(net.state)
    links, wide = np.empty((4, nodes + 1), np.uint32), np.empty((3, nodes + 1), np.int64)
    up = np.empty(nodes + 1, np.bool_)
    tree = _Forest(links[0], links[1], wide[0], up, wide[1], links[2], links[3], wide[2])
    cost, pending = np.empty(len(net.edge), np.int64), np.empty(len(net.edge), np.int64)
    for task in range(start, stop):
        item, end = divmod(task, 2)
        if not unsolved[item, end]:
            continue
        payoff = payoffs[item % len(payoffs), end % payoffs.shape[1]]
        feasible_flow = feasible_flows[item, end % feasible_flows.shape[1]]
        scale, ties = integer_costs(net, payoff, end, cost), 0
        for arc in range(len(cost)):
            pending[arc] = feasible_flow[arc]
            ties += payoff[arc] == payoff[arc - 1]
        if net.along_edge:  # the further from the edge the mass lies, the less stretches gain
            reach = _flow_reach(net, pending)
            length = 32 + 8 * reach
        else:  # tied costs make long chains of pivots, which short stretches cut; otherwise seams cost more
            reach = net.reach
            length = (32 + 4 * reach) * (1 if 4 * ties > len(cost) else 8)
        if not _optimise(net, tree, cost, pending, length, reach, pivots, patience):
            continue
        unsolved[item, end] = False
        for node in range(nodes):
            if tree.parent[node] != nodes:
                flows[item, end, net.edge[tree.arc[node]]] = tree.flow[node] * unit
        write_potentials(net, tree.potential, scale, potentials[item, end])
