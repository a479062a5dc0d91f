"""Which costs `cpu_bytes.py` computes. It stands apart so that asking does not import Numba."""

from collections.abc import Sequence

import torch
from torch import Tensor

MOST_SHIFTS = 25
"""With more, pruning saves more."""
COLUMNS = 32
"""That are read together. A narrower cell would leave lanes idle."""


def suits_byte_sums(edited: Tensor, images: Tensor, *, loss: str, grid: Sequence[int], shifts: Sequence[int]) -> bool:
    """`shifts` is (0, 0) for `images` that are not warped."""
    channels, height, width = edited.shape[1:]
    return (
        edited.dtype == images.dtype == torch.uint8
        and loss == "rmse"
        and 0 < len(shifts) <= 2 * MOST_SHIFTS
        and images.shape[-3:] == edited.shape[1:]
        and images.numel() == edited.numel()
        and edited.stride(-1) == images.stride(-1) == 1
        and channels <= 4
        and bool(grid)
        and grid[0] <= height
        and grid[1] * COLUMNS <= width
    )
