"""From an auditor to a feature relation: equation (6)."""

from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Witnesses, as_float
from cwtorch.audit import images
from cwtorch.audit.actions import action_indices
from cwtorch.audit.auditor import Auditor
from cwtorch.audit.evaluate import Evaluator, PairBatch
from cwtorch.audit.evaluate.scope import of_witness
from cwtorch.audit.pairs import GivenPairs, Images, as_batch, one_batch
from cwtorch.audit.roles import Roles
from cwtorch.bounds.relation import Relation, States
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch_kernels.costs.op import role_costs
from cwtorch_kernels.inputs import Comparison, Scope
from cwtorch_kernels.screen.op import screen_pairs
from cwtorch_kernels.screen.reference import ACCEPTED, UNSURE

MAX_PAIRS = 10**12
TILE_VALUES = 1 << 24
"""Sources are taken a few at a time, so that neither their witnesses nor their row of results is larger."""


@torch.no_grad()
def project(
    auditor: Auditor,
    sources: Images,
    candidates: Images,
    features0: Any,
    features1: Any,
    *,
    action: Any = None,
    free: Tensor | None = None,
    roles: Roles | None = None,
    states: States | None = None,
) -> Relation:
    """The feature pairs (y, y′) for which `auditor` accepts some source with y and some candidate with y′.

    All N₀×N₁ pairs are audited. A finite panel shows only the pairs that occur in it, so the relation can be too
    narrow, and results that use it say so.

    Args:
        sources: (N₀,C,H,W); for a stored atlas, their witnesses (N₀,Q,C,H,W).
        candidates: (N₁,C,H,W).
        features0, features1: each image's state, as integers from 0. Pass `range(N)` to get the accepted pairs.
        action, free, roles: as in a call of the auditor, by source.
        states: K, or (K₀, K₁). By default K is one more than the largest state on either side.

    >>> import cwtorch as cw
    >>> greys = torch.tensor([0.0, 0.1, 0.9]).view(3, 1, 1, 1).expand(3, 3, 4, 4)
    >>> auditor = cw.Auditor(cw.atlas.identity(), cw.grid(2, 2), threshold=0.2)
    >>> project(auditor, greys, greys, [0, 1, 2], [0, 1, 2]).mask.int().tolist()
    [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    auditor.required_threshold()
    sources, candidates = as_batch("sources", sources, auditor.atlas.source_dims), as_batch("candidates", candidates)
    images.check_images("sources", sources, auditor.atlas.source_dims, auditor.value_range)
    images.check_images("candidates", candidates, 4, auditor.value_range)
    if sources.shape[-3:] != candidates.shape[1:] or sources.device != candidates.device:
        raise InputError(
            f"sources was {described(sources)} on {sources.device}, and candidates {described(candidates)} on "
            f"{candidates.device}. Give them the same channels, height, width and device."
        )
    if not 0 < len(sources) * len(candidates) <= MAX_PAIRS:
        raise InputError(f"the panel has {len(sources):,}×{len(candidates):,} pairs. Pass 1 to {MAX_PAIRS:.0e}.")
    rows, columns = _states("features0", features0, sources), _states("features1", features1, candidates)
    width = int(columns.max()) + 1
    states = max(int(rows.max()) + 1, width) if states is None else states
    origin = f"{Relation.PANEL} of {len(sources):,}×{len(candidates):,} image pairs"
    Relation.from_edges([int(rows.max())], [width - 1], states)  # refuses too few states before the work is done
    for name, panel in (("sources", sources), ("candidates", candidates)):
        images.check_range(name, panel, auditor.value_range)

    stand_in = candidates[:1].expand(len(sources), -1, -1, -1)
    panel_pairs = one_batch(GivenPairs(sources, stand_in, action, free, roles), dims=sources.dim())
    evaluator, panel_batch = auditor.prepare(sources, stand_in, **panel_pairs.options)
    if isinstance(action, Tensor):
        action_indices(action, evaluator.atlas.actions, len(sources), sources.device)  # refuses an unknown one
    if evaluator.pixel_loss is not None:
        values = as_float(candidates, auditor.value_range).to(evaluator.dtype).contiguous()
        typical = values[:: max(len(values) // 256, 1)].nanmean(0)
    tile_size = max(TILE_VALUES // max(len(evaluator.atlas.names) * candidates[0].numel(), len(candidates)), 1)
    found = rows.new_empty(0)  # sorted codes of the feature pairs
    for first in range(0, len(sources), tile_size):
        tile = panel_batch.take(slice(first, first + tile_size))
        if evaluator.pixel_loss is None:
            verdicts = candidates.new_full((len(tile.source), len(candidates)), UNSURE, dtype=torch.uint8)
        else:
            verdicts = _screened(auditor, tile, values, typical)
        i, j = (verdicts == ACCEPTED).nonzero(as_tuple=True)
        found = torch.cat([found, rows[first + i] * width + columns[j]]).unique()
        # What the screen cannot tell, the auditor decides, unless those features are related already.
        doubtful = (verdicts == UNSURE).nonzero()
        while len(
            doubtful := doubtful[~torch.isin(rows[first + doubtful[:, 0]] * width + columns[doubtful[:, 1]], found)]
        ):
            size = max(TILE_VALUES // sources[0].numel() // 4, 1)
            (i, j), doubtful = doubtful[:size].T, doubtful[size:]
            pairs = tile.take(i)
            options: dict[str, Any] = {"action": pairs.action, "free": pairs.free, "roles": pairs.roles}
            accepted = auditor(pairs.source, candidates[j], diagnostics=False, **options).accepted
            found = torch.cat([found, (rows[first + i] * width + columns[j])[accepted]]).unique()
    return Relation.from_edges(found.cpu() // width, found.cpu() % width, states, origin=origin)


def _states(name: str, features: Any, panel: Tensor) -> Tensor:
    remedy = f"Pass one integer state, from 0, for each of the {len(panel)} images."
    try:
        states = features if isinstance(features, Tensor) else torch.tensor(list(features))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} was {described(features)} that does not hold integers. {remedy}") from error
    if states.shape != panel.shape[:1] or states.is_floating_point() or (states.long() < 0).any():
        raise InputError(f"{name} was {described(states)}, or held a negative state. {remedy}")
    return states.to(panel.device, torch.int64)


def _screened(auditor: Auditor, tile: PairBatch, candidates: Tensor, typical: Tensor) -> Tensor:
    """The screen's result (S,N₁) for some sources. `typical` (C,H,W) is an average candidate."""
    evaluator, tile = auditor.prepare(tile.source, tile.edited, action=tile.action, free=tile.free, roles=tile.roles)
    scope, value_range, loss = evaluator.scope(tile), auditor.value_range, evaluator.pixel_loss
    assert loss is not None
    witnesses = evaluator.atlas.render(tile.source, value_range).to(candidates.dtype)
    limits, count = _limits(evaluator, tile, scope, auditor.required_threshold()), witnesses.shape[1]
    states = witnesses.new_zeros((), dtype=torch.uint8)
    # Witnesses that are judged on the same pixels are screened together.
    for some in [slice(0, count)] if scope.known is None else [slice(q, q + 1) for q in range(count)]:
        own, group = of_witness(scope, some.start), witnesses[:, some].contiguous()
        against = Comparison(typical.expand_as(tile.edited), Witnesses(group), own, loss)
        order = role_costs(against).sum(1).argsort(1, descending=True)  # the roles that differ most reject soonest
        states = states.maximum(
            screen_pairs(
                group,
                candidates,
                scope.layout,
                keep=own.keep,
                limits=limits[:, some].contiguous(),
                order=order,
                loss=loss,
                exceptions=auditor.exceptions,
            )
        )
    return states


def _limits(evaluator: Evaluator, tile: PairBatch, scope: Scope, threshold: float) -> Tensor:
    """Pooled errors (S,Q,M,2) a little under and over the threshold; negative for a witness that cannot count."""
    (sources, channels, height, width), (low, high) = tile.edited.shape, evaluator.settings.value_range
    bar = scope.support.new_full((len(evaluator.atlas.names),), min(threshold, 1e9))
    bar = bar if evaluator.scales is None else bar * evaluator.scales
    # The screen sums in another order, and renders warps apart from the auditor, so their costs differ by rounding.
    margin = 1e-4 * bar + 1e-6 * (max(height, width) + max(abs(low), abs(high)) / (high - low))
    bars = torch.stack([bar - margin, bar + margin], 1)[:, None] * (high - low)
    weight = channels * torch.where(scope.support > 0, scope.support, 1)
    weight = torch.ones_like(weight) if evaluator.pixel_loss == "max" else weight
    limits = (bars * bars.abs() if evaluator.pixel_loss == "rmse" else bars) * weight[..., None]
    usable, allowed = evaluator.usable(scope).expand(sources, -1), evaluator.allowed(tile)
    return torch.where((usable if allowed is None else usable & allowed)[:, :, None, None], limits, -1)
