"""Photographs with an autoencoder's error, and what editors do to them. All is seeded; images are (B,3,H,W) in [0, 1].

The photographs are 130 of BSDS500 (Arbeláez, Maire, Fowlkes and Malik 2011) at 256², in the public data folder.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from benchmarks.harness import public_data
from cwtorch.audit.codecs import Autoencoder, Jpeg, load_autoencoder

AUTOENCODER = "stabilityai/sd-vae-ft-mse"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cwtorch" / "round-trips"


def read(file: Path) -> Tensor:
    return pil_to_tensor(Image.open(file).convert("RGB")) / 255


def photographs() -> tuple[Tensor, Tensor]:
    """The sources, and their round trips through `AUTOENCODER`."""
    folder = public_data() / "codec"
    names = sorted(os.listdir(folder / "sources"))
    source, decoded = (torch.stack([read(folder / part / name) for name in names]) for part in ("sources", "decoded"))
    return source, decoded


class Dice:
    """One draw for each image, shaped to broadcast over it."""

    def __init__(self, images: Tensor, seed: int) -> None:
        self.count, self.side, self.generator = len(images), images.shape[3], torch.Generator().manual_seed(seed)
        self.columns = torch.arange(self.side, dtype=torch.float32)
        self.rows = self.columns[:, None]

    def between(self, low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(self.count, channels, 1, 1, generator=self.generator)

    def flag(self) -> Tensor:
        return self.between(0, 1) < 0.5

    def distance(self) -> Tensor:
        """From a point in the middle two thirds of the picture."""
        row, column = (self.between(self.side / 6, 5 * self.side / 6) for _ in range(2))
        return torch.hypot(self.rows - row, self.columns - column)

    def half(self) -> Tensor:
        """What lies to one side of an upright or level line near the middle."""
        return (torch.where(self.flag(), self.rows, self.columns) > self.between(0.4, 0.6) * self.side) ^ self.flag()


def drifted(images: Tensor, seed: int) -> Tensor:
    """A zoom of up to 2%, a turn of 0.5°, a shift of 3 pixels and a gamma of e^±0.2 with a cast; then JPEG at 90."""
    dice = Dice(images, seed)
    linear = torch.polar(dice.between(0.98, 1.02), dice.between(-0.5, 0.5).deg2rad()).flatten()
    matrices = torch.stack([torch.view_as_real(linear), torch.view_as_real(1j * linear)], 2)
    shifts = dice.between(-3, 3, channels=2)[..., 0] * 2 / dice.side
    points = affine_grid(torch.cat([matrices, shifts], 2), list(images.shape), align_corners=False)
    moved = grid_sample(images, points, mode="bicubic", padding_mode="border", align_corners=False).clamp(0, 1)
    return Jpeg(90)(moved.pow((dice.between(-0.2, 0.2) + dice.between(-0.03, 0.03, channels=3)).exp()))


def _moved(images: Tensor, dice: Dice) -> Tensor:
    """By 2 pixels, across or down."""
    return torch.where(dice.flag(), images.roll(2, 3), images.roll(2, 2))


def pasted_object(images: Tensor, dice: Dice) -> Tensor:
    """A disc 19 pixels wide, from another photograph."""
    return torch.where(dice.distance() < 9.5, images.roll(3, 0).mT, images)


def erased_object(images: Tensor, dice: Dice) -> Tensor:
    """A disc 37 pixels wide, smoothed away."""
    smooth = torch.from_numpy(gaussian_filter(images.numpy(), 8, axes=(2, 3)))
    return torch.where(dice.distance() < 18.5, smooth, images)


def half_moved(images: Tensor, dice: Dice) -> Tensor:
    return torch.where(dice.half(), _moved(images, dice), images)


def part_moved(images: Tensor, dice: Dice) -> Tensor:
    """A disc 90 pixels wide."""
    return torch.where(dice.distance() < 45, _moved(images, dice), images)


def seam(images: Tensor, dice: Dice) -> Tensor:
    """Half of the picture is lighter or darker by 0.04."""
    return (images + dice.half() * torch.where(dice.flag(), 0.04, -0.04)).clamp(0, 1)


def colour_leak(images: Tensor, dice: Dice) -> Tensor:
    """A glow of any hue, with a deviation of 20 pixels, that adds up to 0.07 to a channel."""
    hue = dice.between(0, 2 * math.pi) + torch.arange(3).view(3, 1, 1) * 2 * math.pi / 3
    return (images + 0.07 * hue.cos() * (-0.5 * (dice.distance() / 20).square()).exp()).clamp(0, 1)


FAULTS: dict[str, Callable[[Tensor, Dice], Tensor]] = {
    each.__name__.replace("_", " "): each
    for each in (pasted_object, erased_object, half_moved, part_moved, seam, colour_leak)
}


def faulty(kind: str, images: Tensor) -> Tensor:
    return FAULTS[kind](images, Dice(images, 100 + list(FAULTS).index(kind)))


class NoisyAutoencoder(Autoencoder):
    """An imperfect inversion. `noise` is in the units in which a diffusion model's latents have a deviation of 1."""

    noise = 0.0

    def latents(self, images: Tensor) -> Tensor:
        latents = super().latents(images)
        draws = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
        return (latents + self.noise / self.network.config.scaling_factor * draws).to(latents.dtype)


LOW_NOISE, HIGH_NOISE = 0.05, 0.15
GOOD_INVERSIONS, FAULTY_INVERSIONS = 12, 7


def inversions(source: Tensor) -> dict[tuple[str, float], tuple[list[int], Tensor]]:
    """For a kind of fault, or "good", and a level of noise: some of the last photographs, and their round trips.

    The faults go in before the autoencoder. A round trip takes seconds on a CPU, so they are few, and kept in `CACHE`.
    """
    last, codec, found = list(reversed(range(len(source)))), None, {}
    wanted = {("good", noise): last[:GOOD_INVERSIONS] for noise in (LOW_NOISE, HIGH_NOISE)}
    for index, kind in enumerate(FAULTS):
        wanted[kind, LOW_NOISE] = last[index * FAULTY_INVERSIONS :][:FAULTY_INVERSIONS]
    CACHE.mkdir(parents=True, exist_ok=True)
    for (kind, noise), numbers in wanted.items():
        files = {number: CACHE / f"{kind.replace(' ', '-')}-{noise}-{number}.png" for number in numbers}
        if missing := [number for number, file in files.items() if not file.exists()]:
            codec = codec or NoisyAutoencoder(load_autoencoder(AUTOENCODER).to(torch.bfloat16))
            codec.noise, images = noise, source if kind == "good" else faulty(kind, source)
            for number in missing:
                to_pil_image((255 * codec(images[number, None])[0]).round().byte()).save(files[number])
        found[kind, noise] = numbers, torch.stack([read(file) for file in files.values()])
    return found
