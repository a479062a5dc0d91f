"""Tables that describe a fitted model: its processes, and its fitted against the observed shares."""

import math
from typing import Any

import pandas as pd

from cwtorch.scm.columns import Levels, Numbers
from cwtorch.scm.gp.gaps import LEAST_SCALE
from cwtorch.scm.gp.posterior import Posterior
from cwtorch.scm.graph import FittedGraph
from cwtorch.scm.nodes import Ordinal, Root

_SHARES = ["node", "parent", "group", "rows", "level", "observed", "fitted", "deviations"]


def processes(model: FittedGraph) -> pd.DataFrame:
    lines, compared = [], shares(model)
    for name, mechanism in model.mechanisms.items():
        node, column = model.nodes[name], model.columns[name]
        assert not isinstance(node, Root)
        for label, process in zip(node.fits(column), mechanism.posteriors, strict=True):
            evidence, left_out = float(process.evidence), float(process.left_out)
            if isinstance(column, Numbers):
                evidence -= column.rows * math.log(column.scale)
            line = {"node": name, "level": label, "evidence": evidence, "rank": len(process.pivots)}
            line |= {"left_out": left_out, "within_tolerance": left_out <= node.tolerance}
            line["posterior"] = "variational" if process.refined else "Laplace"
            own = compared[compared["node"] == name]
            line |= _worst(own if label is None else own[own["level"] == label])
            if isinstance(node, Ordinal):
                line["gaps_vary_with"] = ", ".join(_stretching_parents(model, name, process))
            lines.append(line | node.hyperparameters(process.kernel, model.columns))
    return pd.DataFrame(lines)


def shares(model: FittedGraph) -> pd.DataFrame:
    lines = []
    for (name, parent), record in model.shares.items():
        column = model.columns[name]
        assert isinstance(column, Levels)
        groups = zip(
            record.groups(model.columns[parent]), record.observed.tolist(), record.fitted.tolist(), strict=True
        )
        for group, observed, fitted in groups:
            rows = round(sum(observed))
            for level, seen, expected in zip(column.labels, observed, fitted, strict=True) if rows else ():
                deviations = (seen - expected) / math.sqrt(expected * (1 - expected / rows) + 0.25)
                lines.append((name, parent, group, rows, level, seen / rows, expected / rows, deviations))
    table = pd.DataFrame(lines, columns=_SHARES)
    table["level"] = pd.Series([line[4] for line in lines], dtype=object)  # each node's labels keep their type
    return table


def _worst(compared: pd.DataFrame) -> dict[str, Any]:
    if compared.empty:
        return {}
    line = compared.iloc[int(compared["deviations"].abs().argmax())]
    where = f"{line['level']} at {line['parent']} {line['group']}"
    return {"worst_share": where, "observed_share": line["observed"], "fitted_share": line["fitted"]}


def _stretching_parents(model: FittedGraph, name: str, process: Posterior) -> list[str]:
    """The parents on which the evidence made an ordinal node's gaps depend."""
    used, found, first = process.gap_terms[process.gap_terms[:, 3] > LEAST_SCALE, 1:3], [], 1
    for parent in model.nodes[name].parents:
        last = first + model.columns[parent].width
        if ((first <= used) & (used < last)).any():
            found.append(parent)
        first = last
    return found
