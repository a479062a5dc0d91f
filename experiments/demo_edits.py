"""Make the demo's edited photographs: one area is repainted, and all goes through Stable Diffusion's autoencoder.

`python -m experiments.demo_edits` needs the `codecs` extra, and rewrites cwtorch/demo/*-edited.jpg.
"""

from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from cwtorch import demo
from cwtorch.audit.codecs import Autoencoder, load_autoencoder

EDITS = {
    "astronaut": ((60, 171, 106, 217), ("#003010", "#20b050", "#ffffff")),  # a green badge
    "chelsea": ((116, 72, 176, 125), ("#000008", "#50a8ff", "#ffffff")),  # a blue eye
    "coffee": ((131, 60, 236, 125), ("#102000", "#70a030", "#f0ffd0")),  # green tea
    "rocket": ((244, 14, 296, 66), ("#d8d0b0", "#ffffff", "#ffffff")),  # a moon
}
"""The box of an ellipse, and the colours that its black, grey and white become."""


def main() -> None:
    codec, folder = Autoencoder(load_autoencoder("stabilityai/sd-vae-ft-mse")), Path(demo.__file__).parent
    for name, (box, (black, mid, white)) in EDITS.items():
        photograph = Image.open(folder / f"{name}.jpg")
        mask = Image.new("L", photograph.size)
        ImageDraw.Draw(mask).ellipse(box, fill=255)
        painted = ImageOps.colorize(photograph.convert("L"), black, white, mid)
        edited = Image.composite(painted, photograph, mask.filter(ImageFilter.GaussianBlur(1)))
        decoded = (255 * codec(pil_to_tensor(edited)[None] / 255)[0]).round().to(torch.uint8)
        to_pil_image(decoded).save(folder / f"{name}-edited.jpg", quality=93, subsampling=0, optimize=True)


if __name__ == "__main__":
    main()
