"""The coupling program, as the arrays that every solver takes and returns."""

from typing import NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.relation import Relation


class Program(NamedTuple):
    """B sets of plans π ≥ 0 on `support`: Σπ = 1, low ≤ marginals ≤ high, and weights·π ≤ limits.

    Marginals and potentials list the K₀ rows and then the K₁ columns, N in all.
    """

    support: Relation
    low: Floats  # (B,N)
    high: Floats  # (B,N); `low` itself where the marginals are known
    weights: Floats  # (C,E), each row at most 1 in size
    limits: Floats  # (B,C)

    @classmethod
    def flow(cls, support: Relation, low: Floats, high: Floats) -> "Program":
        """A program with no constraints beyond support and marginals."""
        return cls(support, low, high, np.empty((0, len(support))), np.empty((len(low), 0)))

    @property
    def exact(self) -> bool:
        return self.low is self.high


class Solution(NamedTuple):
    """A solver's claim. End 0 minimises the payoff, and end 1 minimises its negative."""

    flows: Floats  # (B,2,E)
    potentials: Floats  # (B,2,N)
    prices: Floats  # (B,2,C)
    feasible: Flags  # (B,)

    @classmethod
    def blank(cls, program: Program, feasible: Flags) -> "Solution":
        sizes = len(program.support), program.low.shape[1], len(program.weights)
        flows, potentials, prices = (np.zeros((len(feasible), 2, size)) for size in sizes)
        return cls(flows, potentials, prices, feasible.copy())
