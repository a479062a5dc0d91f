"""Tells 12- and 14-bit data in a 16-bit file from a picture that spans 16 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

TWELVE_BITS, FOURTEEN_BITS = 1 << 12, 1 << 14


def looks_narrower(values: NDArray[Any]) -> bool:
    """Whether uint16 `values` stay within 14 bits, apart from hot pixels, markers or a burnt-in label.

    Read as 16-bit, such an image would be nearly black, and any change to it would look small. A dark photograph
    differs from a marked scan in that it fades into its highlights, and a drawing in that its dark part is empty.
    """
    is_bright = values >= FOURTEEN_BITS
    bright = np.count_nonzero(is_bright)
    if 2 * bright > values.size:
        return False
    if bright:
        dark = values[~is_bright]
        if np.count_nonzero(dark > dark.min()) <= bright:
            return False
    if values.any() and not (values % 257).any():  # 8 bits that were widened to 16
        return False
    if bright <= 0.001 * values.size:
        return True
    commonest = np.bincount(values[is_bright]).max() / bright
    fades = np.count_nonzero(dark >= TWELVE_BITS) >= bright
    return bool(commonest >= 0.9 or (not fades and (bright < 0.02 * values.size or commonest >= 0.25)))


def with_white_marks(values: NDArray[Any], white: float) -> NDArray[Any]:
    """A 12- or 14-bit scan with its bright marks lowered to `white`. Any other image is left as it is."""
    if values.dtype != np.uint16 or not 0 < white < FOURTEEN_BITS <= values.max(initial=0):
        return values
    only_marks = np.count_nonzero(values > white) <= 2 * np.count_nonzero(values >= FOURTEEN_BITS)  # and their edges
    return np.minimum(values, int(white)) if only_marks and looks_narrower(values) else values
