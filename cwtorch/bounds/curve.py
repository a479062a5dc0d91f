"""The sharp interval as a function of the violation budget."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from cwtorch.bounds.hall import hall_deficiency
from cwtorch.bounds.query import budget_masses, by_label
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import sharp_bounds
from cwtorch.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class BudgetCurve:
    """Nested intervals: the lower end is convex in the budget and the upper end concave.

    Attributes:
        budgets: (T,) in increasing order.
        lower, upper: (T,) NaN at budgets below `deficiency`.
        deficiency: the least feasible budget.
        caveat: why the intervals may be too narrow, if the relation's origin gives a reason.
    """

    budgets: Tensor
    lower: Tensor
    upper: Tensor
    deficiency: float
    caveat: str | None

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw on `axes`, or on a new figure that needs no display. Save the result with `savefig`."""
        from matplotlib.figure import Figure

        axes = axes or Figure(figsize=(6.4, 4), layout="constrained").subplots()
        budgets, lower, upper = (x.numpy(force=True) for x in (self.budgets, self.lower, self.upper))
        axes.fill_between(budgets, lower, upper, color="C0", alpha=0.25, label="sharp interval")
        axes.plot(budgets, lower, ".-", budgets, upper, ".-", color="C0")
        if self.deficiency:
            axes.axvspan(0, self.deficiency, color="0.88", label="infeasible")
        axes.set(xlabel="budget: mass allowed outside the relation", ylabel="value of the query")
        axes.legend()
        figure = axes.figure.figure
        assert isinstance(figure, Figure)
        return figure


def budget_curve(
    mu0: Any, mu1: Any, payoff: Any, relation: Relation, budgets: Any = None, *, given: Any = None
) -> BudgetCurve:
    """How the sharp interval of one program widens as more mass may break the relation.

    Args:
        budgets: (T,); by default 21, from the Hall deficiency to the budget that the unrestricted ends use.

    >>> curve = budget_curve([0.55, 0.35, 0.10], [0.2, 0.5, 0.3], "improvement", Relation.band(3, 1), [0, 0.05])
    >>> curve.lower.numpy().round(6).tolist()
    [0.55, 0.5]
    """
    mu0, mu1 = by_label({"mu0": mu0, "mu1": mu1}, payoff, relation)
    free = sharp_bounds(mu0, mu1, payoff, given=given)
    if free.lower.ndim:
        raise InputError("a budget curve is of one program, and this is a batch. Pass one item at a time.")
    deficiency = hall_deficiency(mu0, mu1, relation).mass.item()
    if budgets is None:
        used = max(plan.cpu()[~relation.mask].sum().item() for plan in free.plans)
        budgets = np.linspace(deficiency, min(max(used, deficiency + 0.05), 1), 21)
    budgets = np.sort(budget_masses(budgets), axis=None)
    ends = sharp_bounds(mu0, mu1, payoff, relation, budgets, given=given, on_infeasible="flag")
    return BudgetCurve(ends.budget, ends.lower, ends.upper, deficiency, ends.caveat)
