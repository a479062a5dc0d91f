"""What is asked, apart from the marginals: checked, and flattened to B items."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch import states as labelled
from cwtorch.bounds import inputs, payoffs
from cwtorch.bounds.calibration import Budget
from cwtorch.bounds.errors import PrecisionError
from cwtorch.bounds.inputs import Floats
from cwtorch.bounds.relation import Relation, resolve
from cwtorch.checks import choice
from cwtorch.errors import InputError

MAX_VARIABLES = 250_000
"""The most cells of a program that goes through cvxpy."""

MAX_BUDGET_CELLS = 1_000_000
"""The most cells, K₀·K₁, of a program with a budget."""

MAX_BATCH_CELLS = 100_000_000
"""The most cells of all programs of a batch together: about 5 GB."""

CAUSES = ("necessity", "sufficiency")
"""Queries that are "improvement" among the units that could have risen, as seen in regime 1 or in regime 0."""

MAX_WEIGHT_RATIO = 1e8
"""HiGHS takes a weight below 1e-9 of its constraint's largest for 0."""


@dataclass(frozen=True, eq=False)
class Constraint:
    """Outside knowledge about the coupling: `lower` ≤ Σ weights·π ≤ `upper`.

    `weights` takes the forms of a payoff, without a batch. `Constraint("harm", upper=0.1)` says that at most
    a tenth of the units are harmed.
    """

    weights: Any
    lower: float = -math.inf
    upper: float = math.inf

    def __post_init__(self) -> None:
        ends = inputs.array("lower and upper", [self.lower, self.upper])
        if ends.shape != (2,) or not ends[0] <= ends[1] or not np.isfinite(ends).any():
            raise InputError(
                f"the constraint runs from {self.lower} to {self.upper}. "
                "Pass a finite lower, a finite upper, or both in order."
            )


@dataclass(frozen=True, eq=False)
class Assumptions:
    """What an interval rests on.

    Attributes:
        relation: the admissible pairs of states.
        budget: the mass allowed outside them.
        given: (K₀,) or (...,K₀) booleans, the factual states conditioned on; or None.
        given1: the same for the states of regime 1, on which "necessity" conditions.
        caveat: why the interval may be too narrow, if the relation's origin gives a reason; or None.
    """

    relation: Relation
    budget: Tensor
    given: Tensor | None
    given1: Tensor | None
    caveat: str | None


def refuse_large_program(
    cells: int, limit: int = MAX_VARIABLES, kind: str = "constraints, HiGHS and the layer"
) -> None:
    if cells > limit:
        raise InputError(
            f"the program has {cells:,} variables, and the limit is {limit:,} for {kind}. "
            "Use a coarser feature, or a sparse relation with budget=0."
        )


def refuse_large_batch(cells: int, remedy: str) -> None:
    if cells > MAX_BATCH_CELLS:
        raise InputError(f"the plans have {cells:,} cells, and the limit is {MAX_BATCH_CELLS:,}. {remedy}")


def budget_masses(budget: Any) -> Floats:
    masses = inputs.array("budget", float(budget) if isinstance(budget, Budget) else budget).astype(float)
    inputs.refuse_entries("budget", masses, ~((masses >= 0) & (masses <= 1)), "Pass a mass from 0 to 1.")
    return masses


