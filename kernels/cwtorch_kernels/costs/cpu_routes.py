"""In which order the Numba kernels read a grid's rows, and what they prefetch meanwhile.

A band of cells is cut into pieces, so that the edit's share stays in the cache. A segment is some rows of one plane:
a whole piece, or a sample of the band for a lower bound. The kernels follow tables of segments that are made here.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.operands import Steps

BLOCK, SEGMENT, CHOICE = 4, 7, 4
"""Words in the entries of `route` and of `choices`."""
POWERS = 8
"""Steps are the powers of two in a byte."""


class Bands(NamedTuple):
    height: int
    count: int  # type: ignore[assignment]
    pieces: int
    """Of each band."""
    planes: int
    group: int
    """The rows that a sample takes side by side, because memory gives them little slower than one."""

    def segments(self, band: int, step: int) -> list[list[tuple[int, int, int]]]:
        """Each piece's segments, as (plane, top, bottom). A sample is one piece, spread over the planes and rows."""
        top = band * self.height // self.count
        height = (band + 1) * self.height // self.count - top
        if step == 1:
            cuts = [top + piece * height // self.pieces for piece in range(self.pieces + 1)]
            return [[(plane, *rows) for plane in range(self.planes)] for rows in pairwise(cuts)]
        rows = max(round(self.planes * height / step), 1)
        each = -(-rows // (self.planes * self.group))
        groups, sample = min(each * self.planes, rows), []
        for group in range(groups):
            # Groups of one plane lie in slices of their own, so no row counts twice.
            part, turn = divmod(group, self.planes)
            first, last = top + part * height // each, top + (part + 1) * height // each
            size = min((group + 1) * rows // groups - group * rows // groups, last - first)
            middle = first + (2 * turn + 1) * (last - first) // (2 * min(self.planes, groups))
            upper = min(max(middle - size // 2, first), last - size)
            sample.append(((band + turn) % self.planes, upper, upper + size))
        return [sample]


@lru_cache(256)
def route(bands: Bands, step: int, together: int, lead: int, witness: Steps) -> tuple[Tensor, Tensor]:
    """The blocks that every witness visits in turn, each of up to `together` bands or of one piece, and their segments.

    A block is (first segment, end of the last, first band, bands). A segment is (plane, top, bottom, band in its block,
    turn, ahead, beyond): in the rows before `turn`, what lies `ahead` elements on is read `lead` rows later, and in the
    others what lies `beyond`.
    """
    blocks, found = [], []  # type: ignore[var-annotated]
    for first in range(0, bands.count, together):
        members = [bands.segments(band, step) for band in range(first, min(first + together, bands.count))]
        for piece in zip(*members, strict=True):
            listed = sorted(
                (*segment, band, len(blocks)) for band, segments in enumerate(piece) for segment in segments
            )
            blocks.append((SEGMENT * len(found), SEGMENT * (len(found) + len(listed)), first, len(piece)))
            found += listed

    (plane, top, bottom, band, block), (_, by_pair, by_witness, by_plane, by_row, _) = np.array(found).T, witness
    ends, starts = np.cumsum(bottom - top), plane * by_plane + top * by_row
    begins = ends - (bottom - top)
    lap = block if by_witness else 0 * block  # the rows that are read before the next witness is, or the next pair
    lap_begins = begins[np.searchsorted(lap, lap)]
    lap_rows = ends[np.searchsorted(lap, lap, "right") - 1] - lap_begins
    laps, later = np.divmod(np.stack([begins, ends - 1]) + lead - lap_begins, lap_rows)
    later += lap_begins
    target = np.asarray(np.searchsorted(ends, later, "right"))
    places = laps * (by_witness or by_pair) + starts[target] + (later - begins[target]) * by_row
    hints = top + ends[target[0]] - later[0], places[0] - starts, places[1] - starts - (bottom - 1 - top) * by_row
    segments = np.stack([plane, top, bottom, band, *hints], 1).astype(np.int64)
    return torch.from_numpy(np.array(blocks, np.int64)), torch.from_numpy(segments)


@lru_cache(256)
def choices(bands: Bands) -> Tensor:
    """Where the segments of each band and power of two begin, followed by those: (plane, top, bottom, ends a piece)."""
    starts, found = [], []  # type: ignore[var-annotated]
    for band in range(bands.count):
        for power in range(POWERS):
            starts.append(len(found))
            for piece in bands.segments(band, 1 << power):
                found += [(*segment, segment is piece[-1]) for segment in piece]
    offsets = len(starts) + 1 + CHOICE * np.array([*starts, len(found)])
    return torch.from_numpy(np.concatenate([offsets, np.ravel(found)]).astype(np.int64))
