"""`method="auto"`: limits that suit the query's form, and bands around the cells where those are not enough.

The choice and the split of α depend on the payoff, the restrictions and the sample sizes, and never on the counts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.limits import cells, dual
from cwtorch.bounds.limits.cuts import Cuts
from cwtorch.bounds.limits.means import Means
from cwtorch.bounds.limits.rectangles import Rectangles
from cwtorch.bounds.query import BoundsQuery
from cwtorch.bounds.relation import Relation
from cwtorch.bounds.sharp import LEAST_GIVEN

Limits = Cuts | Means | Rectangles

CELLS_SHARE, CONDITIONAL_CELLS_SHARE = 0.85, 0.92
"""Of α, that the bands keep beside other limits: enough to leave their interval less than 5% wider."""

FEW_UNITS = 50
"""With fewer in a regime, limits for two means can be wider than the bands."""

SPLIT_STATES, SPLIT_UNITS = 6, 200
"""In each regime, from which the dual method repays its share of α for a payoff of no special form."""


class Plan(NamedTuple):
    """How some items of a batch are bounded. They share a payoff, whose values on their support are `payoff`."""

    items: Flags
    payoff: Floats
    budgets: Floats  # 0 where the relation binds nobody
    limits: Limits
    alone: bool  # whether `limits` get all of α, with no bands


def automatic_ends(
    query: BoundsQuery, counts: Floats, alpha: float, seed: int | None, solver: str
) -> tuple[Floats, Flags, Flags, Floats]:
    """(B,2) the ends for `counts` (B,N); where they are compatible, and informative; and the deficiency.

    Without a `seed`, nothing is drawn at random.
    """
    direct = np.tile([-np.inf, np.inf], (len(counts), 1))
    tails, needs_cells = np.full((len(counts), 1), cells.equal_tail(query, alpha)), np.ones(len(counts), bool)
    shared_tail, left_over = _split(query, alpha)
    units = query.regime_totals(counts)
    by_split = (units.min(1) >= SPLIT_UNITS) & (units.max(1) <= dual.MAX_UNITS)
    for plan in _plans(query, units.min(1)):
        needs_cells[plan.items], by_split[plan.items] = not plan.alone, False
        if not plan.alone:
            tails[plan.items] = shared_tail
        counts0, counts1 = np.split(counts[plan.items], [query.shape[0]], axis=1)
        found = plan.limits.ends(counts0, counts1, plan.budgets, alpha if plan.alone else left_over)
        direct[plan.items] = found.clip(plan.payoff.min(), plan.payoff.max())
    if seed is not None and query.counted is None and not query.constrained and min(query.shape) >= SPLIT_STATES:
        by_split &= len(query.support) > 0
        direct[by_split] = dual.dual_ends(query, counts, by_split, left_over, seed)[by_split]
        tails[by_split] = shared_tail

    solve = cells.programs(query, counts, tails, solver=solver)
    ends, compatible, informative = direct, solve.feasible, solve.feasible
    if query.counted is not None:
        ends, shares, compatible = cells.ratios(solve, query.counted)
        informative = compatible & (shares[:, 0] >= LEAST_GIVEN)
        direct = cells.quotients(direct, np.where(informative[:, None], shares, 1))
    elif needs_cells.any():
        solve.feasible = compatible & needs_cells
        ends, solved = cells.ends(solve)
        compatible = informative = np.where(needs_cells, solved, compatible)
        ends[~needs_cells] = direct[~needs_cells]
    ends = np.stack([np.maximum(ends[:, 0], direct[:, 0]), np.minimum(ends[:, 1], direct[:, 1])], 1)
    crossed = ends[:, 0] - ends[:, 1] > 1e-9 * abs(ends).max(1)
    return np.sort(ends), compatible, informative & ~crossed, solve.hall.deficiency


def _split(query: BoundsQuery, alpha: float) -> tuple[float, float]:
    """The tail of each band's limits where other limits are used too, and the α that is left for those."""
    share = CELLS_SHARE if query.counted is None else CONDITIONAL_CELLS_SHARE
    distinct = sum(2 * states if states > 2 else 2 for states in query.shape)  # of two states, one fixes the other
    tail = min(share * alpha / distinct, cells.equal_tail(query, alpha))
    return tail, alpha - distinct * tail


def _plans(query: BoundsQuery, units: Floats) -> Iterator[Plan]:
    """A plan for each kind of item that has suitable limits. `units` (B,) are those of the smaller regime."""
    payoffs, plain = query.payoff.detach().numpy(), query.counted is None and not query.constrained
    same_as = np.zeros(len(units), np.int64)
    if len(payoffs) > 1:
        _, firsts, places = np.unique(payoffs, return_index=True, return_inverse=True, axis=0)
        same_as = firsts[places.ravel()]
    kinds = 8 * same_as + 4 * (query.budgets > 0) + 2 * (query.budgets >= 1) + (units < FEW_UNITS)
    for kind, item in zip(*np.unique(kinds, return_index=True), strict=True):
        payoff, support, budget = payoffs[same_as[item]], query.support, query.budgets[item]
        relation = support if budget >= 1 else query.relation
        if budget == 0 and support is not relation:  # it is another item's budget that made every cell a variable
            payoff, support = payoff[relation.mask.numpy().ravel()], relation
        limits, alone = _suited(payoff, support, relation, few=units[item] < FEW_UNITS)
        if limits:
            items = kinds == kind
            yield Plan(items, payoff, query.budgets[items] * (support is not relation), limits, alone and plain)


def _suited(payoff: Floats, support: Relation, relation: Relation, few: bool) -> tuple[Limits | None, bool]:
    """The limits for `payoff` (E,) on `support`, and whether they tend to the sharp ends and need no bands."""
    if not len(payoff) or (least := payoff.min()) == (most := payoff.max()):
        return None, False
    event, rectangles = payoff == most, None
    if (event | (payoff == least)).all():
        if cuts := Cuts.of(event, support, relation, (least, most)):
            return cuts, cuts.sharp
        rectangles = Rectangles.of(event, support, (least, most))
        if rectangles and rectangles.few and relation.is_full:
            return rectangles, True
    if means := Means.of(payoff, support):
        return means, relation.is_full and not few
    return rectangles, False
