"""`cwtorch counterfactual`: what a table's rows would have been under an intervention."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from cwtorch.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from cwtorch.scm import CausalModel


def counterfactual(
    table: Annotated[Path, typer.Argument(help="A CSV, Parquet or JSONL file with one row per unit.")],
    model: Annotated[Path, Option(help="A .toml file that declares the nodes, or a model from --save.")],
    do: Annotated[list[str], Option(help="NAME=VALUE, or NAME+=STEP to shift each row's value. May repeat.")],
    row: Annotated[list[int] | None, Option(help="Answer only for this line of the file. May repeat.")] = None,
    relation: Annotated[
        list[str] | None, Option(help="NAME=monotone, NAME=decreasing or NAME=band:W, for that node's bounds.")
    ] = None,
    upstream: Annotated[
        str, Option(help="free: the ranges vary the couplings of mediators too. declared: they keep those.")
    ] = "free",
    drop_missing: Annotated[bool, Option("--drop-missing", help="Leave out incomplete rows.")] = False,
    out: Annotated[Path | None, Option(help="Write every row's answer into this CSV or Parquet file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the answer into this PNG, SVG or PDF file.")] = None,
    save: Annotated[Path | None, Option(help="Keep the fitted model in this file.")] = None,
    draws: Annotated[int, Option(help="Posterior draws; more lower the Monte Carlo error.")] = 64,
    seed: int = 0,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Estimate what each row would have been under an intervention, and how far that can be trusted."""
    from cwtorch.checks import choice
    from cwtorch.cli import counterfactual_report as report
    from cwtorch.cli.relations import parse_relation
    from cwtorch.io import tables
    from cwtorch.io.outputs import check_output, is_figure, save_figure, saved
    from cwtorch.scm import CausalModel, saving
    from cwtorch.scm.spec import read_spec

    for path, suffixes in (out, (".csv", ".parquet")), (plot, (".png", ".svg", ".pdf")):
        if path:
            choice(f"the suffix of {path}", path.suffix.lower(), suffixes)
    choice("--upstream", upstream, ("free", "declared"))
    taken = [table, model]
    for path, is_ours in (out, report.is_answer_table), (plot, is_figure), (save, saved(saving.FORMAT.kind)):
        if path:
            taken.append(check_output(path, is_ours, inputs=taken))
    declared = model.suffix.lower() == ".toml"
    causal = CausalModel(read_spec(model), device) if declared else CausalModel.load(model, device)
    settings, restrictions = _pairs("--do", do, causal), _pairs("--relation", relation or [], causal)
    data, missing = tables.read_table(table, list(causal.nodes)), "drop" if drop_missing else "error"
    if unknown := [line for line in row or [] if line not in data.index]:
        raise InputError(f"--row is {unknown[0]}. Pass a line with data, {data.index[0]} to {data.index[-1]}.")
    rows = data.loc[row] if row else data
    if declared:
        causal.fit(data, missing=missing)
    if save:
        causal.save(save)

    values = {name: _value(name, *setting, causal, rows) for name, setting in settings.items()}
    relations = {
        name: parse_relation(text, len(getattr(causal.fitted.columns[name], "labels", "?")))[0]
        for name, (_, text) in restrictions.items()
    }
    answer = causal.counterfactual(
        rows, values, relations=relations, upstream=upstream, seed=seed, draws=draws, missing=missing
    )
    if out:
        report.write_table(answer, out)
    if plot:
        save_figure(answer.plot(), plot, dpi=150)
    typer.echo(report.as_text(answer, causal, upstream))
    if dropped := len(rows) - len(answer.index):
        typer.echo(f"Incomplete rows left out: {dropped:,}.")


def _pairs(option: str, texts: list[str], model: "CausalModel") -> dict[str, tuple[str, str]]:
    """For each node named, "", "+" or "-", and the text after the equals sign."""
    from cwtorch.io.labels import key

    spellings = {key(name): name for name in model.nodes} | {name: name for name in model.nodes}
    pairs = {}
    for text in texts:
        left, equals, value = (part.strip() for part in text.partition("="))
        sign = left[-1:] if left.endswith(("+", "-")) and left not in spellings else ""
        left = left.removesuffix(sign)
        name = spellings.get(left, spellings.get(key(left)))
        if not equals or name is None or name in pairs:
            names = ", ".join(map(repr, model.nodes))
            raise InputError(f"{option} is {text!r}. Pass NAME=VALUE, once for each name, from {names}.")
        pairs[name] = sign, value
    return pairs


def _value(name: str, sign: str, text: str, model: "CausalModel", rows: "pd.DataFrame") -> Any:
    import pandas as pd

    from cwtorch.io import tables
    from cwtorch.scm.columns import Numbers

    if not sign:
        return text
    if not isinstance(model.fitted.columns[name], Numbers):
        raise InputError(f"--do shifts {name!r}, which is discrete. Set it to a level, with NAME=LEVEL.")
    step = tables.numbers(pd.DataFrame({"step": [text]}, index=["--do"]), "step")[0]
    return tables.numbers(rows, name) + (step if sign == "+" else -step)
