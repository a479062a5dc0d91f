"""Problems for the ops behind the aligned atlas and the adaptive loss."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cwtorch_kernels.adaptive.op import ROLE_MEASURES, TILE_ERRORS
from cwtorch_kernels.adaptive.reference import tile_errors
from cwtorch_kernels.align.op import FIT_TONES, LOCAL_CONTRAST, REFINE_WARPS
from cwtorch_kernels.align.reference import local_contrast
from cwtorch_kernels.areas.op import LABEL_AREAS
from cwtorch_kernels.cells.op import CELL_GRADIENT, CELL_MOMENTS
from cwtorch_kernels.cells.reference import blurred, cell_moments
from cwtorch_kernels.resample.op import RESAMPLE
from cwtorch_kernels.selfcheck.problem import Problem, Rand, some_roles

HEIGHT, WIDTH = 37, 69


def _by_plane(results: list[Tensor]) -> list[Tensor]:
    """Planes differ in size by orders of magnitude, so each is compared on its own."""
    return list(results[0].unbind(1))


def _by_measure(results: list[Tensor]) -> list[Tensor]:
    return list(results[0].unbind(2))


def problems(rand: Rand) -> Iterator[Problem]:
    source = (blurred(rand(2, 3, HEIGHT, WIDTH) - 0.5, (1, 2, 2, 1, 1)) / 12 + 0.5).clamp(0, 1)
    edited = source.roll(1, 3) ** 0.9 + 0.1 * rand(*source.shape) - 0.05
    keep = rand(2, HEIGHT, WIDTH) < 0.9
    keep[1, 9:22, 30:47] = False
    hidden, packed = edited.masked_fill(~keep[:, None], torch.nan), (255 * source).byte()
    packed = packed.contiguous(memory_format=torch.channels_last)
    plain, mixed = (0.0, 1.0, 0.0, 1.0), (-0.5, 2.0, 0.0, 255.0)
    top, unmasked = (hidden[:, :, 7:14], source[:, :, 7:14], keep[:, 7:14]), (edited[:, :, :8], packed[:, :, :8], None)
    yield Problem("cells: masked", CELL_MOMENTS, top, {"side": 2, "ranges": plain}, view=_by_plane)
    yield Problem("cells: bytes", CELL_MOMENTS, unmasked, {"side": 3, "ranges": mixed}, view=_by_plane)
    for name, images, kept, ranges in [
        ("edit", (hidden, source), keep, plain),
        ("witness", (edited, packed), None, mixed),
    ]:
        one, other = (each[..., :7, :21] for each in images)
        kept, constants = None if kept is None else kept[:, :7, :21], {"side": 3, "ranges": ranges}
        moments = cell_moments(one, other, kept, side=3, ranges=ranges)
        operands = rand(*moments.shape), moments, one, other, kept
        yield Problem(f"cell gradient: {name}", CELL_GRADIENT, operands, {**constants, "of_witness": name == "witness"})

    warps, tones = 0.3 * rand(2, 6) - 0.15, 0.2 * rand(2, 3, 6) - 0.1
    corner = hidden[..., :9, :19], keep[:, :9, :19], warps, tones
    yield Problem("resampling: masked", RESAMPLE, corner, {"centre": (9.5, 4.5), "ranges": (0.0, 1.0)})
    few_holes = keep[1:, 6:15].clone()  # so that some vectors of pixels meet none
    few_holes[..., :48] = True
    wide = source[1:, :, 6:15], few_holes, 0.1 * warps[1:], tones[1:]
    yield Problem("resampling: wide", RESAMPLE, wide, {"centre": (WIDTH / 2, 4.5), "ranges": (0.0, 1.0)})
    grey = packed[:, :1, :9, :13], None, warps, None
    yield Problem("resampling: grey bytes", RESAMPLE, grey, {"centre": (6.25, 4.5), "ranges": (5.0, 250.0)})

    cells = cell_moments(edited, source, keep, side=2, ranges=plain)
    yield Problem("local contrast: holes", LOCAL_CONTRAST, (cells[1:],), {"least": 12})
    yield Problem("local contrast: whole", LOCAL_CONTRAST, (cells[:, :, :3, :9],), {"least": 2})
    tensors = local_contrast(cells, least=1), 0.04 * rand(2, 3, 6) - 0.02
    yield Problem("warps", REFINE_WARPS, tensors, {"centre": (WIDTH / 4, HEIGHT / 4), "steps": 2})
    yield Problem("tone curves", FIT_TONES, (cells,), {})

    yield Problem("tile errors", TILE_ERRORS, (cells,), {}, view=_by_plane)
    for roles, kept in [("labels", keep), ("weights", None)]:
        members, boxes, _, _ = some_roles(roles, 2, HEIGHT, WIDTH, rand)
        given = tile_errors(cells), members, boxes, kept, 400 * rand(2, 6) * (rand(2, 6) < 0.9)
        yield Problem(f"role measures: {roles}", ROLE_MEASURES, given, {"side": 4}, view=_by_measure)
    yield Problem("connected areas", LABEL_AREAS, (rand(2, 21, WIDTH) < 0.6,), {})
