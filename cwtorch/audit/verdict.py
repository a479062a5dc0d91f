"""From a table of costs to a verdict: equations (5), (7) and (9)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch.audit.actions import action_indices
from cwtorch.audit.images import may_sync, working_dtype
from cwtorch.checks import described, number, whole_number
from cwtorch.errors import InputError
from cwtorch_kernels.certify.op import certify_op
from cwtorch_kernels.dispatch import transformed


@dataclass(frozen=True, eq=False)
class Verdict:
    """The audit of B pairs with M roles and s exceptions. Fields are (B,) unless noted.

    With an `action`, `certificate`, `repair` and `blocked` speak of that action's witnesses and of `requested`.
    An invalid pair has infinite grades and a `repair` of M. `grade` and `requested` are differentiable.

    Attributes:
        grade: the least, over witnesses, of the (s+1)-th largest cost.
        witness: the witness that attains it; ties go to the lowest index.
        requested: the grade over the requested action's witnesses; None without an action.
        requested_witness: the witness that attains that.
        accepted: whether `grade`, or `requested` if there is one, is at most the threshold.
        certificate: (B,M) flags on at most Q(s+1) roles whose grade alone equals the whole grade.
        local: the (s+1)-th largest of each role's least finite cost: what a check region by region sees.
        repair: the fewest roles to give up so that one witness explains the rest.
        blocked: (B,M) flags on the roles above the threshold under the best, or requested, witness.
        audited: the share of the image that was checked; from `certify`, the share of roles.
        valid: False where there is no real result. Such a pair is never accepted.
        threshold: the threshold that was applied.

    `local`, `repair` and `blocked` are None without diagnostics.
    """

    grade: Tensor
    witness: Tensor
    requested: Tensor | None
    requested_witness: Tensor | None
    accepted: Tensor
    certificate: Tensor
    local: Tensor | None
    repair: Tensor | None
    blocked: Tensor | None
    audited: Tensor
    valid: Tensor
    threshold: float

    def __len__(self) -> int:
        return len(self.grade)

    def __bool__(self) -> bool:
        raise TypeError("a Verdict is neither true nor false. Use verdict.accepted.all().")

    @property
    def patchwork(self) -> Tensor:
        """Pairs that pass region by region although no one witness explains them: local ≤ threshold < grade."""
        if self.local is None:
            raise InputError("patchwork needs the local score. Audit with diagnostics=True.")
        return self.valid & (self.local <= self.threshold) & (self.grade > self.threshold)

    @classmethod
    def cat(cls, verdicts: Sequence["Verdict"]) -> "Verdict":
        """Join the verdicts that one auditor gave on several batches."""
        columns = [[getattr(verdict, field.name) for verdict in verdicts] for field in fields(cls)]
        joined: list[Any] = [torch.cat(column) if isinstance(column[0], Tensor) else column[0] for column in columns]
        return cls(*joined)


class Evidence(NamedTuple):
    """What a verdict is decided from. R is the batch size, or 1 where all pairs are alike."""

    costs: Tensor
    """(B,Q,M), float32 or float64."""
    active: Tensor | None
    """(R,M): the roles that count. None for all."""
    audited: Tensor
    """(R,)."""
    stray: Tensor | None = None
    """(B,): pairs whose values are far out of range."""
    local: Tensor | None = None
    """(B,): the local score, where `costs` holds only the cells that decide the verdict."""


def checked_exceptions(exceptions: Any, roles: int) -> int:
    if whole_number("exceptions", exceptions, 0) >= roles:
        raise InputError(f"exceptions was {exceptions}, which excuses all {roles} roles. Pass at most {roles - 1}.")
    return int(exceptions)


def decide(evidence: Evidence, allowed: Tensor | None, threshold: float, exceptions: int, diagnostics: bool) -> Verdict:
    """The verdict on checked arguments. `allowed` (B,Q) flags the witnesses of each pair's requested action."""
    costs, active, audited, veto, known_local = evidence
    if allowed is not None:
        veto = ~allowed.any(1) if veto is None else veto | ~allowed.any(1)
    grade, witness, requested, chosen, accepted, certificate, valid, local, repair, blocked = certify_op(
        costs.detach() if costs.requires_grad else costs, allowed, active, veto, threshold, exceptions, diagnostics
    )
    if costs.requires_grad or transformed():
        grade, requested = (
            _attached(grade, costs, witness, active),
            _attached(requested, costs, chosen, active),
        )
    if known_local is not None:
        local = torch.where(valid, known_local, torch.inf)
    asked = allowed is not None
    return Verdict(
        grade,
        witness,
        requested if asked else None,
        chosen if asked else None,
        accepted,
        certificate,
        local if diagnostics else None,
        repair if diagnostics else None,
        blocked if diagnostics else None,
        (audited if audited.shape == grade.shape else audited.expand_as(grade)).clone(),
        valid,
        threshold,
    )


