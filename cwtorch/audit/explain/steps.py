"""Which part of a picture differs from the rest by one step, in position or in tone.

A fitted warp or tone curve takes up about half of a large step, so each role's own error understates it and blames both
sides. Here the patches' values are fitted afresh, by whatever the atlas may fit plus one step on a rectangle.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cwtorch.audit.explain.pixels import Flags, Numbers, Pixels, grown
from cwtorch_kernels.resample.reference import KNOTS

PATCHES, LEAST_PATCH, MOST_ALONG = 16, 4, 64
"""Patches along a side of a square picture; their least side; and their most along a long picture."""
LEAST_GAIN, OUTLIER = 60.0, 16.0
"""A step must lower χ² by this much; a patch with this χ² has half its weight."""
LEAST_AGREEING = 4
"""Patches that must show a step. Fewer can match by chance, as on the sharp edge of a patch of light."""
TONE_NOISE, TONE_EXPLAINED = 0.004, 0.5
"""A codec's error in a patch's mean; and the share of χ² that a step of tone must account for."""


class Patches:
    """Squares that tile a plane (h,w). Their values are arrays (rows, columns, ...)."""

    def __init__(self, height: int, width: int) -> None:
        self.side = max(round(math.sqrt(height * width) / PATCHES), LEAST_PATCH, -(-max(height, width) // MOST_ALONG))
        self.size, self.shape = (height, width), (-(-height // self.side), -(-width // self.side))

    def sums(self, plane: Numbers) -> Numbers:
        rows, columns = (np.arange(0, size, self.side) for size in self.size)
        return np.asarray(np.add.reduceat(np.add.reduceat(plane, columns, 1, dtype=np.float32), rows, 0))

    def means(self, plane: Numbers, keep: Flags) -> Numbers:
        return np.asarray(self.sums(plane * keep) / np.maximum(self.sums(keep), 1))

    def painted(self, values: Numbers) -> Numbers:
        return values.repeat(self.side, 0).repeat(self.side, 1)[: self.size[0], : self.size[1]]


class Step(NamedTuple):
    area: Flags
    """(h,w)."""
    size: Numbers
    """(D,): the part's values against the rest's."""
    fitted: Numbers
    """(h,w,D): the values that the whole fit gives."""

    def reversed(self) -> "Step":
        return Step(~self.area, -self.size, self.fitted)


class Field(NamedTuple):
    """D values for each patch, their inverse covariance (D,D), and K ways (D,K) in which the whole picture may vary."""

    patches: Patches
    values: Numbers
    weights: Numbers
    trends: Numbers

    def _solved(self, weights: Numbers, design: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Least squares: the parameters, the inverse of their normal matrix, and each patch's residual."""
        weighted = weights @ design
        inverse = np.linalg.inv(np.einsum("yxak,yxal->kl", design, weighted) + 1e-6 * np.eye(design.shape[3]))
        parameters = inverse @ np.einsum("yxak,yxa->k", weighted, self.values)
        return parameters, inverse, self.values - design @ parameters

    def _best_rectangle(self, weights: Numbers) -> Flags:
        """Every rectangle's gain in χ² comes from sums over it, with the trends eliminated."""
        (height, width, count), (_, inverse, residual) = self.values.shape, self._solved(weights, self.trends)
        terms = np.concatenate([weights @ residual[..., None], weights, weights @ self.trends], 3)
        table = np.pad(terms.cumsum(0).cumsum(1), [(1, 0), (1, 0), (0, 0), (0, 0)])
        (top, bottom), (left, right) = np.triu_indices(height + 1, 1), np.triu_indices(width + 1, 1)
        rows = table[bottom] - table[top]
        target, own, shared = np.split(rows[:, right] - rows[:, left], [1, 1 + count], 3)
        gains = (target * np.linalg.solve(own - shared @ inverse @ shared.mT + np.eye(count), target)).sum((2, 3))
        # Flat patches tell nothing. Of rectangles that are all but equal, take a small one that reaches the borders.
        borders = np.add.outer(1.0 * (top == 0) + (bottom == height), 1.0 * (left == 0) + (right == width))
        gains *= 1 + 0.02 * (borders - np.outer(bottom - top, right - left) / (height * width))
        row, column = np.unravel_index(gains.argmax(), gains.shape)
        part = np.zeros((height, width), bool)
        part[top[row] : bottom[row], left[column] : right[column]] = True
        return part

    def _without_outliers(self, residual: Numbers) -> Numbers:
        return np.asarray(self.weights / (1 + _chi_squares(residual, self.weights) / OUTLIER)[..., None, None])

    def step(self, explained: float) -> Step | None:
        """The clearest step, if it accounts for that share of the χ² that the trends leave in and around it."""
        count = self.values.shape[2]
        weights = self._without_outliers(self.values - ndimage.median_filter(self.values, (3, 3, 1)))
        for _ in range(2):
            part = self._best_rectangle(weights)
            design = np.concatenate([self.trends, part[..., None, None] * np.eye(count)], 3)
            # A patch on the part's edge may lie on both sides, which would shrink the step.
            trust = np.where(grown(part, 1) & grown(~part, 1), 0.2, 1)[..., None, None]
            for _ in range(3):
                parameters, _, residual = self._solved(weights * trust, design)
                weights = self._without_outliers(residual)
        plain = _chi_squares(self._solved(weights, self.trends)[2], weights)
        gain = plain.sum() - _chi_squares(self._solved(weights, design)[2], weights).sum()
        kept, given = (np.trace(each, axis1=2, axis2=3) for each in (weights, self.weights))
        agreeing = part & (kept > np.maximum(given / 2, 1))
        if (
            part.all()
            or agreeing.sum() < LEAST_AGREEING
            or gain < max(LEAST_GAIN, explained * plain[grown(part, 1)].sum())
        ):
            return None
        return Step(self.patches.painted(part), parameters[-count:], self.patches.painted(self.values - residual))

    def without(self, area: Flags) -> "Field":
        return self._replace(weights=self.weights * (self.patches.sums(area) == 0)[..., None, None])


def _chi_squares(residual: Numbers, weights: Numbers) -> Numbers:
    return np.asarray(np.einsum("yxa,yxab,yxb->yx", residual, weights, residual))


def for_each_value(shapes: Numbers) -> Numbers:
    """Trends (rows,columns,D,DK) in which each of D values has its own K `shapes` (rows,columns,D,K)."""
    *grid, count, _ = shapes.shape
    return np.asarray(np.einsum("ab,yxak->yxabk", np.eye(count), shapes).reshape(*grid, count, -1))


def tone_step(pixels: Pixels) -> Step | None:
    """A step in the mean change of each channel, beyond what tone curves explain."""
    patches, keep = Patches(*pixels.keep.shape), pixels.keep
    changes = np.stack([patches.means(plane, keep) for plane in pixels.edited - pixels.expected], 2)
    knots = np.array(
        [
            [patches.means(np.interp(plane, KNOTS, knot), keep) for knot in np.eye(len(KNOTS))]
            for plane in pixels.expected
        ]
    )
    weights = (patches.sums(keep) / patches.side**2)[..., None, None] * np.eye(len(knots)) / len(knots) / TONE_NOISE**2
    return Field(patches, changes, weights, for_each_value(knots.transpose(2, 3, 0, 1))).step(TONE_EXPLAINED)
