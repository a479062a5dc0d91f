"""`compare`, and what it returns."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cwtorch.audit import Auditor
from cwtorch.errors import InputError
from cwtorch.io import outputs
from cwtorch.io.outputs import PathLike
from cwtorch.scoring.comparison import formats, frames, gallery, page, runs
from cwtorch.scoring.comparison.findings import Findings
from cwtorch.scoring.comparison.joining import Joined, join
from cwtorch.scoring.comparison.scores import Scores, cautions
from cwtorch.scoring.results import Folder, extra_names
from cwtorch.wording import first_few


class UnevenComparison(UserWarning):
    """The editors may not have met the same test. The comparison's `notes` say so too."""


class Comparison:
    """Editors side by side. `print` gives the main tables.

    Attributes:
        table: a row per editor, group and metric: `editor`, `group`, `metric`, `mean`, `lower`, `upper`, `count`.
            Group "all" pools the others. Each interval is for 95% on its own.
        pairs: a row per two editors and metric: `first`, `second`, `metric`, `difference` (first − second), `lower`,
            `upper`, `p_value`. The intervals hold all together with 95%, and the p-values are corrected likewise.
        ranking: a row per editor, best first: `rank`, `editor`, `acceptance`, `grade`, `median_grade`, and the numbers
            of pairs with `no_result` and of edits that left the source `unchanged`.
        notes: what was left out or filled in, in sentences.
    """

    def __init__(self, findings: Findings, joined: Joined, scores: Scores) -> None:
        self.table, self.pairs, self.ranking = findings.table, findings.pairs, findings.ranking
        self.notes = findings.notes
        self._findings, self._joined, self._scores = findings, joined, scores

    def __repr__(self) -> str:
        return formats.as_text(self._findings)

    def write(
        self,
        *,
        csv: PathLike | None = None,
        pairs_csv: PathLike | None = None,
        markdown: PathLike | None = None,
        latex: PathLike | None = None,
        json: PathLike | None = None,
        html: PathLike | None = None,
        examples: int = 4,
        datasets: Mapping[str, Any] | None = None,
        auditor: Auditor | None = None,
    ) -> None:
        """Write any of these files. `csv` holds `table`, `pairs_csv` holds `pairs`, and the others hold both.

        Args:
            examples: how many sources the page shows under each editor, up to 20.
            datasets, auditor: each editor's pairs, and the auditor, for the page's pictures. The folders know them,
                unless the pairs were Datasets of your own or the auditor holds callables.

        Raises:
            InputError: a path holds something other than an earlier output of its kind. Nothing is written then.
        """
        paths = {"csv": csv, "pairs_csv": pairs_csv, "markdown": markdown, "latex": latex, "json": json, "html": html}
        if not (targets := checked_targets(paths)):
            raise InputError(f"no file was named. Pass any of {', '.join(f'{kind}=' for kind in paths)}.")
        contents = {kind: formats.WRITERS[kind](self._findings) for kind in targets if kind != "html"}
        if html is not None:
            shown = gallery.examples(self._joined, self._scores, self.ranking, examples, datasets or {}, auditor)
            contents["html"] = page.as_html(self._findings, self._joined, self._scores, shown)
        for kind, text in contents.items():
            content = text.encode(errors="backslashreplace")
            with outputs.replacing(targets[kind], formats.RECOGNISERS[kind]) as draft:
                draft.write_bytes(content if kind.endswith("csv") else outputs.sealed(content))


def checked_targets(paths: Mapping[str, PathLike | None]) -> dict[str, Path]:
    """The files that `Comparison.write` would write, if that costs no other file."""
    return {
        kind: outputs.check_output(
            path, formats.RECOGNISERS[kind], inputs=[paths[other] for other in paths if other != kind]
        )
        for kind, path in paths.items()
        if path is not None
    }


def compare(
    results: Mapping[str, PathLike],
    by: str | None = "group",
    *,
    shared: bool = False,
    trust_ids: bool = False,
    partial: bool = False,
) -> Comparison:
    """Compare editors that one auditor scored on the same pairs.

    Args:
        results: each editor's name, and its result folder.
        by: the column to break the table down by: "group", "action", "unit" or an extra column. None only pools.
        shared: whether runs on different pairs are compared on those that they share, rather than refused.
        trust_ids: whether an id is taken to mean one source, even if the runs' source images differ.
        partial: whether unfinished runs may be compared, on the pairs that all have finished.

    Raises:
        InputError: a folder is damaged, or the runs have other auditors or other pairs.
    """
    folders = runs.opened(results)
    by = None if by is None else _grouping(by, folders)
    recorded = dict.fromkeys(name for folder in folders.values() for name in folder.run.metrics)
    metrics = [name for name in recorded if all(name in folder.run.metrics for folder in folders.values())]
    tables = runs.read_all(folders, metrics if by is None else [by, *metrics], partial)
    joined = join(folders, tables, shared=shared or partial, trust_ids=trust_ids)
    del tables
    scores, units, groups = Scores(joined, metrics), frames.unit_codes(joined), frames.groups_of(joined, by)
    table = frames.table_of(scores, groups, units)

    notes = [
        f"The run of {name!r} is unfinished."
        for name, folder in folders.items()
        if partial and len(folder.finished()) < len(folder.parts)
    ]
    if lacking := [name for name in recorded if name not in metrics]:
        notes.append(f"Left out, since only some runs have them: the metrics {first_few(lacking, 10)}.")
    for caution in (uneven := cautions(joined, scores)):
        warnings.warn(caution, UnevenComparison, stacklevel=2)
    findings = Findings(
        table=table,
        pairs=frames.pairs_of(scores, units),
        ranking=frames.ranking_of(scores, table),
        notes=[*uneven, *joined.notes, *notes, *scores.notes],
        by=by,
        count=int(scores.rated.sum()),
        units=len(set(units[scores.rated].tolist())),
        run=next(iter(folders.values())).run,
    )
    return Comparison(findings, joined, scores)


def _grouping(by: str, folders: Mapping[str, Folder]) -> str:
    """The results' name for the column `by`."""
    extra = (name for folder in folders.values() for name in folder.run.extra_columns)
    known = list(dict.fromkeys(("group", "action", "unit", *extra)))
    metrics = [name for folder in folders.values() for name in folder.run.metrics]
    if isinstance(by, str):
        for name in (by, extra_names([by], metrics)[by]):
            if name in known and name not in metrics:
                return name
    raise InputError(
        f"by was {by!r}, which is no column of labels in these results. Pass one of {first_few(known, 30)}."
    )
