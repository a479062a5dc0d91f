"""One self-contained HTML page about a result folder."""

import base64
import io
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from cwtorch import __version__
from cwtorch.audit import Auditor, grid
from cwtorch.audit.explain.text import margin_in
from cwtorch.checks import whole_number
from cwtorch.errors import InputError
from cwtorch.io import outputs
from cwtorch.io.outputs import PathLike
from cwtorch.io.run_files import REPORT_FILE
from cwtorch.scoring.beginning import is_report
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.intervals import percent
from cwtorch.scoring.plan import Run
from cwtorch.scoring.reopening import explained, has_same_grade, reopened, scored
from cwtorch.scoring.results import Folder, Row, deciding_grade, writing
from cwtorch.scoring.summary import MOST_WORST, UNCHANGED, Spread, Summary, advice, summarize

MOST_BARS, MOST_CELLS, LISTED_ROLES, LISTED_GROUPS, LISTED_FILES = 48, 1024, 16, 50, 20


class Histogram(NamedTuple):
    """Places are shares of the chart's width."""

    bars: list[tuple[str, list[int]]]
    """What each bar covers, and its count in each series."""
    ticks: list[tuple[float, str]]
    line: float | None


def log_ticks(low: float, high: float) -> list[tuple[float, str]]:
    """Places and labels of round numbers on an axis from 10^low to 10^high."""
    marks = (1,) if high - low > 3 else (1, 3) if high - low > 1.5 else (1, 2, 3, 5)
    values = [mark * 10.0**power for power in range(math.floor(low), math.ceil(high)) for mark in marks]
    ticks = [((math.log10(value) - low) / (high - low), f"{value:.3g}") for value in values]
    return [tick for tick in ticks if 0.02 < tick[0] < 0.98]


