"""All pairs of two panels of MNIST digits. The candidates are rotated digits with noise; half have their source."""

from functools import partial

import torch

import cwtorch as cw
from benchmarks import mnist, peers, problems
from benchmarks.harness import Contest


def by_cdist(sources, candidates, threshold, side):
    def regions(images):
        cells = images.view(-1, side, 28 // side, side, 28 // side).permute(1, 3, 0, 2, 4)
        return cells.reshape(side * side, -1, (28 // side) ** 2)

    edits, accepted = regions(candidates), []
    for tile in peers.rotated(sources, problems.ANGLES).split(16):  # tiles that stay in the cache are fastest
        worst = torch.cdist(regions(tile), edits).amax(0).view(len(tile), -1, len(candidates))
        accepted.append(worst.amin(1) <= threshold * (28 // side))
    return torch.cat(accepted)


def nearly_equal(ours, theirs):
    """`cdist` expands the square, which loses digits, so a few pairs at the threshold may differ."""
    assert theirs.any()
    assert (ours.mask != theirs.cpu()).sum() <= 0.005 * theirs.sum().item()


def digits(device, count, threshold, side=4):
    images = mnist.load("test")[0].to(device) / 255
    sources = images[:count]
    candidates = problems.coherent(peers.rotated(images[count // 2 :][:count], problems.ANGLES))
    auditor = cw.Auditor(cw.atlas.rotations(problems.ANGLES, border="fill"), cw.grid(side, side), threshold=threshold)
    return Contest(
        partial(cw.project, auditor, sources, candidates, range(count), range(count)),
        {"cdist by region": partial(by_cdist, sources, candidates, threshold, side)},
        nearly_equal,
    )


CASES = {
    "project 2000×2000, 16 roles, threshold 0.025": partial(digits, count=2000, threshold=0.025),
    "project 2000×2000, 16 roles, threshold 0.3": partial(digits, count=2000, threshold=0.3),
    "project 6400×6400, 16 roles, threshold 0.025": partial(digits, count=6400, threshold=0.025),
    "project 100×100, 49 roles, threshold 0.03": partial(digits, count=100, threshold=0.03, side=7),
    "project 100×100, 49 roles, threshold 0.6": partial(digits, count=100, threshold=0.6, side=7),
}
