"""Lines up the editors' rows, so that one place means one pair: the same id, source image and requested action."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cwtorch.errors import InputError
from cwtorch.scoring.comparison.sources import UNKNOWN, Codes, source_checksums
from cwtorch.scoring.results import Folder
from cwtorch.wording import first_few

_JOIN = "To compare them on the pairs that they share, pass shared=True."


@dataclass
class Joined:
    """Each editor's rows, for the same N pairs in the same order."""

    folders: dict[str, Folder]
    tables: list[pa.Table]
    notes: list[str]

    def __len__(self) -> int:
        return len(self.tables[0])

    def id(self, pair: int) -> str:
        return str(self.tables[0]["id"][pair].as_py())

    def stacked(self, column: str) -> NDArray[Any]:
        """(E,N). A missing float is NaN."""
        return np.stack([table[column].to_numpy() for table in self.tables])

    def coded(self, column: str) -> tuple[Codes, list[str]]:
        """A column of text as (E,N) indices into a list of its values, with `UNKNOWN` where a row has none."""
        empty = pa.chunked_array([pa.nulls(len(self), pa.string())])
        columns = [table[column] if column in table.column_names else empty for table in self.tables]
        first = next((each for each in columns if each.null_count < len(each)), empty)
        distinct = [first, *(each for each in columns if each.null_count < len(each) and not each.equals(first))]
        labels = pc.unique(
            pa.chunked_array([chunk for each in distinct for chunk in each.chunks], pa.string())
        ).drop_null()

        def indices(texts: Any) -> Any:
            return pc.index_in(texts, labels).fill_null(UNKNOWN).to_numpy().astype(np.int64)

        usual = indices(first)
        codes = np.stack([usual if each.equals(first) else indices(each) for each in columns])
        if column == "action":  # a pair that failed early has it as it was typed, not as the auditor spells it
            valid = self.stacked("valid")
            codes[~valid & (valid & (codes != UNKNOWN)).any(0)] = UNKNOWN
        return codes, labels.to_pylist()

    def labels(self, column: str) -> tuple[Codes, list[str]]:
        """As `coded`, but (N,): what the runs that label a pair agree on."""
        codes, labels = self.coded(column)
        agreed, clashes = _agreed(codes)
        if clashes.any():
            pair = int(clashes.any(0).argmax())
            editors = (int(codes[:, pair].argmax()), int(clashes[:, pair].argmax()))
            one, other = (f"{labels[codes[each, pair]]!r} for {list(self.folders)[each]!r}" for each in editors)
            raise InputError(
                f"the {column} of pair {self.id(pair)!r} is {one} and {other}. Audit every editor with the same "
                f"{column} for each pair."
            )
        return agreed, labels


def _agreed(codes: Codes) -> tuple[Codes, NDArray[np.bool_]]:
    """One of the known codes of each pair (N,), and where a run has another (E,N)."""
    agreed = codes.max(0)
    return agreed, (codes != UNKNOWN) & (codes != agreed)


def join(folders: Mapping[str, Folder], tables: list[pa.Table], *, shared: bool, trust_ids: bool) -> Joined:
    """Raises InputError if the runs hold other pairs, unless `shared` allows that."""
    sizes = [len(table) for table in tables]
    joined = Joined(dict(folders), _by_id(list(folders), tables, shared), [])
    checks = {"requested action": joined.coded("action")[0]}
    if not trust_ids and len(folders) > 1:
        checksums, unchecked = source_checksums(folders, joined.tables)
        checks |= checksums
        if unchecked:
            joined.notes.append(f"The sources of {first_few(unchecked)} could not be checked: only ids were matched.")
    differs = np.zeros(len(joined), bool)
    for what, codes in checks.items():
        agreed, clashes = _agreed(codes)
        differs |= (here := clashes.any(0))
        if not here.any():
            continue
        pair, names = int(here.argmax()), list(folders)
        one, other = sorted((int((codes[:, pair] == agreed[pair]).argmax()), int(clashes[:, pair].argmax())))
        finding = (
            f"{here.sum():,} of {len(joined):,} ids have another {what} in another run, such as "
            f"{joined.id(pair)!r} in {names[one]!r} and {names[other]!r}."
        )
        if differs.all() or not shared:
            copies = " If the sources are copies in another size or format, pass trust_ids=True."
            remedy = "No pair is left to compare." if differs.all() else _JOIN
            raise InputError(f"{finding} {remedy}{copies if 'source' in what else ''}")
        joined.notes.append(finding)
    if differs.any():
        joined.tables = [table.filter(~differs) for table in joined.tables]
    if left := [
        f"{size - len(joined):,} of {name!r}" for name, size in zip(folders, sizes, strict=True) if size > len(joined)
    ]:
        joined.notes.insert(0, f"Joined on the {len(joined):,} pairs that all runs share. Left out: {', '.join(left)}.")
    return joined


def _by_id(names: list[str], tables: list[pa.Table], shared: bool) -> list[pa.Table]:
    """The rows whose id every run has, in the order of the first."""
    if empty := [name for name, table in zip(names, tables, strict=True) if not len(table)]:
        raise InputError(f"the run of {empty[0]!r} has no finished pair yet.")
    ids = tables[0]["id"]
    if all(table["id"].equals(ids) for table in tables):
        return tables
    places = np.stack(
        [pc.index_in(ids, table["id"].combine_chunks()).fill_null(UNKNOWN).to_numpy() for table in tables]
    )
    # A Dataset's unreadable item is named by its position, which may be another item's id.
    common = (places != UNKNOWN).all(0) & (places[0] == np.arange(len(ids)))
    for name, table, found in zip(names, tables, places, strict=True):
        if (found == UNKNOWN).all():
            raise InputError(
                f"{names[0]!r} and {name!r} share no id: their first are {ids[0].as_py()!r} and "
                f"{table['id'][0].as_py()!r}. Give each pair one id in all runs, as in a manifest's id column."
            )
        if not shared and (len(table) != len(ids) or (found == UNKNOWN).any()):
            lone = sorted(set(ids.to_pylist()) ^ set(table["id"].to_pylist()))
            raise InputError(
                f"{names[0]!r} has {len(ids):,} pairs and {name!r} has {len(table):,}, and only one of them has "
                f"{first_few(lone, 3)}. {_JOIN}"
            )
    if not common.any():
        raise InputError("no id is in all of these runs. Compare editors that were run on the same pairs.")
    return [table.take(found[common]) for table, found in zip(tables, places, strict=True)]
