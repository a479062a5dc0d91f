"""The adaptive loss: six kinds of error, each in units of what a coherent edit of this source would show."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import scale_of
from cwtorch.audit.losses.base import Loss, WitnessGroup
from cwtorch.audit.roles import Roles
from cwtorch.checks import number
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.adaptive import reference as planes
from cwtorch_kernels.adaptive.op import role_measures, tile_errors
from cwtorch_kernels.cells.op import cell_moments
from cwtorch_kernels.cells.reference import enlarged

KINDS = ("fine detail", "coarse structure", "colour", "lost detail", "invented detail", "position")
TYPICAL_SCALES = (2.0, 0.5, 0.3, 1.3, 0.75, 0.3)
"""Those of photographs at 256² through Stable Diffusion's autoencoder, on 8×8 roles. They serve until a calibration."""
MOST_CELLS = 136
"""Along a side of a square of the image's area. Cells grow with the image, so that it is judged alike at any size."""
LEAST_ROLE_SIDE = 6
LEAST_SHRINKAGE, MOST_GROWTH = 0.95, 1.5
"""A calibration serves images down to this share of its smallest side, and with up to this many times its cells."""
FLAT = (0.25 / 255) ** 2
"""The texture of a witness that shows nothing."""


class Served(NamedTuple):
    """The images of a calibration. A side is that of a square of the same area."""

    least_side: float
    most_cells: float
    colour: bool

    @classmethod
    def of(cls, shapes: Iterable[Sequence[int]]) -> "Served":
        """From shapes (C,H,W)."""
        sides, colours = zip(*((math.sqrt(height * width), c > 1) for c, height, width in shapes), strict=True)
        return cls(min(sides), max(side / _cell_side(side) for side in sides), any(colours))


class RoleErrors(NamedTuple):
    """What the adaptive loss found in each of M roles of B pairs, under the deciding witness."""

    excess: Tensor
    """(B,M,6): each of `KINDS`, in the threshold's units. A role's cost is the largest."""
    shift: Tensor
    """(B,M,2): how many pixels right and down the role's content sits from the witness's. It holds for small shifts."""
    change: Tensor
    """(B,M,C): the mean of edit − witness in each channel, as a share of the range."""
    detail: Tensor
    """(B,M): the contrast of the edit's detail over the witness's, where it differs most: below 1 if lost."""

    @property
    def kind(self) -> Tensor:
        """(B,M): the index in `KINDS` of each role's largest error."""
        return self.excess.argmax(2)


def _cell_side(side: float) -> int:
    return max(math.ceil(side / MOST_CELLS), 2)


