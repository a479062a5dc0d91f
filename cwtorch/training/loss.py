"""The grade as a training loss."""

from typing import Any

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of
from cwtorch.audit import Auditor, Roles, images
from cwtorch.audit.evaluate import Evaluator, Free, PairBatch, Request
from cwtorch.audit.pairs import GivenPairs, Images, are_batches, joined
from cwtorch.checks import number
from cwtorch.errors import InputError
from cwtorch.training.arguments import check_auditor, check_keep
from cwtorch_kernels.dispatch import signature
from cwtorch_kernels.loss.op import reduce_grades, smooth_grades
from cwtorch_kernels.select.op import select_witness


class WitnessLoss(torch.nn.Module):
    """The grade, or with `action` the requested grade, as a loss. Call it like the auditor, which needs no threshold.

    Use it beside the task's own loss: alone, it can be met by editing nothing. An edit outside the value range is
    not refused, and is pulled back. A pair with NaN makes the loss NaN and gets no gradient. A pair with nothing
    to audit, or with `keep` False, costs 0 and is left out of the mean.

    The first batch's sources must suit the value range, as in an audit, or it raises: under a wrong range the loss
    would have the wrong scale for a whole run. Later batches are not checked, so that no step waits for the device.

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
        self._checked_range: Range | None = None

    def forward(
        self,
        source: Images,
        edited: Images,
        *,
        action: Any = None,
        free: Free = None,
        roles: Roles | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        hinge, launches = self.auditor.required_threshold() if self.hinge else 0.0, None
        if are_batches(source, edited, free):
            evaluator, batch = self.auditor.prepare(source, edited, action=action, free=free, roles=roles)
            grades, reason = self._grades(evaluator, batch, keep)
            if keep is None and (kept := evaluator.launches("loss")) is not None:
                launches = kept.setdefault((hinge, self.reduction, signature(grades), signature(reason)), {})
        else:
            found = self.auditor.map_batches(
                lambda each, rows: self._grades(
                    *self.auditor.prepare(each.source, each.edited, **each.options), keep, rows
                ),
                GivenPairs(source, edited, action, free, roles),
            )
            grades, reason = map(joined, zip(*found, strict=True))
        counted = None if keep is None else check_keep(keep, len(grades), grades.device)
        return reduce_grades(
            grades, reason=reason, counted=counted, hinge=hinge, reduction=self.reduction, launches=launches
        )

    def _check_sources(self, evaluator: Evaluator, batch: PairBatch, keep: Any, rows: slice) -> None:
        """Raise unless the audited pixels of the sources that count suit the range. Trained ones may leave it."""
        source, value_range = batch.source, self.auditor.value_range
        if source.requires_grad or source.is_meta or not len(source) or not images.may_sync(True, source):
            return
        audited = evaluator.scope(batch).keep
        if isinstance(keep, Tensor) and keep.dtype == torch.bool and keep.dim() == 1 and len(keep[rows]) == len(source):
            counted = keep[rows].to(source.device)[:, None, None]
            audited = counted if audited is None else counted & audited
        if audited is not None:
            black = source.new_tensor(scale_of(source, value_range)[0])
            source = torch.where(audited[:, None] if source.dim() == 4 else audited[:, None, None], source, black)
        images.check_range(batch.source_name, source, value_range)
        self._checked_range = value_range

    def _grades(
        self, evaluator: Evaluator, batch: PairBatch, keep: Any, rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Each pair's grade, and its reason. The batch is these `rows` of the call's."""
        if not torch.compiler.is_compiling() and self._checked_range != self.auditor.value_range:
            self._check_sources(evaluator, batch, keep, rows)
        if not self.temperature:
            verdict = evaluator.audit(batch, Request(check_range=False), sync=False)
            return verdict.deciding_grade, verdict.reason
        grades, reasons = zip(*(self._smoothed(own, part) for _, own, part in evaluator.parts(batch)), strict=True)
        return joined(grades), joined(reasons)

    def _smoothed(self, evaluator: Evaluator, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Each pair's smoothed grade, and its reason."""
        evidence, exceptions = evaluator.evidence(batch, check_range=False), self.auditor.exceptions
        candidates = evaluator.allowed(batch)
        reason = select_witness(
            evidence, allowed=candidates, threshold=0.0, exceptions=exceptions, diagnostics=False
        ).reason
        if evidence.pixels is not None and evidence.least_pixels is not None:
            enough = evidence.pixels.sum(2).expand(-1, evidence.costs.shape[1]) >= evidence.least_pixels[:, None]
            candidates = enough if candidates is None else enough & candidates
        grades = smooth_grades(
            evidence.costs,
            support=evidence.support,
            candidates=candidates,
            exceptions=exceptions,
            temperature=self.temperature,
        )
        return grades if evidence.reasons is None else torch.where(evidence.reasons > 0, torch.inf, grades), reason
