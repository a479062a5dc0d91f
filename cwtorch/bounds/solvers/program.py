"""The coupling program, as the arrays that every solver takes and returns."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cwtorch.bounds.inputs import Flags, Floats, Ints

Index = NDArray[np.uint32]  # unsigned, so that Numba does not test each subscript for a negative value


class Support(Protocol):
    """The E cells that may carry mass, of a table with an axis for each of R regimes. A `Relation` has two."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def cells(self) -> Sequence[Ints]:
        """For each regime, (E,) its state in each cell."""

    def __len__(self) -> int: ...


def nodes_of(cells: Sequence[Ints], shape: tuple[int, ...]) -> Index:
    """(R,E) the states of each cell, numbered on from one regime to the next."""
    nodes = np.empty((len(shape), len(cells[0])), np.uint32)
    for regime, states in enumerate(cells):
        nodes[regime] = states
        if regime:
            nodes[regime] += sum(shape[:regime])
    return nodes


class Program(NamedTuple):
    """B sets of plans π ≥ 0 on `support`: Σπ = 1, low ≤ marginals ≤ high, and weights·π ≤ limits.

    Marginals and potentials list the states of one regime after another, N in all.
    """

    support: Support
    low: Floats  # (B,N)
    high: Floats  # (B,N); `low` itself where the marginals are known
    weights: Floats  # (C,E), each row at most 1 in size
    limits: Floats  # (B,C)

    @classmethod
    def flow(cls, support: Support, low: Floats, high: Floats) -> "Program":
        """A program with no constraints beyond support and marginals."""
        return cls(support, low, high, np.empty((0, len(support))), np.empty((len(low), 0)))

    @property
    def exact(self) -> bool:
        return self.low is self.high

    @property
    def nodes(self) -> Index:
        return nodes_of(self.support.cells, self.support.shape)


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
