"""An edit beside the image that its witness predicts, as arrays of a size that is quick to measure."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from cwtorch.audit.explain.scene import Scene

Flags = NDArray[np.bool_]
Numbers = NDArray[Any]
SIDE = 256
"""Images are reduced by a whole factor to about the area of a square this wide."""
CONTRAST_FLOOR = 0.004**2
"""Added to the variance of detail, so that two flat areas have equal contrast."""


class Look(NamedTuple):
    """How an area of the edit differs from its witness."""

    change: Numbers
    """(C,): the mean of edit − witness, as a share of the range."""
    uniform: float
    """The share of the squared difference that this mean accounts for."""
    detail: float
    """The contrast of the edit's detail over the witness's."""
    likeness: float
    """The correlation of the two, in grey."""
    saturation: float
    """The edit's over the witness's."""


class Pixels:
    """Planes are (h,w), `step` pixels of the pair to an entry. Both images are 0 outside `keep`."""

    def __init__(self, scene: Scene, expected: Tensor) -> None:
        self.height, self.width = scene.edited.shape[1:]
        self.step = max(round(math.sqrt(self.height * self.width) / SIDE), 1)
        keep = (scene.edited + expected).isfinite().all(0)
        keep = keep if scene.keep is None else keep & scene.keep
        self.keep = self.reduced(keep.float()) > 0.999
        self.edited, self.expected = (np.where(self.keep, self.reduced(image), 0) for image in (scene.edited, expected))
        self.count = len(scene.roles)
        members = scene.roles.layout(self.height, self.width, torch.device("cpu")).members[0]
        self._members = members[..., :: self.step, :: self.step].numpy()

    def reduced(self, image: Tensor) -> Numbers:
        planes = image.reshape(-1, 1, self.height, self.width)
        small = F.avg_pool2d(planes, self.step, ceil_mode=True).numpy()
        return small.reshape(*image.shape[:-2], *small.shape[2:])

    def area_of(self, roles: Flags) -> Flags:
        """The audited pixels of the flagged roles (M,)."""
        if self._members.ndim == 2:
            return np.asarray(roles[self._members] & self.keep)  # a pixel of no role is not kept
        return np.asarray((self._members[roles] > 0).any(0) & self.keep)

    def role_sums(self, plane: Numbers) -> Numbers:
        """(M,): each role's sum over its audited pixels."""
        if self._members.ndim == 2:
            return np.bincount(self._members[self.keep].clip(min=0), plane[self.keep], self.count)
        return np.array([weights[self.keep] @ plane[self.keep].astype(float) for weights in self._members])

    def smooth(self, planes: Numbers, sigma: float) -> Numbers:
        """A Gaussian mean over the audited pixels."""
        total, weight = (
            ndimage.gaussian_filter(each, sigma, axes=(-2, -1), mode="constant")
            for each in (planes * self.keep, self.keep.astype(np.float32))
        )
        return np.asarray(self.keep * total / np.maximum(weight, 1e-6))

    @cached_property
    def squares(self) -> Numbers:
        return np.asarray(np.square(self.edited - self.expected).mean(0))

    @cached_property
    def difference(self) -> Numbers:
        """The RMS difference around each pixel."""
        return np.asarray(np.sqrt(self.smooth(self.squares, 1.5)))

    @cached_property
    def greys(self) -> Numbers:
        """(2,h,w): the edit, then the witness."""
        return np.stack([self.edited.mean(0), self.expected.mean(0)])

    @cached_property
    def _details(self) -> Numbers:
        return np.asarray(self.greys - self.smooth(self.greys, 1.5))

    def look(self, area: Flags) -> Look:
        edit, witness = self.edited[:, area], self.expected[:, area]
        change, contrast = (edit - witness).mean(1), np.square(self._details[:, area]).mean(1) + CONTRAST_FLOOR
        greys = self.greys[:, area] - self.greys[:, area].mean(1, keepdims=True)
        covariance = greys @ greys.T / greys.shape[1] + CONTRAST_FLOOR
        return Look(
            change=change,
            uniform=float(np.square(change).mean() / (self.squares[area].mean() + 1e-12)),
            detail=math.sqrt(contrast[0] / contrast[1]),
            likeness=float(covariance[0, 1] / math.sqrt(covariance[0, 0] * covariance[1, 1])),
            saturation=float((np.ptp(edit, axis=0).mean() + 0.02) / (np.ptp(witness, axis=0).mean() + 0.02)),
        )

    def box(self, area: Flags) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, in the pair's pixels."""
        y, x = ndimage.find_objects(area.astype(np.int8))[0]
        left, top, right, bottom = (self.step * int(edge) for edge in (x.start, y.start, x.stop, y.stop))
        return left, top, min(right, self.width), min(bottom, self.height)


def grown(area: Flags, reach: int) -> Flags:
    return np.asarray(ndimage.maximum_filter(area, 2 * reach + 1))


def connected(area: Flags, start: Flags) -> Flags:
    """The parts of `area` that meet `start`. Corners connect."""
    labels, _ = ndimage.label(area, np.ones((3, 3)))
    return np.asarray(area & np.isin(labels, np.unique(labels[start])))
