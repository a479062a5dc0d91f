"""A causal model on a DAG: fitted from a table, and asked what is, what would be, and what would have been."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cwtorch import checks
from cwtorch.bounds import Relation
from cwtorch.bounds.inputs import probability
from cwtorch.checks import choice
from cwtorch.devices import float64_device, usable_device
from cwtorch.errors import InputError
from cwtorch.io import tables
from cwtorch.io.outputs import PathLike
from cwtorch.scm import saving, summaries
from cwtorch.scm.answers import CausalAnswer
from cwtorch.scm.columns import Levels, absent
from cwtorch.scm.diagnostics import ParentOverlap, Shares, fitted_laws
from cwtorch.scm.graph import FittedGraph, Question
from cwtorch.scm.mechanisms import Discrete, Mechanism
from cwtorch.scm.node_answers import NodeAnswer, certain, join, summarise
from cwtorch.scm.nodes import KINDS, Node, Root
from cwtorch.scm.propagation import Propagation
from cwtorch.scm.totals import Totals
from cwtorch.wording import first_few

DRAWS = 64
MAX_DRAWS = 65_536


class CausalModel:
    """Declared nodes, each with its own independent noise.

    Args:
        nodes: maps each column's name to a `Root`, `Continuous`, `Binary`, `Nominal` or `Ordinal`.
        device: where to fit and answer. One without float64, such as Apple's MPS, gives way to the CPU.

    >>> from cwtorch import scm
    >>> dose = np.linspace(0, 3, 60)
    >>> table = pd.DataFrame({"dose": dose, "cured": dose + np.sin(40 * dose) > 1.5})
    >>> model = CausalModel({"dose": Root(), "cured": scm.Binary(["dose"])}).fit(table)
    >>> cured = model.counterfactual(table.head(1), do={"dose": 2.5})["cured"]
    >>> cured.levels, bool(cured.probs[0, 1] > 0.8)
    ([False, True], True)

    Raises:
        InputError: a parent is not a node, or the graph has a cycle.
    """

    def __init__(self, nodes: Mapping[str, Node], device: torch.device | str = "cpu") -> None:
        if not isinstance(nodes, Mapping):
            raise InputError(f"nodes is {checks.described(nodes)}. Pass a dict from column names to nodes.")
        for name in checks.names_of("nodes", list(nodes)):
            if not isinstance(node := nodes[name], tuple(KINDS.values())):
                raise InputError(f"node {name!r} is {node!r}. Pass one such as Root() or Ordinal(parents).")
            if unknown := [parent for parent in node.parents if parent not in nodes]:
                raise InputError(f"{unknown[0]!r} is a parent of {name!r} but no node. Declare it, as a root.")
        try:
            order = graphlib.TopologicalSorter({name: nodes[name].parents for name in nodes}).static_order()
            self.nodes = {name: nodes[name] for name in order}
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise InputError(f"the graph has the cycle {cycle}. Remove one of those parents.") from error
        self.device = float64_device(usable_device(device))
        self._fitted: FittedGraph | None = None

    def fit(self, table: pd.DataFrame, *, missing: str = "error") -> Self:
        """Fit every mechanism by marginal likelihood. The result does not depend on any seed.

        Args:
            missing: "error", or "drop" to leave out rows that lack a value of any node.

        Raises:
            InputError: a column is absent, or has values that are missing or do not suit its node.
        """
        table = table[_complete(table, {name: node.levels for name, node in self.nodes.items()}, missing)]
        columns = {name: node.column(table, name) for name, node in self.nodes.items()}
        mechanisms, overlap, shares = {}, {}, {}
        with torch.inference_mode(False), torch.enable_grad():
            values = {name: self._tensor(column.read(table, name)) for name, column in columns.items()}
            for name, node in self.nodes.items():
                if isinstance(node, Root):
                    continue
                x = torch.cat([columns[parent].features(values[parent]) for parent in node.parents], -1)
                groups = torch.repeat_interleave(self._tensor([columns[parent].width for parent in node.parents]))
                try:
                    mechanisms[name] = mechanism = node.fit(x, groups, columns[name], values[name])
                except InputError as error:
                    raise InputError(f"node {name!r}: {error}") from error
                laws = fitted_laws(mechanism, x, columns[name]) if isinstance(mechanism, Discrete) else None
                for place, parent in enumerate(node.parents):
                    if laws is not None:
                        shares[name, parent] = Shares.of(columns[parent], values[parent], values[name], laws)
                    if len(node.parents) > 1:
                        overlap[name, parent] = ParentOverlap.of(x, groups, place, columns[parent], values[parent])
        self._fitted = FittedGraph(self.nodes, columns, mechanisms, overlap, shares)
        return self

    def counterfactual(
        self,
        rows: pd.DataFrame,
        do: Mapping[str, Any],
        *,
        relations: Mapping[str, Relation] | None = None,
        upstream: str = "free",
        seed: int = 0,
        draws: int = DRAWS,
        level: float = 0.95,
        missing: str = "error",
    ) -> CausalAnswer:
        """What each row's nodes would have been under `do`, given what they were.

        Args:
            rows: a value of every node.
            do: maps nodes to a value, or to one for each row.
            relations: for discrete nodes, the changes of level that their bounds admit.
            upstream: "free" lets a node's bounds vary the couplings of its mediators too. "declared" keeps those.
            draws: of the latent functions. The noise is integrated out exactly.
            level: the probability of the credible and outer intervals.
            missing: "error", or "drop" to answer only for complete rows.
        """
        relations = self._relations({} if relations is None else relations, self._names(do))
        targets = self.fitted.descendants(set(do)) | set(relations)
        free = choice("upstream", upstream, ("free", "declared")) == "free"
        question = Question("counterfactual", targets, *_sampling(draws, seed, level), relations, free)
        return self._answer(question, rows, self.nodes, do, missing)

    def interventional(
        self,
        rows: pd.DataFrame,
        do: Mapping[str, Any],
        *,
        seed: int = 0,
        draws: int = DRAWS,
        level: float = 0.95,
        missing: str = "error",
    ) -> CausalAnswer:
        """The law under `do` for new units that share a row's values of all that `do` cannot affect.

        Only those columns are read. Arguments are as for `counterfactual`.
        """
        targets = self.fitted.descendants(self._names(do))
        question = Question("interventional", targets, *_sampling(draws, seed, level))
        return self._answer(question, rows, [n for n in self.nodes if n not in {*do, *targets}], do, missing)

    def observational(
        self, rows: pd.DataFrame, *, seed: int = 0, draws: int = DRAWS, level: float = 0.95, missing: str = "error"
    ) -> CausalAnswer:
        """Each node's law given its observed parents. Only parents' columns are read."""
        question = Question("observational", set(self.mechanisms), *_sampling(draws, seed, level))
        parents = {parent for node in self.nodes.values() for parent in node.parents}
        return self._answer(question, rows, [n for n in self.nodes if n in parents] or self.nodes, {}, missing)

    def summary(self) -> pd.DataFrame:
        """One line for each fitted process: its evidence, how well its factor does, and its kernel.

        `left_out` is the most prior variance, over the noise's, that the factor of that `rank` misses at a
        training row. `worst_share` names the line of `shares` that fits least well, beside its `observed_share` and
        `fitted_share`. For a named kernel, `length PARENT` is in a continuous parent's own units.
        """
        return summaries.processes(self.fitted)

    def shares(self) -> pd.DataFrame:
        """The `observed` and `fitted` share of each discrete node's levels, in groups of the training rows.

        The groups are each parent's levels, or the quarters of its values. `deviations` is the gap between the two
        shares in binomial standard deviations. A model from a file of format 1 has no lines.
        """
        return summaries.shares(self.fitted)

    @property
    def fitted(self) -> FittedGraph:
        if self._fitted is None:
            raise InputError("this model is not fitted. Call fit(table) first.")
        return self._fitted

    @property
    def mechanisms(self) -> Mapping[str, Mechanism]:
        """The fitted equations: an ordinal one has `cutpoints`, and a continuous one `noise`."""
        return self.fitted.mechanisms

    def save(self, path: PathLike) -> None:
        """Write the fitted model as one safetensors file."""
        saving.save(path, self.fitted)

    @classmethod
    def load(cls, path: PathLike, device: torch.device | str = "cpu", kernels: Mapping[str, Any] | None = None) -> Self:
        """Read what `save` wrote. No code in the file is run.

        Args:
            kernels: for each node whose kernel has custom code or priors, a new kernel of that structure.
                Its fitted values come from the file.

        Raises:
            InputError: the file is damaged, or such a kernel is missing or differs from the one fitted.
        """
        fitted = saving.load(path, float64_device(usable_device(device)), kernels or {})
        model = cls(fitted.nodes, device)
        model._fitted = fitted
        return model

    def _answer(
        self, question: Question, rows: Any, names: Iterable[str], do: Mapping[str, Any], missing: str
    ) -> CausalAnswer:
        columns = self.fitted.columns
        kept = _complete(rows, {name: getattr(columns[name], "labels", None) for name in names}, missing)
        settings = {name: self._setting(name, value, rows.index, kept) for name, value in do.items()}
        rows = rows if kept.all() else rows[kept]
        facts = {name: self._tensor(columns[name].read(rows, name)) for name in names}
        totals, run = Totals(self.fitted, question, facts, settings), Propagation(self.fitted, question)
        parts: dict[str, list[NodeAnswer]] = {name: [] for name in run.targets}
        for block, name, draws in run.run(facts, settings):
            parts[name].append(summarise(totals, name, block, draws))
        nodes = {name: certain(totals, name, values) for name, values in (facts | settings).items()}
        nodes |= {name: join(found) for name, found in parts.items()}
        nodes = {name: nodes[name] for name in self.nodes if name in nodes}
        caveats = [f"{name}: {each.caveat}" for name, each in question.relations.items() if each.caveat]
        return CausalAnswer(question.kind, rows.index, run.targets, question.level, caveats, nodes, facts)

    def _setting(self, name: str, value: Any, index: "pd.Index[Any]", kept: Any) -> Tensor:
        """(N,) the values that `do` gives a node in the rows that are kept."""
        if isinstance(value, pd.Series) and not value.index.equals(index):
            raise InputError(f"do[{name!r}] has another index than the rows. Align it, or pass .to_numpy().")
        value = value.tolist() if isinstance(value, Tensor) else value
        cells = np.asarray(value, dtype=None if isinstance(value, np.ndarray | pd.Series) else object)
        if cells.shape not in [(), (len(index),)]:
            raise InputError(f"do[{name!r}] has shape {cells.shape}. Pass one value, or {len(index):,}.")
        table = pd.DataFrame({name: cells[kept]}, index[kept]) if cells.ndim else pd.DataFrame({name: cells[None]})
        table = table.infer_objects()
        column = self.fitted.columns[name]
        try:
            if (empty := absent(table, name, getattr(column, "labels", None))).any():
                raise InputError(f"{tables.some_rows(table[name][empty])}: missing. Give a value.")
            values = column.read(table, name)
        except InputError as error:
            if cells.ndim:
                raise InputError(f"do[{name!r}]: {error}") from error
            wanted = f"one of {first_few(column.labels, 12)}" if isinstance(column, Levels) else "a finite number"
            raise InputError(f"do sets {name!r} to {value!r}. Pass {wanted}.") from error
        return self._tensor(values).expand(int(kept.sum())).contiguous()

    def _names(self, do: Any) -> set[str]:
        if not isinstance(do, Mapping):
            raise InputError(f"do is {checks.described(do)}. Pass a dict from nodes to their new values.")
        if unknown := [name for name in do if name not in self.nodes]:
            raise InputError(f"do names {unknown[0]!r}, which is no node. Choose from {first_few(self.nodes, 12)}.")
        return set(do)

    def _relations(self, relations: Any, do: set[str]) -> dict[str, Relation]:
        if not isinstance(relations, Mapping):
            raise InputError(f"relations is {checks.described(relations)}. Pass a dict from nodes to Relations.")
        for name, relation in relations.items():
            column = self.fitted.columns.get(name)
            if not isinstance(column, Levels) or name in do or name not in self.mechanisms:
                raise InputError(f"relations names {name!r}. Name a discrete node with parents, not set by do.")
            count = len(column.labels)
            if not isinstance(relation, Relation) or relation.shape != (count, count):
                raise InputError(f"relations[{name!r}] is {relation!r}. Pass a Relation on {count} states.")
        return dict(relations)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)


def _sampling(draws: int, seed: int, level: float) -> tuple[int, int, float]:
    checks.number("draws", checks.whole_number("draws", draws, 1), most=MAX_DRAWS, least=1)
    return int(draws), checks.whole_number("seed", seed, 0), probability("level", level, closed=False)


def _complete(table: Any, levels: Mapping[str, Any], missing: str) -> np.typing.NDArray[np.bool_]:
    """Which rows have a value in each of these columns, whose declared levels are given."""
    choice("missing", missing, ("error", "drop"))
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"the rows are {checks.described(table)}. Pass a DataFrame, as table.iloc[[0]] is.")
    kept = np.ones(len(table), dtype=bool)
    for name, labels in levels.items():
        empty = absent(table, name, labels)
        if missing == "error" and empty.any():
            raise InputError(
                f"column {name!r}, {tables.some_rows(tables.column(table, name)[empty])}: missing. "
                "Fill the cells, or drop such rows with missing='drop'."
            )
        kept &= ~empty
    if not kept.any():
        raise InputError(f"the table has no complete row among its {len(table):,}. Pass at least one.")
    return kept
