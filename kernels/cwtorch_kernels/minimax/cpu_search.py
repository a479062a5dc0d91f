"""Exceptions and repair within one stratum, by branch and bound over the roles that are active in a solve.

A core is a set of at most d+1 roles that no point fits better than the incumbent. Whatever is given up to do better
must meet every core, so the search branches on one, and stops where disjoint cores outnumber the roles left to give.
Costs are squared throughout.
"""

import math
from typing import NamedTuple

from cwtorch_kernels.minimax.cpu_solver import Stratum, Work, quadratic, routine, solve, sparsify
from cwtorch_kernels.minimax.reference import RESOLUTION, Array
from cwtorch_kernels.threads import interrupted

OPEN, KEPT, PEELED, DROPPED = range(4)
"""A role may still be given up, may not, is in a core of this node, or is out. The first two are solved for."""
SEEDS, PARTNERS = 4, 3
"""Fresh starts for a repair, and tries at a conflict for each role that it misses."""


class Tree(NamedTuple):
    """One thread's memory for searches."""

    states: Array
    cores: Array
    """(M+1,N+2): at each depth, the branch being tried, how many there are, and their roles."""
    costs: Array
    ranked: Array
    flags: Array
    """(4,M): the roles in the proof, in this node's cores, worth keeping, and explained by some point so far."""
    points: Array
    """(3,N): the incumbent of a search, the point that is being grown, and the best repair in a stratum."""


@routine
def copy(source: Array, target: Array) -> None:
    for j in range(len(source)):
        target[j] = source[j]


@routine
def rank(value: float, ranked: Array, place: int) -> float:
    """Offer a value to the heap of the `place` + 1 largest so far. Gives the least of those."""
    if value > ranked[0]:
        at, child = 0, 1
        while child <= place:
            child += child < place and ranked[child + 1] < ranked[child]
            if ranked[child] >= value:
                break
            ranked[at], at, child = ranked[child], child, 2 * child + 1
        ranked[at] = value
    return float(ranked[0])


@routine
def _tolerant(stratum: Stratum, active: Array, z: Array, exceptions: int, tree: Tree) -> float:
    """The (s+1)-th largest cost at z. All costs are left in `tree.costs`, with 0 for roles that are not active."""
    for place in range(exceptions + 1):
        tree.ranked[place] = 0.0
    for r in range(len(active)):
        tree.costs[r] = max(quadratic(stratum.forms[r], z, 0, stratum.size), 0.0) if active[r] else 0.0
        rank(tree.costs[r], tree.ranked, exceptions)
    return float(tree.ranked[0])


@routine
def _backtrack(depth: int, tree: Tree) -> int:
    """Move to the next branch, in which the roles of earlier ones are kept. Gives its depth, or 0 if there is none."""
    states = tree.states
    while depth:
        core = tree.cores[depth - 1]
        states[core[2 + core[0]]] = KEPT
        core[0] += 1
        if core[0] < core[1]:
            states[core[2 + core[0]]] = DROPPED
            break
        for i in range(core[1]):
            states[core[2 + i]] = OPEN
        depth -= 1
    return depth


