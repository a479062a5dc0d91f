"""Draws an answer: each estimate with its credible interval and its sharp range."""

from collections.abc import Hashable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from cwtorch.errors import InputError
from cwtorch.scm.answers import CausalAnswer, DiscreteAnswer


def draw(answer: CausalAnswer, names: list[str], row: Hashable | None) -> Figure:
    rows = np.ones(len(answer.index), bool) if row is None else answer.index.isin([row])
    if not rows.any():
        raise InputError(f"row is {row!r}. Pass a label from the table's index, such as {answer.index[0]!r}.")
    figure = Figure(figsize=(5 * min(len(names), 3), 4 * -(-len(names) // 3)), layout="constrained")
    title = f"row {answer.index[rows][0]}" if rows.sum() == 1 else f"{rows.sum():,} rows"
    figure.suptitle(f"{answer.kind.capitalize()}: {title}", parse_math=False)
    for k, name in enumerate(names):
        axes, node = figure.add_subplot(-(-len(names) // 3), min(len(names), 3), k + 1), answer[name]
        if isinstance(node, DiscreteAnswer):
            _discrete(axes, node, rows, answer.level)
        else:
            means, credible = node.mean.numpy(force=True)[rows], node.credible.numpy(force=True)[rows]
            order, places = means.argsort(), np.arange(len(means))
            axes.vlines(places, *credible[order].T, color="C0", alpha=0.4, label=f"{answer.level:.0%} credible")
            axes.plot(places, means[order], ".", color="black", label="estimate")
            axes.set(xlabel="rows, sorted", xticks=[])
        marked = int(node.extrapolated.numpy(force=True)[rows].sum())
        axes.set_title(name + (f" ({marked:,} extrapolated)" if marked else ""), parse_math=False)
        axes.legend(fontsize="small")
    return figure


def _discrete(axes: Axes, node: DiscreteAnswer, rows: np.typing.NDArray[np.bool_], level: float) -> None:
    def mean(values: Tensor) -> np.typing.NDArray[np.float64]:
        return np.asarray(values.numpy(force=True)[rows].mean(0))

    places, one = np.arange(len(node.levels)), rows.sum() == 1
    if node.bounds is not None:
        lower, upper = mean(node.bounds).T
        label = "relation infeasible: no range" if np.isnan(lower).any() else "sharp range"
        axes.bar(places, upper - lower, 0.5, lower, color="0.85", edgecolor="0.6", label=label)
    # The rows' credible intervals do not average to one for the mean, so only a single row shows its own.
    if one:
        axes.vlines(places, *mean(node.credible).T, color="C0", linewidth=3, label=f"{level:.0%} credible")
    axes.plot(places, mean(node.probs), "o", color="black", label="estimate")
    axes.set_xticks(places, [str(label) for label in node.levels], parse_math=False, rotation=30, ha="right")
    axes.set(ylim=(-0.02, 1.02), ylabel="probability" if one else "mean probability")
