"""Copies a decoder's interleaved RGB into planes, which the cost kernels read fastest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cwtorch_kernels.jit import kernel


def copy_into(target: NDArray[Any], array: NDArray[Any]) -> None:
    """`target[...] = array`, for a contiguous target of the same shape and dtype.

    NumPy moves interleaved bytes one at a time, which takes a quarter as long as decoding them from JPEG.
    """
    if array.ndim == 3 and len(array) == 3 and array.strides[::2] == (1, 3):
        pixels = np.ascontiguousarray(array.transpose(1, 2, 0))  # which copies only a crop, a row at a time
        _split_channels(pixels.reshape(-1), *target.reshape(3, -1))
    else:
        target[...] = array


@kernel
def _split_channels(pixels: NDArray[Any], red: NDArray[Any], green: NDArray[Any], blue: NDArray[Any]) -> None:
    for index in range(len(red)):
        red[index], green[index], blue[index] = pixels[3 * index], pixels[3 * index + 1], pixels[3 * index + 2]
