"""The result folder: `run.json`, the auditor, and one Parquet part for each block of consecutive pairs.

A part's name depends only on its block, and it appears whole or not at all. So no row can be doubled, however
often a run is killed and by however many processes it is resumed.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors
from numpy.typing import NDArray

from cwtorch.errors import InputError
from cwtorch.io import outputs
from cwtorch.io.export import write_csv
from cwtorch.io.outputs import PathLike, atomic
from cwtorch.io.run_files import AUDITOR_FILE, PART_NAME, PARTS, PICTURES, RUN_FILE
from cwtorch.scoring.plan import Run

Row = dict[str, Any]
UNREADABLE, NOTHING_TO_AUDIT = "unreadable", "nothing to audit"

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "accepted": pa.bool_(),
        "grade": pa.float64(),
        "witness": pa.int32(),
        "witness_name": pa.string(),
        "requested": pa.float64(),
        "requested_witness": pa.int32(),
        "local": pa.float64(),
        "patchwork": pa.bool_(),
        "repair": pa.int32(),
        "certificate": pa.list_(pa.int32()),
        "blocked": pa.list_(pa.int32()),
        "audited": pa.float64(),
        "changed": pa.float64(),
        "parameters": pa.list_(pa.float64()),
        "lower": pa.float64(),
        "upper": pa.float64(),
        "repair_lower": pa.int32(),
        "valid": pa.bool_(),
        "error": pa.string(),
        "action": pa.string(),
        "unit": pa.string(),
        "group": pa.string(),
        "position": pa.int64(),
        "stamp": pa.uint32(),
        "changed_outside": pa.float64(),
        "reason": pa.string(),
        "resize": pa.string(),
        "free_share": pa.float64(),
        "source_checksum": pa.uint32(),
    }
)
_FORMAT_1_COLUMNS = SCHEMA.names[: SCHEMA.names.index("stamp") + 1]
_RESERVED = frozenset((*SCHEMA.names, "acceptance", "kept"))
"""`acceptance` is a metric in comparisons, and an unfinished row holds `kept`."""


def extra_names(labels: Iterable[str], metrics: Sequence[str] = ()) -> dict[str, str]:
    """For each extra column of the input, its name in the results: `input_` goes before a name that is taken.

    >>> extra_names(["prompt", "grade", "psnr"], ["psnr"])
    {'prompt': 'prompt', 'grade': 'input_grade', 'psnr': 'input_psnr'}
    """
    names = {label: label for label in labels}
    for label in names:
        if label in _RESERVED or label in metrics:
            name = f"input_{label}"
            while name in names.values():
                name = f"input_{name}"
            names[label] = name
    return names


def schema_of(run: Run) -> pa.Schema:
    """The run's metrics and extra columns come before the last built-in one, which marks the end of an export."""
    added = [*run.metrics, *run.extra_columns]
    if clash := [name for name in added if name in _RESERVED or added.count(name) > 1]:
        raise InputError(f"results cannot have a second column named {clash[0]!r}. Give it another name.")
    fields = [(name, pa.float64() if name in run.metrics else pa.string()) for name in added]
    *first, last = SCHEMA
    return pa.schema([*first, *fields, last])


@contextmanager
def writing(path: Path, replace: bool = True) -> Iterator[Path]:
    """`atomic`, with an error that names the file."""
    try:
        with atomic(path, replace) as draft:
            yield draft
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write {path}: {error.strerror or error}. Finished results are kept: make room or mend the "
            "cause, then run the same command again.",
        ) from error


def part_files(folder: Path) -> dict[int, Path]:
    """Whatever has the name of a part, by its number."""
    names = os.listdir(folder / PARTS) if (folder / PARTS).is_dir() else []
    return dict(
        sorted((int(match[1]), folder / PARTS / match[0]) for match in map(PART_NAME.fullmatch, names) if match)
    )


