"""`Auditor.explain`: from one pair of images to its explanation."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cwtorch.atlas.convex import Convex
from cwtorch.atlas.rendering import shares
from cwtorch.audit import engine
from cwtorch.audit.batch import Batch
from cwtorch.audit.convex_nerve import explain_convex
from cwtorch.audit.costs import Comparison, is_pixel_loss
from cwtorch.audit.explanation import Explanation, Scene, explain_table
from cwtorch.audit.roles import Roles
from cwtorch.audit.verdict import decide
from cwtorch.checks import described
from cwtorch.errors import InputError

if TYPE_CHECKING:
    from cwtorch.audit.auditor import Auditor


def _batched(name: str, value: Any, dims: int, shape: str) -> Tensor:
    """One item, or a batch of one, as a batch of one."""
    if not isinstance(value, Tensor) or value.dim() not in (dims, dims + 1) or value.shape[:-dims] not in ((), (1,)):
        raise InputError(f"{name} was {described(value)}. Explain one pair at a time: pass {shape}, as in {name}[i].")
    return value.detach() if value.dim() > dims else value.detach()[None]


def explain_pair(
    auditor: "Auditor",
    threshold: float,
    source: Tensor,
    edited: Tensor,
    action: Any,
    free: Tensor | None,
    roles: Roles | None,
) -> Explanation:
    stored = auditor.atlas.source_dims == 5
    batch = auditor.batch(
        _batched("source", source, 3 + stored, "(Q,C,H,W)" if stored else "(C,H,W)"),
        _batched("edited", edited, 3, "(C,H,W)"),
        action=action,
        free=free[None] if isinstance(free, Tensor) and free.dim() == 2 else free,
        roles=roles,
    )
    atlas, allowed, units = batch.atlas, batch.allowed, auditor.units(batch)
    candidates = list(range(len(atlas.names))) if allowed is None else allowed[0].nonzero()[:, 0].tolist()
    comparison = engine.comparison_of(auditor, batch)
    if is_pixel_loss(auditor.loss):
        slack = float(engine.slack(batch, units, comparison))
    else:  # such a loss gives no bound between the points of a net
        slack = 0.0 if next(atlas.drifts(batch.source, auditor.value_range), None) is None else math.inf
    details: dict[str, Any] = {
        "action": None if batch.action is None else atlas.actions[int(batch.action)],
        "_role_names": batch.roles.names,
        "_witness_names": atlas.names,
    }
    if atlas.convex:
        audit = engine.convex_audit(auditor, batch, units, comparison)
        engine.refuse_strays(auditor, batch, audit.stray)
        why = explain_convex(audit, threshold, candidates, slack, **details)
    else:
        evidence = engine.finite_evidence(batch, units, comparison)
        assert evidence.stray is not None
        engine.refuse_strays(auditor, batch, evidence.stray)
        verdict = decide(evidence, allowed, threshold, auditor.exceptions, True)
        why = explain_table(evidence.costs[0].cpu(), verdict, auditor.exceptions, candidates, slack, **details)
    return replace(why, scene=_scene(batch, comparison, why))


def _scene(batch: Batch, comparison: Comparison, why: Explanation) -> Scene:
    """Where the witnesses come in place of a source, the picture shows the best of them."""
    atlas, value_range, keep = batch.atlas, comparison.value_range, comparison.scope.keep
    shown, title = batch.source[0], "Source"
    if atlas.source_dims == 5:
        title = f"Best witness: {atlas.names[why.witness]}"
        if isinstance(atlas, Convex) and why.parameters is not None:
            parameters = torch.zeros(1, max(map(len, atlas.domains(batch.edited.shape[1]))))
            parameters[0, : len(why.parameters)] = torch.tensor(list(why.parameters.values()))
            shown = atlas.render(batch.source, value_range, parameters)[0]
        shown = shown[why.witness]
    shown, edit = (shares(image, value_range, torch.float32).to("cpu", copy=True) for image in (shown, batch.edited[0]))
    return Scene(shown, title, edit, batch.roles, None if keep is None else keep[0].cpu())
