"""An explanation as a Matplotlib figure. It does without pyplot, so it needs no display and leaves no state."""

import textwrap
from collections import Counter
from typing import Any

import numpy as np
import torch
from matplotlib import patheffects, rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.audit.explain.explanation import Explanation, Scene

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442")
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""
OTHER, NO_FIT, UNSEEN, MARK = "#ffffff", "#d7191c", "#808080", "#ff2a2a"
SIDE = 640
"""Images are thinned to about this many pixels a side."""
LISTED = 6


def _short(name: str) -> str:
    return "\n".join(textwrap.wrap(name, 40, max_lines=2, placeholder="..."))


def _rgb(image: Tensor) -> NDArray[Any]:
    """(H,W,3) in [0, 1]. Other than three channels show as their mean, and NaN as magenta."""
    image = image if len(image) == 3 else image.mean(0).expand(3, -1, -1)
    broken = ~image.isfinite().all(0)
    return torch.where(broken, image.new_tensor([1, 0, 1])[:, None, None], image).clamp(0, 1).permute(1, 2, 0).numpy()


def _outline(axes: Axes, inside: NDArray[np.bool_]) -> None:
    padded = np.pad(inside, 1)
    y, x = np.nonzero(padded[1:, 1:-1] != padded[:-1, 1:-1])
    across = np.stack([x, y, x + 1, y], 1)
    y, x = np.nonzero(padded[1:-1, 1:] != padded[1:-1, :-1])
    edges = np.concatenate([across, np.stack([x, y, x, y + 1], 1)]).reshape(-1, 2, 2) - 0.5
    axes.add_collection(LineCollection(list(edges), colors=MARK, linewidths=1.8, capstyle="projecting", clip_on=False))


def _legend(axes: Axes, entries: list[tuple[str, str]]) -> None:
    handles = [Patch(facecolor=colour, edgecolor="#444444", linewidth=0.5) for colour, _ in entries]
    # Labels are set afterwards, because Matplotlib hides one that starts with an underscore.
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "borderpad": 0, "handlelength": 1}
    legend = axes.legend(handles, ["?"] * len(entries), frameon=False, fontsize=8, **place)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(_short(label))


