"""A fitted graph, and a question that is put to it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from cwtorch.bounds import Relation
from cwtorch.scm.columns import Column, Levels
from cwtorch.scm.diagnostics import ParentOverlap, Shares
from cwtorch.scm.mechanisms import Mechanism
from cwtorch.scm.nodes import Node


@dataclass(frozen=True)
class FittedGraph:
    """`mechanisms` is in topological order, and lacks the roots.

    `overlap` and `shares` are keyed by a node and one of its parents. A file of format 1 has neither.
    """

    nodes: Mapping[str, Node]
    columns: Mapping[str, Column]
    mechanisms: Mapping[str, Mechanism]
    overlap: Mapping[tuple[str, str], ParentOverlap]
    shares: Mapping[tuple[str, str], Shares]

    def descendants(self, names: set[str]) -> set[str]:
        found: set[str] = set()
        for name in self.mechanisms:
            if name not in names and any(parent in names or parent in found for parent in self.nodes[name].parents):
                found.add(name)
        return found

    def ancestors(self, name: str, among: Collection[str]) -> list[str]:
        """Those that reach `name` through nodes of `among` alone, in topological order."""
        found = set(self.nodes[name].parents)
        for other in reversed(list(self.mechanisms)):
            if other in found and other in among:
                found.update(self.nodes[other].parents)
        return [other for other in self.mechanisms if other in found and other in among]

    def is_restricted(self, name: str, question: "Question") -> bool:
        """Whether a relation narrows a target's bounds, which may then leave out its declared couplings."""
        mediators = self.ancestors(name, question.targets) if question.free_upstream else []
        return any(node in question.relations for node in [name, *mediators])

    def classes(self, name: str) -> int:
        """The number of a node's levels, or 0 if it is continuous."""
        column = self.columns[name]
        return len(column.labels) if isinstance(column, Levels) else 0


@dataclass(frozen=True)
class Question:
    """A query without its rows.

    Attributes:
        kind: "counterfactual" keeps each target's noise, and "interventional" draws it afresh.
            "observational" also does, but gives every target its observed parents.
        targets: the nodes to compute.
        free_upstream: whether a node's bounds also vary the couplings of the mediators above it.
    """

    kind: str
    targets: set[str]
    draws: int
    seed: int
    level: float
    relations: Mapping[str, Relation] = field(default_factory=dict)
    free_upstream: bool = False

    @property
    def abduct(self) -> bool:
        return self.kind == "counterfactual"
