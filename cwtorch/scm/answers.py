"""What a query returns: tensors for each node, and the same as a table or a picture."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.scm.node_answers import DiscreteAnswer, NodeAnswer
from cwtorch.wording import first_few

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class UnknownNodeError(InputError, KeyError):
    """A name that is no node of the model."""

    __str__ = InputError.__str__


@dataclass(frozen=True, eq=False)
class CausalAnswer(Mapping[str, Any]):
    """Maps each node to its `DiscreteAnswer` or `ContinuousAnswer`.

    Attributes:
        kind: "counterfactual", "interventional" or "observational".
        index: the labels of the rows answered.
        affected: the nodes that were computed. The others are as they were given or set.
        level: the probability of the credible and outer intervals.
        caveats: why bounds under a relation may be too narrow.
    """

    kind: str
    index: "pd.Index[Any]" = field(repr=False)
    affected: list[str]
    level: float
    caveats: list[str]
    _nodes: dict[str, NodeAnswer] = field(repr=False)
    _facts: dict[str, Tensor] = field(repr=False)

    def __getitem__(self, name: str) -> Any:
        if name not in self._nodes:
            raise UnknownNodeError(f"{name!r} is not in this answer. Ask for one of {first_few(list(self), 12)}.")
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def extrapolated(self) -> Tensor:
        """(N,) whether any node's answer rests on values far outside the training data."""
        return torch.stack([node.extrapolated for node in self._nodes.values()]).any(0)

    @property
    def no_overlap(self) -> Tensor:
        """(N,) whether, at any node, training rows like this one all but never have the value that was set."""
        return torch.stack([node.no_overlap for node in self._nodes.values()]).any(0)

    def to_frame(self, *names: str) -> pd.DataFrame:
        """One line for each row, node and level; by default for the affected nodes.

        `estimate` is a level's probability, or a continuous node's mean. Columns that do not apply are empty.
        """
        return pd.concat([self._frame(name) for name in names or self.affected or self], ignore_index=True)

    def plot(self, *names: str, row: Hashable | None = None) -> "Figure":
        """A panel for each node, by default the affected ones: for one row, by its label, or for their average."""
        from cwtorch.scm.plot import draw

        place, title = None, f"{len(self.index):,} rows"
        if row is not None or len(self.index) == 1:
            places = [0] if row is None else np.flatnonzero(self.index.isin([row]))
            if len(places) != 1:
                raise InputError(f"row is {row!r}. Pass a label that one row has, such as {self.index[0]!r}.")
            place, title = int(places[0]), f"row {self.index[places[0]]}"
        nodes = {name: self[name] for name in names or self.affected or self}
        return draw(nodes, place, title=f"{self.kind.capitalize()}: {title}", level=self.level)

    def _frame(self, name: str) -> pd.DataFrame:
        node = self[name]
        discrete = isinstance(node, DiscreteAnswer)
        labels = np.fromiter(node.levels if discrete else [None], dtype=object)
        table: dict[str, Any] = {
            "row": self.index.to_flat_index().repeat(len(labels)),
            "node": name,
            "level": pd.Series(np.tile(labels, len(self.index)), dtype=object),
        }
        if name in self._facts and self.kind == "counterfactual":
            facts = self._facts[name].numpy(force=True)
            table["factual"] = pd.Series((labels[facts] if discrete else facts).repeat(len(labels)), dtype=object)
        numbers = {"estimate": node.probs if discrete else node.mean, "error": node.error}
        numbers["credible_low"], numbers["credible_high"] = node.credible.unbind(-1)
        if discrete and node.bounds is not None:
            numbers["bound_low"], numbers["bound_high"] = node.bounds.unbind(-1)
            numbers["outer_low"], numbers["outer_high"] = node.outer.unbind(-1)
        table |= {key: value.numpy(force=True).ravel() for key, value in numbers.items()}
        for key in ("sharp", "std", "extrapolated", "no_overlap", "feasible", "deficiency", "violation"):
            if (value := getattr(node, key, None)) is not None:
                table[key] = value.numpy(force=True).repeat(len(labels))
        return pd.DataFrame(table)
