"""A comparison as text, CSV, Markdown, LaTeX and JSON. In each, the names of editors and groups stay text."""

import io
import json
import math
import re
import shutil
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from rich.cells import cell_len

from cwtorch.io import outputs
from cwtorch.io.export import write_csv
from cwtorch.scoring.comparison.findings import Cell, Findings, Sheet
from cwtorch.scoring.comparison.frames import PAIRS_COLUMNS, TABLE_COLUMNS
from cwtorch.wording import printable

PRINTED_GROUPS = 12
LATEX_MEANS, LATEX_DIFFERENCES = (20, 5), (15, 3)
"""The rows and columns that fit a page."""
_BOLD = "Bold marks the best mean of a column, and a difference whose interval leaves out 0."


def _figure(cell: Cell) -> str:
    return f"{cell.value} ({cell.low} to {cell.high})" if cell.low else cell.value


def _plain(sheet: Sheet, show: Callable[[Cell], str], width: int) -> str:
    """Columns that do not fit `width` go on in a block below."""

    def padded(texts: list[str]) -> list[str]:
        texts = list(map(printable, texts))
        longest = max(map(cell_len, texts))
        return [text + " " * (longest - cell_len(text)) for text in texts]

    names = padded([sheet.corner, *(name for name, _ in sheet.rows)])
    blocks = [names]
    for place, title in enumerate(sheet.columns):
        column = padded([title, *(show(cells[place]) for _, cells in sheet.rows)])
        if blocks[-1] is not names and cell_len(f"{blocks[-1][0]}   {column[0]}") > width:
            blocks.append(names)
        blocks[-1] = [f"{line}   {text}" for line, text in zip(blocks[-1], column, strict=True)]
    return f"{printable(sheet.title)}\n" + "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks)


def as_text(findings: Findings) -> str:
    width, groups = shutil.get_terminal_size((120, 24)).columns, findings.groups[:PRINTED_GROUPS]
    parts = [findings.headline, _plain(findings.ranking_sheet(), _figure, width)]
    for metric in ("acceptance", "grade") if groups else ():
        if metric == "grade" or findings.ranking["acceptance"].any():
            parts.append(_plain(findings.metric_sheet(metric, groups), lambda cell: cell.value, width))
    if len(findings.groups) > len(groups):
        parts.append(f"These are {len(groups)} of {len(findings.groups):,} groups. The written tables hold them all.")
    if len(findings.editors) > 1:
        sheet = findings.difference_sheet(neighbours_only=True)
        sheet = sheet._replace(title=f"{sheet.title} (* p < 0.05)")
        parts.append(_plain(sheet, lambda cell: _figure(cell) + (" *" if cell.is_marked else ""), width))
    if findings.remarks:
        parts.append(
            "\n".join(textwrap.fill(printable(each), width, subsequent_indent="  ") for each in findings.remarks)
        )
    return "\n\n".join(parts)


def _as_csv(frame: pd.DataFrame) -> str:
    rows = ([None if pd.isna(value) else value for value in row] for row in frame.itertuples(index=False, name=None))
    write_csv(text := io.StringIO(newline=""), frame.columns, rows)
    return text.getvalue()


def _all_sheets(findings: Findings) -> Iterator[Sheet]:
    yield findings.ranking_sheet()
    yield from map(findings.group_sheet, findings.groups)
    if len(findings.editors) > 1:
        yield findings.difference_sheet(neighbours_only=False)


def _markdown_text(text: str) -> str:
    """Also keeps GitHub from making links, mentions, emoji or mathematics of it."""
    return re.sub(r"[\\`*_\[\]<>|~&$#@{}]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))


def as_markdown(findings: Findings) -> str:
    def shown(cell: Cell) -> str:
        figure = _figure(cell._replace(value=f"**{cell.value}**") if cell.is_marked else cell)
        return f"{figure}, {cell.p_value}" if cell.p_value else figure

    lines = [f"{findings.headline}. {_BOLD}"]
    for sheet in _all_sheets(findings):
        rows = [list(map(_markdown_text, [sheet.corner, *sheet.columns])), ["---"] * (len(sheet.columns) + 1)]
        rows += [[_markdown_text(name), *map(shown, cells)] for name, cells in sheet.rows]
        lines += ["", f"### {_markdown_text(sheet.title)}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    lines += ["", *(f"- {_markdown_text(each)}" for each in findings.remarks)]
    return "\n".join(lines).rstrip() + f"\n\n<!-- {_MARKS['markdown']} {outputs.BLANK_SEAL} -->\n"


_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*'"}  # after a line's end, [ and * would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "−": "$-$"}
)


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))


