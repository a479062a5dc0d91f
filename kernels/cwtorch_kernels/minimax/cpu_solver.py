"""One program: the least, over a polytope, of the largest of some convex quadratics.

A point is z = (1, x), and x = 0 lies inside the polytope. A role's squared cost is zᵀFz. The method is Mehrotra's
primal-dual one on (t, x): minimise t with t − zᵀFz ≥ 0 for each role and face·z ≥ 0 for each face. No answer rests
on its convergence: the upper bound is the value at a point of the polytope, and the lower one is weak duality.
"""

import math
from typing import NamedTuple, cast

from numba.extending import register_jitable

from cwtorch_kernels.internals import numba_options
from cwtorch_kernels.jit import F
from cwtorch_kernels.minimax.reference import Array

GAP = 1e-10
"""A solve stops when its bounds on the cost, not its square, are this close."""
SPARSE_GAP = 2e-8
"""What may be given up of the lower bound to prove it with fewer roles."""
STEPS = 50, 150
"""Bold steps, and cautious ones from a fresh start if those fail."""


def routine(function: F) -> F:
    """A function that kernels call. Sums may be reordered, but NaN and infinity keep their meaning.

    Unlike `njit`, this compiles it once, and not again for each constant that a caller passes.
    """
    options = {"error_model": "numpy", **numba_options(no_cfunc_wrapper=True, _nrt=False)}
    return cast(F, register_jitable(fastmath={"reassoc", "contract"}, **options)(function))


class Stratum(NamedTuple):
    """Arrays may be longer than `size` and `faces` say."""

    forms: Array
    """(M,N,N): each role's F."""
    walls: Array
    """(K,N): the faces."""
    reach: Array
    """(2,N): a box that holds the polytope."""
    size: int
    """The length of z."""
    faces: int


class Work(NamedTuple):
    """One thread's memory for solves. Constraints are the chosen roles, then the faces."""

    chosen: Array
    """(M,): the roles of the next solve."""
    point: Array
    """(N,): the best point of the last solve."""
    weights: Array
    """(M+K,): the multipliers of its lower bound, which hold at `anchor`."""
    anchor: Array
    slopes: Array
    """(M+K,N): each constraint's gradient in (t, x)."""
    lines: Array
    """(7,M+K): values, slacks, multipliers, their steps, and the two right-hand sides."""
    vectors: Array
    """(3,N+1)."""
    matrix: Array
    """(N,N+1)."""
    support: Array
    """(N+1,) integers."""


@routine
def quadratic(form: Array, z: Array, first: int, size: int) -> float:
    total = 0.0
    for i in range(first, size):
        row = 0.0
        for j in range(first, size):
            row += form[i, j] * z[j]
        total += row * z[i]
    return total


@routine
def _linearise(stratum: Stratum, count: int, z: Array, work: Work) -> float:
    """Fill in each constraint's value and gradient at z. Gives the largest squared cost."""
    forms, walls, _, size, faces = stratum
    values, slopes, largest = work.lines[0], work.slopes, 0.0
    for r in range(count):
        form, value = forms[work.chosen[r]], 0.0
        for i in range(size):
            row = 0.0
            for j in range(size):
                row += form[i, j] * z[j]
            slopes[r, i] = -2 * row
            value += row * z[i]
        slopes[r, 0], values[r], largest = 1.0, value, max(largest, value)
    for k in range(faces):
        value = 0.0
        for j in range(size):
            slopes[count + k, j] = walls[k, j]
            value += walls[k, j] * z[j]
        slopes[count + k, 0], values[count + k] = 0.0, value
    return largest


@routine
def _dual_bound(stratum: Stratum, count: int, z: Array, weights: Array, cut: float, work: Work) -> float:
    """The Lagrangian's tangent plane at z, at its lowest in the box. Roles that weigh less than `cut` are left out."""
    size, values, pull, bound = stratum.size, work.lines[0], work.vectors[2], 0.0
    for j in range(size):
        pull[j] = 0.0
    for r in range(count + stratum.faces):
        if r >= count or weights[r] >= cut:
            bound += weights[r] * (values[r] if r < count else -values[r])
            for j in range(size):
                pull[j] += weights[r] * work.slopes[r, j]
    for j in range(1, size):
        bound -= pull[j] * (stratum.reach[1 if pull[j] > 0 else 0, j] - z[j])
    return float(bound / pull[0]) if bound > 0 else 0.0


