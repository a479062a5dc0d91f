"""Audits whose witnesses are first made as images, a group at a time, for the loss to compare."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from cwtorch.atlas.base import Witnesses
from cwtorch.atlas.rendering import images_of
from cwtorch.audit import images
from cwtorch.audit.evaluate.base import Evaluator
from cwtorch.audit.evaluate.batch import PairBatch
from cwtorch.audit.evaluate.scope import of_any_witness, of_witness
from cwtorch.audit.losses import WitnessGroup
from cwtorch.audit.reasons import Reason
from cwtorch.audit.verdict import reasons_of
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.costs.op import role_costs
from cwtorch_kernels.inputs import Comparison, Scope
from cwtorch_kernels.select.op import Evidence

KEPT_PIXELS = 1 << 22
"""The witnesses' own scopes are kept between calls if they have no more pixels than this in all."""


class RenderedEvaluator(Evaluator):
    """For any finite atlas and any loss."""

    @property
    def renders(self) -> bool:
        return True

    def evidence(self, batch: PairBatch, *, check_range: bool = True) -> Evidence:
        scope, value_range = self.scope(batch), self.settings.value_range
        groups = self._scoped(self.atlas.witnesses(batch.source, value_range, self.dtype), scope, batch)
        costs = self.settings.loss.costs(batch.edited, groups, value_range)
        return self._checked(costs, scope, batch, check_range, keep=scope.keep)

    def _checked(
        self, costs: Tensor, scope: Scope, batch: PairBatch, check_range: bool, *, keep: Tensor | None
    ) -> Evidence:
        """The evidence of a loss's costs. The range is checked on the pixels in `keep`."""
        reasons = self._range_reasons(batch, scope._replace(keep=keep)) if check_range else None
        if self.settings.loss.runs_user_code:
            negative = (costs.detach() < 0).any((1, 2)).byte() * int(Reason.NEGATIVE_COST)
            reasons = negative if reasons is None else torch.where(reasons > 0, reasons, negative)
            costs = torch.where(costs < 0, torch.nan, costs)
        return self._evidence(self._scaled(costs), scope, reasons=reasons)

    def _scaled(self, costs: Tensor) -> Tensor:
        return costs if self.scales is None else costs / self.scales[:, None]

    def _range_reasons(self, batch: PairBatch, scope: Scope) -> Tensor:
        """(B,): why a pair does not suit the range, or 0. The source is checked: a witness may lie anywhere."""
        unwarped = Scope(scope.layout, scope.keep, known=None, support=self.unmasked(batch).full[:, None])
        pixel_scale = images.pixel_scale(batch.edited, batch.source, self.settings.value_range)
        comparison = Comparison(batch.edited, Witnesses(batch.source), unwarped, "rmse", pixel_scale, check_range=True)
        launches = self.launches("range")
        evidence = self._evidence(role_costs(comparison, launches=launches), unwarped, source=batch.source)
        reasons = reasons_of(evidence, launches=launches).reason
        return reasons.masked_fill(reasons == int(Reason.NOT_FINITE), 0)

    def _scoped(self, groups: Iterable[Witnesses], scope: Scope, batch: PairBatch) -> Iterator[WitnessGroup]:
        """The atlas's groups, checked, and cut into single witnesses where each has pixels of its own."""
        edited, count, seen = batch.edited, len(self.atlas.names), 0
        surroundings, scope_of = self._own_scopes(scope)
        for group in images_of(groups, self.settings.value_range):
            fits = group.dim() == 5 and (group.shape[0], *group.shape[2:]) == edited.shape
            if not fits or group.device != edited.device:
                raise InputError(
                    f"the atlas gave {described(group)} for edits of shape {tuple(edited.shape)}. Make it yield "
                    "Witnesses(images), with images of shape (B,q,C,H,W) on the source's device."
                )
            for some in [group] if scope.known is None else group.split(1, 1):
                if seen < count:
                    own, memo = scope_of(seen)
                    yield WitnessGroup(some, own, surroundings, memo)
                seen += some.shape[1]
        if seen != count:
            raise InputError(f"the atlas has {count} names, but gave {seen} witnesses. Yield one for each name.")

    def _own_scopes(self, scope: Scope) -> tuple[Scope | None, Callable[[int], tuple[Scope, Memo | None]]]:
        """`WitnessGroup.surroundings`, and a function that gives a witness's scope and memo."""
        count = 1 if scope.known is None else len(scope.known)
        is_same_each_call = self._unmasked is not None and scope is self._unmasked.scope
        if not is_same_each_call or count * self.size[0] * self.size[1] > KEPT_PIXELS:
            return of_any_witness(scope), lambda witness: (of_witness(scope, witness), None)
        surroundings, kept = self._memo.get(
            "own scopes", lambda: (of_any_witness(scope), [(of_witness(scope, q), Memo()) for q in range(count)])
        )
        return surroundings, lambda witness: kept[0 if scope.known is None else witness]
