"""Audits in two launches: one kernel reads or warps the witnesses as it compares them, and one selects."""

from torch import Tensor

from cwtorch.audit import images
from cwtorch.audit.evaluate.base import Evaluator
from cwtorch.audit.evaluate.batch import PairBatch, Request
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import Verdict
from cwtorch_kernels.costs.op import role_costs, with_gradient
from cwtorch_kernels.dispatch import Launches, is_plain, recorded, signature, transformed
from cwtorch_kernels.inputs import Comparison, Witnesses
from cwtorch_kernels.select.op import Evidence, select_witness


class FusedEvaluator(Evaluator):
    """For a pixel loss and an atlas of warps or stored witnesses."""

    def __init__(self, settings: Settings, batch: PairBatch) -> None:
        super().__init__(settings, batch)
        _, self._warps, self._shifts = next(self.atlas.witnesses(batch.source, settings.value_range, self.dtype))
        self._levels = images.levels(batch.edited, batch.source, settings.value_range)

    def evidence(self, batch: PairBatch, *, check_range: bool = True) -> Evidence:
        comparison, launches = self._comparison(batch, check_range), self.launches(("table", check_range))
        costs = with_gradient(comparison, role_costs(comparison, launches=launches), launches=launches)
        return self._evidence(costs, comparison.scope, batch, check_range)

    def verdict(self, batch: PairBatch, request: Request) -> Verdict:
        threshold, diagnostics, check_range, tally = request
        comparison, allowed = self._comparison(batch, check_range), self.allowed(batch)
        locate = recorded(batch.edited, batch.source) or transformed()
        launches = None
        if tally is None or tally.counted is None or is_plain(tally.counted):
            sums = None if tally is None else (signature(tally.totals), signature(tally.counted))
            launches = self.launches((threshold, diagnostics, check_range, locate, type(batch.action), sums))
        selection = select_witness(
            self._deciding_evidence(comparison, batch, request, allowed, launches),
            allowed=allowed,
            threshold=threshold,
            exceptions=self.settings.exceptions,
            diagnostics=diagnostics,
            locate=locate,
            tally=tally,
            launches=launches,
        )
        grades = {}
        if locate:  # a grade is one cell's cost, so the backward pass reads only that cell
            grades["grade"] = with_gradient(comparison, selection.grade, cells=selection.cell, launches=launches)
        if locate and allowed is not None:
            cells = selection.requested_cell
            grades["requested"] = with_gradient(comparison, selection.requested, cells=cells, launches=launches)
        asked = allowed is not None
        return Verdict.from_selection(selection, threshold=threshold, asked=asked, diagnostics=diagnostics, **grades)

    def _comparison(self, batch: PairBatch, check_range: bool) -> Comparison:
        assert self.pixel_loss is not None
        witnesses = Witnesses(batch.source, self._warps, self._shifts)
        return Comparison(
            batch.edited, witnesses, self.scope(batch), self.pixel_loss, self._levels, self.scales, check_range
        )

    def _deciding_evidence(
        self,
        comparison: Comparison,
        batch: PairBatch,
        request: Request,
        allowed: Tensor | None,
        launches: Launches | None,
    ) -> Evidence:
        """Evidence, with no gradient, from which a selection gives the verdict."""
        return self._evidence(role_costs(comparison, launches=launches), comparison.scope, batch, request.check_range)
