"""Programs that are not flows, solved by HiGHS: those with constraints, and those of three or more regimes.

An optimal plan uses no more cells than the program has rows. So where cells are many, HiGHS is given a few of them,
and then those that its potentials show to be worth having, until none is left (column generation).
"""

from typing import Any

import highspy
import numpy as np
from scipy.sparse import csc_array, vstack

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.solvers.program import Program, Solution, Support, nodes_of
from cwtorch.errors import SolverError

# HiGHS's tolerances are absolute and stop at 1e-10, so masses and costs are scaled up to meet them.
_MASS, _COST, _TOLERANCE = 2.0**10, 2.0**14, 1e-9
_GAIN = 1e-7  # that a cell must promise to be added: above the rounding of the potentials, and 6e-12 of `_COST`
_OPTIONS = {
    "output_flag": False,
    "solver": "simplex",
    "simplex_strategy": 0,  # primal or dual, whichever suits the basis at hand
    "presolve": "off",
    "primal_feasibility_tolerance": _TOLERANCE,
    "dual_feasibility_tolerance": _TOLERANCE,
}
_FEW_CELLS, _CELLS_PER_ROW = 2000, 16  # up to either, HiGHS is given every cell at once
_PIVOTS_PER_RUN = 2000  # Ctrl-C is answered between runs
_RESTARTS = 5
_Status = highspy.HighsModelStatus


def incidence(support: Support) -> Any:
    """(N,E) the sparse matrix that takes a plan to its marginals."""
    nodes = nodes_of(support.cells, support.shape).T.ravel()
    starts = np.arange(0, len(nodes) + 1, len(support.shape))
    return csc_array((np.ones(len(nodes)), nodes, starts), shape=(sum(support.shape), len(support)))


class _Model:
    """The plans π ≥ 0 with `low` ≤ `matrix` @ π ≤ `high`, on as many of the cells as have been needed."""

    def __init__(self, matrix: Any, low: Floats, high: Floats, max_iterations: int) -> None:
        self.matrix, self.max_iterations = matrix, max_iterations
        self.highs: Any = highspy.Highs()
        for option, value in _OPTIONS.items():
            self.highs.setOptionValue(option, value)
        rows, cells = matrix.shape
        self.highs.addRows(rows, _MASS * low, _MASS * high, 0, np.zeros(rows, np.int32), [], [])
        self.cells, self.fillers = np.zeros(0, np.int64), 0
        self.random = np.random.default_rng(0)
        if cells <= max(_FEW_CELLS, _CELLS_PER_ROW * rows):
            self._add(np.arange(cells), np.zeros(cells))
        else:
            self._find_feasible_cells(np.where(high < 0, -1.0, 1.0))

    def _find_feasible_cells(self, signs: Floats) -> None:
        """Let a filler make up what each row lacks, add cells until the fillers are least, and then close them."""
        self.fillers = count = len(signs)
        each, zeros = np.arange(count, dtype=np.int32), np.zeros(count)
        self.highs.addCols(count, zeros + _COST, zeros, zeros + np.inf, count, each, each, signs)
        self._optimise(np.zeros(self.matrix.shape[1]))
        self.highs.changeColsBounds(count, each, zeros, zeros)
        self.highs.changeColsCost(count, each, zeros)

    def _add(self, cells: Ints, cost: Floats) -> None:
        columns, zeros = self.matrix[:, cells], np.zeros(len(cells))
        entries = columns.nnz, columns.indptr[:-1], columns.indices, columns.data
        self.highs.addCols(len(cells), cost[cells], zeros, zeros + np.inf, *entries)
        self.cells = np.concatenate([self.cells, cells])

    def _optimise(self, cost: Floats) -> bool:
        """Minimise `cost` over all cells. Returns whether the program is feasible."""
        pivots, best, restarts = self.max_iterations, np.inf, _RESTARTS
        while True:
            self.highs.setOptionValue("simplex_iteration_limit", min(pivots, _PIVOTS_PER_RUN))
            self.highs.run()
            status, pivots = self.highs.getModelStatus(), pivots - self.highs.getInfo().simplex_iteration_count
            if status == _Status.kIterationLimit and pivots > 0:
                continue
            if status in (_Status.kSolveError, _Status.kUnknown) and restarts:  # a nearly singular basis
                self.highs.clearSolver()
                restarts -= 1
                continue
            if status == _Status.kInfeasible:
                return False
            if status != _Status.kOptimal:
                words = self.highs.modelStatusToString(status)
                raise SolverError(f"HiGHS stopped with status {words!r}. Raise max_iterations if you set it.")
            gains = np.array(self.highs.getSolution().row_dual) @ self.matrix - cost
            losses, gains[self.cells] = -gains[self.cells], 0
            better, most = np.flatnonzero(gains > _GAIN), self.matrix.shape[0]
            if not len(better):
                return True
            if len(better) > most:  # with noise, or tied cells would all be taken from a few states
                scores = gains[better] * self.random.random(len(better))
                better = better[np.argpartition(scores, -most)[-most:]]
            if (value := self.highs.getObjectiveValue()) < best - 1e-9 * abs(value):  # so that it cannot cycle
                best = value
                self._drop_dearest(losses)
            self._add(better, cost)

    def _drop_dearest(self, losses: Floats) -> None:
        """A pivot's price grows with the number of cells, so only the most promising of the unused ones stay."""
        kept = 2 * self.matrix.shape[0]
        if len(losses) > kept:
            dropped = np.flatnonzero(losses > max(np.partition(losses, kept)[kept], _GAIN))
            self.highs.deleteCols(len(dropped), (dropped + self.fillers).astype(np.int32))
            self.cells = np.delete(self.cells, dropped)

    def minimise(self, cost: Floats) -> tuple[Floats, Floats] | None:
        """The cheapest plan and the multipliers of the rows, or None if there is no plan."""
        scale = (abs(cost).max() or 1.0) / _COST
        columns = np.arange(self.fillers, self.fillers + len(self.cells), dtype=np.int32)
        self.highs.changeColsCost(len(columns), columns, cost[self.cells] / scale)
        if not self.fillers:  # the dual simplex from nothing is faster than the primal from the other end
            self.highs.clearSolver()
        if not self._optimise(cost / scale):
            return None
        plan, found = np.zeros(len(cost)), self.highs.getSolution()
        plan[self.cells] = np.array(found.col_value)[self.fillers :].clip(min=0) / _MASS
        return plan, scale * np.array(found.row_dual)


def solve(program: Program, payoffs: Floats, feasible: Flags, max_iterations: int) -> Solution:
    """Both ends for `payoffs` (1 or B, 1 or 2, E). Items that HiGHS finds infeasible are marked so."""
    solution, nodes, constraints = Solution.blank(program, feasible), program.low.shape[1], len(program.weights)
    total = np.ones(0 if program.exact else 1)  # exact marginals imply it
    others = np.vstack([program.weights, np.ones((len(total), len(program.support)))])
    matrix = vstack([incidence(program.support), csc_array(others)], format="csc")
    for item in np.flatnonzero(feasible):
        low = np.concatenate([program.low[item], np.full(constraints, -np.inf), total])
        high = np.concatenate([program.high[item], program.limits[item], total])
        model = _Model(matrix, low, high, max_iterations)
        for end in (0, 1):
            found = model.minimise((1 - 2 * end) * payoffs[item % len(payoffs), end % payoffs.shape[1]])
            if found is None:
                solution.feasible[item] = False
                break
            solution.flows[item, end], multipliers = found
            solution.potentials[item, end] = multipliers[:nodes]
            solution.prices[item, end] = -multipliers[nodes : nodes + constraints]
    return solution
