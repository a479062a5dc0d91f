"""What a query returns: tensors for each node, and the same as a table or a picture."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.scm.columns import Column, Levels
from cwtorch.wording import first_few

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class DiscreteAnswer:
    """A discrete node's law in each of N rows, as float64 tensors on the model's device.

    Attributes:
        levels: the labels of the C columns.
        probs: (N,C) under the declared coupling.
        error: (N,C) the Monte Carlo standard error of `probs`.
        credible: (N,C,2) posterior uncertainty under the declared coupling.
        extrapolated: (N,) whether the answer rests on values far outside the training data.
        bounds: (N,C,2) for a counterfactual, the sharp range over every coupling; NaN unless `feasible`.
        feasible: (N,) under a relation, whether any coupling of the fitted laws obeys it.
        deficiency: (N,) under a relation, the least probability that any coupling puts outside it.
        violation: (N,) under a relation, the probability that the declared coupling puts outside it.
    """

    levels: list[Hashable]
    probs: Tensor
    error: Tensor
    credible: Tensor
    extrapolated: Tensor
    bounds: Tensor | None = None
    feasible: Tensor | None = None
    deficiency: Tensor | None = None
    violation: Tensor | None = None


@dataclass(frozen=True, eq=False)
class ContinuousAnswer:
    """A continuous node's value in each of N rows, in the column's units.

    Attributes:
        mean: (N,).
        std: (N,) of the value itself, with any noise that was drawn afresh.
        error: (N,) the Monte Carlo standard error of `mean`.
        credible: (N,2) posterior uncertainty about `mean`.
        extrapolated: (N,) whether the answer rests on values far outside the training data.
    """

    mean: Tensor
    std: Tensor
    error: Tensor
    credible: Tensor
    extrapolated: Tensor


NodeAnswer = DiscreteAnswer | ContinuousAnswer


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
        level: the probability of the credible intervals.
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

    def to_frame(self, *names: str) -> pd.DataFrame:
        """One line for each row, node and level; by default for the affected nodes.

        `estimate` is a level's probability, or a continuous node's mean. Columns that do not apply are empty.
        """
        return pd.concat([self._frame(name) for name in names or self.affected or self], ignore_index=True)

    def plot(self, *names: str, row: Hashable | None = None) -> "Figure":
        """A panel for each node, by default the affected ones: for one row, by its label, or the mean of all."""
        from cwtorch.scm.plot import draw

        return draw(self, list(names or self.affected or self), row)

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
        if (bounds := getattr(node, "bounds", None)) is not None:
            numbers["bound_low"], numbers["bound_high"] = bounds.unbind(-1)
        table |= {key: value.numpy(force=True).ravel() for key, value in numbers.items()}
        for key in ("std", "extrapolated", "feasible", "deficiency", "violation"):
            if (value := getattr(node, key, None)) is not None:
                table[key] = value.numpy(force=True).repeat(len(labels))
        return pd.DataFrame(table)


def certain(column: Column, values: Tensor, bounded: bool) -> NodeAnswer:
    """The answer for a node that is known to have these (N,) values."""
    outside = column.outside(values)
    if not isinstance(column, Levels):
        std, error = values.new_zeros(2, len(values))
        return ContinuousAnswer(values, std, error, torch.stack([values, values], -1), outside)
    probs = torch.nn.functional.one_hot(values, len(column.labels)).double()
    credible = torch.stack([probs, probs], -1)
    bounds = credible.clone() if bounded else None
    return DiscreteAnswer(list(column.labels), probs, torch.zeros_like(probs), credible, outside, bounds)


def join(parts: list[NodeAnswer]) -> NodeAnswer:
    """One answer from those for consecutive blocks of rows."""
    names = [each.name for each in fields(parts[0]) if isinstance(getattr(parts[0], each.name), Tensor)]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **joined)
