"""Fits a batch of pairs, each over all its strata. `reference.py` describes the arguments."""

import math
from collections.abc import Callable

import numpy as np

from cwtorch_kernels.buffers import View, array_at
from cwtorch_kernels.jit import Launch, specialised
from cwtorch_kernels.minimax.cpu_search import Tree, copy, grade, rank, repair
from cwtorch_kernels.minimax.cpu_solver import Stratum, Work, quadratic, routine, solve
from cwtorch_kernels.minimax.reference import RESOLUTION, Array, Fit, Problem, Strata
from cwtorch_kernels.threads import interrupted


@routine
def _root(square: float) -> float:
    return math.sqrt(square) if square > RESOLUTION**2 else 0.0


@routine
def _stratum(strata: Strata, forms: Array, q: int) -> Stratum:
    return Stratum(forms[q], strata.walls[q], strata.reach[q], strata.sizes[q, 0], strata.sizes[q, 1])


@routine
def _lift(grams: Array, lifts: Array, size: int, divisor: float, form: Array, row: Array) -> bool:
    """form = Σ liftsᵀ · grams · lifts / divisor. Gives whether that is finite."""
    check = 0.0
    for i in range(size):
        for j in range(size):
            form[i, j] = 0.0
    for g in range(len(grams)):
        for p in range(grams.shape[1]):
            check += grams[g, p, p]
            for j in range(size):
                row[j] = 0.0
            for k in range(grams.shape[1]):
                for j in range(size):
                    row[j] += grams[g, p, k] * lifts[g, k, j]
            for i in range(size):
                if lifts[g, p, i] != 0:
                    scale = lifts[g, p, i] / divisor
                    for j in range(size):
                        form[i, j] += scale * row[j]
    return check < 1e150


@routine
def _local(
    strata: Strata,
    forms: Array,
    costs: Array,
    active: Array,
    action_scales: Array,
    exceptions: int,
    work: Work,
    tree: Tree,
) -> float:
    """The (s+1)-th largest of each role's least cost. A role is left as soon as it is known to be below that."""
    count, roles = costs.shape
    floors, first, bar = tree.costs, 0, 0.0
    for r in range(roles):
        floors[r], tree.ranked[r] = math.inf, 0.0
        for q in range(count):
            floors[r] = costs[q, r] if costs[q, r] < floors[r] else floors[r]
        first = r if floors[r] > floors[first] else first
    for turn in range(roles):
        r = work.chosen[0] = (first + turn) % roles
        for q in range(count):
            if active[r] and floors[r] > bar and not math.isnan(costs[q, r]):
                limits = max(bar * action_scales[q], RESOLUTION) ** 2, (floors[r] * action_scales[q]) ** 2
                floors[r] = min(
                    floors[r], _root(solve(_stratum(strata, forms, q), 1, *limits, work)[1]) / action_scales[q]
                )
        bar = rank(floors[r], tree.ranked, exceptions)
    return bar


@routine
def _repair(
    strata: Strata,
    forms: Array,
    problem: Problem,
    b: int,
    threshold: float,
    budget: int,
    fit: Fit,
    work: Work,
    tree: Tree,
) -> None:
    """(9) over the allowed strata, from the best one on, so that most of the others are dismissed early."""
    count, roles = fit.costs.shape[1:]
    least, most, first, point = roles, roles, 0, tree.points[2]
    for q in range(count):
        if problem.allowed[b, q] and (not problem.allowed[b, first] or fit.bounds[b, q, 1] < fit.bounds[b, first, 1]):
            first = q
    fit.repairs[b, 2] = first
    copy(fit.points[b, first], fit.repair_points[b])
    for turn in range(count):
        q = (first + turn) % count
        if most and problem.allowed[b, q] and fit.bounds[b, q, 1] < math.inf:
            copy(fit.points[b, q], point)
            goal = max(threshold * problem.action_scales[q], RESOLUTION) ** 2
            low, high = repair(_stratum(strata, forms, q), problem.active[b], goal, most, budget, point, work, tree)
            least = min(least, low)
            if high < most:
                most, fit.repairs[b, 2] = high, q
                copy(point, fit.repair_points[b])
    fit.repairs[b, 0], fit.repairs[b, 1] = least, most


