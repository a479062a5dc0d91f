"""A counterfactual answer in words, and in files."""

from pathlib import Path

import pandas as pd

from cwtorch.io.export import spreadsheet_cell
from cwtorch.io.outputs import replacing
from cwtorch.scm.answers import CausalAnswer, DiscreteAnswer
from cwtorch.wording import first_few, printable

_COLUMNS = {"row", "node", "level", "factual", "estimate", "error", "credible_low", "credible_high", "extrapolated"}
_OPTIONAL_COLUMNS = {"bound_low", "bound_high", "std", "feasible", "deficiency", "violation"}


def as_text(answer: CausalAnswer) -> str:
    """For each affected node, means over the rows. A single row also shows its credible intervals."""
    count, lines = len(answer.index), []
    for name in answer.affected:
        node, frame = answer[name], answer.to_frame(name)
        ranges = {f"{answer.level:.0%} credible": ["credible_low", "credible_high"]} if count == 1 else {}
        if not isinstance(node, DiscreteAnswer):
            ends = "".join(f" ({k} {frame[low][0]:.5g} to {frame[high][0]:.5g})" for k, (low, high) in ranges.items())
            means = frame["factual"].mean(), frame["estimate"].mean()
            lines += [f"{printable(name)}: mean {means[0]:.5g}, would have been {means[1]:.5g}{ends}", ""]
            continue
        frame["factual"] = frame["factual"] == frame["level"]
        groups = frame.groupby(frame.index % len(node.levels))
        table = pd.DataFrame({printable(name): [printable(str(level)) for level in node.levels]})
        table[["as observed", "would have been"]] = groups[["factual", "estimate"]].mean().astype(float)
        for title, columns in (ranges | {"sharp range": ["bound_low", "bound_high"]}).items():
            pairs = groups[columns].mean(skipna=False).to_numpy()
            table[title] = ["none" if pd.isna(low) else f"{low:.3f} to {high:.3f}" for low, high in pairs]
        stay = frame.loc[frame["factual"], ["estimate", "bound_high", "bound_low"]].mean(skipna=False)
        change, low, high = 1 - stay
        lines.append(table.to_string(index=False, float_format="{:.3f}".format, col_space=16))
        ends = "" if pd.isna(low) else f" (sharp range {low:.3f} to {high:.3f})"
        lines.append(f"Chance of another level: {change:.3f}{ends}")
        lines.append(f"Monte Carlo error of a row's probabilities: {node.error.square().mean().sqrt():.4f}")
        if node.violation is not None and node.feasible is not None:
            lines.append(
                f"The declared coupling puts {node.violation.mean():.4f} outside the relation. "
                f"No coupling obeys it in {int((~node.feasible).sum()):,} of {count:,} rows."
            )
        lines.append("")
    if not answer.affected:
        lines += ["No node lies downstream of the intervention.", ""]
    for name, node in answer.items():
        if name not in answer.affected and isinstance(node, DiscreteAnswer):  # so that a stray label shows
            lines.append(f"Levels of {printable(name)}: {first_few(node.levels, 12)}")
    marked = int(answer.extrapolated.sum())
    return "\n".join([*lines, f"Rows: {count:,}, of which {marked:,} lie far outside the training data."])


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
