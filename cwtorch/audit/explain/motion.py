"""How far each patch of an edit sits from its place in the witness."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cwtorch.audit.explain.pixels import Flags, Numbers, Pixels
from cwtorch.audit.explain.steps import Field, Patches, for_each_value

REACH = 9
"""The longest shift that is looked for, in the reduced picture's pixels."""
BLOCK_VALUES = 1 << 15
"""Shifts are tried together up to this many pixels in all, which stay in the cache."""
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


def _integer_shifts(edit: Numbers, padded: Numbers, keep: Flags, patches: Patches) -> tuple[Numbers, Numbers]:
    """Each patch's best integer shift, and its variance with none. `padded` is the witness, with NaN around it."""
    edit, known, filled = edit.astype(np.float32), np.isfinite(padded), np.nan_to_num(padded).astype(np.float32)
    least = np.maximum(patches.sums(keep) / 2, patches.side**2 / 4)
    row, column = patches.painted(np.indices(patches.shape).transpose(1, 2, 0)).transpose(2, 0, 1)
    in_row, in_column = (np.eye(each[-1] + 1, dtype=edit.dtype)[each] for each in (row[:, 0], column[0]))
    # These are indexed by REACH + down and REACH + right.
    known, filled = (sliding_window_view(each, edit.shape)[::-1, ::-1] for each in (known, filled))

    def variances_of(shifts: Numbers) -> Numbers:
        windows = REACH + shifts[:, 1], REACH + shifts[:, 0]
        both = (known[windows] & keep).astype(edit.dtype)
        difference = (edit - filled[windows]) * both
        count, total, squares = (in_row.T @ each @ in_column for each in (both, difference, difference**2))
        mean, square = total / np.maximum(count, 1, dtype=float), squares / np.maximum(count, 1, dtype=float)
        return np.where(count >= least, np.maximum(square - mean**2, 0), np.inf)

    offsets = range(-REACH, REACH + 1)
    tried = np.array(sorted(((x, y) for x in offsets for y in offsets), key=lambda shift: math.hypot(*shift)))
    together = max(BLOCK_VALUES // edit.size, 1)
    variances = np.concatenate([variances_of(tried[at : at + together]) for at in range(0, len(tried), together)])
    # Along an edge, or where there is nothing to see, a long shift must do clearly better than a short one.
    return tried[((variances + NOISE_FLOOR) * (1 + 0.05 * np.hypot(*tried.T))[:, None, None]).argmin(0)], variances[0]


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
