"""Audits in which something is fitted to each pair: its warp and tone, or the error that its texture allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from cwtorch.atlas.alignment import Aligned, Alignment, fitted_witness, parameters_of
from cwtorch.audit.evaluate.batch import PairBatch, Request
from cwtorch.audit.evaluate.rendered import RenderedEvaluator
from cwtorch.audit.explain.explanation import Explanation, explain_table
from cwtorch.audit.losses import WitnessGroup
from cwtorch.audit.losses.adaptive import Adaptive, RoleErrors, is_flat
from cwtorch.audit.reasons import Reason
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import Verdict, reason_codes
from cwtorch_kernels.adaptive.reference import POSITION
from cwtorch_kernels.cells.reference import enlarged
from cwtorch_kernels.dispatch import recorded, transformed
from cwtorch_kernels.inputs import Scope
from cwtorch_kernels.resample.reference import KNOTS
from cwtorch_kernels.scope.op import weigh_roles
from cwtorch_kernels.select.op import Evidence
from cwtorch_kernels.select.reference import tolerant


@dataclass(frozen=True, eq=False)
class FittedVerdict(Verdict):
    """A `Verdict` of the aligned atlas, the adaptive loss or `free="find"`. Each adds a field, which is otherwise None.

    With the first two together, `local` lets each role take its own best shift, so it leaves out errors of position.

    Attributes:
        parameters: (B,6+6C), the numbers of `warp` and then of `tone`. NaN for an invalid pair.
        errors: the kinds and signed sizes of each role's errors. None without diagnostics.
        free: (B,H,W) flags on the one area that was taken for the intended edit; for images of several sizes, a list.
    """

    parameters: Tensor | None
    errors: RoleErrors | None
    free: Tensor | None

    @property
    def warp(self) -> Tensor | None:
        """(B,2,3): the edit's pixel (x, y) shows the source's point warp · (x, y, 1)."""
        if isinstance(self.parameters, list):  # some pairs are grey
            return torch.stack([each[:6].view(2, 3) for each in self.parameters])
        return None if self.parameters is None else self.parameters[:, :6].unflatten(1, (2, 3))

    @property
    def tone(self) -> Tensor | list[Tensor] | None:
        """(B,C,6): what the source's values 0, 1/16, 1/4, 1/2, 3/4 and 1 become, as shares of the range."""
        if isinstance(self.parameters, list):
            return [each[6:].view(-1, len(KNOTS)) for each in self.parameters]
        return None if self.parameters is None else self.parameters[:, 6:].unflatten(1, (-1, len(KNOTS)))


class Measured(NamedTuple):
    """Evidence, and what was fitted on the way to it."""

    evidence: Evidence
    scope: Scope
    unwarped: Scope
    """Before the fit took the pixels that it does not know."""
    fit: Alignment | None
    measures: Tensor | None
    """(B,Q,M,9+C), from the adaptive loss."""
    free: Tensor | None = None


