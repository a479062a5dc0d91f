"""The ops that `reference.py` defines."""

from torch import Tensor

from cwtorch_kernels.adaptive import reference
from cwtorch_kernels.cells.op import needs_reference
from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.inputs import Layout

TILE_ERRORS = Op(reference.tile_errors, reference.allocate_tiles)
ROLE_MEASURES = Op(reference.role_measures, reference.allocate_measures)


def tile_errors(cells: Tensor) -> Tensor:
    return (reference.tile_errors if needs_reference(cells) else TILE_ERRORS)(cells)


def role_measures(tiles: Tensor, layout: Layout, *, keep: Tensor | None, support: Tensor, side: int) -> Tensor:
    run = reference.role_measures if needs_reference(tiles) else ROLE_MEASURES
    return run(tiles, layout.members, layout.boxes, keep, support, side=side)
