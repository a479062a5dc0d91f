"""Whether a rejection comes from the rim of a mask, and which `free_margin` would clear it."""

import math
from collections.abc import Callable

import torch

from cwtorch.audit.explain.facts import Facts
from cwtorch.audit.explain.scene import Margin
from cwtorch.audit.verdict import Verdict
from cwtorch_kernels.scope.op import keep_pixels

GROWTHS = (2, 4, 8, 12, 16, 24, 32, 48, 64)
WIDEST = 1 / 16
"""The most that is added to a margin, as a share of the picture's side. A wider change is no rim."""
RIM = 1 / 128
"""The width of the band that counts as touching the mask, as such a share."""


def _roles_on_the_rim(why: Facts, blocked: list[int], side: float) -> list[int]:
    """The blocked roles that touch the mask, if their error is no smaller there than further out."""
    scene = why.scene
    assert scene is not None and scene.free is not None
    rim = ~keep_pixels(scene.free[None], covered=None, margin=max(round(RIM * side), 2))[0]
    keep = ~scene.free if scene.keep is None else scene.keep
    members = scene.roles.layout(keep.shape[0], keep.shape[1], torch.device("cpu")).members[0]
    touching = members[rim & keep].unique() if members.dim() == 2 else members[:, rim & keep].any(1).nonzero()[:, 0]
    roles = sorted(set(blocked) & set(touching.tolist()))
    if roles and scene.expected is not None:
        inside = torch.isin(members, torch.tensor(roles)) if members.dim() == 2 else members[roles].any(0)
        squares = (scene.edited - scene.expected).square().mean(0)
        if squares[inside & keep & rim].nanmean() < 0.99 * squares[inside & keep].nanmean():
            return []
    return roles


def suggested_margin(why: Facts, margin: int, audit: Callable[[int], Verdict]) -> Margin | None:
    """The least margin that clears the most roles, if most blocked roles hug the mask.

    `margin` is the auditor's own, and `audit` gives the pair's verdict under another.
    """
    if why.accepted or not why.valid or why.scene is None or why.scene.free is None:
        return None
    blocked, side = why.blockers[why.witness], math.sqrt(why.scene.free.numel())
    if not blocked or 2 * len(_roles_on_the_rim(why, blocked, side)) < len(blocked):
        return None
    best = Margin(margin, [], False)
    for growth in (each for each in GROWTHS if each <= max(WIDEST * side, 4)):
        verdict = audit(margin + growth)
        if not verdict.valid:
            break
        assert verdict.blocked is not None
        still = verdict.blocked[0].tolist()
        tried = Margin(margin + growth, [role for role in blocked if not still[role]], bool(verdict.accepted))
        if tried.accepted:
            return tried
        if len(tried.roles) > 1.1 * len(best.roles):
            best = tried
    return best if 2 * len(best.roles) >= len(blocked) else None
