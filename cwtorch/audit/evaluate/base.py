"""How a checked batch is evaluated: by the fused kernel, by rendering, or by convex programs.

`units` (Q,1), where given, divide each witness's costs.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cwtorch.atlas.base import Witnesses
from cwtorch.atlas.convex import Convex, saturated
from cwtorch.audit import images, search
from cwtorch.audit.batch import Batch
from cwtorch.audit.convex import REPAIR_SOLVES, ConvexAudit
from cwtorch.audit.costs import Comparison, is_pixel_loss
from cwtorch.audit.scope import grown, scope_of
from cwtorch.audit.verdict import Evidence, Verdict, decide
from cwtorch.errors import InputError
from cwtorch_kernels.dispatch import uncompiled

if TYPE_CHECKING:
    from cwtorch.audit.auditor import Auditor


def comparison_of(auditor: "Auditor", batch: Batch) -> Comparison:
    """The batch with its scope. It holds the witnesses if the kernel can read them directly, or else the sources."""
    (atlas, source, edited, roles, free, _), value_range, margin = batch, auditor.value_range, auditor.free_margin
    dtype = images.working_dtype(source, edited)
    if atlas.convex and isinstance(atlas, Convex) and atlas.ignore_saturated:
        clipped = saturated(edited, value_range) | atlas.clipped(source.detach(), value_range)
        free, margin = clipped if free is None else clipped | grown(free.bool(), margin), 0
    scope = scope_of(roles, edited, dtype, free, auditor.min_support, margin, atlas)
    if atlas.renders or atlas.convex:
        witnesses = Witnesses(source[:, None] if source.dim() == 4 else source)
    else:
        witnesses = next(atlas.witnesses(source, value_range, dtype))
    return Comparison(edited, witnesses, scope, auditor.loss, value_range)


def convex_audit(auditor: "Auditor", batch: Batch, units: Tensor | None, comparison: Comparison) -> ConvexAudit:
    assert isinstance(batch.atlas, Convex)
    return ConvexAudit(batch.atlas, batch.source, comparison, units, batch.allowed, auditor.exceptions)


def finite_evidence(batch: Batch, units: Tensor | None, comparison: Comparison) -> Evidence:
    if batch.atlas.renders:  # the range is checked on the source; a rendered witness may lie anywhere
        groups = batch.atlas.witnesses(batch.source, comparison.value_range, comparison.scope.support.dtype)
        costs, stray = comparison.against(groups), comparison.strays()
    else:
        costs, stray = comparison.costs()
    return Evidence(costs if units is None else costs / units, comparison.scope.active, comparison.scope.audited, stray)


@uncompiled
def _convex_evidence(auditor: "Auditor", batch: Batch, units: Tensor | None) -> Evidence:
    audit = convex_audit(auditor, batch, units, comparison_of(auditor, batch))
    return audit.evidence(audit.programs.fit())


@uncompiled
def _convex_verdict(
    auditor: "Auditor", batch: Batch, threshold: float, units: Tensor | None, diagnostics: bool, lenient: bool
) -> tuple[Verdict, Tensor]:
    audit = convex_audit(auditor, batch, units, comparison_of(auditor, batch))
    if lenient:
        audit.stray = torch.zeros_like(audit.stray)
    fit = audit.programs.fit(threshold, REPAIR_SOLVES if diagnostics else 0)
    return audit.verdict(fit, threshold, diagnostics), audit.stray


def evidence(auditor: "Auditor", batch: Batch, units: Tensor | None) -> Evidence:
    """Every cost of a batch."""
    if batch.atlas.convex:
        return _convex_evidence(auditor, batch, units)
    return finite_evidence(batch, units, comparison_of(auditor, batch))


def judge(
    auditor: "Auditor",
    batch: Batch,
    threshold: float,
    units: Tensor | None,
    diagnostics: bool,
    sync: bool,
    lenient: bool = False,
) -> Verdict:
    """With `lenient`, a pair that is far out of range is graded like any other, as a training loss needs."""
    verdicts, strays, exceptions, pixels = [], [], auditor.exceptions, is_pixel_loss(auditor.loss)
    for part in batch.parts(renders=not pixels):
        if part.atlas.convex:  # its programs are solved on the host, which a compiler cannot follow
            verdict, stray = _convex_verdict(auditor, part, threshold, units, diagnostics, lenient)
        else:
            comparison, allowed = comparison_of(auditor, part), part.allowed
            if pixels and search.pays(comparison, exceptions):
                found = search.search(comparison, units, allowed, threshold, exceptions, diagnostics)
            else:
                found = finite_evidence(part, units, comparison)
            assert found.stray is not None
            stray = found.stray
            verdict = decide(
                found._replace(stray=None) if lenient else found, allowed, threshold, exceptions, diagnostics
            )
        verdicts.append(verdict)
        strays.append(stray)
    if images.may_sync(sync, batch.edited):
        refuse_strays(auditor, batch, strays[0] if len(strays) == 1 else torch.cat(strays))
    return verdicts[0] if len(verdicts) == 1 else type(verdicts[0]).cat(verdicts)


def refuse_strays(auditor: "Auditor", batch: Batch, stray: Tensor) -> None:
    if bool(stray if stray.shape[0] == 1 else stray.any()):  # a reduction costs a tenth of one small pair's audit
        name = "source" if batch.source.dim() == 4 else "witnesses"
        raise images.range_error(stray, {name: batch.source, "edited": batch.edited}, auditor.value_range)


def slack(batch: Batch, units: Tensor | None, comparison: Comparison) -> Tensor:
    """(B,): each pixel loss is a norm, so a cost moves by at most the cost of the pixels' own drift."""
    most = comparison.scope.support.new_zeros(len(batch.edited))
    for drift in batch.atlas.drifts(batch.source, comparison.value_range):
        if not is_pixel_loss(comparison.loss):
            raise InputError(f"loss was {comparison.loss!r}, which has no Lipschitz bound. Use 'rmse', 'mae' or 'max'.")
        most = most.maximum(comparison.pooled(drift[:, None], str(comparison.loss)).amax((1, 2)))
    return most if units is None else most / units.min()