def _latex_number(text: str) -> str:
    if text == "n/a":
        return text
    text = re.sub(r"e\+?(-?)0*(\d+)", r"{\\cdot}10^{\1\2}", text)
    return "$" + text.replace("%", r"\%").replace("inf", r"\infty").replace(",", "{,}") + "$"


def _latex_cell(cell: Cell) -> str:
    value = rf"{{\boldmath{_latex_number(cell.value)}}}" if cell.is_marked else _latex_number(cell.value)
    if not cell.low:
        return value
    lines = [value, rf"{{\tiny({_latex_number(cell.low)}, {_latex_number(cell.high)})}}"]
    lines += [rf"{{\tiny${cell.p_value}$}}"] if cell.p_value else []
    return r"\begin{tabular}[t]{@{}c@{}}" + r"\\[-0.5ex]".join(lines) + r"\end{tabular}"


def as_latex(findings: Findings) -> str:
    """Tables for `\\input`, which need no package. A sheet that would not fit a page is split."""
    lines = [rf"\noindent {_latex_text(' '.join([f'{findings.headline}.', _BOLD, *findings.remarks]))}"]
    for sheet in _all_sheets(findings):
        lines += ["", rf"\medskip\noindent\textbf{{{_latex_text(sheet.title)}}}\par\nopagebreak"]
        height, width = LATEX_DIFFERENCES if any(cell.p_value for cell in sheet.rows[0][1]) else LATEX_MEANS
        for top in range(0, len(sheet.rows), height):
            for left in range(0, len(sheet.columns), width):
                chosen = slice(left, left + width)
                lines += [
                    rf"\smallskip\noindent{{\small\begin{{tabular}}{{l{'c' * len(sheet.columns[chosen])}}}\hline",
                    " & ".join(map(_latex_text, [sheet.corner, *sheet.columns[chosen]])) + r" \\ \hline",
                    *(
                        " & ".join([_latex_text(name), *map(_latex_cell, cells[chosen])]) + r" \\"
                        for name, cells in sheet.rows[top : top + height]
                    ),
                    r"\hline\end{tabular}}\par",
                ]
    return "\n".join(lines) + f"\n% {_MARKS['latex']} {outputs.BLANK_SEAL}\n"


def as_json(findings: Findings) -> str:
    """JSON has no NaN or infinity, so they are null."""

    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    entries: dict[str, Any] = {_MARKS["json"]: 1, "auditor": findings.run.auditor, "by": findings.by}
    entries |= {"threshold": finite(findings.run.threshold), "notes": findings.notes}
    for name, frame in (("ranking", findings.ranking), ("table", findings.table), ("pairs", findings.pairs)):
        entries[name] = [{key: finite(value) for key, value in row.items()} for row in frame.to_dict("records")]
    return json.dumps(entries | {"checksum": outputs.BLANK_SEAL}, indent=1, allow_nan=False) + "\n"


def _sealed_with(mark: str) -> outputs.Recogniser:
    def is_ours(path: Path) -> bool:
        return outputs.contains(mark.encode())(path) and outputs.is_sealed(path.read_bytes())

    return is_ours


def _headed(columns: list[str]) -> outputs.Recogniser:
    return outputs.starts_with((",".join(columns) + "\r\n").encode("utf-8-sig"))


PAGE_MARK = "A comparison page by cwtorch."
_MARKS = {
    "markdown": "Markdown tables by cwtorch.",
    "latex": "LaTeX tables by cwtorch.",
    "json": "cwtorch_comparison",
    "html": PAGE_MARK,
}
RECOGNISERS = {"csv": _headed(TABLE_COLUMNS), "pairs_csv": _headed(PAIRS_COLUMNS)}
RECOGNISERS |= {kind: _sealed_with(mark) for kind, mark in _MARKS.items()}
WRITERS: dict[str, Callable[[Findings], str]] = {
    "csv": lambda findings: _as_csv(findings.table),
    "pairs_csv": lambda findings: _as_csv(findings.pairs),
    "markdown": as_markdown,
    "latex": as_latex,
    "json": as_json,
}
