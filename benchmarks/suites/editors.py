"""The aligned atlas and the adaptive loss, on photographs that went through an autoencoder and then drifted.

The peer is the same method in plain torch: the same audit, with each of its ops replaced by its compiled reference.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import cwtorch as cw
from benchmarks import peers
from benchmarks.harness import Contest, public_data
from cwtorch_kernels.adaptive.op import ROLE_MEASURES, TILE_ERRORS
from cwtorch_kernels.align.op import FIT_TONES, LOCAL_CONTRAST, REFINE_WARPS
from cwtorch_kernels.cells.op import CELL_MOMENTS
from cwtorch_kernels.resample.op import RESAMPLE

OPS = CELL_MOMENTS, LOCAL_CONTRAST, REFINE_WARPS, RESAMPLE, FIT_TONES, TILE_ERRORS, ROLE_MEASURES


def photographs(pairs, side, device):
    """Larger pictures are mosaics, so that the autoencoder's error keeps its own scale."""
    across, found = side // 256, []
    for folder in ("sources", "decoded"):
        files = sorted((public_data() / "codec" / folder).glob("*.png"))
        images = torch.stack([torch.from_numpy(np.array(Image.open(file))) for file in files]).to(device)
        tiles = images[torch.arange(pairs * across**2) % len(files)].view(pairs, across, across, 256, 256, 3)
        found.append(tiles.permute(0, 5, 1, 3, 2, 4).reshape(pairs, 3, side, side) / 255)
    matrices = (torch.eye(2, 3) + 0.02 * (torch.rand(pairs, 2, 3) - 0.5)).to(device)
    grid = functional.affine_grid(matrices, found[1].shape, align_corners=False)
    moved = functional.grid_sample(found[1], grid, "bicubic", "border", align_corners=False)
    return found[0].contiguous(), moved.clamp(0, 1).pow(1.1).contiguous()


def in_torch(call, transform):
    """`call`, with `transform(reference)` in place of each op's kernel."""
    references = {op: transform(op.reference) for op in OPS}

    def run():
        with ExitStack() as patches:
            patches.enter_context(torch._dynamo.config.patch(recompile_limit=32))  # one for each level of the pyramid
            for op, reference in references.items():
                route = partial(lambda reference, _, constants: partial(reference, **constants), reference)
                patches.enter_context(mock.patch.object(op, "_route", route))
            return call()

    return run


def same_grades(ours, theirs):
    """A pixel at the border, or a cell at the rim of a found area, may fall on either side of a comparison."""
    assert ours.valid.all()
    assert torch.isclose(ours.grade, theirs.grade, rtol=0.02).float().mean() >= 0.9


def audit(device, pairs, side, atlas=cw.atlas.aligned, free=None, dtype=torch.float32):
    source, edited = photographs(pairs * (1 if device.type == "cpu" else 16), side, device)
    mask = torch.zeros_like(source[:, 0], dtype=torch.bool)
    mask[:, side // 4 : side // 2, side // 5 : side // 2] = free is not None
    edited = torch.where(mask[:, None], source.flip(2), edited)
    if dtype == torch.uint8:
        source, edited = ((255 * each).round().byte() for each in (source, edited))
    auditor = cw.Auditor(atlas(), cw.grid(8, 8), "adaptive", threshold=1)
    call = partial(auditor, source, edited, free=mask if free == "mask" else free)
    torch.compiler.reset()
    rivals = {
        "compiled torch": in_torch(call, partial(torch.compile, fullgraph=True, dynamic=False)),
        "eager torch": in_torch(call, lambda reference: reference),
    }
    return Contest(call, rivals, same_grades, {"one read": peers.one_read(source, edited)})


CASES = {
    "aligned, adaptive 5×3×512²": partial(audit, pairs=5, side=512),
    "aligned, adaptive 5×3×512², uint8, masked": partial(audit, pairs=5, side=512, free="mask", dtype=torch.uint8),
    "aligned, adaptive 5×3×512², find": partial(audit, pairs=5, side=512, free="find"),
    "aligned, adaptive 5×3×256²": partial(audit, pairs=5, side=256),
    "aligned, adaptive 2×3×1024²": partial(audit, pairs=2, side=1024),
    "identity, adaptive 5×3×512²": partial(audit, pairs=5, side=512, atlas=cw.atlas.identity),
}