@routine
def search(
    stratum: Stratum, active: Array, exceptions: int, goal: float, budget: int, work: Work, tree: Tree
) -> tuple[float, float, int, int]:
    """The least (s+1)-th largest cost; or, with a `goal` of 0 or more, only whether it is within that.

    Gives a lower bound, which `tree.flags[0]` proves; the value at `tree.points[0]`; how many disjoint cores the
    roles hold; and what is left of the `budget` of solves. Once that is spent the lower bound is 0.
    """
    states, proof, pending = tree.states, tree.flags[0], tree.flags[1]
    for r in range(len(active)):
        states[r], proof[r], pending[r] = OPEN if active[r] else DROPPED, False, False
    lower, upper, depth, disjoint = math.inf, math.inf, 0, 0
    while True:
        core, peeled, closed, weakest = tree.cores[depth], 0, False, math.inf
        core[0] = core[1] = 0
        while not closed:
            count = 0
            for r in range(len(active)):
                if states[r] <= KEPT:
                    work.chosen[count] = r
                    count += 1
            if not count:
                break
            if not budget:
                return 0.0, upper, disjoint, 0
            budget -= 1
            low, _ = solve(stratum, count, goal, math.inf, work)
            value = _tolerant(stratum, active, work.point, exceptions, tree)
            if value < upper:
                upper = value
                copy(work.point, tree.points[0])
            if upper <= goal:
                return 0.0, upper, disjoint, budget
            if interrupted():
                return 0.0, upper, disjoint, 0
            low = sparsify(stratum, count, low, work)
            if peeled and not (low > goal if goal >= 0 else math.sqrt(low) >= math.sqrt(upper) - RESOLUTION):
                break
            weakest, loose = min(weakest, low), 0
            for i in range(count):
                if work.weights[i] > 0:
                    r = work.chosen[i]
                    pending[r], proof[r] = True, proof[r] or not peeled
                    if states[r] == OPEN:
                        states[r] = PEELED
                        if not peeled:
                            core[2 + loose] = r
                        loose += 1
            if not peeled:
                core[1], lower = loose, min(lower, low)
            peeled += 1
            disjoint += depth == 0 and weakest > goal
            closed = not loose or peeled > exceptions - depth
        for r in range(len(active)):
            states[r] = OPEN if states[r] == PEELED else states[r]
            proof[r], pending[r] = proof[r] or (closed and pending[r]), False
        if goal < 0 and math.sqrt(upper) <= RESOLUTION:
            return 0.0 if exceptions else min(lower, upper), upper, disjoint, budget
        if closed:
            lower, depth = min(lower, weakest), _backtrack(depth, tree)
            if not depth:
                return min(lower, upper), upper, disjoint, budget
        else:
            states[core[2]] = DROPPED
            depth += 1


@routine
def _within(active: Array, limit: float, work: Work, tree: Tree) -> int:
    """Choose the roles whose entry in `tree.costs` is at most `limit`. Gives how many."""
    count = 0
    for r in range(len(active)):
        if active[r] and tree.costs[r] <= limit:
            work.chosen[count] = r
            count += 1
    return count


@routine
def grade(
    stratum: Stratum, active: Array, exceptions: int, point: Array, weights: Array, work: Work, tree: Tree
) -> tuple[float, float]:
    """Bounds on (5) in this stratum. Fills in the best point, and the dual weights (M,) of the roles that it keeps."""
    lower, upper, _, _ = search(stratum, active, exceptions, -1.0, -1, work, tree)
    copy(tree.points[0], point)
    count = _within(active, _tolerant(stratum, active, point, exceptions, tree), work, tree)
    if exceptions:  # without any, the only solve was this one
        sparsify(stratum, count, solve(stratum, count, -1.0, math.inf, work)[0], work)
    total = 0.0
    for i in range(count):
        total += work.weights[i]
    for i in range(count):
        weights[work.chosen[i]] = work.weights[i] / total
    return lower, upper


@routine
def _grow(stratum: Stratum, viable: Array, total: int, goal: float, work: Work, tree: Tree) -> int:
    """Move `tree.points[1]` to take in its nearest misses while it can. Gives how many of `total` roles it misses."""
    z, stride = tree.points[1], 1
    while True:
        _tolerant(stratum, viable, z, 0, tree)
        missed = total - _within(viable, goal, work, tree)
        if not missed or interrupted():
            return missed
        count = _within(viable, _tolerant(stratum, viable, z, max(missed - stride, 0), tree), work, tree)
        if solve(stratum, count, goal * (1 - 1e-9), goal, work)[1] <= goal * (1 - 1e-9) - 1e-15:
            copy(work.point, z)
            stride *= 2
        elif stride > 1:
            stride = 1
        else:
            return missed


