"""Draw the picture of docs/concepts.md from a real audit: `python -m experiments.concepts_picture`."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

import cwtorch as cw
from cwtorch import demo
from experiments.demo_edits import EDITS

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "concepts.jpg"
EXPOSURES = {
    "darker": lambda image: 0.6 * image,
    "unchanged": lambda image: image,
    "brighter": lambda image: (1.4 * image).clamp(max=1),
}
ROLE_NAMES = "ABCD"
CUP, MARGIN = EDITS["coffee"][0], 3
PASSES, FAILS, CERTIFICATE, MASK = "#0072b2", "#c8321e", "#ffd21f", "#00d0ff"


def audited_pair() -> tuple[cw.Auditor, Tensor, Tensor, cw.Explanation]:
    """The demo's green tea, with its left half made darker and its right half brighter."""
    photographs = (Image.open(Path(demo.__file__).with_name(name)) for name in ("coffee.jpg", "coffee-edited.jpg"))
    source, tea = (pil_to_tensor(photograph) / 255 for photograph in photographs)
    left, right = tea.chunk(2, dim=2)
    edited = torch.cat([EXPOSURES["darker"](left), EXPOSURES["brighter"](right)], dim=2)
    mask = Image.new("L", (source.shape[2], source.shape[1]))
    ImageDraw.Draw(mask).ellipse(CUP, fill=255)
    auditor = cw.Auditor(cw.atlas.from_transforms(EXPOSURES), cw.grid(2, 2), threshold=0.1, free_margin=MARGIN)
    return auditor, source, edited, auditor.explain(source, edited, free=mask)


def show(axes: Axes, image: Tensor, title: str, caption: str = "") -> None:
    axes.imshow(image.permute(1, 2, 0))
    axes.set(title=title, xlabel=caption, xticks=[], yticks=[])


def label_roles(axes: Axes, labels: list[str], colours: list[str]) -> None:
    """Draw the 2×2 grid, with a label in each role's outer corner."""
    axes.plot([0.5, 0.5, None, 0, 1], [0, 1, None, 0.5, 0.5], color="white", linewidth=1, transform=axes.transAxes)
    for role, (label, colour) in enumerate(zip(labels, colours, strict=True)):
        row, column = divmod(role, 2)
        corner = {"x": (0.04, 0.96)[column], "y": (0.9, 0.09)[row], "ha": ("left", "right")[column], "va": "center"}
        box = {"facecolor": colour, "edgecolor": "white", "boxstyle": "round,pad=0.25"}
        axes.text(**corner, s=label, color="white", weight="bold", bbox=box, transform=axes.transAxes)


def draw_edit(axes: Axes, edited: Tensor, why: cw.Explanation) -> None:
    show(axes, edited, "Edit, in four roles", "Dashed: the mask. Yellow: the certificate.")
    label_roles(axes, list(ROLE_NAMES), ["#333333"] * 4)
    left, top, right, bottom = CUP
    centre, size = ((left + right) / 2, (top + bottom) / 2), (right - left + 2 * MARGIN, bottom - top + 2 * MARGIN)
    axes.add_patch(Ellipse(centre, *size, fill=False, color=MASK, linestyle="--", linewidth=1.5, zorder=4))
    for role in why.certificate:
        row, column = divmod(role, 2)
        outline = {"fill": False, "color": CERTIFICATE, "linewidth": 3, "zorder": 3, "clip_on": False}
        axes.add_patch(Rectangle((column / 2, 0.5 - row / 2), 0.5, 0.5, transform=axes.transAxes, **outline))


def summary(why: cw.Explanation) -> str:
    certificate = " and ".join(ROLE_NAMES[role] for role in why.certificate)
    return (
        f"Grade {why.grade:.2f}: the lowest of the\nwitnesses' worst costs. It is above\n"
        f"the threshold {why.threshold:g}, so the edit\nis rejected.\n\n"
        f"Certificate: {certificate}. No witness\npasses in both of them."
    )


def main() -> None:
    auditor, source, edited, why = audited_pair()
    assert why.local <= why.threshold < why.grade and len(why.certificate) == 2, "the words would not fit the audit"
    figure = Figure(figsize=(9.6, 5.7), layout="constrained")
    pair, atlas = figure.subfigures(2, height_ratios=(1, 1.12))
    source_axes, edit_axes, text_axes = pair.subplots(1, 3)
    show(source_axes, source, "Source")
    draw_edit(edit_axes, edited, why)
    text_axes.text(0.04, 0.5, summary(why), va="center", size=11, linespacing=1.4, in_layout=False)
    text_axes.set_axis_off()

    atlas.suptitle("The atlas, and each role's cost against the edit (blue passes, red fails)", weight="bold")
    witnesses = auditor.atlas.render(source[None])[0]
    for axes, name, witness, costs in zip(atlas.subplots(1, 3), EXPOSURES, witnesses, why.costs, strict=True):
        show(axes, witness, f'Witness "{name}"', f"Worst cost: {costs.max():.2f}")
        labels = [f"{role} {cost:.2f}" for role, cost in zip(ROLE_NAMES, costs, strict=True)]
        label_roles(axes, labels, [PASSES if cost <= why.threshold else FAILS for cost in costs])
    figure.savefig(PICTURE, dpi=100, pil_kwargs={"quality": 72, "optimize": True})
    print(why)


if __name__ == "__main__":
    main()
