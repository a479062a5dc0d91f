"""The tiles of pixels in which the Triton kernels read masks."""

import triton
import triton.language as tl

WARP_PIXELS = 256


def pixel_tile(height: int, width: int, pixels: int, longest_row: int = 128) -> tuple[int, int]:
    """Rows and columns of a tile of at most `pixels`, for areas of about this size."""
    across = min(max(triton.next_power_of_2(width), 8), longest_row)
    return min(max(triton.next_power_of_2(height), 2), pixels // across), across


@triton.jit
def pixel_at(plane: tl.tensor, row_step: int, column_step: int, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return plane + y.to(tl.int64) * row_step + x.to(tl.int64) * column_step
