"""`Auditor.explain`: from one pair of images to its explanation."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cwtorch.atlas.base import as_float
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
    atlas, allowed, (low, high) = batch.atlas, batch.allowed, auditor.value_range
    candidates = list(range(len(atlas.names))) if allowed is None else allowed[0].nonzero()[:, 0].tolist()
    evidence = auditor.evidence(batch)
    assert evidence.stray is not None
    auditor._refuse_strays(batch, evidence.stray)
    verdict = decide(evidence, allowed, threshold, auditor.exceptions, True)
    witness, keep = int(verdict.witness), auditor._comparison(batch).scope.keep
    shown = batch.source[0, witness] if stored else batch.source[0]
    shown, edit = (
        (as_float(image, (low, high)).float().cpu() - low) / (high - low) for image in (shown, batch.edited[0])
    )
    title = f"Best witness: {atlas.names[witness]}" if stored else "Source"
    return explain_table(
        evidence.costs[0].cpu(),
        verdict,
        auditor.exceptions,
        candidates,
        action=None if batch.action is None else atlas.actions[int(batch.action)],
        scene=Scene(shown, title, edit, batch.roles, None if keep is None else keep[0].cpu()),
        _role_names=batch.roles.names,
        _witness_names=atlas.names,
    )
