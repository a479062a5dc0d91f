"""From the cells of an edit and its witness to the one area that was changed. Masks here are (B,h,w), by cell."""

import torch
from torch import Tensor

from cwtorch.audit.losses.adaptive import TYPICAL_SCALES, Adaptive
from cwtorch_kernels.adaptive.op import tile_errors
from cwtorch_kernels.adaptive.reference import COARSE, FINE, TILE_TEXTURE
from cwtorch_kernels.areas.op import label_areas
from cwtorch_kernels.cells.reference import ERROR_VARIANCE, KEPT, blurred, enlarged, means_of
from cwtorch_kernels.scope.op import keep_pixels

FINE_SHARE, FLOOR = 0.2, 0.02**2
"""A cell's change is its squared mean error and this share of the rest, over the witness's texture plus a floor."""
CHANGED, EDGE_SHARE = 3.0, 2 / 3
"""The change that an autoencoder seldom reaches over several cells; and the share of it that will do beside them."""
LEAST_CHANGED, ABOVE_NOISE = 2e-3, 40.0
"""In a cleaner pair, such as an inpainter's, the level falls to this many times the change of its textured cells."""
FAULTY, DOUBTFUL = 1.2, 0.8
"""The adaptive loss's excess that counts as a change anywhere, and beside the area."""
GAP, HOLE_SHARE = 2, 0.1
"""Changes up to twice this many cells apart are joined, and holes below this share of the area are filled."""


def grown(mask: Tensor, reach: int) -> Tensor:
    return ~keep_pixels(mask, covered=None, margin=reach)


def _closed(mask: Tensor) -> Tensor:
    return keep_pixels(keep_pixels(mask, covered=None, margin=GAP), covered=None, margin=GAP)


def _areas(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's label (B,hw), and the size of the area with each label."""
    labels = label_areas(mask).flatten(1).long()
    return labels, torch.zeros_like(labels).scatter_add(1, labels, torch.ones_like(labels))


def largest_area(mask: Tensor) -> Tensor:
    """The largest connected part, with its small holes filled."""
    labels, sizes = _areas(mask)
    area = mask & (labels == (sizes * mask.flatten(1)).argmax(1, keepdim=True)).view(mask.shape)
    labels, sizes = _areas(area)
    return area | (sizes.gather(1, labels) < HOLE_SHARE * area.flatten(1).sum(1, keepdim=True)).view(mask.shape)


def change_of(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's change, and whether the witness has texture there. A cell with no pixel has no change."""
    edit, witness = means_of(cells)
    texture = enlarged(tile_errors(cells)[:, TILE_TEXTURE], 2, *cells.shape[2:])
    squares = (edit - witness).square().mean(1) + FINE_SHARE * cells[:, ERROR_VARIANCE]
    # NaN is no change, so that it stays in the audit and makes the pair invalid.
    return (squares / (texture + FLOOR)).nan_to_num(0, 0), (texture > FLOOR) & (cells[:, KEPT] > 0)


def _level(change: Tensor, textured: Tensor, loss: Adaptive | None) -> Tensor:
    """(B,1,1): the change that counts. Flat cells say nothing of the noise: a codec, too, leaves white as it is."""
    most = CHANGED
    if loss is not None:
        most *= max(1, loss.scales[FINE] / TYPICAL_SCALES[FINE], (loss.scales[COARSE] / TYPICAL_SCALES[COARSE]) ** 2)
    some = torch.where(textured, change, torch.inf)[:, ::4, ::4].flatten(1).sort(1).values
    noise = some.gather(1, some.isfinite().sum(1, keepdim=True) // 3)
    return (ABOVE_NOISE * noise).clamp(LEAST_CHANGED, most)[:, :, None]


def _excess_outside(area: Tensor, cells: Tensor, loss: Adaptive) -> Tensor:
    """With the area left out, so that the windows do not smear its change over its surroundings."""
    return loss.excess_map(torch.where(area[:, None], 0, cells))


def changed_cells(cells: Tensor, loss: Adaptive | None) -> Tensor:
    """Every change: those that single cells show, which have sharp edges, and those that only the loss can see."""
    change, textured = change_of(cells)
    level = _level(change, textured, loss)
    changed = blurred((change > level).float(), (1, 2, 1)) >= 8
    changed = changed | (grown(changed, 1) & (change > EDGE_SHARE * level))
    if loss is not None:
        changed = changed | ((_excess_outside(changed, cells, loss) > FAULTY) & (cells[:, KEPT] > 0))
    return _closed(changed)


def intended_area(changed: Tensor, cells: Tensor, loss: Adaptive | None) -> Tensor:
    """The largest area of `changed`, grown by up to two cells where the loss would still object to its rim."""
    area = largest_area(changed)
    if loss is None:
        return area
    for _ in range(2):
        area = area | (grown(area, 1) & (_excess_outside(area, cells, loss) > DOUBTFUL))
    return largest_area(area)
