"""How far each patch of an edit sits from its place in the witness."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from cwtorch.audit.explain.pixels import Flags, Numbers, Pixels
from cwtorch.audit.explain.steps import Field, Patches, for_each_value
from cwtorch_kernels.jit import kernel, run_ranges

REACH = 9
"""The longest shift that is looked for, in the reduced picture's pixels."""
_SHIFTS = np.array(sorted(product(range(-REACH, REACH + 1), repeat=2), key=lambda shift: math.hypot(*shift)))
"""Right and down, the shortest first."""
NOISE_FLOOR, BEST_PRECISION = 0.004**2, 0.15
"""The variance of a perfect match, and the least error, in pixels, that any patch's shift is credited with."""
MISMATCH = 0.35
"""A patch whose best match leaves this share of its variance was replaced, and has no shift."""


class Motion(NamedTuple):
    shifts: Field
    """Right and down, in the reduced picture's pixels. Its trends are those of an affine warp."""
    before: Numbers
    """(h,w): the variance of edit − witness in each pixel's patch."""
    after: Numbers
    """The same once the patch is matched."""

    @property
    def typical_shift(self) -> Numbers:
        seen = np.trace(self.shifts.weights, axis1=2, axis2=3) > 1
        return np.asarray(np.median(self.shifts.values[seen], 0)) if seen.any() else np.zeros(2)


@kernel
def _match_patches(
    start: int, stop: int, edit: Numbers, padded: Numbers, shifts: Numbers, side: int, sums: Numbers
) -> None:
    """Add to `sums` (3,shifts,rows,columns) the count, total and squares of edit − witness, where neither is NaN."""
    height, width = edit.shape
    by_column = np.empty((3, width), np.float32)
    count, total, squares = by_column[0], by_column[1], by_column[2]
    for shift in range(start, stop):
        left, top = REACH - shifts[shift, 0], REACH - shifts[shift, 1]
        for row in range(sums.shape[2]):
            by_column[:] = 0
            for y in range(row * side, min((row + 1) * side, height)):
                edit_row, witness_row = edit[y], padded[top + y, left : left + width]
                for x in range(width):
                    difference = edit_row[x] - witness_row[x]
                    is_known = not np.isnan(difference)
                    difference = difference if is_known else np.float32(0)
                    count[x] += np.float32(is_known)
                    total[x] += difference
                    squares[x] += difference * difference
            for kind in range(3):
                for column in range(sums.shape[3]):
                    for x in range(column * side, min((column + 1) * side, width)):
                        sums[kind, shift, row, column] += by_column[kind, x]


def _integer_shifts(edit: Numbers, padded: Numbers, keep: Flags, patches: Patches) -> tuple[Numbers, Numbers]:
    """Each patch's best integer shift, and its variance with none. `padded` is the witness, with NaN around it."""
    sums = np.zeros((3, len(_SHIFTS), *patches.shape))
    planes = np.where(keep, edit, np.nan).astype(np.float32), padded.astype(np.float32)
    run_ranges(_match_patches, len(_SHIFTS), len(_SHIFTS) * edit.size, *planes, _SHIFTS, patches.side, sums)
    count, least = sums[0], np.maximum(patches.sums(keep) / 2, patches.side**2 / 4)
    mean, square = sums[1:] / np.maximum(count, 1)
    variances = np.where(count >= least, np.maximum(square - mean**2, 0), np.inf)
    # Along an edge, or where there is nothing to see, a long shift must do clearly better than a short one.
    penalties = 1 + 0.05 * np.hypot(*_SHIFTS.T)
    return _SHIFTS[((variances + NOISE_FLOOR) * penalties[:, None, None]).argmin(0)], variances[0]


def _moments(
    edit: Numbers, padded: Numbers, keep: Flags, patches: Patches, integer_shifts: Numbers
) -> tuple[Numbers, Numbers]:
    """The covariance (3,3) of the slopes across and down and of witness − edit at these shifts, and its pixels."""
    y, x = np.indices(edit.shape) + REACH - patches.painted(integer_shifts).transpose(2, 0, 1)[::-1]
    slopes = (np.array(np.gradient(padded))[:, y, x] + np.gradient(np.where(keep, edit, np.nan))) / 2
    terms = np.stack([slopes[1], slopes[0], padded[y, x] - edit])
    usable = np.isfinite(terms).all(0) & keep
    centred = [term - patches.painted(patches.means(term, usable)) for term in np.nan_to_num(terms)]
    moments = np.array([[patches.means(a * b, usable) for a in centred] for b in centred], float)
    return moments.transpose(2, 3, 0, 1), patches.sums(usable)


def motion_of(pixels: Pixels) -> Motion:
    """Block matching, then one Lucas–Kanade step."""
    keep, patches = pixels.keep, Patches(*pixels.keep.shape)
    edit, witness = pixels.smooth(pixels.greys, 0.8)
    padded = np.pad(np.where(keep, witness, np.nan), REACH, constant_values=np.nan)
    integer_shifts, unmoved = _integer_shifts(edit, padded, keep, patches)
    moments, count = _moments(edit, padded, keep, patches, integer_shifts)
    gram, target = moments[..., :2, :2], moments[..., :2, 2]
    fraction = np.linalg.solve(gram + NOISE_FLOOR * np.eye(2), target[..., None])[..., 0].clip(-1, 1)
    left = np.maximum(moments[..., 2, 2] - (fraction * target).sum(2), 0)
    texture = patches.means(edit**2, keep) - patches.means(edit, keep) ** 2
    is_match = np.isfinite(unmoved) & (left < MISMATCH * texture)
    independent = np.maximum(count / 16, 4)  # pixels, after smoothing
    weights = gram * (is_match * independent / (left + NOISE_FLOOR))[..., None, None]
    weights = weights @ np.linalg.inv(np.eye(2) + BEST_PRECISION**2 * weights)
    y, x = np.indices(patches.shape) / max(patches.shape)
    affine = for_each_value(np.stack([np.ones_like(x), x, y], 2)[:, :, None].repeat(2, 2))
    before = np.where(np.isfinite(unmoved), unmoved, 0)
    after = np.where(is_match, np.minimum(left, before), before)
    return Motion(
        Field(patches, integer_shifts + fraction, weights, affine), patches.painted(before), patches.painted(after)
    )