@routine
def _grades(
    strata: Strata, forms: Array, problem: Problem, b: int, exceptions: int, fit: Fit, work: Work, tree: Tree
) -> None:
    active = problem.active[b]
    for q in range(len(forms)):
        stratum, costs, z = _stratum(strata, forms, q), fit.costs[b, q], fit.points[b, q]
        counted, sound, z[0] = 0, True, 1.0
        for r in range(len(active)):
            counted += active[r]
            grams, divisor = problem.grams[b, q, r], problem.divisors[b, r]
            if active[r] and not _lift(grams, strata.lifts[q], stratum.size, divisor, forms[q, r], work.point):
                costs[r], fit.proofs[b, q, r], sound = math.nan, sound, False
        bounds = math.inf, math.inf
        if sound and counted > exceptions:
            bounds = grade(stratum, active, exceptions, z, fit.weights[b, q], work, tree)
            copy(tree.flags[0], fit.proofs[b, q])
        for end in range(2):
            fit.bounds[b, q, end] = _root(bounds[end]) / problem.action_scales[q]
        for r in range(len(active)):
            if active[r] and costs[r] == 0:
                costs[r] = _root(quadratic(forms[q, r], z, 0, stratum.size)) / problem.action_scales[q]


def _scratch(count: int, roles: int, faces: int, size: int) -> tuple[int, ...]:
    """Words for the forms, then for each field of a `Work` and of a `Tree`."""
    total = roles + faces
    work = roles, size, total, size, total * size, 7 * total, 3 * (size + 1), size * (size + 1), size + 1
    tree = roles, (roles + 1) * (size + 2), roles, roles, roles, 3 * size
    return count * roles * size * size, *work, *tree


@specialised
def _kernel() -> Callable[..., None]:
    def fit_pairs(
        start: int, stop: int, at: View, strata: Strata, problem: Problem, settings: tuple[int, float, int], fit: Fit
    ) -> None:
        (exceptions, threshold, budget), (count, roles) = settings, fit.costs.shape[1:]
        size, total = strata.walls.shape[2], roles + strata.walls.shape[1]
        forms = array_at(at[0], (count, roles, size, size), np.float64)
        work = Work(
            chosen=array_at(at[1], (roles,), np.int64),
            point=array_at(at[2], (size,), np.float64),
            weights=array_at(at[3], (total,), np.float64),
            anchor=array_at(at[4], (size,), np.float64),
            slopes=array_at(at[5], (total, size), np.float64),
            lines=array_at(at[6], (7, total), np.float64),
            vectors=array_at(at[7], (3, size + 1), np.float64),
            matrix=array_at(at[8], (size, size + 1), np.float64),
            support=array_at(at[9], (size + 1,), np.int64),
        )
        tree = Tree(
            states=array_at(at[10], (roles,), np.int8),
            cores=array_at(at[11], (roles + 1, size + 2), np.int64),
            costs=array_at(at[12], (roles,), np.float64),
            ranked=array_at(at[13], (roles,), np.float64),
            flags=array_at(at[14], (4, roles), np.bool_),
            points=array_at(at[15], (3, size), np.float64),
        )
        both = array_at(at[1], ((at[15] - at[1]) // 8 + 3 * size,), np.int64)
        for b in range(start, stop):
            if interrupted():
                return
            for word in range(len(both)):  # so that a pair's fit does not depend on the pair before it
                both[word] = 0
            _grades(strata, forms, problem, b, exceptions, fit, work, tree)
            if budget:
                costs, active = fit.costs[b], problem.active[b]
                fit.local[b] = _local(strata, forms, costs, active, problem.action_scales, exceptions, work, tree)
                _repair(strata, forms, problem, b, threshold, budget, fit, work, tree)

    return fit_pairs


def fit(strata: Strata, problem: Problem, exceptions: int, threshold: float = 0, budget: int = 0) -> Fit:
    """Solve every stratum of every pair. `budget` is the solves for each repair; with 0, no diagnostics are made."""
    pairs, count, roles = problem.grams.shape[:3]
    _, faces, size = strata.walls.shape
    table, new = (pairs, count, roles), np.zeros
    outputs = new(table), new((pairs, count, size)), new((pairs, count, 2)), new(table), new(table, bool)
    result = Fit(*outputs, new(pairs), new((pairs, 3), np.int64), new((pairs, size)))
    problem = Problem(*(np.require(array, requirements=["C", "W"]) for array in problem))
    work = 200 * pairs * count * (roles + faces) * size**2
    launch = Launch(_kernel(), pairs, work, _scratch(count, roles, faces, size), chunk=1)
    launch(strata, problem, (exceptions, float(threshold), budget), result)
    return result
