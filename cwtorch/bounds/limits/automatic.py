"""`method="auto"`: limits that suit the query's form, and bands around the cells where those are not enough.

The choice and the split of α depend on the payoff, the restrictions and the sample sizes, and never on the counts.

Two samples of one size may be the same units, such as images before and after an edit. The bands hold then too. Of
the other limits, such samples get only those for a difference between the regimes, whose error pairing makes smaller.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cwtorch.bounds.inputs import Flags, Floats
from cwtorch.bounds.limits import cells, dual
from cwtorch.bounds.limits.cells import Ranges
from cwtorch.bounds.limits.cuts import Cuts
from cwtorch.bounds.limits.means import Means
from cwtorch.bounds.limits.rectangles import Rectangles
from cwtorch.bounds.limits.samples import Samples, side_by_side
from cwtorch.bounds.query import BoundsQuery
from cwtorch.bounds.relation import Relation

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


def automatic_ranges(query: BoundsQuery, samples: Samples, alpha: float, seed: int | None, solver: str) -> Ranges:
    """Without a `seed`, nothing is drawn at random."""
    units, count = np.hstack([sample.units for sample in samples]), len(query.budgets)
    complete = (samples[0].missing + samples[1].missing)[:, 0] == 0
    may_be_paired = units[:, 0] == units[:, 1]
    shared_tail, left_over = _split(query, alpha)
    direct, suited, alone = np.tile([-np.inf, np.inf], (count, 1)), np.zeros(count, bool), np.zeros(count, bool)
    for plan in _plans(query, few=units.min(1) < FEW_UNITS, complete=complete, may_be_paired=may_be_paired):
        sample0, sample1 = (sample.pick(plan.items) for sample in samples)
        found = plan.limits.ends(sample0, sample1, plan.budgets, alpha if plan.alone else left_over)
        direct[plan.items] = found.clip(plan.payoff.min(), plan.payoff.max())
        suited[plan.items], alone[plan.items] = True, plan.alone
    if seed is not None and _is_plain(query) and min(query.shape) >= SPLIT_STATES and len(query.support):
        split = ~suited & complete & ~may_be_paired
        split &= (units.min(1) >= SPLIT_UNITS) & (units.max(1) <= dual.MAX_UNITS)
        direct[split] = dual.dual_ends(query, side_by_side(samples)[0], split, left_over, seed)[split]
        suited |= split

    tails = np.where(suited & ~alone, shared_tail, cells.equal_tail(query, alpha))
    bands = _bands(query, samples, tails, alone & ~_cross(direct), solver)
    if bands.shares is not None:  # the limits are of the numerator
        ratios = direct[:, :, None] / np.where(bands.informative[:, None], bands.shares, 1)[:, None]
        direct = np.stack([ratios[:, 0].min(1), ratios[:, 1].max(1)], 1)
    ends = np.stack([np.maximum(bands.ends[:, 0], direct[:, 0]), np.minimum(bands.ends[:, 1], direct[:, 1])], 1)
    # Ends that cross prove that a limit is wrong, which α already allows for. Any answer then keeps the level.
    ends = np.where(_cross(ends)[:, None], bands.ends, np.sort(ends))
    return Ranges(ends, bands.compatible, bands.informative, bands.deficiency)


def _cross(ends: Floats) -> Flags:
    crossed: Flags = ends[:, 0] - ends[:, 1] > 1e-9 * abs(ends).max(1)
    return crossed


def _bands(query: BoundsQuery, samples: Samples, tails: Floats, unused: Flags, solver: str) -> Ranges:
    """Where the bands are `unused`, they only test the relation. A rejection widens the interval, and so costs no α."""
    everything = np.tile([-np.inf, np.inf], (len(unused), 1))
    if unused.all() and query.relation.is_full and solver == "auto":
        return Ranges(everything, unused.copy(), unused.copy(), np.zeros(len(unused)))
    solve = cells.programs(query, samples, tails[:, None], solver=solver)
    passed = solve.feasible
    if unused.all():
        return Ranges(everything, passed, passed, solve.hall.deficiency)
    solve.feasible = passed & ~unused
    found = cells.solved(solve)
    return found._replace(
        ends=np.where(unused[:, None], everything, found.ends),
        compatible=np.where(unused, passed, found.compatible),
        informative=np.where(unused, passed, found.informative),
    )


def _is_plain(query: BoundsQuery) -> bool:
    return query.counted is None and not query.constrained


def _split(query: BoundsQuery, alpha: float) -> tuple[float, float]:
    """The tail of each band's limits where other limits are used too, and the α that is left for those."""
    share = CELLS_SHARE if query.counted is None else CONDITIONAL_CELLS_SHARE
    distinct = sum(2 * states if states > 2 else 2 for states in query.shape)  # of two states, one fixes the other
    tail = min(share * alpha / distinct, cells.equal_tail(query, alpha))
    return tail, alpha - distinct * tail


def _plans(query: BoundsQuery, *, few: Flags, complete: Flags, may_be_paired: Flags) -> Iterator[Plan]:
    """A plan for each kind of item that has suitable limits. Items may have `few` units, and none missing."""
    payoffs, same_as = query.payoff.detach().numpy(), np.zeros(len(few), np.int64)
    if len(payoffs) > 1:
        _, firsts, places = np.unique(payoffs, return_index=True, return_inverse=True, axis=0)
        same_as = firsts[places.ravel()]
    kinds = 32 * same_as + 16 * may_be_paired + 8 * (query.budgets > 0) + 4 * (query.budgets >= 1) + 2 * few + complete
    for kind, item in zip(*np.unique(kinds, return_index=True), strict=True):
        payoff, support, budget = payoffs[same_as[item]], query.support, query.budgets[item]
        relation = support if budget >= 1 else query.relation
        if budget == 0 and support is not relation:  # it is another item's budget that made every cell a variable
            payoff, support = payoff[relation.mask.numpy().ravel()], relation
        limits, sharp = _suited(
            payoff, support, relation, few=few[item], complete=complete[item], may_be_paired=may_be_paired[item]
        )
        if limits:
            items = kinds == kind
            budgets = query.budgets[items] * (support is not relation)
            yield Plan(items, payoff, budgets, limits, alone=sharp and _is_plain(query))


def _suited(
    payoff: Floats, support: Relation, relation: Relation, *, few: bool, complete: bool, may_be_paired: bool
) -> tuple[Limits | None, bool]:
    """The limits for `payoff` (E,) on `support`, and whether they tend to the sharp ends and need no bands."""
    if not len(payoff) or (least := payoff.min()) == (most := payoff.max()):
        return None, False
    event, rectangles = payoff == most, None
    if (event | (payoff == least)).all():
        if cuts := Cuts.of(event, support, relation, (least, most)):
            return cuts, cuts.sharp and (complete or relation.is_full)
        rectangles = None if may_be_paired else Rectangles.of(event, support, (least, most))
        if rectangles and rectangles.few and relation.is_full and complete:
            return rectangles, True
    if (means := Means.of(payoff, support)) and (means.rise_together or not may_be_paired):
        return means, relation.is_full and not few
    return rectangles, False
