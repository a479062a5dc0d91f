"""The atlas whose one witness is the source under a warp and a tone curve that are fitted to each pair."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables, Range, Witnesses
from cwtorch.atlas.rendering import scale_of
from cwtorch.checks import number
from cwtorch.errors import InputError
from cwtorch_kernels.align.op import fit_tones, local_contrast, refine_warps
from cwtorch_kernels.cells.op import cell_moments
from cwtorch_kernels.cells.reference import KEPT, means_of
from cwtorch_kernels.resample.op import resample
from cwtorch_kernels.resample.reference import KNOTS, Resampled

LEAST_SIDE = 16
FINEST, COARSEST = 128, 45
"""About how many cells lie along a side at the pyramid's first level, and at most how many at its last."""
FIRST_STEPS, LATER_STEPS = 6, 3
WINDOW = 5 * 5
START_SPACING, MOST_RINGS = 0.11, 3
"""Starts lie this many half sides apart, under two cells of the last level, so that one is near every shift."""
LEAST_CONTRAST = 1e-8
"""The mean score that a source must be able to reach. Below it, it is flat to a fraction of an 8-bit step."""
LEAST_AGREEMENT = 0.1
"""The share of that score below which a fit has found nothing. Unrelated photographs reach about half of this."""
STILL_LEAD = 1.01
"""No warp at all replaces the fit if it scores this many times as much. Where the fit is right, they are closer."""
LEAST_KNOT_SHARE = 0.02
"""A knot with less of the picture on it is held to the limit, but does not count as having left it."""


class Alignment(NamedTuple):
    """The fits of B pairs, held to their limits. `cwtorch_kernels/resample/reference.py` describes the numbers."""

    warps: Tensor
    """(B,6)."""
    tones: Tensor
    """(B,C,6)."""
    flat: Tensor
    """(B,): the source has nothing to align."""
    failed: Tensor
    """(B,): no warp was found under which the pictures agree. The warp is then 0."""
    beyond_limits: Tensor
    """(B,): the best fit lay outside the limits."""