def _attached(grade: Tensor, costs: Tensor, witness: Tensor, active: Tensor | None) -> Tensor:
    """`grade`, with the gradient of the first cell that holds it."""
    row = costs.take_along_dim(witness[:, None, None], 1)[:, 0]
    holds = row == grade[:, None]
    role = (holds if active is None else holds & active).byte().argmax(1, keepdim=True)
    return torch.where(grade.isfinite(), row.gather(1, role)[:, 0], grade)


def certify(
    costs: Tensor,
    threshold: float,
    exceptions: int = 0,
    action: Any = None,
    active: Tensor | None = None,
    *,
    diagnostics: bool = True,
    sync: bool = True,
) -> Verdict:
    """Decide whether one witness explains all but `exceptions` roles: ρₛ = min_w c₍ₛ₊₁₎(w) ≤ threshold.

    A witness with a NaN or infinite cost explains nothing. A pair is invalid if it has no other witness, or no more
    active roles than exceptions.

    Args:
        costs: (B,Q,M), not negative.
        action: the requested witness, as one index or (B,) indices; or (B,Q) flags on a requested set.
        active: (B,M) flags on the roles that count.
        sync: whether values may be read on the host. If not, a negative cost makes its pair invalid, not an error.

    >>> verdict = certify(torch.tensor([[[0.0, 0.5, 0.0], [0.5, 0.0, 0.0]]]), threshold=0.1)
    >>> verdict.local, verdict.grade, verdict.certificate
    (tensor([0.]), tensor([0.5000]), tensor([[ True,  True, False]]))
    """
    if not isinstance(costs, Tensor) or costs.dim() != 3 or 0 in costs.shape[1:] or costs.is_complex():
        raise InputError(f"costs was {described(costs)}. Pass real costs of shape (B,Q,M); add [None] to one table.")
    pairs, count, roles = costs.shape
    threshold, exceptions = number("threshold", threshold, 0), checked_exceptions(exceptions, roles)
    costs = costs.to(working_dtype(costs))
    allowed = None
    if isinstance(action, Tensor) and action.dtype == torch.bool:
        allowed = _flags("action", action, costs, count)
    elif action is not None:
        indices = action_indices(action, [str(index) for index in range(count)], pairs, costs.device, sync)
        allowed = indices[:, None] == torch.arange(count, device=costs.device)
    active = None if active is None else _flags("active", active, costs, roles)
    audited = costs.new_ones(1) if active is None else active.to(costs.dtype).mean(1)
    verdict = decide(Evidence(costs, active, audited), allowed, threshold, exceptions, diagnostics)
    if may_sync(sync, costs) and not verdict.valid.all():
        negative = (costs < 0) & costs.isfinite() & (True if active is None else active[:, None])
        if negative.any():
            place = tuple(negative.nonzero()[0].tolist())
            raise InputError(f"costs{list(place)} is negative: {costs[place]:g}. Pass distances, which are 0 or more.")
    return verdict


def _flags(name: str, flags: Any, costs: Tensor, size: int) -> Tensor:
    if not isinstance(flags, Tensor) or flags.dtype != torch.bool or flags.shape != (len(costs), size):
        raise InputError(f"{name} was {described(flags)}. Pass a bool tensor of shape {len(costs), size}.")
    if flags.device != costs.device:
        raise InputError(f"{name} is on {flags.device} and costs is on {costs.device}. Move both to one device.")
    return flags
