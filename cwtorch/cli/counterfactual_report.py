"""A counterfactual answer in words, and in files."""

import math
from pathlib import Path

from torch import Tensor

from cwtorch.io.export import spreadsheet_cell
from cwtorch.io.outputs import replacing
from cwtorch.scm import CausalAnswer, CausalModel, DiscreteAnswer
from cwtorch.wording import first_few, printable

_COLUMNS = {"row", "node", "level", "factual", "estimate", "error", "credible_low", "credible_high", "extrapolated"}
_OPTIONAL_COLUMNS = {"bound_low", "bound_high", "outer_low", "outer_high", "sharp", "std", "no_overlap"}
_OPTIONAL_COLUMNS |= {"feasible", "deficiency", "violation"}
_MISFIT = 4.0
"""Standard deviations between an observed and a fitted share that chance does not explain."""


def as_text(answer: CausalAnswer, model: CausalModel, upstream: str) -> str:
    """For each affected node, its average over the rows."""
    lines, level = [], f"{answer.level:.0%}"
    for name in answer.affected:
        if isinstance(node := answer[name], DiscreteAnswer):
            lines += [*_discrete(name, node, level), *_misfit(model, name), ""]
        else:
            average, fact = node.average(), answer.to_frame(name)["factual"].mean()
            ends = "{:.5g} to {:.5g}".format(*average.credible.tolist())
            change = f"mean {fact:.5g}, would have been {average.mean:.5g} ({level} credible {ends})"
            lines += [f"{printable(name)}: {change}", ""]
    if not answer.affected:
        lines += ["No node lies downstream of the intervention.", ""]
    if any(isinstance(answer[name], DiscreteAnswer) for name in answer.affected):
        lines += [
            f"{level} outer covers both doubts: the fit, and how the two worlds are coupled.",
            f"The estimate and {level} credible assume the declared couplings. The range assumes the fit.",
        ]
        if upstream == "declared":
            lines.append("All intervals assume the declared couplings of the mediators.")
    for name, node in answer.items():
        if name not in answer.affected and isinstance(node, DiscreteAnswer):  # so that a stray label shows
            lines.append(f"Levels of {printable(name)}: {first_few(node.levels, 12)}")
    marked = int(answer.extrapolated.sum())
    lines.append(f"Rows: {len(answer.index):,}, of which {marked:,} lie far outside the training data.")
    if lacking := answer.index[answer.no_overlap.numpy(force=True)].tolist():
        lines.append(
            f"No overlap in {len(lacking):,} of them: training rows like them almost never have the value that was "
            f"set, so their answers rest on the model's shape. Lines {first_few(lacking, show=str)}."
        )
    if not model.fitted.overlap and any(len(model.nodes[name].parents) > 1 for name in answer.affected):
        lines.append("This saved model has no record of overlap. Fit it again to have that checked.")
    return "\n".join(lines)


def _discrete(name: str, node: DiscreteAnswer, level: str) -> list[str]:
    average = node.average()
    changed = average.changed
    assert changed and average.observed is not None and average.outer is not None and average.bounds is not None
    columns = [
        (printable(name), [printable(str(label)) for label in node.levels]),
        ("as observed", [f"{share:.3f}" for share in average.observed.tolist()]),
        (f"{level} outer", [_ends(pair) for pair in average.outer]),
        ("estimate", [f"{share:.3f}" for share in average.probs.tolist()]),
        (f"{level} credible", [_ends(pair) for pair in average.credible]),
    ]
    if not (identified := average.identified and average.sharp):
        columns.append((_range(average.sharp), [_ends(pair) for pair in average.bounds]))
    padded = [[text.rjust(max(map(len, [title, *cells]))) for text in [title, *cells]] for title, cells in columns]
    lines = ["   ".join(row) for row in zip(*padded, strict=True)]
    if ((average.credible.diff() < 1e-9) & (average.outer.diff() > 1e-3)).any():
        lines.append("Only the declared coupling makes a credible interval a single number: it rules that move out.")
    if identified:
        lines.append("These shares are identified: the rows are a sample, so every coupling gives them.")
    lines += [
        f"Chance of another level: {level} outer {_ends(changed.outer)}, estimate {changed.estimate:.3f}, "
        f"{_range(changed.sharp)} {_ends(changed.bounds)}",
        f"Monte Carlo error of a row's probabilities: {node.error.square().mean().sqrt():.4f}",
    ]
    if node.violation is not None and node.feasible is not None:
        lines.append(
            f"The declared coupling puts {node.violation.mean():.4f} outside the relation. "
            f"No coupling obeys it in {int((~node.feasible).sum()):,} of {len(node.feasible):,} rows."
        )
    return lines


def _misfit(model: CausalModel, name: str) -> list[str]:
    shares = model.shares()
    poor = shares[(shares["node"] == name) & (shares["deviations"].abs() > _MISFIT)]
    worst = poor.sort_values("deviations", key=abs).tail(1)
    return [
        printable(
            f"The fit is poor: level {line.level} at {line.parent} {line.group} has a share of "
            f"{line.observed:.3f}, fitted as {line.fitted:.3f}."
        )
        for line in worst.itertuples()
    ]


def _range(sharp: bool) -> str:
    return "sharp range" if sharp else "range"


def _ends(pair: Tensor) -> str:
    """Rounded outward, so that an interval with any width shows it. One with none is a single number."""
    if pair.isnan().any():
        return "none"
    low, high = math.floor(1000 * float(pair[0]) + 1e-6), math.ceil(1000 * float(pair[1]) - 1e-6)
    return f"{low / 1000:.3f}" if low == high else f"{low / 1000:.3f} to {high / 1000:.3f}"


def is_answer_table(path: Path) -> bool:
    """Whether a file has the columns that `write_table` writes, and none that a user has added."""
    if path.suffix.lower() == ".csv":
        with path.open(encoding="utf-8", errors="replace") as file:
            columns = file.readline(1000).rstrip("\n").split(",")
    else:
        import pyarrow.parquet as pq

        try:
            columns = pq.read_schema(path).names
        except ValueError:
            return False
    return set(columns) - _OPTIONAL_COLUMNS == _COLUMNS


def write_table(answer: CausalAnswer, path: Path) -> None:
    """Parquet or CSV, by the suffix. In CSV, a label that a spreadsheet would run gets a leading apostrophe."""
    frame, csv = answer.to_frame(), path.suffix.lower() == ".csv"
    for name in frame.columns.intersection(["node", "level", "factual"]):
        texts = frame[name].astype("string")
        frame[name] = texts.map(spreadsheet_cell, na_action="ignore") if csv else texts
    with replacing(path, is_answer_table) as draft:
        (frame.to_csv if csv else frame.to_parquet)(draft, index=False)
