"""Edits of the bundled photographs, with and without faults. CREDITS.md says what in them is real."""

import io
import math
import random
from importlib import resources

import numpy as np
from PIL import Image, ImageFilter

from cwtorch.checks import whole_number
from cwtorch.errors import InputError

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
FAULTS = ("part moved", "colour leak", "detail lost")
STEP = 2
_SPOTS = {"astronaut": (205, 75), "chelsea": (265, 195), "coffee": (325, 190), "rocket": (40, 185)}
"""The middle of a textured area, well away from the intended edit."""


def _bundled(name: str) -> Image.Image:
    return Image.open(io.BytesIO((resources.files(__package__) / f"{name}.jpg").read_bytes())).convert("RGB")


def _with_fault(image: Image.Image, fault: str, x: int, y: int) -> Image.Image:
    pixels, (rows, columns) = np.asarray(image), np.indices((image.height, image.width))[..., None]
    distance = np.maximum(abs(columns - x), abs(rows - y))
    if fault == "part moved":
        changed = np.where(distance < 44, np.roll(pixels, STEP, 0), pixels)
    elif fault == "colour leak":
        changed = pixels + np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * 14**2)) * [-12, 0, 24]
    else:
        changed = np.where(distance < 14, np.asarray(image.filter(ImageFilter.GaussianBlur(4))), pixels)
    return Image.fromarray(changed.clip(0, 255).round().astype(np.uint8))


def _drifted(image: Image.Image, chance: random.Random) -> Image.Image:
    """Zoomed in by about 2%, which hides a slight turn and move, and with another gamma."""
    scale, turn = 1 / chance.uniform(1.02, 1.03), math.radians(chance.uniform(-0.3, 0.3))
    cos, sin, x, y = scale * math.cos(turn), scale * math.sin(turn), image.width / 2, image.height / 2
    right, down, gamma = chance.uniform(-1.5, 1.5), chance.uniform(-1.5, 1.5), chance.uniform(0.9, 1.1)
    matrix = cos, -sin, x + right - cos * x + sin * y, sin, cos, y + down - sin * x - cos * y
    warped = image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)
    return warped.point(lambda value: round(255 * (value / 255) ** gamma))


def pair(photograph: str = "coffee", fault: str | None = None, seed: int = 0) -> tuple[Image.Image, Image.Image]:
    """A photograph, and an edit of one area that carries an autoencoder's noise and a slight drift.

    Args:
        photograph: one of `PHOTOGRAPHS`.
        fault: one of `FAULTS`, which is put in away from the edit; or None.
        seed: chooses the drift, and the fault's exact place.
    """
    if photograph not in PHOTOGRAPHS or fault not in (None, *FAULTS):
        raise InputError(
            f"there is no {photograph!r} with {fault!r}. Pass one of {PHOTOGRAPHS}, and of {FAULTS} or None."
        )
    chance, edited = random.Random(f"{photograph} {whole_number('seed', seed, 0)}"), _bundled(f"{photograph}-edited")
    x, y = (each + chance.randint(-6, 6) for each in _SPOTS[photograph])
    return _bundled(photograph), _drifted(edited if fault is None else _with_fault(edited, fault, x, y), chance)