class FittedEvaluator(RenderedEvaluator):
    """For the aligned atlas with any loss, and for the adaptive loss with any finite atlas."""

    cpu_chunks = 4  # it takes many small steps, whose cost is by the part

    def __init__(self, settings: Settings, batch: PairBatch) -> None:
        self.adaptive = settings.loss if isinstance(settings.loss, Adaptive) else None
        if self.adaptive is not None:
            _, channels, height, width = batch.edited.shape
            self.adaptive.check(channels, height, width, batch.roles)
        super().__init__(settings, batch)
        self.pixel_loss = None

    def evidence(self, batch: PairBatch, *, check_range: bool = True) -> Evidence:
        return self.findings(batch, check_range).evidence

    def verdict(self, batch: PairBatch, request: Request) -> FittedVerdict:
        return self._verdict(self.findings(batch, request.check_range), batch, request)

    def findings(self, batch: PairBatch, check_range: bool) -> Measured:
        """Without `check_range`, a pair whose fit is of no use is graded like any other, as a training loss needs."""
        found, flags = self._compared(batch, check_range)
        return self._invalidated(found, batch, flags) if check_range else found

    def _compared(self, batch: PairBatch, check_range: bool) -> tuple[Measured, list[tuple[Reason, Tensor]]]:
        """The findings, and flags (B,) on the pairs that each reason applies to. The first reason counts."""
        unwarped, narrow = self.scope(batch), self._narrowed(batch)
        fit = self._fit(narrow, unwarped.keep)
        scope, groups = self._witnesses(narrow, unwarped, fit)
        measures, flags = None, []
        if self.adaptive is None:
            costs = self.settings.loss.costs(narrow.edited, groups, self.settings.value_range)
        else:
            measures = self.adaptive.measures(narrow.edited, groups, self.settings.value_range).to(self.dtype)
            costs = self.adaptive.excess(measures).amax(3)
            flags.append((Reason.FLAT_SOURCE, is_flat(measures)))
        if fit is not None:
            flags += [(Reason.FLAT_SOURCE, fit.flat), (Reason.FIT_FAILED, fit.failed)]
            flags.append((Reason.BEYOND_LIMITS, fit.beyond_limits))
        evidence = self._checked(costs, scope, batch, check_range, keep=unwarped.keep)
        return Measured(evidence, scope, unwarped, fit, measures), flags

    def _invalidated(self, found: Measured, batch: PairBatch, flags: list[tuple[Reason, Tensor]]) -> Measured:
        """The selection's own reasons come first: a pair with NaN, or with nothing to audit, has no fit either."""
        with torch.no_grad():
            reasons = self._decide(found.evidence, batch, Request()).reason
        if found.fit is not None or found.free is not None:
            # Rates leave out a pair with nothing to audit, which is fair only if the edit did not bring that about.
            given = self.unmasked(batch).scope if found.free is not None else found.unwarped
            emptied = (reasons == int(Reason.NOTHING_TO_AUDIT)) & self.usable(given).any(1)
            reasons = reasons.masked_fill(
                emptied, int(Reason.FIT_FAILED if found.free is None else Reason.AREA_TOO_LARGE)
            )
        for reason, applies in flags:
            reasons = torch.where((reasons == 0) & applies, int(reason), reasons)
        return found._replace(evidence=found.evidence._replace(reasons=reasons, source=None))

    def _narrowed(self, batch: PairBatch) -> PairBatch:
        """Float64 images as float32, which the kernels need and the fit has anyway, unless a derivative is taken."""
        if self.dtype != torch.float64 or not isinstance(self.atlas, Aligned):
            return batch
        low, high = self.settings.value_range
        keeps_digits = abs(low) <= 16 * (high - low) and 1e-30 < high - low < 1e30
        if not keeps_digits or recorded(batch.source, batch.edited) or transformed():
            return batch
        source, edited = (each.float() if each.dtype == torch.float64 else each for each in batch[:2])
        return batch._replace(source=source, edited=edited)

    def _fit(self, batch: PairBatch, keep: Tensor | None) -> Alignment | None:
        if not isinstance(self.atlas, Aligned):
            return None
        return self.atlas.fit(batch.source, batch.edited, keep=keep, value_range=self.settings.value_range)

    def _witnesses(self, batch: PairBatch, scope: Scope, fit: Alignment | None) -> tuple[Scope, Iterator[WitnessGroup]]:
        """The scope that the witnesses know, and their images."""
        value_range = self.settings.value_range
        if fit is None:
            return scope, self._scoped(self.atlas.witnesses(batch.source, value_range, self.dtype), scope, batch)
        image, known = fitted_witness(batch.source, fit, keep=scope.keep, value_range=value_range)
        full, least = self.unmasked(batch).full, self.settings.min_support
        weights = weigh_roles(scope.layout, full=full, keep=known, min_support=least)
        scope = scope._replace(keep=known, support=weights.support, pixels=weights.pixels)
        return scope, iter([WitnessGroup(image[:, None], scope)])

    def _each_cells(self, batch: PairBatch, scope: Scope, fit: Alignment | None, loss: Adaptive) -> Iterator[Tensor]:
        """The cell moments of the edit and each witness in turn."""
        for images, own, *_ in self._witnesses(batch, scope, fit)[1]:
            for witness in images.unbind(1):
                yield loss.cells(batch.edited, witness, keep=own.keep, value_range=self.settings.value_range)

    def _verdict(self, found: Measured, batch: PairBatch, request: Request) -> FittedVerdict:
        plain = self._decide(found.evidence, batch, request._replace(tally=None))
        known = {field.name: getattr(plain, field.name) for field in fields(plain)}
        parameters = errors = None
        if found.fit is not None:
            parameters = torch.where(plain.valid[:, None], parameters_of(found.fit, *self.size), torch.nan)
        if self.adaptive is not None and found.measures is not None and request.diagnostics:
            witness = plain.deciding_witness[:, None, None]
            measures = found.measures.detach().take_along_dim(witness[..., None], 1)[:, 0]
            excess = self.adaptive.excess(measures)
            excess = excess if self.scales is None else excess / self.scales[witness]
            errors = self.adaptive.role_errors(measures, excess, *self.size)
            if found.fit is not None:
                local = tolerant(excess[..., :POSITION].amax(2), self.settings.exceptions)
                known["local"] = torch.where(plain.valid, local, torch.inf)
        verdict = FittedVerdict(**known, parameters=parameters, errors=errors, free=found.free)
        if request.tally is not None:
            verdict.add_to(request.tally)
        return verdict

    def explain(self, batch: PairBatch, threshold: float) -> Explanation:
        found = self.findings(batch, True)
        verdict = self._verdict(found, batch, Request(threshold, diagnostics=True))
        self._refuse_mistakes(batch, reason_codes(verdict))
        details = self._details(batch)
        if found.fit is not None:  # nothing bounds the grade of the warps that were not tried
            details["slack"] = math.inf
        costs = self._explained_costs(found.evidence, found.scope)
        why = explain_table(costs, verdict, self.settings.exceptions, **details)
        batch = batch if found.free is None else batch._replace(free=found.free)
        scene = self._scene(batch, why.witness, batch.source[0], found.scope)
        batch = self._narrowed(batch)
        groups = self._witnesses(batch, found.unwarped, found.fit)[1]
        every = ((image, group.scope.keep) for group in groups for image in group.images.unbind(1))
        image, keep = next(islice(every, why.witness, None))
        excess = self._excess(batch, image, keep, why.witness)
        scene = scene._replace(excess=excess, expected=self._shown(image[0], keep), witness=why.witness)
        return replace(why, verdict=verdict, _scene=scene)

    def _excess(self, batch: PairBatch, image: Tensor, keep: Tensor | None, witness: int) -> Tensor | None:
        """The map that `Scene` describes, under the witness that has this image."""
        if self.adaptive is None:
            return None
        cells = self.adaptive.cells(batch.edited, image, keep=keep, value_range=self.settings.value_range)
        excess = self.adaptive.excess_map(cells)
        excess = excess if self.scales is None else excess / self.scales[witness]
        return enlarged(excess, self.adaptive.cell_side(*self.size), *self.size)[0].float().cpu()
