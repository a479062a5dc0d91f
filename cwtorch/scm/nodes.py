"""What a user declares about each node. Its type fixes the coupling, which no fit can reveal."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from cwtorch import checks
from cwtorch.bounds.inputs import probability
from cwtorch.checks import choice
from cwtorch.errors import InputError
from cwtorch.io import tables
from cwtorch.io.labels import key, number
from cwtorch.scm import arguments, columns, mechanisms
from cwtorch.scm.columns import Column, Levels, Numbers
from cwtorch.scm.gp import gaps, kernels, likelihoods
from cwtorch.scm.gp.factor import one_scipy_thread
from cwtorch.scm.gp.given_search import GivenSearch
from cwtorch.scm.gp.laplace import Laplace
from cwtorch.scm.gp.named_search import NamedSearch
from cwtorch.scm.gp.posterior import Posterior
from cwtorch.scm.gp.search import Search
from cwtorch.wording import first_few

MAX_SOFTMAX_LEVELS = 20

Tasks = list[tuple[likelihoods.Likelihood, Tensor]]


@dataclass
class Root:
    """A node with no parents in the model. It is given by each row, and never fitted.

    Args:
        levels: its labels. Without them, a column of numbers is continuous and any other is discrete.
        ordered: whether `levels` run from lowest to highest.
    """

    levels: Sequence[Hashable] | None = None
    ordered: bool = False
    parents: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        self.levels = columns.declared_levels(self.levels)
        if not isinstance(self.ordered, bool):
            raise InputError(f"ordered is {self.ordered!r}. Pass True or False.")

    def column(self, table: pd.DataFrame, name: str) -> Column:
        cells = tables.column(table, name)
        if self.levels is not None or cells.dtype.kind == "b":
            return _levels(table, name, self.levels, self.ordered)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            return _levels(table, name, None, self.ordered or bool(cells.dtype.ordered))
        try:
            return Numbers.of(Numbers.read(table, name))
        except InputError as error:
            # One number among the texts makes the others typing errors, not levels.
            texts = cells.drop_duplicates() if cells.dtype.kind in "OU" else [0]
            if any(number(text) is not None and key(text) not in ("true", "false") for text in texts):
                raise InputError(f"{error} If they are labels, declare the root's levels.") from error
        return _levels(table, name, None, self.ordered)


@dataclass
class Process(ABC):
    """A node whose equation is a Gaussian process in its parents.

    Args:
        parents: names of other nodes.
        kernel: "rbf", "matern52", "matern32" or "matern12", each with a variance and a length scale per
            parent, and beside a linear trend; or a GPyTorch kernel on the encoded parents, of which a copy is fitted.
        tolerance: the most prior variance, relative to the noise's, that the low-rank factor may leave out
            at any training row.
        max_rank: the factor stops growing here, even short of `tolerance`.
    """

    parents: Sequence[str]
    _: KW_ONLY
    kernel: Any = "rbf"
    tolerance: float = 1e-6
    max_rank: int = 512

    def __post_init__(self) -> None:
        if not isinstance(self.parents, list | tuple | pd.Index) or not len(self.parents):
            raise InputError(f"parents is {self.parents!r}. Pass a list of names; a node with none is a Root.")
        self.parents = checks.names_of("parents", self.parents)
        self.tolerance = probability("tolerance", self.tolerance, closed=False)
        self.max_rank = checks.whole_number("max_rank", self.max_rank, 1)
        if not kernels.is_kernel(self.kernel):
            choice("kernel, if not a GPyTorch kernel,", self.kernel, kernels.NAMED)

    @abstractmethod
    def column(self, table: pd.DataFrame, name: str) -> Column: ...

    @abstractmethod
    def tasks(self, column: Any, y: Tensor) -> Tasks:
        """For each process to fit: its likelihood and its outcomes."""

    @abstractmethod
    def mechanism(self, column: Any, posteriors: list[Posterior]) -> mechanisms.Mechanism: ...

    def fits(self, column: Any) -> list[Hashable]:
        """For each process, the level that it sets against the rest, or None."""
        return [None]

    def hyperparameters(self, kernel: Any, encodings: Mapping[str, Column]) -> dict[str, float]:
        """Of a named kernel after fitting."""
        if not isinstance(self.kernel, str):
            return {}
        found, lengths, at = {"variance": kernel.outputscale.item()}, kernel.base_kernel.lengthscale[0].tolist(), 0
        for parent in self.parents:
            found[f"length {parent}"] = lengths[at] * getattr(encodings[parent], "scale", 1.0)
            at += encodings[parent].width
        return found

    def fit(self, x: Tensor, groups: Tensor, column: Column, y: Tensor) -> mechanisms.Mechanism:
        """For encoded rows `x` (n,D), whose columns belong to the parents `groups` (D,)."""
        posteriors = []
        for likelihood, outcomes in self.tasks(column, y):
            search: Search
            if isinstance(self.kernel, str):
                kernel = kernels.named(self.kernel, x.shape[1], len(x)).to(x.device)
                search = NamedSearch(kernel, likelihood, self.tolerance, self.max_rank, groups)
            else:
                search = GivenSearch(self._own_kernel(x), likelihood, self.tolerance, self.max_rank)
            with one_scipy_thread():
                posteriors.append(self._posterior(search.run(x, outcomes), search, x, groups))
        return self.mechanism(column, posteriors)

    def _posterior(self, fit: Laplace, search: Search, x: Tensor, groups: Tensor) -> Posterior:
        return Posterior.of(fit, search.kernel, x)

    def _own_kernel(self, x: Tensor) -> kernels.Kernel:
        kernel: kernels.Kernel = copy.deepcopy(self.kernel).to(x).train()
        remedy = (
            f"Pass an unbatched kernel on {x.shape[1]} columns: one for each parent, "
            "but one for each level of an unordered parent with three or more."
        )
        try:
            shape = kernels.covariance(kernel, x[:1], x[:1]).shape
        except (RuntimeError, IndexError) as error:
            raise InputError(f"the kernel fails on the parents ({error}). {remedy}") from error
        if shape != (1, 1):
            raise InputError(f"the kernel gives shape {tuple(shape)} for one pair of rows. {remedy}")
        return kernel


@dataclass
class Continuous(Process):
    """y = f(parents) + normal noise. A counterfactual keeps the noise. Other arguments: see `Process`."""

    levels: ClassVar[None] = None

    def column(self, table: pd.DataFrame, name: str) -> Numbers:
        return Numbers.of(Numbers.read(table, name))

    def tasks(self, column: Numbers, y: Tensor) -> Tasks:
        return [(likelihoods.Gaussian(), column.features(y)[:, 0])]

    def mechanism(self, column: Numbers, posteriors: list[Posterior]) -> mechanisms.Additive:
        return mechanisms.Additive(posteriors, column)


@dataclass
class _Discrete(Process):
    levels: Sequence[Hashable] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.levels = columns.declared_levels(self.levels)

    def column(self, table: pd.DataFrame, name: str) -> Levels:
        column = _levels(table, name, self.levels, ordered=isinstance(self, Ordinal))
        if len(column.labels) < 2:
            raise InputError(f"column {name!r} has only the level {column.labels[0]!r}. Declare two or more.")
        return column


@dataclass
class Binary(_Discrete):
    """The second level if f(parents) + noise > 0: a shared uniform threshold. Other arguments: see `Process`.

    Args:
        levels: its two labels; by default the column's, sorted.
        link: "logistic" or "probit", the law of the noise.
    """

    link: str = "logistic"

    def __post_init__(self) -> None:
        super().__post_init__()
        choice("link", self.link, ("logistic", "probit"))

    def column(self, table: pd.DataFrame, name: str) -> Levels:
        column = super().column(table, name)
        if len(column.labels) > 2:
            found = first_few(column.labels, 12)
            raise InputError(f"the binary column {name!r} has levels {found}. Declare it nominal or ordinal.")
        return column

    def tasks(self, column: Levels, y: Tensor) -> Tasks:
        return [(likelihoods.Probit([0.0]) if self.link == "probit" else likelihoods.Logistic(), y)]

    def mechanism(self, column: Levels, posteriors: list[Posterior]) -> mechanisms.Threshold:
        return mechanisms.Threshold(posteriors, likelihoods.Probit([0.0]), logistic=self.link == "logistic")


@dataclass
class Nominal(_Discrete):
    """argmax log p(parents) + Gumbel noise: the Gumbel-max coupling. Other arguments: see `Process`.

    Args:
        levels: its labels; by default the column's, sorted.
        method: "one-vs-rest" renormalises a binary fit for each class; "softmax" fits all with one kernel.
    """

    method: str = "one-vs-rest"

    def __post_init__(self) -> None:
        super().__post_init__()
        choice("method", self.method, ("one-vs-rest", "softmax"))

    def tasks(self, column: Levels, y: Tensor) -> Tasks:
        count = len(column.labels)
        if self.method == "one-vs-rest":
            return [(likelihoods.Logistic(), (y == k).long()) for k in range(count)]
        if count > MAX_SOFTMAX_LEVELS:
            raise InputError(f"softmax takes {MAX_SOFTMAX_LEVELS} levels, not {count}. Use one-vs-rest.")
        return [(likelihoods.Softmax(count), y)]

    def mechanism(self, column: Levels, posteriors: list[Posterior]) -> mechanisms.GumbelMax:
        if self.method == "softmax":
            return mechanisms.GumbelMax(posteriors, widening=1.0)
        # The classes' separate fits ignore that one's gain is another's loss, so renormalising them averages some
        # doubt away. This is the part of a multinomial's variance that is left.
        shares = np.add(column.counts, 0.5) / np.sum(np.add(column.counts, 0.5))
        variances = shares * (1 - shares)
        left = (variances @ (1 - 2 * shares)) / variances.sum() + shares @ shares
        return mechanisms.GumbelMax(posteriors, widening=float(left**-0.5))

    def fits(self, column: Any) -> list[Hashable]:
        return list(column.labels) if self.method == "one-vs-rest" else [None]


@dataclass
class Ordinal(_Discrete):
    """How many cutpoints lie below f(parents) + N(0, 1): the comonotone coupling. Other arguments: see `Process`.

    Args:
        levels: its labels from lowest to highest. Only numbers and ordered categoricals may leave them out.
        cutpoints: one fewer than the levels, increasing. By default they are learned, and averaged over.
        shared_cutpoints: whether learned cutpoints are the same for every row, so that a parent can only shift the
            outcome. By default their gaps depend on the parents, as far as the evidence asks.
    """

    cutpoints: Sequence[float] | None = None
    shared_cutpoints: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.shared_cutpoints, bool):
            raise InputError(f"shared_cutpoints is {self.shared_cutpoints!r}. Pass True or False.")
        if self.cutpoints is not None:
            given = self.cutpoints.tolist() if isinstance(self.cutpoints, Tensor) else self.cutpoints
            cuts = arguments.tensor("cutpoints", given)
            if cuts.ndim != 1 or not cuts.isfinite().all() or any(a >= b for a, b in pairwise(cuts)):
                raise InputError(f"cutpoints is {self.cutpoints!r}. Pass a list of increasing numbers.")
            self.cutpoints = tuple(cuts.tolist())

    def tasks(self, column: Levels, y: Tensor) -> Tasks:
        return [(self._likelihood(column), y)]

    def mechanism(self, column: Levels, posteriors: list[Posterior]) -> mechanisms.Threshold:
        likelihood, terms = self._likelihood(column), posteriors[0].gap_terms
        if isinstance(likelihood, likelihoods.LearnedProbit) and len(terms):
            likelihood = gaps.VaryingProbit(likelihood.classes, likelihood.anchor, terms)
        return mechanisms.Threshold(posteriors, likelihood, logistic=False)

    def _posterior(self, fit: Laplace, search: Search, x: Tensor, groups: Tensor) -> Posterior:
        has_gaps = len(fit.parameters) > 1
        if self.shared_cutpoints or not has_gaps:
            return Posterior.of(fit, search.kernel, x)
        fit, terms = gaps.with_varying_gaps(fit, search, x, groups)
        return Posterior.of(fit, search.kernel, x, terms)

    def _likelihood(self, column: Levels) -> likelihoods.Probit:
        count = len(column.labels)
        if self.cutpoints is None:
            below = np.cumsum(np.add(column.counts, 0.5))
            return likelihoods.LearnedProbit(count, anchor=int(np.abs(below[:-1] - below[-1] / 2).argmin()))
        if len(self.cutpoints) != count - 1:
            raise InputError(f"{len(self.cutpoints)} cutpoints were given for {count} levels. Pass {count - 1}.")
        return likelihoods.Probit(list(self.cutpoints))


Node = Root | Continuous | Binary | Nominal | Ordinal
KINDS: dict[str, type[Node]] = {kind.__name__.lower(): kind for kind in (Root, Continuous, Binary, Nominal, Ordinal)}


def _levels(table: pd.DataFrame, name: str, labels: Sequence[Hashable] | None, ordered: bool) -> Levels:
    column = Levels(tuple(labels or columns.found_levels(table, name, ordered)), ordered)
    counts = np.bincount(column.read(table, name), minlength=len(column.labels))
    return replace(column, counts=tuple(counts.tolist()))
