"""In which order the Numba kernels read a grid's rows, and what they prefetch meanwhile.

A band of cells is cut into pieces, so that the edit's share stays in the cache. A segment is some rows of one plane:
a whole piece, or part of a sample of the band. The kernels follow tables of segments that are made here.
"""

import math
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch_kernels.operands import Steps

BLOCK, SEGMENT, STAGE_SEGMENT = 4, 7, 4
"""Words in the entries of `route` and of `stages`."""
SHARES = (1 / 96, 1 / 48, 1 / 24, 1 / 12, 1 / 8, 1 / 6, 1 / 4, 1 / 3, 1 / 2)
"""Of a band's rows: how many each stage of a search has read."""


class Bands(NamedTuple):
    height: int
    count: int  # type: ignore[assignment]
    pieces: int
    """Of each band."""
    planes: int

    def rows(self, band: int) -> range:
        return range(band * self.height // self.count, (band + 1) * self.height // self.count)

    def segments(self, band: int) -> list[list[tuple[int, int, int]]]:
        """Each piece's segments, as (plane, top, bottom)."""
        rows = self.rows(band)
        cuts = [rows.start + piece * len(rows) // self.pieces for piece in range(self.pieces + 1)]
        return [[(plane, *cut) for plane in range(self.planes)] for cut in pairwise(cuts)]

    def spread(self, band: int) -> list[tuple[int, int]]:
        """Every (plane, row) of a band, in an order of which each beginning is spread over the planes and rows."""
        rows, golden = self.rows(band), (math.sqrt(5) - 1) / 2
        places = np.argsort(np.argsort((0.5 + golden * np.arange(len(rows))) % 1)).tolist()
        return [
            ((band + lap + turn) % self.planes, rows[place])
            for lap in range(self.planes)
            for turn, place in enumerate(places)
        ]


@lru_cache(256)
def route(bands: Bands, together: int, lead: int, witness: Steps) -> tuple[Tensor, Tensor]:
    """The blocks that every witness visits in turn, each of up to `together` bands or of one piece, and their segments.

    A block is (first segment, end of the last, first band, bands). A segment is (plane, top, bottom, band in its block,
    turn, ahead, beyond): in the rows before `turn`, what lies `ahead` elements on is read `lead` rows later, and in the
    others what lies `beyond`.
    """
    blocks, found = [], []  # type: ignore[var-annotated]
    for first in range(0, bands.count, together):
        members = [bands.segments(band) for band in range(first, min(first + together, bands.count))]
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
def stages(bands: Bands) -> tuple[Tensor, tuple[float, ...]]:
    """The segments that each stage of a search adds to a band's sample, and the share that each stage has then read.

    Stage 0 has read nothing, and the last reads all the pieces afresh. The table begins with where the segments of
    each band and stage end. A segment is (plane, top, bottom, whether it ends a piece).
    """
    total = bands.planes * (bands.height // bands.count)
    sizes = sorted({0, *(max(round(share * total), 1) for share in SHARES)})
    ends, found = [], []  # type: ignore[var-annotated]
    for band in range(bands.count):
        order = bands.spread(band)
        ends.append(len(found))
        for before, size in pairwise(sizes):
            rows = sorted(order[before:size])
            for (plane, offset), adjacent in groupby(enumerate(rows), lambda each: (each[1][0], each[1][1] - each[0])):
                places = [place for place, _ in adjacent]
                found.append((plane, offset + places[0], offset + places[-1] + 1, False))
            ends.append(len(found))
        for piece in bands.segments(band):
            found += [(*segment, segment is piece[-1]) for segment in piece]
        ends.append(len(found))
    table = np.concatenate([len(ends) + STAGE_SEGMENT * np.array(ends), np.ravel(found)]).astype(np.int64)
    return torch.from_numpy(table), (*(size / total for size in sizes), 1.0)
