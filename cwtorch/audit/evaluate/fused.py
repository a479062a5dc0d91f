"""Audits in two launches: one kernel reads or warps the witnesses as it compares them, and one selects."""

from collections.abc import Callable, Hashable

from torch import Tensor

from cwtorch.audit import images
from cwtorch.audit.evaluate.base import Evaluator
from cwtorch.audit.evaluate.batch import PairBatch, Request
from cwtorch.audit.settings import Settings
from cwtorch.audit.verdict import Verdict
from cwtorch_kernels.costs.op import repeat_role_costs, role_costs, with_gradient
from cwtorch_kernels.dispatch import Launches, is_plain, recorded, signature, transformed
from cwtorch_kernels.inputs import Comparison, Witnesses
from cwtorch_kernels.select.fields import Selection
from cwtorch_kernels.select.op import Evidence, repeat_selection, select_witness


class FusedEvaluator(Evaluator):
    """For a pixel loss and an atlas of warps or stored witnesses."""

    reads_every_cell = True

    def __init__(self, settings: Settings, batch: PairBatch) -> None:
        super().__init__(settings, batch)
        _, self._warps, self._shifts = next(self.atlas.witnesses(batch.source, settings.value_range, self.dtype))
        self._pixel_scale = images.pixel_scale(batch.edited, batch.source, settings.value_range)
        self._repeats: dict[Hashable, Callable[[Tensor, Tensor], Selection]] = {}

    def evidence(self, batch: PairBatch, *, check_range: bool = True) -> Evidence:
        comparison, launches = self._comparison(batch, check_range), self.launches(("table", check_range))
        costs = with_gradient(comparison, role_costs(comparison, launches=launches), launches=launches)
        return self._evidence(costs, comparison.scope, source=batch.source if check_range else None)

    def verdict(self, batch: PairBatch, request: Request) -> Verdict:
        locate = recorded(batch.edited, batch.source) or (self._launches is None and transformed())
        # Where nothing but the images changes from call to call, all that is left to do is launch.
        only_images = batch.free is None and request.tally is None and batch.roles is self.settings.roles
        key = (request, batch.action) if only_images and not (locate or isinstance(batch.action, Tensor)) else None
        grades: dict[str, Tensor] = {}
        if repeat := self._repeats.get(key):
            selection = repeat(batch.source, batch.edited)
        else:
            selection, grades = self._select(batch, request, locate=locate, repeat_key=key)
        asked = batch.action is not None
        return Verdict.from_selection(
            selection, threshold=request.threshold, asked=asked, diagnostics=request.diagnostics, **grades
        )

    def _select(
        self, batch: PairBatch, request: Request, *, locate: bool, repeat_key: Hashable
    ) -> tuple[Selection, dict[str, Tensor]]:
        """The selection and, with `locate`, its grades with their gradients."""
        threshold, diagnostics, check_range, tally = request
        comparison, allowed, launches = self._comparison(batch, check_range), self.allowed(batch), None
        if tally is None or tally.counted is None or is_plain(tally.counted):
            sums = None if tally is None or self._launches is None else tuple(map(signature, tally))
            launches = self.launches((threshold, diagnostics, check_range, locate, type(batch.action), sums))
        evidence = self._deciding_evidence(comparison, batch, request, allowed, launches)
        selection = select_witness(
            evidence,
            allowed=allowed,
            threshold=threshold,
            exceptions=self.settings.exceptions,
            diagnostics=diagnostics,
            locate=locate,
            tally=tally,
            launches=launches,
        )
        if repeat_key is not None and launches is not None and self.reads_every_cell:
            costs, select = (
                repeat_role_costs(comparison, launches),
                repeat_selection(evidence, allowed=allowed, launches=launches),
            )
            self._repeats[repeat_key] = lambda source, edited: select(costs(edited, source), source)
        grades = {}
        if locate:  # a grade is one cell's cost, so the backward pass reads only that cell
            grades["grade"] = with_gradient(comparison, selection.grade, cells=selection.cell, launches=launches)
        if locate and allowed is not None:
            cells = selection.requested_cell
            grades["requested"] = with_gradient(comparison, selection.requested, cells=cells, launches=launches)
        return selection, grades

    def _comparison(self, batch: PairBatch, check_range: bool) -> Comparison:
        assert self.pixel_loss is not None
        witnesses = Witnesses(batch.source, self._warps, self._shifts)
        return Comparison(
            batch.edited, witnesses, self.scope(batch), self.pixel_loss, self._pixel_scale, self.scales, check_range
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
        costs = role_costs(comparison, launches=launches)
        return self._evidence(costs, comparison.scope, source=batch.source if request.check_range else None)