class BoundsQuery:
    """A payoff and its restrictions, for regimes whose laws have the shapes in `regimes`.

    Attributes:
        support: the cells that get a variable: the relation's, or all of them under a budget.
        payoff: (1 or B, E) on the support, zero outside `given`, with its graph.
        given, given1: (...,K₀) and (...,K₁) the states conditioned on. At most one is not None.
        condition: (B,N) the same over the rows and then the columns; or None.
        counted: (B,E) which cells meet the condition; or None.
        weights, limits: (C,E) and (B,C), the budget (first, if `budgeted`) and then the user's constraints.
    """

    def __init__(
        self,
        regimes: Mapping[str, tuple[int, ...]],
        payoff: Any,
        relation: Relation | None,
        budget: Any,
        device: torch.device,
        given: Any = None,
        constraints: Sequence[Constraint] = (),
    ) -> None:
        k0, k1 = (shape[-1] for shape in regimes.values())
        self.shape, self.device = (k0, k1), device
        self.relation = self.support = resolve(relation, self.shape)
        budgets = budget_masses(budget)
        soft = bool(budgets.any()) and not self.relation.is_full
        self.budgeted = soft and bool((budgets < 1).any())
        if not isinstance(constraints, Sequence) or not all(isinstance(c, Constraint) for c in constraints):
            raise InputError("constraints is not a list of Constraint. Pass [Constraint(weights, upper=...)].")
        self.constrained = bool(constraints)
        if soft:
            refuse_large_program(k0 * k1, MAX_BUDGET_CELLS, "a budget, which makes every cell a variable")
            self.support = Relation.full(self.shape)

        payoff, self.given, self.given1 = conditions(payoff, given, self.shape)
        values, states = self.on_support(payoff, "payoff"), self.given if self.given1 is None else self.given1
        self.batch = inputs.batch_shape(
            **{name: shape[:-1] for name, shape in regimes.items()},
            payoff=values.shape[:-1],
            budget=budgets.shape,
            given=() if states is None else states.shape[:-1],
        )
        refuse_large_batch(math.prod(self.batch) * max(len(self.support), k0 + k1), "Split the batch.")
        self.budgets: Floats = np.full(self.batch, budgets).ravel()
        self.payoff = inputs.flat(values, self.batch if values.ndim > 1 else ())
        self.condition = self.counted = None
        if states is not None:
            mask, on_rows = inputs.flat(states, self.batch), self.given1 is None
            self.condition = torch.nn.functional.pad(mask, (0, k1) if on_rows else (k0, 0))
            self.counted = mask.numpy()[:, self.support.rows if on_rows else self.support.cols]
            self.payoff = self.payoff * torch.from_numpy(self.counted)
        self.weights, self.limits = self._inequalities(constraints)

    def on_support(self, payoff: Any, name: str) -> Tensor:
        return payoffs.evaluate(payoff, self.support.rows, self.support.cols, self.shape, self.device, name)

    def _inequalities(self, constraints: Sequence[Constraint]) -> tuple[Floats, Floats]:
        if not (self.budgeted or constraints):
            return np.empty((0, len(self.support))), np.empty((len(self.budgets), 0))
        weights, limits = [], []
        if self.budgeted:
            weights.append(1.0 - self.relation.mask.numpy().ravel())
            limits.append(self.budgets)
        for constraint in constraints:
            row = self.on_support(constraint.weights, "a constraint's weights").detach().numpy()
            if row.ndim > 1:
                raise InputError("a constraint's weights have a batch. Pass one (K0,K1) matrix for all items.")
            size = abs(row).max(initial=0) or 1.0
            for sign, limit in ((1, constraint.upper), (-1, constraint.lower)):
                if math.isfinite(limit):
                    if size > MAX_WEIGHT_RATIO * max(abs(limit), abs(row).min(initial=size, where=row != 0)):
                        raise PrecisionError(
                            f"a constraint has a weight of {size:.3g}, over {MAX_WEIGHT_RATIO:.0e} times its limit and "
                            "its smallest weight. Forbid a cell with a Relation, not with a large weight."
                        )
                    weights.append(sign * row / size)
                    limits.append(np.full(len(self.budgets), sign * float(limit) / size))
        count = len(weights)
        return np.reshape(weights, (count, len(self.support))), np.reshape(limits, (count, len(self.budgets))).T

    def side_by_side(self, first: Tensor | Floats, second: Tensor | Floats) -> Tensor:
        """(B,N) one value for each row and then each column."""
        return torch.cat(
            [inputs.flat(torch.as_tensor(part, device="cpu"), self.batch) for part in (first, second)], dim=1
        )

    def regime_totals(self, values: Floats) -> Floats:
        """(...,N) at each state, the sum of `values` (...,N) over its regime."""
        return np.repeat(np.add.reduceat(values, [0, self.shape[0]], axis=-1), self.shape, axis=-1)

    def level(self, alpha: float, budget: Any) -> float:
        """1 − α − β, with the β of an outer relation and of a calibrated `budget`; NaN if the relation's is unknown."""
        calibrated = isinstance(budget, Budget)
        beta = (self.relation.beta or 0.0) + (budget.beta if calibrated else 0.0)
        if alpha + beta >= 1:
            raise InputError(f"alpha is {alpha} and beta {beta}, which leaves no confidence. Lower one.")
        unproved = self.relation.caveat and not calibrated and (self.budgets < 1).any()
        return math.nan if unproved else 1 - alpha - beta

    def payoff_range(self, payoff: Any) -> Floats:
        """(B,2) the least and greatest finite value of the user's `payoff` in the rows of `given`, on any cell."""
        most = min(payoffs.SCANNED_CELLS, MAX_BATCH_CELLS // len(self.payoff))
        payoff = conditions(payoff, None, self.shape)[0]
        values, kept = payoffs.finite_values(payoff, self.support, self.given, self.device, most)
        ends = np.stack([np.where(kept, values, math.inf).min(-1), np.where(kept, values, -math.inf).max(-1)], -1)
        ends = np.where(kept.any(-1, keepdims=True), ends, [-math.inf, math.inf])
        return np.broadcast_to(ends, (*self.batch, 2)).reshape(-1, 2)

    def shaped(self, values: Any) -> Tensor:
        """(B,...) in the batch shape and on the device of the inputs."""
        return inputs.shaped(values, self.batch, self.device)

    def assumptions(self) -> tuple[Relation, Tensor, Tensor | None, Tensor | None, str | None]:
        """The fields of `Assumptions`."""
        given, given1 = (None if states is None else states.to(self.device) for states in (self.given, self.given1))
        return self.relation, self.shaped(self.budgets), given, given1, self.relation.caveat


def by_label(regimes: dict[str, Any], payoff: Any, relation: Any, budget: Any = 0.0, given: Any = None) -> list[Any]:
    """The two regimes' laws or counts, in the order of their states if they come with labels."""
    if not any(map(labelled.is_labelled, regimes.values())):
        return list(regimes.values())
    labelled.same_scale({**regimes, "payoff": payoff})
    items = {name: value for name, value in (regimes | {"given": given}).items() if getattr(value, "ndim", 1) == 2}
    labelled.same_rows(items | {"budget": budget}, align=False)
    shape = relation.shape if isinstance(relation, Relation) else None
    if shape is None and not (isinstance(payoff, str) or callable(payoff)):
        table = inputs.tensor("payoff", labelled.matrix("payoff", payoff))
        shape = (table.shape[-2], table.shape[-1]) if table.ndim > 1 else None
    return labelled.laws(regimes, shape)


def with_marginals(
    mu0: Any,
    mu1: Any,
    payoff: Any,
    relation: Relation | None,
    budget: Any = 0.0,
    given: Any = None,
    constraints: Sequence[Constraint] = (),
) -> tuple[BoundsQuery, Tensor, float]:
    """A query, its marginals (B,N) with their graph, and the mass that their rounding can misplace."""
    mu0, mu1 = by_label({"mu0": mu0, "mu1": mu1}, payoff, relation, budget, given)
    (law0, rounding0), (law1, rounding1) = inputs.marginal("mu0", mu0), inputs.marginal("mu1", mu1)
    regimes, device = {"mu0": law0.shape, "mu1": law1.shape}, inputs.device_of(mu0, mu1, payoff)
    query = BoundsQuery(regimes, payoff, relation, budget, device, given, constraints)
    return query, query.side_by_side(law0, law1), rounding0 + rounding1


def conditions(payoff: Any, given: Any, shape: tuple[int, int]) -> tuple[Any, Tensor | None, Tensor | None]:
    """The payoff proper, and masks of the states of regime 0 and of regime 1 that a query conditions on."""
    if not isinstance(payoff, str):
        return payoff, state_mask(given, shape[0]), None
    if choice("payoff", payoff.replace("_", "-"), [*payoffs.NAMED, *CAUSES]) not in CAUSES:
        return payoff, state_mask(given, shape[0]), None
    if shape[1] < 2:
        raise InputError(f"payoff is {payoff!r}, and the outcome has one state. Pass laws over two or more.")
    if payoff == "necessity":
        return "improvement", None, state_mask(np.arange(shape[1]) > 0 if given is None else given, shape[1])
    return "improvement", state_mask(np.arange(shape[0]) < shape[1] - 1 if given is None else given, shape[0]), None


def state_mask(given: Any, states: int) -> Tensor | None:
    """(...,K₀) booleans, from a state, several states or a mask."""
    if given is None:
        return None
    entries = list(given.values()) if isinstance(given, Mapping) else labelled.of_units("given", given, states)
    found = inputs.array("given", sorted(given) if isinstance(given, set | frozenset) else entries)
    if isinstance(given, Mapping) and found.dtype != bool:
        raise InputError("given is a dict of numbers. Pass a list of states, or a dict from states to booleans.")
    if found.dtype == bool:
        if labelled.is_labelled(given):
            found = np.asarray(labelled.per_state("given", given, states, complete=False), bool)
        if found.shape[-1:] != (states,):
            raise InputError(f"given is a mask of shape {found.shape}. Pass ({states},) or (B,{states}).")
        mask = found.copy()
    else:
        mask = np.zeros(states, bool)
        mask[inputs.indices("given", np.atleast_1d(found), states)] = True
    if not mask.any(-1).all():
        raise InputError("given holds no state. Pass at least one factual state, or None.")
    return torch.from_numpy(mask)
