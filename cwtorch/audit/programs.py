"""The convex programs of an audit, as the host's solver takes them."""

import math
from typing import NamedTuple

import numpy as np

from cwtorch.atlas.convex import Convex
from cwtorch.atlas.domains import Array
from cwtorch.errors import InputError
from cwtorch_kernels.minimax.reference import Fit, Problem, Strata

MAX_BRANCHES = 100_000
"""The most sets of exceptions that one search may have to try."""


def strata_of(atlas: Convex, channels: int) -> tuple[Strata, Array]:
    """The atlas as the solver takes it, and the map (Q,D,N) from its points to parameters."""
    domains = atlas.domains(channels)
    charts, placements = [each.chart for each in domains], [atlas.placement(len(each), channels) for each in domains]
    sizes = np.array([chart.walls.shape[::-1] for chart in charts])
    count, (size, faces), (groups, planes, _) = len(charts), sizes.max(0), np.max([p.shape for p in placements], 0)
    lifts, embeddings = np.zeros((count, groups, planes + 1, size)), np.zeros((count, max(map(len, domains)), size))
    walls, reach = np.zeros((count, faces, size)), np.zeros((count, 2, size))
    for q, (chart, placement, (n, k)) in enumerate(zip(charts, placements, sizes, strict=True)):
        lifts[q, :, : placement.shape[1], :n] = placement @ chart.embedding
        lifts[q, :, placement.shape[1], 0] = -1  # the edit is the last plane
        embeddings[q, : len(chart.embedding), :n], walls[q, :k, :n], reach[q, :, :n] = chart
    return Strata(lifts, walls, reach, sizes), embeddings


def check_search(strata: Strata, roles: int, exceptions: int) -> None:
    size = int(strata.sizes[:, 0].max())
    fewest = min(exceptions, roles - exceptions)
    if exceptions * math.log(size) > math.log(MAX_BRANCHES) and (
        fewest > 20 or math.comb(roles, fewest) > MAX_BRANCHES
    ):
        raise InputError(
            f"exceptions was {exceptions}, and with {size - 1} parameters and {roles} roles an exact search may try "
            f"more than {MAX_BRANCHES:,} sets. Pass at most {int(math.log(MAX_BRANCHES, size))}, or use fewer roles."
        )


class Programs(NamedTuple):
    """The convex programs of a batch, on the host."""

    strata: Strata
    embeddings: Array
    problem: Problem
    exceptions: int

    def fit(self, threshold: float = 0, budget: int = 0) -> Fit:
        from cwtorch_kernels.minimax.cpu import fit

        return fit(self.strata, self.problem, self.exceptions, threshold, budget)

    def parameters(self, points: Array) -> Array:
        """From points (B,Q,N) to parameters (B,Q,D)."""
        return np.asarray((self.embeddings * points[:, :, None]).sum(3))
