"""Opening the editors' result folders, and checking that one auditor scored them all."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from cwtorch.audit import saving
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.io import storage
from cwtorch.io.outputs import PathLike
from cwtorch.io.run_files import AUDITOR_FILE
from cwtorch.scoring.reopening import was_saved_by
from cwtorch.scoring.results import Folder, auditor_header

MOST_EDITORS, MOST_READERS = 200, 8
_COLUMNS = (
    *("id", "action", "unit", "source_checksum", "position", "accepted", "valid", "reason"),
    *("grade", "requested", "audited", "changed", "blocked", "certificate"),
)


def opened(results: Mapping[str, PathLike]) -> dict[str, Folder]:
    form = 'Pass a dict of result folders by editor, such as {"ours": "results/ours", "theirs": "results/theirs"}.'
    if not isinstance(results, Mapping) or not results:
        raise InputError(f"results was {described(results)} with no named folder. {form}")
    if len(results) > MOST_EDITORS:
        raise InputError(f"results names {len(results):,} editors. Compare at most {MOST_EDITORS} at a time.")
    for name, path in results.items():
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"an editor's name was {name!r}. {form}")
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"the results of {name!r} were {described(path)}. {form}")
    folders = {name: Folder(path) for name, path in results.items()}
    # The newest format first: format 1 could match two auditors that differ from each other.
    first, *others = sorted(folders, key=lambda name: -folders[name].run.format)
    for other in others:
        _check_same_auditor({name: folders[name] for name in (first, other)})
    return folders


def _check_same_auditor(two: dict[str, Folder]) -> None:
    one, other = (folder.run for folder in two.values())
    if one.free != other.free:
        raise InputError(
            'only one of {!r} and {!r} was audited with free="find", which excuses a part of each picture. '
            "Audit every editor in the same way.".format(*two)
        )
    if one.auditor == other.auditor:
        return
    if one.format > other.format and _is_same_but_newer(*two.values()):
        return
    ours, theirs = (auditor_header(folder.path).get("config", {}) for folder in two.values())
    settings = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    details = [
        f"{name}: {ours[name]!r} against {theirs[name]!r}" if isinstance(ours[name], int | float | str) else name
        for name in settings
    ]
    raise InputError(
        "{!r} and {!r} were scored by different auditors".format(*two)
        + (f" ({'; '.join(details)})" if details else "")
        + ", so their grades cannot be compared. Audit every editor with one saved auditor."
    )


def _is_same_but_newer(new: Folder, old: Folder) -> bool:
    """Whether the auditors agree in all settings that the older one has."""
    for folder in (new, old):
        if auditor_header(folder.path).get("sha256") != folder.run.auditor:
            raise InputError(
                f"{folder.path / AUDITOR_FILE} is missing, or is not the run's auditor. Restore it, so that the "
                "auditors of two formats can be matched."
            )
    return was_saved_by(old, *storage.load(new.path / AUDITOR_FILE, saving.FORMAT))


def read_all(folders: Mapping[str, Folder], more_columns: list[str], partial: bool) -> list[pa.Table]:
    """The columns that a comparison needs. Checksums and Parquet release the GIL, so threads share the folders."""

    def read(folder: Folder) -> pa.Table:
        columns = [name for name in dict.fromkeys((*_COLUMNS, *more_columns)) if name in folder.schema.names]
        empty = folder.schema.empty_table().select(columns)
        return pa.concat_tables([empty, *folder.tables(partial, columns=columns)])

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_READERS)) as pool:
        return list(pool.map(read, folders.values()))
