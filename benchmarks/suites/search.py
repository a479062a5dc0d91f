"""Audits that skip cells, on real photographs: objects under 12 lightings (Seitz), and shifted scenes.

The edit is one witness, or two joined down the middle, with noise of 0.01. The grid is 8×8. The mixed batches have no
exception and a threshold of 0.02, and the others one exception and 0.012.
"""

from functools import cache, partial
from unittest import mock

import numpy as np
import torch
from PIL import Image

import cwtorch as cw
from benchmarks import peers
from benchmarks.harness import Contest, public_data
from cwtorch.audit.evaluate import pruned
from cwtorch_kernels.costs.reference import render

FIELDS = "grade", "witness", "requested", "accepted", "valid", "local", "repair", "blocked"


def read(files):
    return torch.from_numpy(np.array([np.array(Image.open(file).convert("RGB")) for file in files])).movedim(3, 1) / 255


@cache
def photographs():
    """(5,12,3,340,512)."""
    folders = sorted(path for path in (public_data() / "lights").iterdir() if path.is_dir())
    files = [[folder / f"{folder.name}.{light}.png" for light in range(12)] for folder in folders]
    return torch.stack([read(row) for row in files]).contiguous()


def edits(witness, pairs, count, patchwork):
    """`witness(b, q)` is an image. With a `patchwork` of None, every second edit is one."""
    images = []
    for b in range(pairs):
        left, right = (witness(b, q) for q in torch.randperm(count)[:2].tolist())
        half = left.shape[2] // 2
        joined = b % 2 if patchwork is None else patchwork
        images.append(torch.cat([left[..., :half], (right if joined else left)[..., half:]], 2))
    edited = torch.stack(images)
    return (edited + 0.01 * torch.randn_like(edited)).clamp(0, 1)


def same(ours, theirs):
    for name in FIELDS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0)


def contest(atlas, source, edited, diagnostics=True, exceptions=1, threshold=0.012):
    audit, full = (
        partial(
            cw.Auditor(atlas, cw.grid(8, 8), exceptions=exceptions, threshold=threshold), source, edited, diagnostics
        )
        for _ in range(2)
    )
    with mock.patch.dict(pruned.LEAST_WORK, clear=True):  # an auditor keeps the evaluator of its first call
        full()
    floors = {"one read of the atlas": peers.one_read(source)} if source.dim() == 5 else {}
    return Contest(audit, {"full evaluation": full}, same, floors)


def mixed(device, pairs, kind):
    """81 stored witnesses at 224²: a scene shifted by up to 4 pixels, or an object at 12 lightings and 7 exposures."""
    if kind == "shifts":
        scenes = read(sorted((public_data() / "codec" / "sources").iterdir())[:pairs]).to(device)
        views = [scenes[..., y : y + 224, x : x + 224] for y in range(12, 21) for x in range(12, 21)]
    else:
        lit = photographs().to(device)[torch.arange(pairs) % 5, ..., 58:282, 144:368]
        views = [lit[:, q % 12] * (1 - 0.1 * (q // 12)) for q in range(81)]
    witnesses = torch.stack(views, 1).contiguous()
    edited = edits(lambda b, q: witnesses[b, q], pairs, 81, None)
    return contest(cw.atlas.stored(), witnesses, edited, exceptions=0, threshold=0.02)


def stored(device, pairs, exposures, patchwork):
    lit = photographs().to(device)[torch.arange(pairs) % 5]
    witnesses = torch.cat([lit * (1 - 0.1 * step) for step in range(exposures)], 1)
    edited = edits(lambda b, q: witnesses[b, q], pairs, 12 * exposures, patchwork)
    return contest(cw.atlas.stored(), witnesses, edited, not patchwork)


def warps(device, pairs, atlas, patchwork):
    source = photographs().to(device).transpose(0, 1).flatten(0, 1)[:pairs].contiguous()
    moves = next(atlas.witnesses(source, (0, 1), torch.float32)).warps
    edited = edits(lambda b, q: render(source[b], moves[q], *source.shape[2:], 0), pairs, len(moves), patchwork)
    return contest(atlas, source, edited, not patchwork)


def noise(device, pairs, count, atlas=None):
    source = torch.rand(pairs, *([] if atlas else [count]), 3, 340, 512, device=device)
    return contest(atlas or cw.atlas.stored(), source, torch.rand(pairs, 3, 340, 512, device=device), True)


ROTATIONS, SHIFTS = cw.atlas.rotations(torch.linspace(-17.75, 17.75, 72)), cw.atlas.shifts(4)
CASES = {f"16 mixed pairs, 81 stored {kind}": partial(mixed, pairs=16, kind=kind) for kind in ("shifts", "lightings")}
for patchwork, edit in enumerate(["coherent", "patchwork"]):
    CASES[f"30 {edit} pairs, 12 stored"] = partial(stored, pairs=30, exposures=1, patchwork=patchwork)
    CASES[f"20 {edit} pairs, 72 stored"] = partial(stored, pairs=20, exposures=6, patchwork=patchwork)
    CASES[f"5 {edit} pairs, 72 rotations"] = partial(warps, pairs=5, atlas=ROTATIONS, patchwork=patchwork)
    CASES[f"10 {edit} pairs, 81 shifts"] = partial(warps, pairs=10, atlas=SHIFTS, patchwork=patchwork)
CASES["noise, 30 pairs, 12 stored"] = partial(noise, pairs=30, count=12)
CASES["noise, 10 pairs, 72 stored"] = partial(noise, pairs=10, count=72)
CASES["noise, 5 pairs, 72 rotations"] = partial(noise, pairs=5, count=72, atlas=ROTATIONS)
