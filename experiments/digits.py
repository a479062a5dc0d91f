"""Thin and thick digits derived from MNIST: a stand-in for the official Morpho-MNIST files.

The recipe is that of Castro, Tan, Kainz, Konukoglu and Glocker (2019). A digit is upscaled four times and binarised
at half its range, eroded or dilated in proportion to its stroke's thickness, and scaled down again.

`python -m experiments.digits` compares the thickness measure with their published one, on all test digits.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from scipy.ndimage import distance_transform_edt, gaussian_filter1d, zoom
from skimage.morphology import skeletonize

from benchmarks import mnist
from benchmarks.harness import public_data
from cwtorch.io.outputs import atomic

SCALE, THINNING, THICKENING = 4, 0.7, 1.0
CACHE, SHARD = Path(__file__).parents[1] / "results" / "digits-v1", 2000
ACTIONS = ("thin", "thick")


@cache
def _resamplers(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cubic upscaling, smoothing, and smoothed downscaling. Each is separable, so it is one matrix per axis."""
    smooth = gaussian_filter1d(np.eye(side * SCALE), SCALE / 3, axis=0)
    up = zoom(np.eye(side), (SCALE, 1), order=3, mode="mirror", grid_mode=True)
    return up, smooth, zoom(smooth, (1 / SCALE, 1), order=3, mode="mirror", grid_mode=True)


def derive(images: torch.Tensor) -> dict[str, torch.Tensor]:
    """From uint8 digits (N,1,H,H): uint8 `plain`, `thin` and `thick` ones, and each stroke's `thickness` in pixels."""
    up, smooth, down = _resamplers(images.shape[-1])
    versions, thicknesses = [], []
    for image in images[:, 0].numpy():
        large = np.floor(smooth @ (up @ image @ up.T).clip(image.min(), image.max()) @ smooth.T)
        stroke = large >= (large.min() + large.max()) / 2
        depth, gap = distance_transform_edt(stroke), distance_transform_edt(~stroke)
        radius = depth[skeletonize(stroke)].mean()
        # A disc of radius r erodes the pixels at most r deep, and dilates onto those at most r away.
        shapes = np.stack([stroke, depth > int(THINNING * radius), gap <= int(THICKENING * radius)])
        versions.append((255 * (down @ shapes @ down.T).clip(0, 1)).astype(np.uint8))
        thicknesses.append(2 * radius / SCALE)
    plain, thin, thick = torch.from_numpy(np.stack(versions, 1))[:, :, None]
    return {
        "plain": plain.clone(),
        "thin": thin.clone(),
        "thick": thick.clone(),
        "thickness": torch.tensor(thicknesses),
    }


def load(split: str, count: int | None = None) -> dict[str, torch.Tensor]:
    """`derive` of the first `count` digits of the "train" or "test" split, and their `label`. Results are cached."""
    images, labels = mnist.load(split)
    CACHE.mkdir(parents=True, exist_ok=True)
    shards = []
    for start in range(0, len(images[:count]), SHARD):
        path = CACHE / f"{split}-{start}.safetensors"
        if not path.exists():
            with atomic(path) as draft:
                save_file(derive(images[start : start + SHARD]), draft)
        shards.append(load_file(path))
    return {key: torch.cat([shard[key] for shard in shards])[:count] for key in shards[0]} | {"label": labels[:count]}


def published_thickness() -> np.ndarray:
    """That of the 10,000 test digits, as Castro et al. measured it."""
    return np.genfromtxt(public_data() / "morphometrics" / "t10k-morpho.csv", delimiter=",", names=True)["thickness"]


def main() -> None:
    ours, theirs = load("test")["thickness"].numpy(), published_thickness()
    errors = np.abs(ours - theirs)
    print(f"Thickness of {len(ours):,} test digits, in pixels: mean {ours.mean():.3f}, published {theirs.mean():.3f}")
    print(
        f"correlation {np.corrcoef(ours, theirs)[0, 1]:.4f}, mean error {errors.mean():.3f}, largest {errors.max():.3f}"
    )


if __name__ == "__main__":
    main()
