"""Programs that are pure flows: whether they are feasible, and their two ends."""

import math
import warnings
from typing import Any

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats, Ints
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.solvers.certificate import prove_cut, tighten
from cwtorch.bounds.solvers.interior import move_towards_optimum
from cwtorch.bounds.solvers.max_flow import max_flows
from cwtorch.bounds.solvers.network import edge_positions, network
from cwtorch.bounds.solvers.primal_dual import primal_dual_ends
from cwtorch.bounds.solvers.program import Program, Solution, nodes_of
from cwtorch.bounds.solvers.simplex import simplex_ends
from cwtorch.errors import SolverError
from cwtorch_kernels.jit import Kernel, run_ranges

ROUNDING = 1e-12
"""A deficiency up to this is float64's rounding, and counts as none."""

_PRIMAL_DUAL_NODES = 256  # with fewer, the simplex is as fast
_PRIMAL_DUAL_PHASES = 24


class Transport:
    """A relation and marginals as a transport problem, with its maximum flow.

    Intervals for the marginals are a transport problem too. Row y supplies high(y), and may shed up to
    high(y) − low(y) into a column of its own; one more row fills those columns with 1 − Σ low, which leaves
    exactly mass 1 for the relation. The columns are treated alike.

    Args:
        favoured: cells that will be far cheaper than the rest, and so should decide the order of the nodes.

    Attributes:
        deficiency: (B,) the least mass that a plan must put outside the relation.
        blocked: (B,K₀) a set of rows that attains it, where the marginals are exact.
        carried: (B,N) the marginals of the maximum flow.
    """

    def __init__(self, relation: Relation, low: Floats, high: Floats, favoured: Relation | None = None) -> None:
        self.program = Program.flow(relation, low, high)
        self.rows, self.cols, self.shape, masses = relation.rows, relation.cols, relation.shape, low
        # With priced cells or narrow intervals, laws far from a relation's edge are solved faster breadth-first.
        near_only = favoured is not None or (not self.program.exact and high.sum() < 2.04 * len(high))
        cells = relation if favoured is None else favoured
        positions = edge_positions(cells.rows, cells.cols, self.shape, high, near_only=near_only)
        if not self.program.exact:
            (k0, k1), spare = relation.shape, high - low
            y0, y1, hub = np.arange(k0), np.arange(k1), k0 + k1
            self.rows = np.concatenate([self.rows, y0, 0 * y0 + hub, k0 + y1, k0 + y1])
            self.cols = np.concatenate([self.cols, k1 + y0, k1 + y0, y1, 0 * y1 + hub])
            self.shape = (hub + 1, hub + 1)
            fill0, fill1 = ((1 - part.sum(1, keepdims=True)).clip(min=0) for part in (low[:, :k0], low[:, k0:]))
            masses = np.hstack([high[:, :k0], spare[:, k0:], fill0, high[:, k0:], spare[:, :k0], fill1])
            if positions is not None:  # each state's own spare node lies beside it, and the hubs come last
                last = [positions.max() + 1]
                positions = np.concatenate([positions, last, positions[k0:], positions[:k0], last])
        self.net = network(self.rows, self.cols, self.shape, positions)
        self.unit = math.ldexp(1.0, math.frexp(masses.sum(1).max(initial=1))[1] - 62)
        self.flows, cut = np.zeros((len(low), len(self.rows)), np.int64), np.empty(masses.shape, bool)
        run_ranges(max_flows, len(low), 8 * self.flows.size, self.net, masses, self.unit, self.flows, cut)
        value, self.carried = prove_cut(self.net, masses, self.unit, self.flows, cut)
        self.deficiency: Floats = np.where(value > ROUNDING, value, 0)
        self.blocked: Flags = cut[:, : relation.shape[0]] & (value > ROUNDING)[:, None]

    def solve(self, payoffs: Floats, feasible: Flags, solver: str, max_iterations: int) -> Solution:
        """Both ends of the `feasible` items for `payoffs` (1 or B, 1 or 2, E), by the "simplex" or the "pot" solver."""
        count, edges = len(feasible), payoffs.shape[-1]
        if not self.program.exact:
            payoffs = np.pad(payoffs, [(0, 0), (0, 0), (0, len(self.rows) - edges)])
        flows, potentials = np.zeros((count, 2, len(self.rows))), np.zeros((count, 2, sum(self.shape)))
        if solver == "pot":
            for item, end in np.argwhere(np.stack([feasible, feasible], 1)):
                cost = (1 - 2 * end) * payoffs[item % len(payoffs), end % payoffs.shape[1]]
                flows[item, end], potentials[item, end] = self._pot(self.carried[item], cost, max_iterations)
        else:
            self._solve_natively(payoffs, feasible, max_iterations, flows, potentials)
        if not self.program.exact:
            (k0, k1), half = self.program.support.shape, self.shape[0]
            f, g = potentials[..., :half], potentials[..., half:]
            potentials = np.concatenate([f[..., :k0] - f[..., -1:], g[..., :k1] - g[..., -1:]], axis=-1)
        flows = np.ascontiguousarray(flows[..., :edges])
        return Solution(flows, potentials, np.empty((count, 2, 0)), feasible)

    def _solve_natively(self, payoffs: Floats, feasible: Flags, pivots: int, flows: Floats, potentials: Floats) -> None:
        """Fill `flows` and `potentials`. Each method leaves to the next the ends that it is not suited to."""
        net, unsolved, starts = self.net, feasible.repeat(2).reshape(-1, 2), self.flows[:, None]
        nodes = len(net.state)

        def run(method: Kernel, starts: Ints, *rest: Any) -> None:
            run_ranges(method, unsolved.size, 64 * flows.size, net, payoffs, unsolved, starts, *rest)

        if nodes >= _PRIMAL_DUAL_NODES and net.has_short_paths:
            run(primal_dual_ends, starts, self.unit, min(pivots, _PRIMAL_DUAL_PHASES), flows, potentials)
        # A join may cost about as much as the interior-point steps, whose price grows with the square of the reach.
        patience = (200 + net.reach**2 // 2) * nodes if net.is_narrow else 0
        run(simplex_ends, starts, self.unit, pivots, patience, flows, potentials)
        if patience and unsolved.any():
            starts = starts.repeat(2, axis=1)
            run(move_towards_optimum, starts)
            run(simplex_ends, starts, self.unit, pivots, 0, flows, potentials)

    def _pot(self, masses: Floats, cost: Floats, max_iterations: int) -> tuple[Floats, Floats]:
        import ot  # `Solver` has checked that it is installed
        from scipy.sparse import coo_matrix

        # POT prices its artificial arcs from the largest cost, so costs are moved into [1, 2].
        offset, scale = cost.min(), np.ptp(cost)
        matrix = coo_matrix(((cost - offset) / (scale or 1) + 1, (self.rows, self.cols)), shape=self.shape)
        supply, demand = np.split(masses, [self.shape[0]])
        with warnings.catch_warnings(action="ignore"):  # the same words are in the error below
            plan, log = ot.emd(supply, demand, matrix, numItermax=min(max_iterations, 2**31 - 1), log=True)
        if log["warning"]:
            raise SolverError(f"POT failed: {log['warning']}")
        potentials = np.concatenate([(log["u"] - 1) * scale + offset, log["v"] * scale])
        nodes = nodes_of((self.rows, self.cols), self.shape)
        tighten(nodes, cost, potentials, masses == 0)  # POT skips empty states
        return np.asarray(plan.tocsr()[self.rows, self.cols]).ravel(), potentials
