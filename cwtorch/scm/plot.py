"""Draws an answer: each estimate with its credible interval, its range over couplings and its outer interval."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from cwtorch.scm.node_answers import DiscreteAnswer, NodeAnswer


def draw(nodes: Mapping[str, NodeAnswer], row: int | None, *, title: str, level: float) -> Figure:
    """A panel for each node, for the row at this place or for all rows."""
    across, down = min(len(nodes), 3), -(-len(nodes) // 3)
    figure = Figure(figsize=(5 * across, 4 * down), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rows = slice(None) if row is None else slice(row, row + 1)
    for k, (name, node) in enumerate(nodes.items()):
        axes = figure.add_subplot(down, across, k + 1)
        if isinstance(node, DiscreteAnswer):
            _discrete(axes, node, row, level)
        else:
            means, credible = node.mean[rows].numpy(force=True), node.credible[rows].numpy(force=True)
            order, places = means.argsort(), np.arange(len(means))
            axes.vlines(places, *credible[order].T, color="C0", alpha=0.4, label=f"{level:.0%} credible")
            axes.plot(places, means[order], ".", color="black", label="estimate")
            axes.set(xlabel="rows, sorted", xticks=[])
        marked = int(node.extrapolated[rows].sum())
        axes.set_title(name + (f" ({marked:,} extrapolated)" if marked else ""), parse_math=False)
        axes.legend(fontsize="small")
    return figure


def _discrete(axes: Axes, node: DiscreteAnswer, row: int | None, level: float) -> None:
    def shown(values: Tensor) -> np.typing.NDArray[np.float64]:
        return (values if row is None else values[row]).numpy(force=True)

    places, source = np.arange(len(node.levels)), node.average() if row is None else node
    if source.bounds is not None and source.outer is not None:
        lower, upper = shown(source.outer).T
        axes.bar(places, upper - lower, 0.6, lower, color="0.92", edgecolor="0.7", label=f"{level:.0%} outer")
        lower, upper = shown(source.bounds).T
        sharp = source.sharp[row] if isinstance(source.sharp, Tensor) else source.sharp
        label = "relation infeasible: no range" if np.isnan(lower).any() else "sharp range" if sharp else "range"
        axes.bar(places, upper - lower, 0.35, lower, color="0.75", edgecolor="0.5", label=label)
    axes.vlines(places, *shown(source.credible).T, color="C0", linewidth=3, label=f"{level:.0%} credible")
    axes.plot(places, shown(source.probs), "o", color="black", label="estimate")
    axes.set_xticks(places, [str(label) for label in node.levels], parse_math=False, rotation=30, ha="right")
    axes.set(ylim=(-0.02, 1.02), ylabel="share of the rows" if row is None else "probability")
