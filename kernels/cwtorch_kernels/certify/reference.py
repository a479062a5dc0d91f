"""Grades, certificates and repair numbers in plain torch. This module defines the op.

Shapes: B pairs, Q witnesses, M roles. R stands for B, or 1 where all pairs share a tensor.

    costs    (B,Q,M) float32 or float64
    allowed  (R,Q) bool: the witnesses of the requested action; None for all
    active   (R,M) bool: the roles that count; None for all
    veto     (B,) bool: pairs already known to be invalid
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Fields = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def tolerant(costs: Tensor, exceptions: int) -> Tensor:
    """The (s+1)-th largest cost along the last axis: what is left once the s worst roles are excused."""
    return costs.topk(exceptions + 1, dim=-1).values[..., -1]


def certificate(costs: Tensor, grade: Tensor, exceptions: int, active: Tensor) -> Tensor:
    """Theorem 3, per witness (B,Q,M): its first s+1 roles that cost `grade` or more, or its first broken one."""
    broken = ~costs.isfinite()
    sound = ~broken.any(2, keepdim=True)
    against = torch.where(sound, (costs >= grade[:, None, None]) & active[:, None], broken)
    return against & (against.cumsum(2) <= torch.where(sound, exceptions + 1, 1))


def certify(
    costs: Tensor,
    allowed: Tensor | None,
    active: Tensor | None,
    veto: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """grade, witness, requested, requested witness, accepted, certificate, valid, local, repair and blocked.

    The last three are empty without `diagnostics`. A pair with a negative cost is not valid. An invalid pair
    has infinite grades and a repair number of M.
    """
    _, count, roles = costs.shape
    allowed = costs.new_ones(1, count, dtype=torch.bool) if allowed is None else allowed
    active = costs.new_ones(1, roles, dtype=torch.bool) if active is None else active
    costs = torch.where(active[:, None], costs.detach(), 0)
    finite = costs.isfinite()
    sound = finite.all(2)
    valid = sound.any(1) & (active.sum(1) > exceptions) & ~(finite & (costs < 0)).any((1, 2))
    if veto is not None:
        valid = valid & ~veto
    usable = sound & valid[:, None]

    grades = torch.where(usable, tolerant(costs, exceptions), torch.inf)
    grade, witness = grades.min(1)
    requested, chosen = torch.where(allowed, grades, torch.inf).min(1)
    accepted = (requested <= threshold) & requested.isfinite()
    proof = (certificate(costs, requested, exceptions, active) & allowed[:, :, None]).any(1)
    if not diagnostics:
        unused = costs.new_empty(0), witness.new_empty(0), valid.new_empty(0, roles)
        return grade, witness, requested, chosen, accepted, proof, valid, *unused

    local = torch.where(valid, tolerant(torch.where(finite, costs, torch.inf).amin(1), exceptions), torch.inf)
    over = costs > threshold
    repair = torch.where(usable & allowed, over.sum(2), roles).amin(1)  # (9)
    blocked = over.take_along_dim(chosen[:, None, None], 1)[:, 0] & requested.isfinite()[:, None]
    return grade, witness, requested, chosen, accepted, proof, valid, local, repair, blocked


def allocate(costs: Tensor, diagnostics: bool, new: Callable[[Any, torch.dtype], Tensor] | None = None) -> Fields:
    """Uninitialised results of `certify`, from `new(shape, dtype)` or else on the costs' device."""
    (pairs, _, roles), real, flag, index = costs.shape, costs.dtype, torch.bool, torch.int64
    new, extra = new or (lambda shape, dtype: costs.new_empty(shape, dtype=dtype)), pairs if diagnostics else 0
    grades = new(pairs, real), new(pairs, index), new(pairs, real), new(pairs, index)
    decision = new(pairs, flag), new((pairs, roles), flag), new(pairs, flag)
    return *grades, *decision, new(extra, real), new(extra, index), new((extra, roles), flag)
