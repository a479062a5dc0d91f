"""The official MNIST files (LeCun, Cortes and Burges), read from the public data folder."""

import gzip
import struct
from pathlib import Path

import torch

from benchmarks.harness import public_data


def read_idx(path: Path) -> torch.Tensor:
    """A gzipped idx file of unsigned bytes."""
    raw = bytearray(gzip.decompress(path.read_bytes()))
    if raw[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an idx file of unsigned bytes.")
    shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
    return torch.frombuffer(raw, dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


def load(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 images (N,1,28,28) and labels of the "train" or "test" split."""
    stem = public_data() / "mnist" / {"train": "train", "test": "t10k"}[split]
    images, labels = (read_idx(Path(f"{stem}-{part}-ubyte.gz")) for part in ("images-idx3", "labels-idx1"))
    return images[:, None], labels.long()
