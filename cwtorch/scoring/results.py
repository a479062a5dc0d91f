"""The result folder: `run.json`, the auditor, and one Parquet part for each block of consecutive pairs.

A part's name depends only on its block, and it appears whole or not at all. So no row can be doubled, however
often a run is killed and by however many processes it is resumed.
"""

import csv
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cwtorch.errors import InputError
from cwtorch.storage import PathLike, atomic

FORMAT = 2
RUN_FILE, AUDITOR_FILE, REPORT_FILE = "run.json", "run-auditor.safetensors", "report.html"
PARTS, PICTURES = "parts", "pictures"
Row = dict[str, Any]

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
        "changed_outside": pa.float64(),
        "parameters": pa.list_(pa.float64()),
        "lower": pa.float64(),
        "upper": pa.float64(),
        "repair_lower": pa.int32(),
        "valid": pa.bool_(),
        "reason": pa.string(),
        "error": pa.string(),
        "resize": pa.string(),
        "action": pa.string(),
        "unit": pa.string(),
        "group": pa.string(),
        "position": pa.int64(),
        "stamp": pa.uint32(),
    }
)


@dataclass(frozen=True)
class Run:
    """The contents of `run.json`; docs/scoring.md describes them."""

    count: int
    part_size: int
    auditor: str
    input: str
    threshold: float
    description: str
    grid: list[int] | None
    role_names: list[str] | None
    pairs: dict[str, Any] | None
    probe: list[float] | None


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`atomic`, with an error that names the file."""
    try:
        with atomic(path) as draft:
            yield draft
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write {path}: {error.strerror or error}. Finished results are kept: make room or mend the "
            "cause, then run the same command again.",
        ) from error


class Folder:
    """An existing result folder."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        file = self.path / RUN_FILE
        if not file.is_file():
            raise InputError(f"{self.path} has no {RUN_FILE}. Pass the --out folder of an audit.")
        try:
            fields = json.loads(file.read_text(encoding="utf-8"))
            version = fields["cwtorch_results"]
            if version in (1, FORMAT):
                self.run = Run(**{name: fields[name] for name in Run.__annotations__})
                self.parts = range(-(-self.run.count // self.run.part_size))
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{file} is damaged or not cwtorch's ({error!r}). Use another folder.") from error
        if version not in (1, FORMAT):
            raise InputError(f"{self.path} has format version {version}, and this is {FORMAT}. Upgrade cwtorch.")
        self._marks = {b"cwtorch.auditor": self.run.auditor.encode(), b"cwtorch.input": self.run.input.encode()}

    @classmethod
    def create(cls, path: Path, run: Run, restart: bool) -> "Folder":
        """Open the folder, which is begun for `run` if it holds none, or on a `restart`."""
        owned = [path / name for name in (PARTS, PICTURES, REPORT_FILE, AUDITOR_FILE)]
        if (path / RUN_FILE).exists():
            folder = cls(path)
            if not restart:
                return folder
            for each in owned:
                shutil.rmtree(each) if each.is_dir() else each.unlink(missing_ok=True)
        elif foreign := [each for each in owned if each.exists()]:
            raise InputError(f"{foreign[0]} exists and is not from an audit. Move it, or use another folder.")
        path.mkdir(parents=True, exist_ok=True)
        with writing(path / RUN_FILE) as draft:
            draft.write_text(json.dumps({"cwtorch_results": FORMAT, **asdict(run)}, indent=1) + "\n", encoding="utf-8")
        return cls(path)

    def locations(self) -> dict[str, str]:
        """Where the run found its pairs, as arguments of `Pairs`."""
        paths = self.run.pairs["paths"] if self.run.pairs else {}
        return {name: os.path.normpath(self.path.resolve() / path) for name, path in paths.items()}

    def file(self, part: int) -> Path:
        return self.path / PARTS / f"part-{part:06d}.parquet"

    def positions(self, part: int) -> range:
        return range(self.run.count)[part * self.run.part_size : (part + 1) * self.run.part_size]

    def finished(self) -> list[int]:
        return [part for part in self.parts if self.file(part).exists()]

    def write(self, part: int, rows: list[Row]) -> None:
        table = pa.Table.from_pylist(sorted(rows, key=lambda row: row["position"]), SCHEMA.with_metadata(self._marks))
        with writing(self.file(part)) as draft:
            pq.write_table(table, draft, write_page_checksum=True)

    def read(self, part: int, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
        file, remedy = self.file(part), "Delete it and run the audit again, which redoes only its pairs."
        try:
            with pq.ParquetFile(file, page_checksum_verification=True) as stored:
                table = stored.read(list(columns), use_threads=False)
        except (ValueError, OSError) as error:
            raise InputError(f"{file} is damaged ({error}). {remedy}") from error
        if not self._marks.items() <= (table.schema.metadata or {}).items() or len(table) != len(self.positions(part)):
            raise InputError(f"{file} comes from another run. {remedy}")
        for name in set(columns) - set(table.column_names):  # format 1 has fewer columns
            table = table.append_column(name, pa.nulls(len(table), SCHEMA.field(name).type))
        return table.select(list(columns))

    def tables(self, partial: bool, rows: int = 8192) -> Iterator[pa.Table]:
        """The finished rows in order, about `rows` at a time. Unless `partial`, the run must be complete."""
        parts = self.finished()
        if not partial and len(parts) < len(self.parts):
            done = sum(len(self.positions(part)) for part in parts)
            raise InputError(
                f"{self.path} holds {done:,} of {self.run.count:,} pairs. Run the audit again to finish it, or ask "
                "for what there is with --partial (partial=True in Python)."
            )
        step = max(rows // self.run.part_size, 1)
        for start in range(0, len(parts), step):
            yield pa.concat_tables(self.read(part) for part in parts[start : start + step])


def read_results(folder: PathLike, *, partial: bool = False) -> pd.DataFrame:
    """One row per pair, in the order of the input. `attrs` holds the threshold and the auditor's fingerprint.

    Raises:
        InputError: the folder is damaged, or the run is unfinished and `partial` is not set.
    """
    found = Folder(folder)
    table = pa.concat_tables([SCHEMA.empty_table(), *found.tables(partial)])
    frame: pd.DataFrame = table.to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
    frame.attrs.update(threshold=found.run.threshold, auditor=found.run.auditor)
    return frame


def export_csv(folder: PathLike, path: PathLike, *, partial: bool = False) -> None:
    """Write the results as UTF-8 CSV, in constant memory. Text that a spreadsheet would run gets a leading `'`."""
    tables = Folder(folder).tables(partial)
    with writing(Path(path)) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(SCHEMA.names)
        for table in tables:
            writer.writerows(zip(*(map(_cell, column.to_pylist()) for column in table.columns), strict=True))


def _cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", value):
        return f"'{value}"
    return value
