"""The op that `reference.py` defines."""

from torch import Tensor

from cwtorch_kernels.cells.op import needs_reference
from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.resample import reference
from cwtorch_kernels.resample.reference import Resampled

RESAMPLE = Op(reference.resample, reference.allocate, fields=Resampled)


def resample(
    source: Tensor,
    warps: Tensor,
    *,
    keep: Tensor | None,
    centre: tuple[float, float],
    tones: Tensor | None = None,
    ranges: tuple[float, float] = (0.0, 1.0),
) -> Resampled:
    run = reference.resample if needs_reference(source) else RESAMPLE
    return run(source, keep, warps, tones, centre=centre, ranges=ranges)
