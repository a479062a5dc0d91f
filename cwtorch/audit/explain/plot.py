"""An explanation as a Matplotlib figure. It does without pyplot, so it needs no display and leaves no state."""

import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib import patheffects, rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, to_hex, to_rgb, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.audit.explain.facts import Facts
from cwtorch.audit.explain.scene import Scene
from cwtorch.audit.reasons import Reason
from cwtorch_kernels.adaptive.reference import POSITION

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442")
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""
OTHER, NO_FIT, UNSEEN, MARK = "#ffffff", "#d7191c", "#808080", "#ff2a2a"
FREE = "#00d0ff"
HEAT = LinearSegmentedColormap.from_list(
    "heat", [to_rgba("#ffe14d", 0), to_rgba("#ffd21f", 0.6), to_rgba("#ff6a00", 0.7), to_rgba("#c8001e", 0.8)]
)
"""Clear where there is little error."""
EXCESS = (0.8, 1.0, 2.0, 4.0)
"""The excess at each of those colours."""
SIDE = 640
"""Images are thinned to about this many pixels a side."""
LISTED = 6


def _short(name: str) -> str:
    return "\n".join(textwrap.wrap(name, 42, max_lines=3, placeholder="..."))


def _rgb(image: Tensor) -> NDArray[Any]:
    """(H,W,3) in [0, 1]. Other than three channels show as their mean, and NaN as magenta."""
    image = image if len(image) == 3 else image.mean(0).expand(3, -1, -1)
    broken = ~image.isfinite().all(0)
    return torch.where(broken, image.new_tensor([1, 0, 1])[:, None, None], image).clamp(0, 1).permute(1, 2, 0).numpy()


def _outline(axes: Axes, inside: NDArray[np.bool_], colour: str = MARK, width: float = 1.8) -> None:
    padded = np.pad(inside, 1)
    y, x = np.nonzero(padded[1:, 1:-1] != padded[:-1, 1:-1])
    across = np.stack([x, y, x + 1, y], 1)
    y, x = np.nonzero(padded[1:-1, 1:] != padded[1:-1, :-1])
    edges = np.concatenate([across, np.stack([x, y, x, y + 1], 1)]).reshape(-1, 2, 2) - 0.5
    axes.add_collection(
        LineCollection(list(edges), colors=colour, linewidths=width, capstyle="projecting", clip_on=False)
    )


def _legend(axes: Axes, entries: list[tuple[str, str]]) -> None:
    handles = [
        Line2D([], [], color=FREE) if colour == FREE else Patch(facecolor=colour, edgecolor="#444444", linewidth=0.5)
        for colour, _ in entries
    ]
    # Labels are set afterwards, because Matplotlib hides one that starts with an underscore.
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "borderpad": 0, "handlelength": 1}
    legend = axes.legend(handles, ["?"] * len(entries), frameon=False, fontsize=8, **place)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(_short(label))