@routine
def _conflicts(stratum: Stratum, viable: Array, goal: float, point: Array, work: Work, tree: Tree) -> int:
    """Count disjoint pairs of roles that no point fits, each with a role that `point` misses.

    One of every pair must go. For a patchwork of two parts that is often the whole proof, from solves of two roles.
    """
    missed, unpaired, pairs, failures, fresh = tree.flags[0], tree.flags[1], 0, 0, False
    _tolerant(stratum, viable, point, 0, tree)
    for r in range(len(viable)):
        missed[r], unpaired[r] = tree.costs[r] > goal, viable[r] and tree.costs[r] <= goal
    for r in range(len(viable)):
        for attempt in range(PARTNERS if missed[r] else 0):
            work.chosen[0], partner = r, -1
            if attempt == 1 or not fresh:  # rank partners by how badly they fit this role's own parameters
                solve(stratum, 1, goal, math.inf, work)
                _tolerant(stratum, unpaired, work.point, 0, tree)
                fresh = True
            for other in range(len(viable)):
                if unpaired[other] and tree.costs[other] > (goal if partner < 0 else tree.costs[partner]):
                    partner = other
            if partner >= 0:
                work.chosen[1], tree.costs[partner] = partner, 0.0
                if solve(stratum, 2, goal, goal, work)[0] > goal:
                    unpaired[partner], pairs = False, pairs + 1
                    break
            failures += attempt == PARTNERS - 1
        if failures > 2 + pairs // 2 or interrupted():
            break
    return pairs


@routine
def repair(
    stratum: Stratum, active: Array, goal: float, rival: int, budget: int, point: Array, work: Work, tree: Tree
) -> tuple[int, int]:
    """Bounds on the fewest roles that cost more than `goal`. `point` is improved until it attains the upper one.

    The work stops once `rival` roles are known to be too few.
    """
    viable, covered, hopeless, total, missed = tree.flags[2], tree.flags[3], 0, 0, 0
    _tolerant(stratum, active, point, 0, tree)
    for r in range(len(active)):
        viable[r], covered[r], work.chosen[0] = active[r], tree.costs[r] <= goal, r
        if not covered[r] and hopeless < rival and solve(stratum, 1, goal, goal, work)[0] > goal:
            viable[r], hopeless = False, hopeless + 1
        total, missed = total + viable[r], missed + (viable[r] and not covered[r])
    if not missed or hopeless >= rival:
        return hopeless, hopeless + missed
    copy(point, tree.points[1])
    for _ in range(1 + SEEDS):  # grow the given point, then the best fits of roles that nothing has explained yet
        found, seed = _grow(stratum, viable, total, goal, work, tree), -1
        if found < missed:
            missed = found
            copy(tree.points[1], point)
        for r in range(len(active)):
            covered[r] = covered[r] or tree.costs[r] <= goal
            seed = r if not covered[r] and (seed < 0 or tree.costs[r] > tree.costs[seed]) else seed
        if seed < 0:
            break
        work.chosen[0], covered[seed] = seed, True
        solve(stratum, 1, -1.0, math.inf, work)
        copy(work.point, tree.points[1])
    least = _conflicts(stratum, viable, goal, point, work, tree)
    if 3.0 ** min(missed - least, 99) > budget:  # the search could not close this gap, so it only counts cores
        budget = min(budget, missed) if 3 * least < missed else 0
    while budget and least < min(missed, rival - hopeless):
        allowed = min(missed, rival - hopeless) - 1
        lower, upper, disjoint, budget = search(stratum, viable, allowed, goal, budget, work, tree)
        least = max(least, allowed + 1 if lower > goal else disjoint)
        if upper > goal:
            break
        copy(tree.points[0], tree.points[1])
        missed = _grow(stratum, viable, total, goal, work, tree)
        copy(tree.points[1], point)
    return hopeless + min(least, missed), hopeless + missed