class Aligned(Atlas):
    """`aligned` describes it. Without an edit to fit to, as in `render`, its witness is the source."""

    kind = "aligned"
    runs_user_code = False

    def __init__(self, max_drift: float, max_tone: float) -> None:
        super().__init__(["aligned"])
        self.max_drift, self.max_tone = number("max_drift", max_drift, 0, 0.25), number("max_tone", max_tone, 0, 0.5)

    def __repr__(self) -> str:
        return f"aligned(max_drift={self.max_drift:g}, max_tone={self.max_tone:g})"

    def suited_to(self, source: Tensor) -> Self:
        if min(source.shape[2:]) < LEAST_SIDE:
            raise InputError(
                f"the images are {source.shape[2]}×{source.shape[3]}, too small to align. Pass images of at least "
                f"{LEAST_SIDE} pixels each way, or use cw.atlas.shifts."
            )
        return self

    def witnesses(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Witnesses]:
        yield Witnesses(source[:, None])

    def fit(self, source: Tensor, edited: Tensor, *, keep: Tensor | None, value_range: Range) -> Alignment:
        """Fit each pair on its pixels in `keep` (R,H,W), on its device and with nothing read on the host."""
        height, width = edited.shape[2:]
        side = max(min(round(math.sqrt(height * width) / FINEST), min(height, width) // LEAST_SIDE), 1)
        ranges = *scale_of(edited, value_range), *scale_of(source, value_range)
        cells = cell_moments(edited.detach(), source.detach(), keep=keep, side=side, ranges=ranges).float()
        centre, kept = (width / (2 * side), height / (2 * side)), cells[:, KEPT] > 0
        with torch.autocast(edited.device.type, enabled=False):
            warps, flat, failed = self._best_warps(cells, centre)
            drift = _drift(warps, height, width)
            beyond_limits = drift > self.max_drift
            warps = warps * torch.where(beyond_limits, self.max_drift / drift, 1)[:, None]
            small_edit, small_source = means_of(cells)
            moved, known = resample(small_source, warps, keep=kept, centre=centre)
            tones, shares = fit_tones(cell_moments(small_edit, moved, keep=known, side=2))
        if self.max_tone:
            beyond_limits = beyond_limits | ((tones.abs() > self.max_tone) & (shares > LEAST_KNOT_SHARE)).any((1, 2))
        return Alignment(warps, tones.clamp(-self.max_tone, self.max_tone), flat, failed, beyond_limits)

    def _best_warps(self, cells: Tensor, centre: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        """The warps (B,6), from coarse to fine; and which pairs (B,) are flat, and which have failed."""
        pyramid = [cells]
        while pyramid[-1].shape[2] * pyramid[-1].shape[3] > COARSEST**2 and min(pyramid[-1].shape[2:]) >= LEAST_SIDE:
            pyramid.append(cell_moments(*means_of(pyramid[-1]), keep=pyramid[-1][:, KEPT] > 0, side=2))
        reach = self.max_drift * math.sqrt(max(centre) / min(centre))
        rings = min(max(round(reach / START_SPACING), 1), MOST_RINGS) if self.max_drift else 0
        warps = self._memo.get((rings, cells.device), lambda: _starts(rings, cells.device)).expand(len(cells), -1, -1)
        scores: list[Tensor] = []
        for level in reversed(range(len(pyramid))):
            steps = 0 if not rings else LATER_STEPS if scores else FIRST_STEPS
            own_centre = centre[0] / 2**level, centre[1] / 2**level
            # A window that a border cuts shows other things in the two images, which would bias the last steps.
            contrast = local_contrast(pyramid[level], least=WINDOW if scores and not level else 1)
            warps, score = refine_warps(contrast, warps, centre=own_centre, steps=steps)
            if not scores:
                best = score[..., :1].argmax(1, keepdim=True)
                warps, score = warps.take_along_dim(best, 1), score.take_along_dim(best, 1)
            scores.append(score)
        # A thin strip between masks is lost at the coarse levels, so a picture that has not moved gets its own try.
        still, still_score = refine_warps(contrast, torch.zeros_like(warps), centre=centre, steps=0)
        is_still = still_score[..., :1] > STILL_LEAD * score[..., :1]
        warps, scores[-1] = torch.where(is_still, still, warps), torch.where(is_still, still_score, score)
        # The last level is left out if there is another: among its few patches, some start agrees by chance.
        reached, perfect = torch.cat(scores[1:] or scores, 1).unbind(2)
        flat = perfect.amax(1) < LEAST_CONTRAST * cells.shape[2] * cells.shape[3]
        failed = ~(reached > LEAST_AGREEMENT * perfect).any(1)
        return torch.where(failed[:, None], 0, warps[:, 0]), flat, failed

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"kind": self.kind, "max_drift": self.max_drift, "max_tone": self.max_tone}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        return cls(config["max_drift"], config["max_tone"])


def aligned(max_drift: float = 0.1, max_tone: float = 0.15) -> Aligned:
    """One affine warp of the whole picture and one tone curve for each channel, fitted to each pair.

    The fit ignores free pixels, and areas that disagree with the rest. A pair is invalid if its source is flat, if no
    warp makes the pictures agree, or if the fit leaves these limits.

    Args:
        max_drift: how far a corner may move, across or down, as a share of the longer side. With 0, nothing moves.
        max_tone: how much a curve may add or take away, as a share of the range. With 0, no curve is applied.

    >>> import cwtorch as cw
    >>> source = torch.nn.functional.interpolate(torch.rand(1, 3, 24, 24), size=96, mode="bilinear")
    >>> verdict = cw.Auditor(aligned(), cw.grid(4, 4), threshold=0.01)(source, 0.9 * source.roll(3, dims=3))
    >>> bool(verdict.accepted), round(float(verdict.warp[0, 0, 2])), round(float(verdict.tone[0, 0, 3]), 2)
    (True, -3, 0.45)
    """
    return Aligned(max_drift, max_tone)


def _starts(rings: int, device: torch.device) -> Tensor:
    """(S,6): no warp; `rings` squares of shifts around it; and a zoom and a turn in either sense."""
    shifts, unit = torch.arange(-rings, rings + 1, device=device) * START_SPACING, torch.eye(6, device=device)
    starts = (
        (shifts[:, None, None] * unit[0] + shifts[:, None] * unit[3]).flatten(0, 1).roll(-2 * rings * (rings + 1), 0)
    )
    linear = START_SPACING * torch.stack([unit[1] + unit[5], unit[2] - unit[4]])
    return torch.cat([starts, linear, -linear]) if rings else starts


def _drift(warps: Tensor, height: int, width: int) -> Tensor:
    """(B,): the furthest that a corner moves across or down, as a share of the longer side."""
    shift, by_column, by_row = warps.abs().unflatten(1, (2, 3)).unbind(2)
    moves: Tensor = (math.sqrt(height * width) * shift + width * by_column + height * by_row) / 2
    return moves.amax(1) / max(height, width)


def fitted_witness(source: Tensor, fit: Alignment, *, keep: Tensor | None, value_range: Range) -> Resampled:
    """The sources under their fits, as numbers in `value_range`, and the pixels in `keep` that they predict."""
    (low, high), (height, width) = value_range, source.shape[2:]
    centre, ranges = (width / 2, height / 2), scale_of(source, value_range)
    image, known = resample(source, fit.warps, keep=keep, centre=centre, tones=fit.tones, ranges=ranges)
    return Resampled(image if value_range == (0, 1) else image * (high - low) + low, known)


def parameters_of(fit: Alignment, height: int, width: int) -> Tensor:
    """(B,6+6C), as `FittedVerdict` describes them."""
    shift, by_column, by_row = fit.warps.unflatten(1, (2, 3)).unbind(2)
    offset = (math.sqrt(height * width) * shift - (width - 1) * by_column - (height - 1) * by_row) / 2
    matrices = torch.stack([by_column, by_row, offset], 2) + torch.eye(2, 3, device=offset.device)
    curves = torch.stack([added + knot for added, knot in zip(fit.tones.unbind(2), KNOTS, strict=True)], 2)
    return torch.cat([matrices.flatten(1), curves.flatten(1)], 1)
