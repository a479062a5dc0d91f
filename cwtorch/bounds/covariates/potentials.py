"""Each unit's potentials: the f and g with f(y) + g(y′) ≤ cost(y, y′) that give a high bound at a low variance.

With x = (f, g), the program is to maximise Σ mass·x − ½ Σ curvature·x². Without the square it is the dual of
`sharp_bounds`' program, whose answer jumps between corners as the laws change, and is unbounded if they break the
relation. The square makes the answer unique, finite and continuous in the laws.

It is solved by an active-set method. The tight cells form a forest over the states. A tree can move in one way only:
its f up and its g down by the same step. It moves to its best position, or until another cell becomes tight and joins
it to another tree. A tree at rest is cut where its flow is negative. Every step keeps the potentials feasible.
"""

import math

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch_kernels.jit import inlined, kernel, run_ranges

_TIE_BREAK = 1e-10  # payoffs of 0 and 1 make many cells tight at once, among which the method could cycle
_ROUNDING = 1e-13
_RUN = 128  # units that start from each other's answers; fixed, so that results do not depend on the threads
_LEVEL = 0.5  # the squares are taken about the middle of the costs, where they are smallest


def steady_potentials(cost: Floats, masses: Floats, laws: Floats, penalties: Floats) -> Floats:
    """(N,2,K) f and g with f(y) + g(y′) ≤ cost(y, y′), which maximise E f + E g less a multiple of each variance.

    Args:
        cost: (K,K), from 0 to about 1, and infinite outside the relation.
        masses: (N,2,K) each unit's law in the two arms, for the means. They should have a coupling in the relation.
        laws: (N,2,K) the same for the variances, with no zero.
        penalties: (N,2) what a unit of the variance of f, and of g, costs.
    """
    return maximise(cost - _LEVEL, masses, 2 * penalties[..., None] * laws) + _LEVEL / 2


def nearest_feasible(allowed: Flags, laws: Floats) -> Floats:
    """(N,2,K) the laws nearest to these in χ² distance that have a coupling on the `allowed` cells."""
    masses = (laws * (1 - maximise(np.where(allowed, 0.0, math.inf), laws, laws))).clip(min=0)
    return np.asarray(masses / masses.sum(-1, keepdims=True))


def maximise(cost: Floats, masses: Floats, curvatures: Floats) -> Floats:
    """(N,2,K) the feasible potentials x with the greatest Σ masses·x − ½ Σ curvatures·x², for positive curvatures."""
    states = len(cost)
    cost = cost - _TIE_BREAK * np.random.default_rng(0).random(cost.shape)
    order = (masses @ np.arange(states)).sum(1).argsort()  # like units in a row, as each starts from the last
    masses, curvatures = (each.reshape(-1, 2 * states)[order] for each in (masses, curvatures))
    found, runs = np.empty_like(masses), -(-len(masses) // _RUN)
    run_ranges(_maximise_runs, runs, 8 * len(masses) * states**3, cost, masses, curvatures, found)
    found[order] = found.copy()
    return np.asarray(found.reshape(-1, 2, states))


@inlined
def _tree(root: int, tight: Flags, order: Ints, parent: Ints) -> int:
    """List the nodes that tight cells join to `root`, parents first, and count them. Other nodes get the parent −1."""
    states = len(tight) // 2
    parent[:] = -1
    order[0] = parent[root] = root
    size, done = 1, 0
    while done < size:
        node = order[done]
        first = states if node < states else 0
        for other in range(first, first + states):
            if tight[node, other] and parent[other] < 0:
                order[size], parent[other] = other, node
                size += 1
        done += 1
    return size


@inlined
def _move(cost: Floats, x: Floats, step: float, tree: Ints, parent: Ints, tight: Flags) -> bool:
    """Raise the tree's f and lower its g by `step`, or until a cell becomes tight. Says whether one did."""
    states, room, near, far = len(cost), abs(step), -1, -1
    first = states if step > 0 else 0
    for node in tree:
        if (node < states) == (step > 0):
            for other in range(first, first + states):
                if parent[other] < 0:
                    slack = cost[min(node, other), max(node, other) - states] - x[node] - x[other]
                    if slack < room:
                        room, near, far = slack, node, other
    step = math.copysign(max(room, 0.0), step)
    for node in tree:
        x[node] += step if node < states else -step
    if near >= 0:
        tight[near, far] = tight[far, near] = True
    return near >= 0


@inlined
def _cut(flows: Floats, tree: Ints, parent: Ints, tight: Flags) -> bool:
    """Release the cell whose flow is most negative, given each node's marginal in `flows`. Says whether one is."""
    least, child = -_ROUNDING, -1
    for place in range(len(tree) - 1, 0, -1):
        node = tree[place]
        flows[parent[node]] -= flows[node]
        if flows[node] < least:
            least, child = flows[node], node
    if child >= 0:
        tight[child, parent[child]] = tight[parent[child], child] = False
    return child >= 0


@kernel
def _maximise_runs(start: int, stop: int, cost: Floats, masses: Floats, curvatures: Floats, found: Floats) -> None:
    for first in range(start * _RUN, stop * _RUN, _RUN):
        last = first + _RUN
        _maximise_each(cost, masses[first:last], curvatures[first:last], found[first:last])


@kernel
def _maximise_each(cost: Floats, masses: Floats, curvatures: Floats, found: Floats) -> None:
    """Nodes are the factual states and then the counterfactual ones. Each unit starts from the last one's answer."""
    states, nodes = len(cost), 2 * len(cost)
    x, flows = np.full(nodes, min(cost.min(), 0.0)), np.zeros(nodes)
    tight, resting = np.zeros((nodes, nodes), np.bool_), np.zeros(nodes, np.bool_)
    order, parent = np.zeros(nodes, np.int64), np.zeros(nodes, np.int64)
    for unit in range(len(found)):
        mass, curvature = masses[unit], curvatures[unit]
        resting[:] = False
        for _ in range(20 * nodes * nodes):  # far more than it takes; an early stop would only cost width
            root = int(resting.argmin())
            if resting[root]:
                break
            tree = order[: _tree(root, tight, order, parent)]
            slope = bend = 0.0
            for node in tree:
                slope += (mass[node] - curvature[node] * x[node]) * (1 if node < states else -1)
                bend += curvature[node]
            if _move(cost, x, slope / bend, tree, parent, tight):
                continue
            for node in tree:
                flows[node] = mass[node] - curvature[node] * x[node]
            at_rest = not _cut(flows, tree, parent, tight)
            for node in tree:
                resting[node] = at_rest
        # Only the inequality makes a bound valid, so it is enforced here whatever happened above.
        for column in range(states):
            for row in range(states):
                x[states + column] = min(x[states + column], cost[row, column] - x[row])
        for node in range(nodes):
            found[unit, node] = x[node]