class Canvas:
    """A scene at the size at which it is drawn."""

    def __init__(self, scene: Scene) -> None:
        height, width = scene.edited.shape[1:]
        self.step = step = -(-max(height, width) // SIDE)
        self.source, self.edited = (_rgb(image[:, ::step, ::step]) for image in (scene.source, scene.edited))
        self.members = scene.roles.layout(height, width, torch.device("cpu")).members[0, ..., ::step, ::step]
        self.keep = np.ones(self.edited.shape[:2], bool) if scene.keep is None else scene.keep[::step, ::step].numpy()
        self.free = None if scene.free is None or not scene.free.any() else scene.free[::step, ::step].numpy()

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


def _favourites(axes: Axes, why: Facts, canvas: Canvas) -> None:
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


def _number(axes: Axes, number: int, x: float, y: float) -> None:
    halo = [patheffects.withStroke(linewidth=2.5, foreground="black")]
    style: dict[str, Any] = {"color": "white", "fontsize": 9, "va": "top", "path_effects": halo}
    axes.annotate(str(number), (x, y), (3, -3), textcoords="offset points", annotation_clip=False, **style)


def _free_area(axes: Axes, why: Facts, canvas: Canvas) -> list[tuple[str, str]]:
    """Outline it, and give its entry for a legend."""
    if canvas.free is None:
        return []
    _outline(axes, canvas.free, FREE, 0.9)
    return [(FREE, "mask" if getattr(why.verdict, "free", None) is None else "taken for the intended edit")]


def _heat(why: Facts, scene: Scene, canvas: Canvas) -> tuple[NDArray[Any], list[str]]:
    """The map (H,W), from 0 to 1, and what its last three colours stand for."""
    if scene.excess is None:
        assert why.pixels is not None
        y, x = (np.arange(size) * canvas.step // why.pixels.step for size in canvas.keep.shape)
        top = max(float(np.quantile(why.pixels.difference, 0.999)), 0.03)
        return why.pixels.difference[y[:, None], x] / top, [f"{top * k / 3:.1%} of the range" for k in (1, 2, 3)]
    position = getattr(why.verdict, "errors").excess[0, :, POSITION].float().cpu().numpy()  # noqa: B009
    costs = why.costs[scene.witness].float().numpy()
    most = np.where(costs > why.threshold, np.inf, costs)  # single windows stray above the threshold in any picture
    excess = scene.excess[:: canvas.step, :: canvas.step].numpy().clip(position[canvas.labels()], most[canvas.labels()])
    labels = ["at the threshold", f"{EXCESS[2]:g} times that", f"{EXCESS[3]:g} times or more"]
    return np.interp(excess / max(why.threshold, 1e-12), EXCESS, np.linspace(0, 1, 4)), labels


def _errors(axes: Axes, why: Facts, canvas: Canvas) -> None:
    assert why.scene is not None
    heat, labels = _heat(why, why.scene, canvas)
    colours, grey = HEAT(np.where(canvas.keep, heat, 0)), 0.15 + 0.6 * canvas.edited.mean(2, keepdims=True)
    if canvas.free is not None:
        colours[canvas.free] = to_rgba(FREE, 0.25)
    axes.imshow(colours[..., 3:] * colours[..., :3] + (1 - colours[..., 3:]) * grey)
    entries = [(to_hex(HEAT(k / 3)), label) for k, label in enumerate(labels, 1)]
    _legend(axes, entries + _free_area(axes, why, canvas))


def _findings(axes: Axes, why: Facts, canvas: Canvas) -> None:
    shown = why.findings[:LISTED]
    lit = np.full(canvas.keep.shape, not shown)
    for place, finding in enumerate(shown, 1):
        inside, (left, top, right, bottom) = np.zeros_like(lit), (edge // canvas.step for edge in finding.box)
        inside[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = True
        if finding.kind == "rim":
            inside = np.isin(canvas.labels(), finding.roles) & canvas.keep
        lit |= inside
        _outline(axes, inside)
        if inside.any():
            _number(axes, place, *(np.argwhere(inside)[0, ::-1] - 0.5))
    axes.imshow(np.where(lit[..., None], canvas.edited, 0.45 * canvas.edited + 0.3))
    entries = [(MARK, f"{place}: {finding.text}") for place, finding in enumerate(shown, 1)]
    _legend(axes, entries + [(MARK, f"{len(why.findings) - LISTED} more")] * (len(why.findings) > LISTED))


def _certificate(axes: Axes, why: Facts, canvas: Canvas) -> None:
    lit = np.full(canvas.keep.shape, not why.certificate)
    for place, role in enumerate(why.certificate, 1):
        inside = canvas.inside(role)
        lit |= inside
        _outline(axes, inside)
        if inside.any() and place <= LISTED:
            _number(axes, place, *(np.argwhere(inside)[0, ::-1] - 0.5))
    axes.imshow(np.where((lit & canvas.keep)[..., None], canvas.edited, 0.4 * canvas.edited + 0.3))
    entries = [(MARK, f"{place}: {why.role_names[role]}") for place, role in enumerate(why.certificate[:LISTED], 1)]
    _legend(axes, entries + [(MARK, f"{len(why.certificate) - LISTED} more")] * (len(why.certificate) > LISTED))


def _panels(why: Facts, scene: Scene) -> dict[str, Callable[[Axes, Facts, Canvas], None]]:
    """What is drawn after the source and the edit, by title."""
    certificate = "Certificate" if why.certificate else "No certificate"
    if why.reason >= Reason.FLAT_SOURCE:  # costs under a fit that is of no use prove nothing
        return {}
    is_everywhere = any(finding.kind == "everywhere" for finding in why.findings) and why.local > why.threshold
    has_rivals = len(why.witness_names) > 1 and not is_everywhere
    if why.pixels is None or (scene.excess is None and has_rivals):
        return {"Each role's best witness": _favourites, certificate: _certificate}
    errors = "Difference from the witness" if scene.excess is None else "Error against what is allowed"
    if has_rivals and why.certificate[1:]:
        return {errors: _errors, certificate: _certificate}
    return {errors: _errors, "Findings" if why.findings else "No findings": _findings}


def _pair(why: Facts, scene: Scene) -> Figure:
    canvas, drawn = Canvas(scene), _panels(why, scene)
    height = 2.85 * min(max(canvas.edited.shape[0] / canvas.edited.shape[1], 0.25), 1.5)
    titles = [scene.source_title, "Edit", *drawn]
    figure = Figure(figsize=(3 * len(titles), 4), dpi=100)
    panels = [figure.add_subplot(1, len(titles), place + 1, xticks=[], yticks=[]) for place in range(len(titles))]
    panels[0].imshow(canvas.source)
    panels[1].imshow(canvas.edited)
    for axes, paint in zip(panels[2:], drawn.values(), strict=True):
        paint(axes, why, canvas)
    # The layout is worked out here, in inches, since Matplotlib's own would draw the figure twice.
    legends = [legend.get_texts() for axes in panels if (legend := axes.get_legend()) is not None]
    below = 0.15 + max(
        (sum(0.18 + 0.14 * text.get_text().count("\n") for text in texts) for texts in legends), default=0
    )
    total = below + height + 0.7
    figure.set_figheight(total)
    figure.subplots_adjust(0.01, below / total, 0.99, (below + height) / total, wspace=0.04)
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(textwrap.shorten(title, 40, placeholder="..."), fontsize=10)
    figure.suptitle(_headline(why), y=1 - 0.1 / total, fontsize=12)
    return figure


def _table(why: Facts) -> Figure:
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


def _headline(why: Facts) -> str:
    if not why.valid:
        return f"No result: {why.reason.text}" if why.reason >= Reason.FLAT_SOURCE else "No result"
    word = "Accepted" if why.accepted else "Rejected"
    local = "" if why.local == why.grade else f", local score {why.local:.3g}"
    return f"{word}: grade {why.grade:.3g}{local}, threshold {why.threshold:.3g}"


def draw(why: Facts) -> Figure:
    """Source, edit, and where they disagree; or, without images, the table of costs."""
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # users' names are text, not TeX
        return _table(why) if why.scene is None else _pair(why, why.scene)
