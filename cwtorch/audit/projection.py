"""From an auditor to a feature relation: equation (6)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwtorch.atlas.base import Witnesses, as_float
from cwtorch.audit import images
from cwtorch.audit.actions import action_indices
from cwtorch.audit.auditor import Auditor
from cwtorch.audit.evaluate import Evaluator, PairBatch
from cwtorch.audit.pairs import GivenPairs, Images, as_batch, one_batch
from cwtorch.audit.roles import Roles
from cwtorch.bounds.relation import Relation, States
from cwtorch.checks import described
from cwtorch.devices import same_device
from cwtorch.errors import InputError
from cwtorch_kernels.costs.op import role_costs
from cwtorch_kernels.costs.reference import known_pixels
from cwtorch_kernels.inputs import Comparison, Layout, Scope
from cwtorch_kernels.screen.op import screen_pairs
from cwtorch_kernels.screen.reference import ACCEPTED, UNSURE

MAX_PAIRS, FEW_CODES = 10**12, 1 << 16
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
    same_device(sources=sources, candidates=candidates)
    if sources.shape[-3:] != candidates.shape[1:]:
        raise InputError(
            f"sources was {described(sources)}, and candidates {described(candidates)}. "
            "Give them the same channels, height and width."
        )
    if not 0 < len(sources) * len(candidates) <= MAX_PAIRS:
        raise InputError(f"the panel has {len(sources):,}×{len(candidates):,} pairs. Pass 1 to {MAX_PAIRS:.0e}.")
    rows, columns = _states("features0", features0, sources), _states("features1", features1, candidates)
    height, width = int(rows.max()) + 1, int(columns.max()) + 1
    states = max(height, width) if states is None else states
    origin = f"{Relation.PANEL} of {len(sources):,}×{len(candidates):,} image pairs"
    Relation.from_edges([height - 1], [width - 1], states)  # refuses too few states before the work is done
    for name, panel in (("sources", sources), ("candidates", candidates)):
        images.check_range(name, panel, auditor.value_range)

    stand_in = candidates[:1].expand(len(sources), -1, -1, -1)
    panel_pairs = one_batch(GivenPairs(sources, stand_in, action, free, roles), dims=sources.dim())
    evaluator, panel_batch = auditor.prepare(sources, stand_in, **panel_pairs.options)
    if isinstance(action, Tensor):
        action_indices(action, evaluator.atlas.actions, len(sources), sources.device)  # refuses an unknown one
    if evaluator.pixel_loss is not None:
        values = as_float(candidates, auditor.value_range).to(evaluator.dtype).contiguous()
        typical = values[:: max(len(values) // 32, 1)].nanmean(0)
    tile_size = max(TILE_VALUES // max(len(evaluator.atlas.names) * candidates[0].numel(), len(candidates)), 1)
    row_codes, column_codes = (rows * width).to(sources.device), columns.to(sources.device)
    found = row_codes.new_empty(0)  # codes of the feature pairs
    for first in range(0, len(sources), tile_size):
        tile = panel_batch.take(slice(first, first + tile_size))
        if evaluator.pixel_loss is None:
            verdicts = candidates.new_full((len(tile.source), len(candidates)), UNSURE, dtype=torch.uint8)
        else:
            verdicts = _screened(auditor, tile, values, typical)
        places = verdicts.nonzero()
        i, j = places.T
        codes, sure = row_codes[first:][i] + column_codes[j], verdicts[i, j] == ACCEPTED
        if sure.all():
            found = _gathered(found, codes)
            continue
        found, places, codes = _gathered(found, codes[sure]), places[~sure], codes[~sure]
        # What the screen cannot tell, the auditor decides, unless those features are related already.
        size = max(TILE_VALUES // sources[0].numel() // 4, 1)
        while len(unknown := torch.isin(codes, found, invert=True).nonzero()[:, 0]):
            now, later = unknown[:size], unknown[size:]
            pairs, edits = tile.take(places[now, 0]), candidates[places[now, 1]]
            options: dict[str, Any] = {"action": pairs.action, "free": pairs.free, "roles": pairs.roles}
            accepted = auditor(pairs.source, edits, diagnostics=False, **options).accepted
            found, places, codes = _gathered(found, codes[now][accepted]), places[later], codes[later]
    related_rows, related_columns = np.divmod(found.cpu().numpy(), width)
    return Relation.from_edges(related_rows, related_columns, states, origin=origin)


def _gathered(found: Tensor, codes: Tensor) -> Tensor:
    """Both lists. A relation drops repeats itself, so here they are dropped only to save memory."""
    both = torch.cat([found, codes])
    return both.unique() if len(both) > FEW_CODES else both


def _states(name: str, features: Any, panel: Tensor) -> Tensor:
    """(N,) int64, on the CPU."""
    remedy = f"Pass one integer state, from 0, for each of the {len(panel)} images."
    try:
        states = features.cpu() if isinstance(features, Tensor) else torch.tensor(list(features), device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} was {described(features)} that does not hold integers. {remedy}") from error
    if states.shape != panel.shape[:1] or states.is_floating_point() or (states.long() < 0).any():
        raise InputError(f"{name} was {described(states)}, or held a negative state. {remedy}")
    return states.long()


def _screened(auditor: Auditor, tile: PairBatch, candidates: Tensor, typical: Tensor) -> Tensor:
    """The screen's result (S,N₁) for some sources. `typical` (C,H,W) is an average candidate."""
    evaluator, tile = auditor.prepare(tile.source, tile.edited, action=tile.action, free=tile.free, roles=tile.roles)
    scope, loss = evaluator.scope(tile), evaluator.pixel_loss
    assert loss is not None
    witnesses = evaluator.atlas.render(tile.source, auditor.value_range).to(candidates.dtype).contiguous()
    limits, (sources, count) = _limits(evaluator, tile, scope, auditor.required_threshold()), witnesses.shape[:2]
    if scope.known is not None:  # each warp is judged on pixels of its own, so it goes in as a source of its own
        witnesses, limits, scope = (
            witnesses.flatten(0, 1)[:, None],
            limits.flatten(0, 1)[:, None],
            _by_warp(scope, sources),
        )
    middle = witnesses[:, witnesses.shape[1] // 2, None]
    against = Comparison(typical.expand(len(witnesses), -1, -1, -1), Witnesses(middle), scope, loss)
    verdicts = screen_pairs(
        witnesses,
        candidates,
        scope.layout,
        keep=scope.keep,
        limits=limits.contiguous(),
        order=role_costs(against)[:, 0].argsort(1, descending=True),  # the roles that differ most reject soonest
        loss=loss,
        exceptions=auditor.exceptions,
    )
    verdicts = verdicts if len(verdicts) == sources else verdicts.view(sources, count, -1).amax(1)
    if tile.source.dim() == 5:
        return verdicts
    # Rounding can decide which neighbours a NaN reaches under a warp, so the auditor decides such a source.
    return torch.where(
        (tile.source.flatten(1).sum(1, keepdim=True, dtype=candidates.dtype) * 0).isnan(), UNSURE, verdicts
    )


def _by_warp(scope: Scope, sources: int) -> Scope:
    """The scope of S·Q sources with one witness each, whose known pixels are folded into `keep`."""
    assert scope.known is not None
    count, (members, boxes, grid, _) = len(scope.known), scope.layout
    keep = known_pixels(scope.known, members.shape[-1])[None]
    keep = keep if scope.keep is None else keep & scope.keep[:, None]
    keep, support = (each.expand(sources, count, *each.shape[2:]).flatten(0, 1) for each in (keep, scope.support))
    if len(members) > 1:
        members, boxes = members.repeat_interleave(count, 0), boxes.repeat_interleave(count, 0)
    return Scope(Layout(members, boxes, grid), keep.contiguous(), known=None, support=support[:, None].contiguous())


def _limits(evaluator: Evaluator, tile: PairBatch, scope: Scope, threshold: float) -> Tensor:
    """Pooled errors (S,Q,M,2) a little under and over the threshold; negative for a witness that cannot count."""
    (sources, channels, height, width), (low, high) = tile.edited.shape, evaluator.settings.value_range
    bar = min(threshold, 1e9) * np.array([1] if evaluator.scales is None else evaluator.scales.tolist())
    # The screen sums in another order, and renders warps apart from the auditor, so their costs differ by rounding.
    margin = 1e-4 * bar + 1e-6 * (max(height, width) + max(abs(low), abs(high)) / (high - low))
    bars = np.stack([bar - margin, bar + margin], 1)[:, None] * (high - low)
    bars = scope.support.new_tensor(bars * abs(bars) if evaluator.pixel_loss == "rmse" else bars)
    weight = channels * torch.where(scope.support > 0, scope.support, 1)
    weight = torch.ones_like(weight) if evaluator.pixel_loss == "max" else weight
    limits = bars * weight[..., None]
    usable, allowed = evaluator.usable(scope).expand(sources, -1), evaluator.allowed(tile)
    return torch.where((usable if allowed is None else usable & allowed)[:, :, None, None], limits, -1)