def _log_histogram(series: list[Spread], line: float | None) -> Histogram | None:
    """The occupied range, merged into few bars so that the middle edge, where `line` is, stays an edge."""
    counts, edges = np.stack([each.counts for each in series], 1), series[0].edges
    occupied, pivot = np.flatnonzero(counts[1:].any(1)) + 1, len(edges) // 2 + 1
    if not counts.any():
        return None
    first, last = occupied.min(initial=pivot - 8), occupied.max(initial=pivot + 8) + 1
    step = -(-(last - first) // MOST_BARS)
    cuts = np.arange((first - pivot) // step - 1, -((pivot - last) // step) + 1) * step + pivot
    below = np.concatenate([np.zeros_like(counts[:1]), counts.cumsum(0)])[cuts.clip(0, len(counts))]
    below[0] = 0  # the first bar takes in everything below it, such as grades of 0
    bounds = edges[pivot - 1] * (edges[1] / edges[0]) ** (cuts - pivot)
    spans = [f"{low:.3g} to {high:.3g}" for low, high in pairwise(bounds)]
    spans[0] = f"up to {bounds[1]:.3g}"
    low, high = np.log10(bounds[[0, -1]])
    place = (pivot - cuts[0]) / (cuts[-1] - cuts[0]) if line and math.isfinite(line) else None
    bars = list(zip(spans, np.diff(below, axis=0).tolist(), strict=True))
    return Histogram(bars, log_ticks(low, high), place)


def _share_histogram(spread: Spread) -> Histogram | None:
    spans = [f"{low:.0%} to {high:.0%}" for low, high in pairwise([0, *spread.edges, 1])]
    bars = [(span, [count]) for span, count in zip(spans, spread.counts.tolist(), strict=True)]
    return Histogram(bars, [(k / 4, f"{k / 4:.0%}") for k in range(5)], None) if spread.counts.any() else None


def _illustration(folder: Folder, row: Row, reopen: Callable[[], Feed | str]) -> tuple[bytes, str]:
    """A pair's JPEG and its explanation. Both are kept in the folder, so that a report outlives the images."""
    files = folder.picture_files(row)
    if all(file.exists() for file in files):
        return files[0].read_bytes(), files[1].read_text(encoding="utf-8")
    try:
        if isinstance(feed := reopen(), str):
            raise InputError(feed)
        why = explained(feed, row, folder.run)
    except InputError as error:
        return b"", f"No picture: {error}"
    words = why.text
    if not has_same_grade(why, row):
        words = f"Audited again for this picture, by another version or device than in the run. {words}"
    why.figure().savefig(picture := io.BytesIO(), format="jpeg", pil_kwargs={"quality": 88})
    with suppress(OSError):  # the folder may be someone else's, and read-only
        files[0].parent.mkdir(exist_ok=True)
        for file, content in zip(files, (picture.getvalue(), words.encode()), strict=True):
            with outputs.atomic(file) as draft:
                draft.write_bytes(content)
    return picture.getvalue(), words


def role_name(run: Run) -> Callable[[int], str]:
    names = grid(*run.grid).names if run.grid else run.role_names or ()
    return lambda role: names[role] if role < len(names) else f"role {role}"


def templates(run: Run) -> jinja2.Environment:
    """The pages of this package, with all text escaped, and the filters that they share."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cwtorch.scoring", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "whole": "{:,}".format,
        "short": "{:.3g}".format,
        "css": "{:.2%}".format,
        "role": role_name(run),
        "deciding_grade": lambda row: float(deciding_grade(row)),
        "advice": advice,
    }
    return environment


def _page(summary: Summary, title: str, cases: list[dict[str, Any]]) -> str:
    run = summary.run
    largest = {name: sorted(found.items(), key=lambda item: -item[1].count) for name, found in summary.by.items()}
    return (
        templates(run)
        .get_template("report.html.jinja")
        .render(
            title=title,
            version=__version__,
            summary=summary,
            run=run,
            valid=summary.count - summary.errors - summary.invalid,
            grades=_log_histogram([summary.accepted_grades, summary.rejected_grades], run.threshold),
            changed=_log_histogram([summary.changed], UNCHANGED),
            audited=_share_histogram(summary.audited),
            as_map=run.grid and math.prod(run.grid) <= MOST_CELLS,
            blocking=summary.blocking.most_common(LISTED_ROLES),
            breakdowns={name: (sorted(found[:LISTED_GROUPS]), len(found)) for name, found in largest.items() if found},
            cases=cases,
            margins=[margin for case in cases if (margin := margin_in(case["words"])) is not None],
            skipped=run.skipped[:LISTED_FILES],
            seal=outputs.BLANK_SEAL,
        )
    )


def report_target(folder: Path, out: PathLike | None = None) -> Path:
    """The file that `write_report` would write, if that costs no other file."""
    own = folder / REPORT_FILE
    if out is None or os.path.realpath(out) == os.path.realpath(own):
        if not own.is_symlink():
            outputs.check_replaceable(own, is_report)
            return own
        out = os.path.realpath(own)
    return outputs.check_output(out, is_report)


def write_report(
    folder: PathLike,
    pairs: Any = None,
    auditor: Auditor | None = None,
    *,
    out: PathLike | None = None,
    worst: int = 6,
    partial: bool = False,
) -> Path:
    """Write the report of a result folder to `out`, by default `report.html` in it, and return that path.

    Args:
        pairs, auditor: those of the run, for the pictures. The folder knows them, unless the pairs were a Dataset
            of your own or the auditor holds callables. Without them the worst pairs are listed in words.
        worst: how many pairs are shown, up to 100.
        partial: whether an unfinished run may be reported.

    Raises:
        InputError: `out` is another file of a run, or holds something other than an earlier report. It is left alone.
    """
    found = Folder(folder)
    if whole_number("worst", worst, 0) > MOST_WORST:
        raise InputError(f"worst was {worst}. Pass at most {MOST_WORST}; read_results has every pair.")
    if auditor is not None and not scored(auditor, found):
        raise InputError(f"auditor is not the one that scored {found.path}. Pass that one, or none.")
    target, summary = report_target(found.path, out), summarize(folder, partial=partial)

    reopen = cache(lambda: reopened(found, pairs, auditor))
    cases = []
    for row in summary.worst[:worst]:
        picture, words = _illustration(found, row, reopen)
        cases.append({**row, "picture": base64.b64encode(picture).decode(), "words": words})
    page = _page(summary, found.path.resolve().name, cases)
    with writing(target) as draft:
        draft.write_bytes(outputs.sealed(page.encode(errors="backslashreplace")))
    return found.path / REPORT_FILE if out is None else Path(out)