class Adaptive(Loss):
    """A role's largest error of six kinds, each divided by the texture around it and by a scale that is calibrated.

    Args:
        scales: one for each of `KINDS`.
        served: the images that they were calibrated on; None if they were not.
    """

    runs_user_code = False

    def __init__(self, scales: Sequence[float] = TYPICAL_SCALES, served: Served | None = None) -> None:
        self.scales = tuple(number(kind, scale, 1e-9) for kind, scale in zip(KINDS, scales, strict=True))
        self.served, self._memo = served, Memo()

    @property
    def name(self) -> str:
        return "adaptive"

    def check(self, channels: int, height: int, width: int, roles: Roles) -> None:
        """Raise unless such images can be judged soundly."""
        (rows, columns), side = roles.cells or (1, 1), math.sqrt(height * width)
        if min(height / rows, width / columns, side / math.sqrt(len(roles))) < LEAST_ROLE_SIDE:
            raise InputError(
                f"the images are {height}×{width}, too small for {len(roles):,} roles: the adaptive loss needs about "
                f"{LEAST_ROLE_SIDE} pixels each way in a role. Use fewer roles or larger images."
            )
        if self.served is None:
            return
        least, most_cells, colour = self.served
        if side < LEAST_SHRINKAGE * least or side / self.cell_side(height, width) > MOST_GROWTH * most_cells:
            raise InputError(
                f"the images are {height}×{width}, but the adaptive loss was calibrated on images from about "
                f"{least:.0f}×{least:.0f}, which have other errors. Calibrate on images of this size."
            )
        if channels > 1 and not colour:
            raise InputError(
                f"the images have {channels} channels, but the adaptive loss was calibrated on grey images. "
                "Calibrate on images in colour."
            )

    def cell_side(self, height: int, width: int) -> int:
        """In pixels. A tile is twice as wide."""
        return _cell_side(max(math.sqrt(height * width), self.served.least_side if self.served else 0))

    def cells(self, edited: Tensor, witness: Tensor, *, keep: Tensor | None, value_range: Range) -> Tensor:
        ranges = *scale_of(edited, value_range), *scale_of(witness, value_range)
        return cell_moments(edited, witness, keep=keep, side=self.cell_side(*edited.shape[2:]), ranges=ranges)

    def measures(self, edited: Tensor, groups: Iterable[WitnessGroup], value_range: Range) -> Tensor:
        """(B,Q,M,9+C), as `cwtorch_kernels/adaptive/reference.py` lays them out, with no scale applied."""

        def each_witness() -> Iterator[Tensor]:
            for images, (layout, keep, _, support, _, _), *_ in groups:
                for witness in images.unbind(1):
                    tiles = tile_errors(self.cells(edited, witness, keep=keep, value_range=value_range))
                    side = 2 * self.cell_side(*edited.shape[2:])
                    yield role_measures(tiles, layout, keep=keep, support=support[:, 0].to(tiles.dtype), side=side)

        return torch.stack(list(each_witness()), 1)

    def costs(self, edited: Tensor, groups: Iterable[WitnessGroup], value_range: Range) -> Tensor:
        return self.excess(self.measures(edited, groups, value_range)).amax(3)

    def excess(self, measures: Tensor) -> Tensor:
        """(...,6): each kind of error over its scale."""
        return measures[..., : len(KINDS)] / self._scales_like(measures)

    def excess_map(self, cells: Tensor) -> Tensor:
        """(B,h,w): the cost of a role that was all like the window around each cell. Position has no such map."""
        powers = tile_errors(cells)[:, : planes.POSITION].clone()
        powers[:, planes.COLOUR] = powers[:, planes.COLOUR].square()
        tiles = (powers / self._scales_like(cells)[: planes.POSITION, None, None] ** 4).amax(1).sqrt().sqrt()
        return enlarged(tiles, 2, *cells.shape[2:])

    def role_errors(self, measures: Tensor, excess: Tensor, height: int, width: int) -> RoleErrors:
        """From one witness's `measures` (B,M,9+C), and its `excess` in the threshold's units."""
        lost = excess[..., planes.LOST] > excess[..., planes.INVENTED]
        detail = (torch.where(lost, -measures[..., planes.LOST], measures[..., planes.INVENTED]) / 2).exp()
        shift = measures[..., planes.RIGHT : planes.DOWN + 1] * self.cell_side(height, width)
        return RoleErrors(excess, shift, measures[..., planes.CHANGE :], detail)

    def _scales_like(self, like: Tensor) -> Tensor:
        key = like.dtype, like.device
        return self._memo.get(key, lambda: torch.tensor(self.scales, dtype=like.dtype, device=like.device))

    def calibration(self) -> list[float]:
        """All that a calibration has set; empty without one."""
        return [*self.scales, *map(float, self.served)] if self.served else []

    def with_calibration(self, numbers: Sequence[float]) -> "Adaptive":
        if not numbers:
            return Adaptive()
        *scales, least_side, most_cells, colour = numbers
        return Adaptive(scales, Served(least_side, most_cells, bool(colour)))

    def state(self) -> tuple[Any, dict[str, Tensor]]:
        return {"name": self.name, "scales": list(self.scales), "served": self.served and list(self.served)}, {}

    @classmethod
    def restore(cls, config: dict[str, Any]) -> "Adaptive":
        return cls(config["scales"], config["served"] and Served(*config["served"]))


def is_flat(measures: Tensor) -> Tensor:
    """(B,): no witness has any texture in any role."""
    return (measures[..., planes.TEXTURE] < FLAT).all((1, 2))
