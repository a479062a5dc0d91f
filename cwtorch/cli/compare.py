"""`cwtorch compare`: several editors' results side by side."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cwtorch.errors import InputError


def _named(arguments: list[str]) -> dict[str, str]:
    """A name may hold `=`, as in `cfg=7.5=results/a`, and so may a folder: the split is where a folder follows."""
    folders: dict[str, str] = {}
    for argument in arguments:
        splits = [(argument[:at], argument[at + 1 :]) for at, letter in enumerate(argument) if letter == "="]
        splits = [(name, os.path.expanduser(path)) for name, path in splits]  # not every shell expands ~ after =
        alone = (os.path.basename(os.path.abspath(argument)), argument)
        name, path = next((each for each in (alone, *splits) if os.path.isdir(each[1])), [*splits, alone][0])
        if not name.strip() or not path:
            raise InputError(f"{argument!r} lacks a name or a folder. Write NAME=RESULTS, as in ours=results/ours.")
        if name in folders:
            raise InputError(f"two editors are named {name!r}. Give each its own name, as in NAME=RESULTS.")
        folders[name] = path
    return folders


def _show(text: str) -> None:
    """Output that is redirected on Windows has no arrows, and may lack the letters of a name."""
    encoding = sys.stdout.encoding or "utf-8"
    if not "↑−".encode(encoding, errors="ignore"):
        text = text.translate(str.maketrans("↑↓−", "^v-"))
    typer.echo(text.encode(encoding, errors="backslashreplace").decode(encoding))


def compare(
    results: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=RESULTS...", help="Each editor's result folder. Without NAME=, it has the folder's."
        ),
    ],
    *,
    by: Annotated[str, Option(metavar="COLUMN", help="group, action, unit, or a manifest's extra column.")] = "group",
    csv: Annotated[Path | None, Option(help="Write the means and their intervals.", dir_okay=False)] = None,
    pairs_csv: Annotated[Path | None, Option(help="Write the differences between editors.", dir_okay=False)] = None,
    markdown: Annotated[Path | None, Option(help="Write both as Markdown tables.", dir_okay=False)] = None,
    latex: Annotated[Path | None, Option(help="Write both as LaTeX tables.", dir_okay=False)] = None,
    json: Annotated[Path | None, Option(help="Write both as JSON.", dir_okay=False)] = None,
    html: Annotated[Path | None, Option(help="Write a page with charts and pictures.", dir_okay=False)] = None,
    examples: Annotated[int, Option(min=0, max=20, help="Sources that the page shows under each editor.")] = 4,
    shared: Annotated[bool, Option("--shared", help="Compare runs on other pairs on those they share.")] = False,
    trust_ids: Annotated[bool, Option("--trust-ids", help="Match pairs by id even if their sources differ.")] = False,
    partial: Annotated[bool, Option("--partial", help="Compare unfinished runs on what all have finished.")] = False,
) -> None:
    """Compare editors that one auditor scored on the same pairs, with intervals and paired tests."""
    folders = _named(results)

    from cwtorch.scoring.comparison import result

    paths = {"csv": csv, "pairs_csv": pairs_csv, "markdown": markdown, "latex": latex, "json": json, "html": html}
    targets = result.checked_targets(paths)
    with warnings.catch_warnings(action="ignore", category=result.UnevenComparison):  # they are printed as notes
        comparison = result.compare(folders, by, shared=shared, trust_ids=trust_ids, partial=partial)
    if targets:
        comparison.write(
            csv=csv, pairs_csv=pairs_csv, markdown=markdown, latex=latex, json=json, html=html, examples=examples
        )
    _show(str(comparison))
    if targets:
        _show(f"\nWrote {', '.join(str(paths[kind]) for kind in targets)}")
