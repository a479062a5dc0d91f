"""The gain-and-bias atlas on real photographs whose exposure or white balance is changed, whole or by halves.

Exposure is changed in linear light, then clipped and stored as 8-bit sRGB, so it is only nearly a gain of the stored
values. The threshold is fixed beforehand. Run `python -m experiments.exposure`.
"""

import csv

import numpy as np
import torch
from PIL import Image

import cwtorch as cw
from benchmarks.harness import public_data

THRESHOLD, CELLS = 0.01, 4
CHANGES = {
    "one stop down": ((0.5, 0.5, 0.5),) * 2,
    "warmer and darker": ((0.9, 0.7, 0.45),) * 2,
    "halves: one stop down, a third down": ((0.5, 0.5, 0.5), (0.8, 0.8, 0.8)),
    "halves: warmer, cooler": ((0.9, 0.7, 0.45), (0.45, 0.7, 0.9)),
    "one stop up, which clips": ((2, 2, 2),) * 2,
    "halves: one stop up, a third up": ((2, 2, 2), (1.26, 1.26, 1.26)),
}
"""The factors on linear red, green and blue, in the left half and in the right."""


def photographs() -> list[torch.Tensor]:
    """The uint8 sources (1,3,H,W) of the public inpainting pairs."""
    found = []
    for folder in sorted((public_data() / "edits").glob("migan_*")):
        with (folder / "pairs.csv").open(newline="") as manifest:
            found += [np.array(Image.open(folder / row["source"]).convert("RGB")) for row in csv.DictReader(manifest)]
    return [torch.from_numpy(image).permute(2, 0, 1)[None].contiguous() for image in found]


def exposed(image: torch.Tensor, left, right) -> torch.Tensor:
    stored, width = image / 255, image.shape[3]
    linear = torch.where(stored <= 0.04045, stored / 12.92, ((stored + 0.055) / 1.055) ** 2.4)
    factors = torch.where(
        torch.arange(width) < width // 2, *(torch.tensor(each)[:, None, None] for each in (left, right))
    )
    linear = (linear * factors).clamp(max=1)
    return (255 * torch.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)).round().byte()


def outcomes(images: list[torch.Tensor], change: str, ignore_saturated: bool) -> dict[str, torch.Tensor]:
    atlas = cw.atlas.gain_bias(ignore_saturated=ignore_saturated)
    auditor = cw.Auditor(atlas, cw.grid(CELLS), threshold=THRESHOLD)
    verdicts = [auditor(image, exposed(image, *CHANGES[change])) for image in images]
    verdict = type(verdicts[0]).cat(verdicts)
    sides = verdict.certificate.view(-1, CELLS, 2, CELLS // 2).any(3).any(1)
    return {
        "local": verdict.local <= THRESHOLD,
        "accepted": verdict.accepted,
        "both halves": ~verdict.accepted & sides.all(1),
        "grade": verdict.grade,
        "audited": verdict.audited,
    }


def main() -> None:
    images = photographs()
    print(f"{len(images)} photographs, grid({CELLS}), threshold {THRESHOLD}\n")
    print("| Change | ignore_saturated | Pass locally | Accepted | Proved by both halves | Median grade | Audited |")
    print("|---" * 7 + "|")
    for change, (left, _) in CHANGES.items():
        for ignore in (False, True) if max(left) > 1 else (False,):
            found = outcomes(images, change, ignore)
            counts = " | ".join(str(int(found[name].sum())) for name in ("local", "accepted", "both halves"))
            print(f"| {change} | {ignore} | {counts} | {found['grade'].median():.4f} | {found['audited'].mean():.2f} |")


if __name__ == "__main__":
    main()
