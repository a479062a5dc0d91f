"""Tells whether runs that share an id also share its source image."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cwtorch.errors import InputError
from cwtorch.scoring.pairs import Pairs
from cwtorch.scoring.reopening import files_of
from cwtorch.scoring.results import Folder

Codes = NDArray[np.int64]
UNKNOWN = -1


class _Listed(NamedTuple):
    """A run's pairs as they are listed now, and the path of each compared pair's source, if it has one."""

    files: Pairs
    positions: list[int]
    paths: list[str | None]


def source_checksums(folders: Mapping[str, Folder], tables: list[pa.Table]) -> tuple[dict[str, Codes], list[str]]:
    """Checksums (E,N) of files and, apart from them, of Datasets' arrays; and the editors that cannot be checked."""
    codes = np.stack([table["source_checksum"].cast(pa.int64()).fill_null(UNKNOWN).to_numpy() for table in tables])
    runs = list(folders.values())
    is_files, unrecorded = np.array([each.run.pairs is not None for each in runs]), (codes == UNKNOWN).all(1)
    if unrecorded.all() and is_files.all() and len(set(map(_origin, runs))) == 1:
        return {}, []

    # Format 1 has no checksums, so its files are read now: each once, and none that every run names.
    listed = {editor: _listed(runs[editor], tables[editor]) for editor in np.flatnonzero(unrecorded & is_files)}
    found = {editor: each for editor, each in listed.items() if each is not None}
    by_path: dict[str | None, int | None] = {}
    if len(found) == len(runs):
        named = zip(*(each.paths for each in found.values()), strict=True)
        common = np.array([paths[0] is not None and len(set(paths)) == 1 for paths in named])
    else:
        common = np.zeros(codes.shape[1], bool)
    codes[:, common] = 0
    for editor, (files, positions, paths) in found.items():
        for pair in np.flatnonzero(~common):
            if (path := paths[pair]) is None or path not in by_path:
                by_path[path] = files.source_checksum(positions[pair])
            codes[editor, pair] = UNKNOWN if by_path[path] is None else by_path[path]

    unchecked = (codes == UNKNOWN).all(1) | (is_files != (2 * is_files.sum() >= len(runs)))
    kinds = {"source file": is_files, "source image": ~is_files}
    return (
        {what: np.where(editors[:, None], codes, UNKNOWN) for what, editors in kinds.items()},
        [name for name, flag in zip(folders, unchecked, strict=True) if flag],
    )


def _origin(folder: Folder) -> tuple[str, str]:
    """The folder or manifest that names a run's sources, and the manifest's column."""
    assert folder.run.pairs is not None
    return folder.locations()["pairs"], (folder.run.pairs["options"].get("columns") or {}).get("source", "")


def _listed(folder: Folder, table: pa.Table) -> _Listed | None:
    """None if the listing is gone, or no longer has these pairs in their places."""
    try:
        files = files_of(folder)
    except (InputError, OSError):
        return None
    positions, ids = table["position"].to_pylist(), files.distinct("id")
    if max(positions) >= len(ids) or [ids[each] for each in positions] != table["id"].to_pylist():
        return None
    paths = files.source_paths()
    return _Listed(files, positions, [paths[each] for each in positions])
