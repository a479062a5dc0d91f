"""Paired responses for the study: the official Morpho-MNIST and smallNORB files, and their stand-ins."""

import gzip
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.image import imread
from torch.nn.functional import avg_pool2d

from benchmarks.harness import public_data
from benchmarks.mnist import read_idx
from experiments import digits

LIGHTINGS = (1, 3, 5)
"""Lighting 0 is paired with these."""
OBJECTS = ("buddha", "cat", "horse", "owl", "rock")


class Panel(NamedTuple):
    source: torch.Tensor
    """(N,C,H,W) uint8."""
    responses: dict[str, torch.Tensor]
    """Each action's (N,C,H,W)."""
    unit: torch.Tensor
    """(N,): the digit or the physical object."""

    def of(self, units) -> "Panel":
        rows = torch.isin(self.unit, torch.as_tensor(units).flatten())
        return Panel(self.source[rows], {name: each[rows] for name, each in self.responses.items()}, self.unit[rows])


def morpho_mnist(folder: Path, split: str) -> Panel:
    """The "train" or "test" split of the official `plain`, `thin` and `thic` archives, each unpacked into `folder`."""
    name = f"{ {'train': 'train', 'test': 't10k'}[split] }-images-idx3-ubyte.gz"
    plain, thin, thick = (read_idx(folder / version / name)[:, None] for version in ("plain", "thin", "thic"))
    if not plain.shape == thin.shape == thick.shape:
        raise ValueError(f"the three {name} in {folder} differ in shape, so they are not matched by index.")
    return Panel(plain, {"thin": thin, "thick": thick}, torch.arange(len(plain)))


def read_norb_matrix(path: Path) -> np.ndarray:
    """NORB's binary matrix, gzipped or not: little-endian type, rank and at least three sizes, then the values."""
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    magic, rank = struct.unpack("<2i", raw[:8].ljust(8))
    dtype, start = {0x1E3D4C54: "<i4", 0x1E3D4C55: "u1"}.get(magic), 8 + 4 * max(rank, 3)
    if dtype is None or not 0 < rank <= 4 or len(raw) < start:
        raise ValueError(f"{path} is not a NORB matrix of bytes or integers.")
    shape = struct.unpack_from(f"<{rank}i", raw, 8)
    if len(raw) != start + math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"{path} does not hold the {shape} values that its header promises. Download it again.")
    return np.frombuffer(raw, dtype, offset=start).reshape(shape)


def small_norb(folder: Path, split: str) -> Panel:
    """The "train" or "test" split, from the first camera, matched by object and pose. An object is a unit."""

    def read(part: str) -> np.ndarray:
        found = sorted(folder.glob(f"smallnorb-*-{split}ing-{part}.mat*"))
        if not found:
            raise FileNotFoundError(f"{folder} has no file smallnorb-...-{split}ing-{part}.mat, gzipped or not.")
        return read_norb_matrix(found[0])

    images, category, (instance, elevation, azimuth, lighting) = read("dat"), read("cat").ravel(), read("info").T
    views = np.column_stack([10 * category + instance, elevation, azimuth])
    order = np.lexsort(views.T[::-1])
    first, *others = (order[lighting[order] == each] for each in (0, *LIGHTINGS))
    if not all(np.array_equal(views[first], views[rows]) for rows in others):
        raise ValueError(f"some views in {folder} lack one of the lightings 0, 1, 3 and 5.")
    responses = {f"lighting {n}": torch.from_numpy(images[rows, :1]) for n, rows in zip(LIGHTINGS, others, strict=True)}
    return Panel(torch.from_numpy(images[first, :1]), responses, torch.from_numpy(views[first, 0]).long())


def derived_digits(split: str, count: int) -> Panel:
    """The stand-in for Morpho-MNIST."""
    made = digits.load(split, count)
    return Panel(made["plain"], {action: made[action] for action in digits.ACTIONS}, torch.arange(count))


def photographs(name: str, lightings) -> torch.Tensor:
    """One object of Steven Seitz's photometric stereo set, (len(lightings),3,340,512) from 0 to 1."""
    files = [public_data() / "lights" / name / f"{name}.{lighting}.png" for lighting in lightings]
    return torch.stack([torch.from_numpy(imread(file)[..., :3]).permute(2, 0, 1) for file in files])


def lit_objects(basis=(0,), views: int = 162, side: int = 48) -> Panel:
    """The stand-in for smallNORB. Each object has one pose, so its views are grey half-size crops centred on it.

    The source is the first lighting of `basis`; or, if that has several, all of them as (N,K,C,H,W).
    """
    generator, crops = torch.Generator().manual_seed(0), []
    for name in OBJECTS:
        *images, mask = avg_pool2d(photographs(name, [*basis, *LIGHTINGS, "mask"]).mean(1, keepdim=True), 2)
        images, half = (255 * torch.stack(images)).round().byte(), side // 2
        corners = (mask[0, half:-half, half:-half] > 0.5).nonzero()
        chosen = corners[torch.randperm(len(corners), generator=generator)[:views]]
        crops += [images[..., top : top + side, left : left + side] for top, left in chosen.tolist()]
    source, lit = torch.stack(crops).split([len(basis), len(LIGHTINGS)], 1)
    responses = {f"lighting {n}": each for n, each in zip(LIGHTINGS, lit.unbind(1), strict=True)}
    return Panel(source.squeeze(1), responses, torch.arange(len(OBJECTS)).repeat_interleave(views))
