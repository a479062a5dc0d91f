"""The ops that `reference.py` defines. They pass no gradient."""

from torch import Tensor

from cwtorch_kernels.align import reference
from cwtorch_kernels.align.reference import Refined, Tones
from cwtorch_kernels.dispatch import Op

LOCAL_CONTRAST = Op(reference.local_contrast, reference.allocate_contrast)
REFINE_WARPS = Op(reference.refine_warps, reference.allocate_refined, fields=Refined)
FIT_TONES = Op(reference.fit_tones, reference.allocate_tones, fields=Tones)


def local_contrast(cells: Tensor, *, least: int) -> Tensor:
    return LOCAL_CONTRAST(cells, least=least)


def refine_warps(contrast: Tensor, starts: Tensor, *, centre: tuple[float, float], steps: int) -> Refined:
    return REFINE_WARPS(contrast, starts, centre=centre, steps=steps)


def fit_tones(cells: Tensor) -> Tones:
    return FIT_TONES(cells)
