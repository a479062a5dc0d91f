"""The grade as a training loss."""

from typing import Any

import torch
from torch import Tensor

from cwtorch.audit import Auditor, Roles, engine
from cwtorch.audit.batch import Batch
from cwtorch.audit.costs import is_pixel_loss
from cwtorch.audit.verdict import Evidence
from cwtorch.checks import number
from cwtorch.errors import InputError
from cwtorch.training.arguments import check_auditor, check_keep


def smoothed_grade(evidence: Evidence, allowed: Tensor | None, exceptions: int, temperature: float) -> Tensor:
    """The grade (B,) with its maximum and its minimum each replaced by a log-mean-exp. Not finite where it has none.

    The `exceptions` worst roles of a witness are dropped first. The result is never negative, and lies between
    grade − τ log M and grade + τ log Q.
    """
    costs, active = evidence.costs, evidence.active
    counted = torch.ones_like(costs, dtype=torch.bool) if active is None else active[:, None].expand_as(costs)
    usable = (costs.isfinite() | ~counted).all(2) & (counted.sum(2) > exceptions)
    usable = usable if allowed is None else usable & allowed
    scaled = torch.where(counted & usable[:, :, None], costs, 0) / temperature
    if exceptions:
        counted = counted.scatter(2, torch.where(counted, scaled, -1).topk(exceptions).indices, False)
    grades = -temperature * _log_mean_exp(-_log_mean_exp(scaled, counted), usable)
    return torch.where(usable.any(1), grades, torch.inf)


def _log_mean_exp(values: Tensor, counted: Tensor) -> Tensor:
    """Over the flagged entries of the last axis; over all of them where none is, so that gradients stay finite."""
    counted = counted | ~counted.any(-1, keepdim=True)
    return torch.where(counted, values, -torch.inf).logsumexp(-1) - counted.sum(-1).to(values.dtype).log()


class WitnessLoss(torch.nn.Module):
    """The grade, or with `action` the requested grade, as a loss. Call it like the auditor, which needs no threshold.

    Use it beside the task's own loss: alone, it can be met by editing nothing. An edit outside the value range is
    not refused, and is pulled back. A pair with NaN makes the loss NaN and gets no gradient. A pair with no more
    audited roles than exceptions, or with `keep` False, costs 0 and is left out of the mean.

    Args:
        temperature: 0 for the exact grade, whose gradient reaches one role. Above 0, in the units of the grade, it
            smooths the choice of role and of witness, and all roles near the worst get a gradient. A convex atlas's
            parameters are then held at those of the exact grade.
        hinge: whether to charge only for what exceeds the auditor's threshold.
        reduction: "mean", "sum" or "none".

    >>> import cwtorch as cw
    >>> loss = WitnessLoss(cw.Auditor(cw.atlas.identity(), cw.grid(1, 2)))
    >>> edited = torch.tensor([[[[0.1, 0.5], [0.1, 0.5]]]], requires_grad=True)
    >>> loss(torch.zeros(1, 1, 2, 2), edited).backward()
    >>> edited.grad[0, 0, 0]
    tensor([0.0000, 0.5000])
    """

    def __init__(
        self, auditor: Auditor, temperature: float = 0, *, hinge: bool = False, reduction: str = "mean"
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction was {reduction!r}. Pass 'mean', 'sum' or 'none'.")
        self.auditor, self.temperature = check_auditor(auditor), number("temperature", temperature, 0, 1e6)
        self.hinge, self.reduction = bool(hinge), reduction

    def forward(
        self,
        source: Tensor,
        edited: Tensor,
        *,
        action: Any = None,
        free: Tensor | None = None,
        roles: Roles | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        batch = self.auditor.batch(source, edited, action=action, free=free, roles=roles, sync=False)
        if self.temperature:
            parts = batch.parts(renders=not is_pixel_loss(self.auditor.loss))
            grades, counted = map(torch.cat, zip(*map(self._smoothed, parts), strict=True))
        else:
            grades, counted = self._exact(batch)
        if keep is not None:
            counted = counted & check_keep(keep, len(grades), grades.device)
        if self.hinge:
            grades = (grades - self.auditor.required_threshold()).relu()
        losses = torch.where(counted, torch.where(grades < torch.inf, grades, torch.nan), 0)
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / counted.sum().clamp(min=1)

    def _exact(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each pair's grade, and whether it has roles to grade."""
        verdict = engine.judge(self.auditor, batch, 0.0, self.auditor.units(batch), False, sync=False, lenient=True)
        # An invalid pair has a certificate only if a cost is not finite.
        counted = verdict.valid | verdict.certificate.any(1)
        if (allowed := batch.allowed) is not None:
            counted = counted | ~allowed.any(1)
        return verdict.grade if verdict.requested is None else verdict.requested, counted

    def _smoothed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        evidence, exceptions = self.auditor.evidence(batch), self.auditor.exceptions
        grades = smoothed_grade(evidence, batch.allowed, exceptions, self.temperature)
        if evidence.active is None:
            return grades, torch.ones_like(grades, dtype=torch.bool)
        return grades, (evidence.active.sum(1) > exceptions).expand_as(grades)
