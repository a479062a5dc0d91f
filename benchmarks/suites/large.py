"""Audits large enough to keep a GPU busy, in the form of the audit suite. With no GPU, a 128th of the pairs."""

from functools import partial

import torch

from benchmarks.suites.audit import grid, warps

SHARE = 1 if torch.cuda.is_available() else 128
CASES = {}


def case(build, shape, side, note="", **options):
    shape = (max(shape[0] // SHARE, 1), *shape[1:])
    name = f"big {build.__name__} {'×'.join(map(str, shape))}, {side**2} roles{note and ', '}{note}"
    CASES[name] = partial(build, shape=shape, side=side, **options)


PHOTOS = (512, 8, 3, 256, 256)
case(grid, PHOTOS, 8)
case(grid, PHOTOS, 8, "bfloat16", dtype=torch.bfloat16)
case(grid, PHOTOS, 8, "uint8", dtype=torch.uint8)
case(grid, PHOTOS, 8, "uint8, channels last", dtype=torch.uint8, channels_last=True)
case(grid, (32, 8, 3, 1024, 1024), 8)
case(warps, (64, 25, 3, 512, 512), 8, "shifts, uint8", kind="shifts", dtype=torch.uint8)
case(warps, (64, 9, 3, 512, 512), 8)
case(grid, (1_000_000, 5, 1, 28, 28), 4, "uint8", dtype=torch.uint8)
