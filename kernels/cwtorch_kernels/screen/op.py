"""The all-pairs screen. `reference.py` describes it."""

from torch import Tensor

from cwtorch_kernels.dispatch import Op
from cwtorch_kernels.inputs import Layout
from cwtorch_kernels.screen import reference

SCREEN = Op(reference.screen, reference.blank)


def screen_pairs(
    witnesses: Tensor,
    candidates: Tensor,
    layout: Layout,
    *,
    keep: Tensor | None,
    limits: Tensor,
    order: Tensor,
    loss: str,
    exceptions: int,
) -> Tensor:
    return SCREEN(
        witnesses, candidates, layout.members, layout.boxes, keep, limits, order, loss=loss, exceptions=exceptions
    )
