"""The op that `reference.py` defines."""

import torch
from torch import Tensor

from cwtorch_kernels.cells import reference
from cwtorch_kernels.dispatch import Op, recorded

CELL_MOMENTS = Op(reference.cell_moments, reference.allocate)


def needs_reference(*tensors: Tensor) -> bool:
    """The kernels that work on cells write float32 and have no backward pass."""
    return recorded(*tensors) or any(each.dtype == torch.float64 for each in tensors)


def cell_moments(
    edited: Tensor, witness: Tensor, *, keep: Tensor | None, side: int, levels: tuple[float, ...] = (0.0, 1.0, 0.0, 1.0)
) -> Tensor:
    run = reference.cell_moments if needs_reference(edited, witness) else CELL_MOMENTS
    return run(edited, witness, keep, side=side, levels=levels)