class Canvas:
    """A scene at the size at which it is drawn."""

    def __init__(self, scene: Scene) -> None:
        height, width = scene.edited.shape[1:]
        step = -(-max(height, width) // SIDE)
        self.source, self.edited = (_rgb(image[:, ::step, ::step]) for image in (scene.source, scene.edited))
        self.members = scene.roles.layout(height, width, torch.device("cpu")).members[0, ..., ::step, ::step]
        self.keep = np.ones(self.edited.shape[:2], bool) if scene.keep is None else scene.keep[::step, ::step].numpy()

    def inside(self, role: int) -> NDArray[np.bool_]:
        """A soft role is drawn where it has half its greatest weight."""
        if self.members.dim() == 2:
            return (self.members == role).numpy()
        weights = self.members[role].float()
        return ((weights > 0) & (weights >= weights.max() / 2)).numpy()

    def labels(self) -> NDArray[Any]:
        """The role that each pixel is painted for. Where roles overlap, the smaller one shows."""
        if self.members.dim() == 2:
            return self.members.clamp(min=0).numpy()
        weights = self.members.float()
        return (weights / weights.sum((1, 2), keepdim=True).clamp(min=1e-30)).argmax(0).numpy()


def _favourites(axes: Axes, why: Explanation, canvas: Canvas) -> None:
    labels = canvas.labels()
    shown = [why.favourites[role] for role in np.unique(labels[canvas.keep])]
    ranked = [name for name, _ in Counter(shown).most_common() if name is not None]
    colours = dict(zip(ranked, COLOURS, strict=False))
    tints = np.array([to_rgb(NO_FIT if name is None else colours.get(name, OTHER)) for name in why.favourites])
    tint = np.where(canvas.keep[..., None], tints[labels], to_rgb(UNSEEN))
    axes.imshow(0.6 * tint + 0.4 * canvas.edited.mean(2, keepdims=True))
    entries = [(colour, name) for name, colour in colours.items()]
    entries += [(OTHER, f"{len(ranked) - len(colours)} more")] * (len(ranked) > len(colours))
    entries += [(NO_FIT, "no witness fits")] * (None in shown) + [(UNSEEN, "not audited")] * (not canvas.keep.all())
    _legend(axes, entries)


def _certificate(axes: Axes, why: Explanation, canvas: Canvas) -> None:
    lit = np.full(canvas.keep.shape, not why.certificate)
    halo = [patheffects.withStroke(linewidth=2.5, foreground="black")]
    for place, role in enumerate(why.certificate, 1):
        inside = canvas.inside(role)
        lit |= inside
        _outline(axes, inside)
        if inside.any() and place <= LISTED:
            y, x = np.argwhere(inside)[0] - 0.5
            style: dict[str, Any] = {"color": "white", "fontsize": 9, "va": "top", "path_effects": halo}
            axes.annotate(str(place), (x, y), (3, -3), textcoords="offset points", annotation_clip=False, **style)
    axes.imshow(np.where((lit & canvas.keep)[..., None], canvas.edited, 0.4 * canvas.edited + 0.3))
    entries = [(MARK, f"{place}: {why.role_names[role]}") for place, role in enumerate(why.certificate[:LISTED], 1)]
    _legend(axes, entries + [(MARK, f"{len(why.certificate) - LISTED} more")] * (len(why.certificate) > LISTED))


def _pair(why: Explanation, scene: Scene) -> Figure:
    canvas = Canvas(scene)
    height = 2.85 * min(max(canvas.edited.shape[0] / canvas.edited.shape[1], 0.25), 1.5)
    figure = Figure(figsize=(12, 4), dpi=100)
    titles = [
        scene.source_title,
        "Edit",
        "Each role's best witness",
        "Certificate" if why.certificate else "No certificate",
    ]
    panels = [figure.add_subplot(1, 4, place, xticks=[], yticks=[]) for place in range(1, 5)]
    panels[0].imshow(canvas.source)
    panels[1].imshow(canvas.edited)
    _favourites(panels[2], why, canvas)
    _certificate(panels[3], why, canvas)
    # The layout is worked out here, in inches, since Matplotlib's own would draw the figure twice.
    legends = [legend.get_texts() for axes in panels if (legend := axes.get_legend()) is not None]
    below = 0.15 + max(sum(0.18 + 0.14 * text.get_text().count("\n") for text in texts) for texts in legends)
    total = below + height + 0.7
    figure.set_figheight(total)
    figure.subplots_adjust(0.01, below / total, 0.99, (below + height) / total, wspace=0.04)
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(textwrap.shorten(title, 40, placeholder="..."), fontsize=10)
    figure.suptitle(_headline(why), y=1 - 0.1 / total, fontsize=12)
    return figure


def _table(why: Explanation) -> Figure:
    count, roles = why.costs.shape
    figure = Figure(figsize=(8, min(2.2 + 0.25 * count, 6)), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="role (the certificate is outlined)", ylabel="witness", title=_headline(why))
    costs = why.costs.double().numpy()
    top = max(costs[np.isfinite(costs)].max(initial=0), 1e-12)
    shown = axes.imshow(costs, cmap="viridis", vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    bar = figure.colorbar(shown, label="cost (the line is the threshold)")
    bar.ax.axhline(min(why.threshold, top), color=MARK)
    for role in why.certificate:
        axes.add_patch(Rectangle((role - 0.5, -0.5), 1, count, fill=False, edgecolor=MARK, linewidth=2, clip_on=False))
    if count <= 16:
        axes.set_yticks(range(count), [_short(name) for name in why.witness_names], parse_math=False)
    if roles <= 16:
        axes.set_xticks(
            range(roles), [_short(name) for name in why.role_names], rotation=45, ha="right", parse_math=False
        )
    return figure


def _headline(why: Explanation) -> str:
    if not why.valid:
        return "No result"
    word = "Accepted" if why.accepted else "Rejected"
    return f"{word}: grade {why.grade:.3g}, local score {why.local:.3g}, threshold {why.threshold:.3g}"


def draw(why: Explanation) -> Figure:
    """Source, edit, each role's best witness and the certificate; or, without images, the table of costs."""
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # users' names are text, not TeX
        return _table(why) if why.scene is None else _pair(why, why.scene)