@routine
def _factorise(stratum: Stratum, count: int, work: Work) -> None:
    """Cholesky factor of the Newton system, with the reciprocals of its diagonal."""
    size, matrix, slopes = stratum.size, work.matrix, work.slopes
    slacks, duals = work.lines[1], work.lines[2]
    for i in range(size):
        for j in range(size):
            matrix[i, j] = 0.0
    for r in range(count):
        form, curved, stiff = stratum.forms[work.chosen[r]], 2 * duals[r], duals[r] / slacks[r]
        matrix[0, 0] += stiff
        for i in range(1, size):
            along = stiff * slopes[r, i]
            matrix[i, 0] += along
            for j in range(1, i + 1):
                matrix[i, j] += curved * form[i, j] + along * slopes[r, j]
    for r in range(count, count + stratum.faces):
        stiff = duals[r] / slacks[r]
        for i in range(1, size):
            if slopes[r, i] != 0:
                for j in range(1, i + 1):
                    matrix[i, j] += stiff * slopes[r, i] * slopes[r, j]
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = rest * matrix[j, j]
            else:  # a pivot lost to rounding marks a direction that changes no cost, so the step leaves it alone
                matrix[i, i] = 1 / math.sqrt(rest) if rest > 4e-16 * matrix[i, i] else 0.0


@routine
def _direction(size: int, total: int, work: Work) -> float:
    """Solve for the steps of point, slacks and multipliers. Gives the longest length that keeps those positive."""
    lines, matrix, slopes, step = work.lines, work.matrix, work.slopes, work.vectors[1]
    slacks, duals, residuals, targets = lines[1], lines[2], lines[5], lines[6]
    for j in range(size):
        step[j] = -1.0 if j == 0 else 0.0
    for r in range(total):
        push = (targets[r] - duals[r] * residuals[r]) / slacks[r]
        for j in range(size):
            step[j] += push * slopes[r, j]
    for i in range(size):
        rest = step[i]
        for j in range(i):
            rest -= matrix[i, j] * step[j]
        step[i] = rest * matrix[i, i]
    for i in range(size - 1, -1, -1):
        step[i] *= matrix[i, i]
        for j in range(i):
            step[j] -= matrix[i, j] * step[i]
    speed = 1e-3
    for r in range(total):
        change = residuals[r]
        for j in range(size):
            change += slopes[r, j] * step[j]
        lines[3, r], lines[4, r] = change, (targets[r] - duals[r] * change) / slacks[r] - duals[r]
        speed = max(speed, -change / slacks[r], -lines[4, r] / duals[r])
    return 1 / speed


@routine
def _advance(stratum: Stratum, count: int, level: float, bold: bool, work: Work) -> float:
    """One predictor-corrector step from t = `level`. Gives the new t."""
    lines, z, step, total = work.lines, work.vectors[0], work.vectors[1], count + stratum.faces
    values, slacks, duals, residuals, targets = lines[0], lines[1], lines[2], lines[5], lines[6]
    _factorise(stratum, count, work)
    gap = after = 0.0
    for r in range(total):
        residuals[r], targets[r] = level - values[r] - slacks[r] if r < count else 0.0, 0.0
        gap += slacks[r] * duals[r]
    length = min(_direction(stratum.size, total, work), 1.0)
    for r in range(total):
        after += (slacks[r] + length * lines[3, r]) * (duals[r] + length * lines[4, r])
    shrink = max((after / gap) ** 3, 1e-4 if bold else 0.3)
    for r in range(total):
        targets[r] = shrink * gap / total - (length * lines[3, r] * lines[4, r] if bold else 0.0)
    for r in range(count):  # a role's slack also loses the curvature of its cost along the step
        residuals[r] -= length * quadratic(stratum.forms[work.chosen[r]], step, 1, stratum.size)
    length = min((max(0.95, 1 - 10 * shrink) if bold else 0.7) * _direction(stratum.size, total, work), 1.0)
    for r in range(total):
        slacks[r] += length * lines[3, r]
        duals[r] += length * lines[4, r]
    for j in range(1, stratum.size):
        z[j] += length * step[j]
    return float(level + length * step[0])