def part_marks(file: Path) -> dict[bytes, bytes] | None:
    """The entries that cwtorch put in a Parquet file's metadata, or None if the file cannot be read."""
    try:
        metadata = pq.read_schema(file).metadata or {}
    except (ValueError, OSError, pa.ArrowException):
        return None
    return {name: value for name, value in metadata.items() if name.startswith(b"cwtorch.")}


def auditor_header(folder: Path) -> dict[str, Any]:
    """The `config` and `sha256` of the folder's auditor as they were saved, or nothing."""
    try:
        with safetensors.safe_open(os.fspath(folder / AUDITOR_FILE), "pt") as file:
            return dict(json.loads((file.metadata() or {})["cwtorch"]))
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        return {}


class Folder:
    """An existing result folder."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.run = run = Run.read(self.path)
        self.schema = schema_of(run)
        self.parts = range(-(-run.count // run.part_size))
        self.marks = {b"cwtorch.auditor": run.auditor.encode(), b"cwtorch.input": run.input.encode()}
        if run.format > 1:
            self.marks[b"cwtorch.run"] = run.id.encode()
        else:
            saved = auditor_header(self.path)
            if saved.get("sha256") == run.auditor and (threshold := saved["config"]["threshold"]) != run.threshold:
                raise InputError(f"{self.path / RUN_FILE} was edited: its auditor's threshold is {threshold!r}.")

    def resolve(self, relative: str) -> str:
        """A path that `run.json` holds."""
        return os.path.normpath(self.path.resolve() / relative)

    def locations(self) -> dict[str, str]:
        """Where the run found its pairs, as arguments of `Pairs`."""
        return {name: self.resolve(path) for name, path in (self.run.pairs["paths"] if self.run.pairs else {}).items()}

    def file(self, part: int) -> Path:
        return self.path / PARTS / f"part-{part:06d}.parquet"

    def picture_files(self, row: Row) -> tuple[Path, Path]:
        """Where a pair's picture and its explanation are kept."""
        stem = "-".join(filter(None, (str(row["position"]), str(row["stamp"]), self.run.id)))
        return self.path / PICTURES / f"{stem}.jpg", self.path / PICTURES / f"{stem}.txt"

    def positions(self, part: int) -> range:
        return range(self.run.count)[part * self.run.part_size : (part + 1) * self.run.part_size]

    def pairs_in(self, parts: Sequence[int]) -> int:
        return sum(len(self.positions(part)) for part in parts)

    def finished(self) -> list[int]:
        files = part_files(self.path)
        for part, file in files.items():
            if part not in self.parts and part_marks(file):
                raise InputError(
                    f"{file} lies past the count of {self.run.count:,} pairs in {RUN_FILE}. Either that was edited, "
                    "or the part comes from another run and should be moved away."
                )
        return [part for part in files if part in self.parts]

    def write(self, part: int, rows: list[Row]) -> None:
        self.write_table(part, pa.Table.from_pylist(sorted(rows, key=lambda row: row["position"]), self.schema))

    def write_table(self, part: int, table: pa.Table) -> None:
        table = table.replace_schema_metadata({**self.marks, b"checksum": outputs.BLANK_SEAL.encode()})
        with writing(self.file(part)) as draft:
            pq.write_table(table, draft)
            draft.write_bytes(outputs.sealed(draft.read_bytes()))

    def read(self, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        """A part's rows, once they are known to be undamaged, of this run and in their place."""
        file, remedy = self.file(part), "Move or delete it and run the audit again, which redoes only its pairs."
        content, is_old = file.read_bytes(), self.run.format == 1
        columns = self.schema.names if columns is None else columns
        try:
            if not (is_old or outputs.is_sealed(content)):
                raise ValueError("it does not match its checksum")
            stored = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            # To Parquet, a dot in a name means a nested field. Any other selection ignores columns that it lacks.
            is_whole = is_old or any("." in name for name in columns)
            table = stored.read(None if is_whole else [*{"position", *columns}], use_threads=False)
            is_ours = self.marks.items() <= (table.schema.metadata or {}).items()
            table = _migrated(table) if is_old and is_ours else table
        except (ValueError, OSError, KeyError, pa.ArrowException) as error:
            raise InputError(f"{file} is damaged ({error}). {remedy}") from error
        if not is_ours:
            raise InputError(f"{file} comes from another run. {remedy}")
        expected = self.positions(part)
        if len(table) != len(expected) or (table["position"].to_numpy() != np.arange(len(table)) + expected[0]).any():
            raise InputError(
                f"{file} does not hold pairs {expected[0]:,} to {expected[-1]:,}: it was renamed, or the count or part "
                f"size in {RUN_FILE} was edited. Undo that. Otherwise: {remedy}"
            )
        for name in set(columns) - set(table.column_names):  # the part is older than this column
            table = table.append_column(name, pa.nulls(len(table), self.schema.field(name).type))
        return table.select(list(columns))

    def tables(self, partial: bool, rows: int = 8192, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The finished rows in order, about `rows` at a time. Unless `partial`, the run must be complete."""
        parts = self.finished()
        if not partial and len(parts) < len(self.parts):
            done = self.pairs_in(parts)
            if parts:  # an edited count looks like an unfinished run, unless the last part says otherwise
                self.read(parts[-1], ["position"])
            raise InputError(
                f"{self.path} holds {done:,} of {self.run.count:,} pairs. Run the audit again to finish it, or ask "
                "for what there is with partial=True."
            )
        step = max(rows // self.run.part_size, 1)
        for start in range(0, len(parts), step):
            yield pa.concat_tables(self.read(part, columns) for part in parts[start : start + step])


def _migrated(table: pa.Table) -> pa.Table:
    """Rows of format 1 with today's columns. Of the reasons, only that of an error is known."""
    added = {field.name: pa.nulls(len(table), field.type) for field in SCHEMA}
    added["reason"] = pc.if_else(table["error"].is_valid(), UNREADABLE, added["reason"])
    return pa.table(added | {name: table[name] for name in _FORMAT_1_COLUMNS}, SCHEMA)


def read_results(folder: PathLike, *, partial: bool = False) -> pd.DataFrame:
    """One row per pair, in the order of the input. `attrs` holds `threshold`, `metrics` and the `auditor`'s hash.

    Raises:
        InputError: the folder is damaged, or the run is unfinished and `partial` is not set.
    """
    found = Folder(folder)
    table = pa.concat_tables([found.schema.empty_table(), *found.tables(partial)])
    frame: pd.DataFrame = table.to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
    frame.attrs.update(threshold=found.run.threshold, auditor=found.run.auditor, metrics=found.run.metrics)
    return frame


def deciding_grade(found: Mapping[str, Any]) -> NDArray[np.float64]:
    """`Verdict.deciding_grade` of a stored row, or of columns. They hold None or NaN where no action was requested."""
    requested = np.asarray(found.get("requested"), float)
    return np.where(np.isnan(requested), found["grade"], requested)


def is_exported(path: Path) -> bool:
    """Whether `path` has the header of an export. One that a user has appended a column to is theirs."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        start = file.read(1 << 20)
    header, (*first, last) = start.partition("\r\n")[0], SCHEMA.names
    is_current = header.startswith("\ufeff" + ",".join(first) + ",") and header.endswith(f",{last}")
    return is_current or header == "\ufeff" + ",".join(_FORMAT_1_COLUMNS)


def export_csv(folder: PathLike, path: PathLike, *, partial: bool = False) -> None:
    """Write the results as UTF-8 CSV, in constant memory. Text that a spreadsheet would run gets a leading `'`.

    Raises:
        InputError: `path` is a file of a run, or holds something other than an earlier export. It is left alone.
    """
    found = Folder(folder)
    tables, target = found.tables(partial), outputs.check_output(path, is_exported)
    columns = ([column.to_pylist() for column in table.columns] for table in tables)
    with writing(target) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, found.schema.names, (row for part in columns for row in zip(*part, strict=True)))
