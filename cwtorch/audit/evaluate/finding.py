"""Audits with no mask, in which the largest changed area is taken for the intended edit."""

import torch
from torch import Tensor

from cwtorch.atlas.alignment import Aligned
from cwtorch.audit.evaluate import areas
from cwtorch.audit.evaluate.batch import PairBatch
from cwtorch.audit.evaluate.fitted import FittedEvaluator, Measured
from cwtorch.audit.losses.adaptive import Adaptive
from cwtorch.audit.reasons import Reason
from cwtorch_kernels.cells.reference import KEPT, enlarged

EVERYWHERE = 0.5
"""An edit has changed everything if it has changed more than this share, and more than it may."""
FIT_MARGIN = 2
"""Cells around the first guess at the area that the second fit leaves out too."""


class FindingEvaluator(FittedEvaluator):
    """For `free="find"`. Once the area is found, the audit is that of the same pair with it as the mask."""

    def findings(self, batch: PairBatch, check_range: bool) -> Measured:
        detached = batch._replace(source=batch.source.detach(), edited=batch.edited.detach())
        with torch.no_grad():
            free, too_large, everywhere = self._find(self._narrowed(detached))
        found, flags = self._compared(batch._replace(free=free), check_range)
        found = found._replace(free=free)
        if not check_range:
            return found
        flat = [each for each in flags if each[0] is Reason.FLAT_SOURCE]
        flags = [*flat, (Reason.CHANGED_EVERYWHERE, everywhere), (Reason.AREA_TOO_LARGE, too_large), *flags]
        return self._invalidated(found, batch, flags)

    def _find(self, batch: PairBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The areas (B,H,W), empty where they are too large; flags on those; and on edits that change everything."""
        loss, covered, most = self.adaptive or Adaptive(), self.unmasked(batch).scope.keep, self.settings.max_free
        side = loss.cell_side(*self.size)
        cells = self._closest_cells(batch, loss, fit_on=covered)
        changed = areas.changed_cells(cells, self.adaptive)
        if isinstance(
            self.atlas, Aligned
        ):  # the area has pulled the first fit a little, which leaves errors all over the picture
            rest = ~enlarged(areas.grown(areas.largest_area(changed), FIT_MARGIN), side, *self.size)
            cells = self._closest_cells(batch, loss, fit_on=rest if covered is None else rest & covered)
            changed = areas.changed_cells(cells, self.adaptive)
        area, seen = areas.intended_area(changed, cells, self.adaptive), cells[:, KEPT] > 0
        everywhere = (changed & seen).sum((1, 2)) > max(most, EVERYWHERE) * seen.sum((1, 2))
        free = enlarged(area, side, *self.size)
        too_large = free.sum((1, 2)) > most * self.size[0] * self.size[1]
        return (free & ~(too_large | everywhere)[:, None, None]).contiguous(), too_large, everywhere

    def _closest_cells(self, batch: PairBatch, loss: Adaptive, *, fit_on: Tensor | None) -> Tensor:
        """The cell moments under the requested witness that leaves the least changed."""
        every = self._each_cells(batch, self.unmasked(batch).scope, self._fit(batch, fit_on), loss)
        best, allowed = next(every), self.allowed(batch)
        if len(self.atlas.names) == 1:
            return best

        def share_changed(cells: Tensor, witness: int) -> Tensor:
            change = areas.change_of(cells)[0].clamp(max=areas.CHANGED)
            share = change.sum((1, 2)) / (cells[:, KEPT] > 0).sum((1, 2))
            return share if allowed is None else torch.where(allowed[:, witness], share, torch.inf)

        least = share_changed(best, 0).nan_to_num(torch.inf, torch.inf)
        for witness, cells in enumerate(every, 1):
            share = share_changed(cells, witness)
            best, least = torch.where((share < least)[:, None, None, None], cells, best), share.fmin(least)
        return best