@routine
def solve(stratum: Stratum, count: int, floor: float, ceiling: float, work: Work) -> tuple[float, float]:
    """Bounds on the least largest squared cost of `work.chosen[:count]`; `work.point` attains the upper one.

    It stops early once the value is known to be at most `floor`, or above `ceiling`.
    """
    size, total, z = stratum.size, count + stratum.faces, work.vectors[0]
    values, slacks, duals = work.lines[0], work.lines[1], work.lines[2]
    lower, upper, level, noise = -1.0, math.inf, 0.0, 0.0
    for attempt in range(2):
        for j in range(size):
            z[j] = 1.0 if j == 0 else 0.0
        for iteration in range(STEPS[attempt]):
            largest = _linearise(stratum, count, z, work)
            if iteration == 0:
                level, noise = 1.5 * largest + 1e-20, 4e-16 * largest + 1e-20
                for r in range(total):
                    slacks[r] = level - values[r] if r < count else values[r]
                    duals[r] = 1 / count if r < count else largest / (count * slacks[r]) + 1e-20
            if largest < upper and not math.isnan(z[size - 1]):
                upper = largest
                for j in range(size):
                    work.point[j] = z[j]
            bound = _dual_bound(stratum, count, z, duals, 0.0, work)
            if bound > lower:
                lower = bound
                for j in range(size):
                    work.anchor[j] = z[j]
                for r in range(total):
                    work.weights[r] = duals[r]
            wanted, gap = 2 * GAP * math.sqrt(upper) + noise, 0.0
            if upper <= floor or lower > ceiling or upper - lower <= wanted:
                return min(lower, upper), upper
            for r in range(total):
                gap += slacks[r] * duals[r]
            if not gap > 1e-4 * wanted:
                break
            level = _advance(stratum, count, level, attempt == 0, work)
        if math.sqrt(upper) - math.sqrt(lower) <= SPARSE_GAP:
            break
    return min(lower, upper), upper


@routine
def _dependency(size: int, count: int, work: Work) -> int:
    """Find weighted roles whose gradients are dependent: how many, with their coefficients in `work.vectors[1]`."""
    matrix, mix, found = work.matrix, work.vectors[1], 0
    for r in range(count):
        if work.weights[r] > 0 and found <= size:
            work.support[found] = r
            for i in range(size):
                matrix[i, found] = work.slopes[r, i]
            found += 1
    for column in range(found):
        pivot, largest = column, 0.0
        for i in range(column, size):
            if abs(matrix[i, column]) > largest:
                pivot, largest = i, abs(matrix[i, column])
        if largest <= 1e-15:
            for i in range(column):
                mix[i] = -matrix[i, column]
            mix[column] = 1.0
            return column + 1
        scale = 1 / matrix[pivot, column]
        for j in range(column, found):
            held = matrix[pivot, j] * scale
            matrix[pivot, j] = matrix[column, j]
            matrix[column, j] = held
        for i in range(size):
            factor = matrix[i, column]
            if i != column:
                for j in range(column, found):
                    matrix[i, j] -= factor * matrix[column, j]
    return 0


@routine
def sparsify(stratum: Stratum, count: int, lower: float, work: Work) -> float:
    """Move the last solve's weights onto at most d+1 roles, as (10) allows. Gives the bound that those prove."""
    weights, values, mix = work.weights, work.lines[0], work.vectors[1]
    _linearise(stratum, count, work.anchor, work)
    cut = 0.0
    for r in range(count):
        cut = max(cut, weights[r])
    for _ in range(8):
        if math.sqrt(_dual_bound(stratum, count, work.anchor, weights, cut, work)) >= math.sqrt(lower) - SPARSE_GAP:
            for r in range(count):
                weights[r] = weights[r] if weights[r] >= cut else 0.0
            break
        cut *= 0.03
    # Carathéodory: shift weight along a dependency, the way that does not lower the bound, until a role has none.
    for _ in range(count):
        found = _dependency(stratum.size, count, work)
        if not found:
            break
        gain, length, leaving = 0.0, math.inf, 0
        for i in range(found):
            gain += mix[i] * values[work.support[i]]
        for i in range(found):
            mix[i] = mix[i] if gain >= 0 else -mix[i]
            if mix[i] < 0 and weights[work.support[i]] < -length * mix[i]:
                length, leaving = -weights[work.support[i]] / mix[i], i
        for i in range(found):
            weights[work.support[i]] = max(weights[work.support[i]] + length * mix[i], 0.0)
        weights[work.support[leaving]] = 0.0
    return _dual_bound(stratum, count, work.anchor, weights, 0.0, work)
