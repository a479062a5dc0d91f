"""Reads CSV, Parquet and JSON Lines tables, as people and spreadsheets save them.

Cells stay text until a caller asks for `numbers`, so `0007` keeps its zeros and `None` is a level.
"""

import csv
import io
import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cwtorch.errors import InputError
from cwtorch.io.labels import key
from cwtorch.wording import first_few

_MISSING = frozenset({"", "na", "n/a", "nan", "null", "#n/a", "<na>"})
_SUMMARIES = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})
_HEAD_ROWS = 100  # searched for the separator and the header
_BLOCK_CELLS = 8192
_NUMBER = r"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)(?:{mark}[0-9]*)?|{mark}[0-9]+)"
_SPELLINGS = {
    mark: re.compile(_NUMBER.format(mark=re.escape(mark), group=group) + r"(?:[eE][+-]?[0-9]+)?")
    for mark, group in (".,", ",.")
}


class MissingColumnError(InputError):
    """A table lacks a column that was asked for."""


def read_table(path: str | os.PathLike[str], columns: Sequence[str] = ()) -> pd.DataFrame:
    """Read a table whose cells are all stripped text, with `""` for an empty one.

    The suffix picks the format: `.parquet` or `.pq`, `.jsonl` or `.ndjson`, and otherwise UTF-8 text
    separated by commas, semicolons, tabs or bars. Blank rows, titles above the header and totals below are left out.
    The index is each row's line in the file (its position from 1, for Parquet). `attrs["levels"]` holds
    the order of Parquet's ordered categorical columns. Its columns of bytes, such as images, are not loaded:
    their cells are empty, and `attrs["binary"]` names them.

    Args:
        columns: names that the table must have, as `find_column` matches them. They also mark the header.

    Raises:
        InputError: the file is not such a table, has no rows, or lacks one of `columns`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save the sheet as CSV UTF-8 and pass that file.")
    if suffix in (".parquet", ".pq"):
        table = _parquet(path)
    elif suffix in (".jsonl", ".ndjson"):
        table = _json_lines(path)
    else:
        table = _delimited(path, columns)
    if table.empty:
        raise InputError(f"{path} has no rows of data. Pass a table with a header and at least one row.")
    table.attrs["path"] = str(path)
    for name in columns:
        column(table, name)
    return table


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """The label of the column spelled `name`, or else of the one with its `key`; None if there is none."""
    labels: list[str] = list(table.columns)
    found = [label for label in labels if label == name] or [x for x in labels if key(x) == key(name)]
    if len(found) > 1:
        raise InputError(f"{_source(table)} has {len(found)} columns named {name!r}. Rename all but one.")
    return found[0] if found else None


def column(table: pd.DataFrame, name: str) -> "pd.Series[str]":
    """The column that `find_column` finds. Raises `InputError`, listing the columns, if there is none."""
    label = find_column(table, name)
    if label is None:
        raise MissingColumnError(
            f"{_source(table)} has no column {name!r}. Its columns are {first_few(table.columns, 30)}."
        )
    return table[label]


def missing(cells: "pd.Series[str]") -> NDArray[np.bool_]:
    """Which cells are empty or say NA, N/A, NaN, null or #N/A, in any case. `None` is not missing."""
    absent = cells.isna() | cells.astype(str).str.strip().str.lower().isin(_MISSING)
    return np.asarray(absent, dtype=bool)


def numbers(table: pd.DataFrame, name: str) -> NDArray[np.float64]:
    """A column as finite numbers, with NaN where a cell is `missing`.

    Decimal commas and thousands marks are read where the column, or else the table, shows which is meant.

    >>> numbers(pd.DataFrame({"dose": ["1,5", "NA", "1.200,25"]}), "Dose").tolist()
    [1.5, nan, 1200.25]

    Raises:
        InputError: a cell is no number, or could be two. The message names the column and the rows.
    """
    cells = column(table, name)
    present = ~missing(cells)
    codes, distinct = pd.factorize(cells[present].astype(str))
    spellings = distinct.tolist()
    readings = {mark: np.array([_number(text, mark) for text in spellings]) for mark in ".,"}
    point, comma = readings["."], readings[","]

    def refuse(bad: NDArray[np.bool_], cause: str) -> InputError:
        rows = some_rows(cells[present][bad[codes]])
        return InputError(f"column {cells.name!r} of {_source(table)}, {rows}: {cause}")

    if (bad := np.isnan(point) & np.isnan(comma)).any():
        raise refuse(bad, "not a finite number. Correct such cells, or leave them empty.")
    marks = [mark for mark, values in readings.items() if not np.isnan(values).any()]
    if not marks:
        raise refuse(np.isnan(point), "decimal commas among decimal points. Use one decimal mark.")
    if len(marks) == 2 and (point != comma).any():
        marks = _decimal_marks(table, spellings)
        if len(marks) != 1:
            raise refuse(point != comma, "decimals or thousands? Save the column with no thousands mark.")
    values = np.full(len(cells), np.nan)
    values[present] = readings[marks[0]][codes]
    return values


def some_rows(cells: "pd.Series[str]") -> str:
    """The first few of these cells with their rows, for a message."""
    rows = [f"{row} ({str(text)[:40]!r})" for row, text in islice(cells.items(), 3)]
    return f"{'rows' if len(cells) > 1 else 'row'} {first_few(rows, show=str, total=len(cells))}"


def _source(table: pd.DataFrame) -> str:
    return str(table.attrs.get("path", "the table"))


def _number(text: str, mark: str) -> float:
    text = unicodedata.normalize("NFKC", text).replace("−", "-").strip()
    if not _SPELLINGS[mark].fullmatch(text):
        return np.nan
    digits = text.replace(",", "") if mark == "." else text.replace(".", "").replace(",", ".")
    value = float(digits.replace(" ", "").replace("'", ""))
    return value if math.isfinite(value) else np.nan


def _decimal_marks(table: pd.DataFrame, spellings: Iterable[str]) -> list[str]:
    """The marks that may be decimal, for a column whose cells all look like 1.234 or all like 1,234."""
    if table.attrs.get("separator") != ";" and not any("," in text for text in spellings):
        return ["."]
    texts = {str(text) for text in table.head(1000).to_numpy().ravel()}
    readable = {tuple(mark for mark in ".," if not np.isnan(_number(text, mark))) for text in texts}
    return [marks[0] for marks in readable if len(marks) == 1]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def _parquet(path: Path) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def holds_bytes(kind: Any) -> bool:
        nested = any(holds_bytes(kind.field(k).type) for k in range(kind.num_fields))
        return nested or kind in (pa.binary(), pa.large_binary(), pa.binary_view())

    try:
        schema = pq.read_schema(path)
        binary = [field.name for field in schema if holds_bytes(field.type)]
        light = [name for name in schema.names if name not in binary]
        typed = pq.read_table(path, columns=light, use_pandas_metadata=True).to_pandas()
    except ValueError as error:
        raise InputError(f"{path} is damaged or not Parquet ({error}). Export it again.") from error
    if any(name is not None and name not in typed.columns for name in typed.index.names):
        typed = typed.reset_index()
    cells, levels = {}, {}
    for label, values in typed.items():
        name = str(label).strip()
        texts = [str(value).strip() for value in values.astype(object)]
        cells[name] = np.where(values.isna(), "", np.array(texts, dtype=object))
        if isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.ordered:
            levels[name] = [str(level).strip() for level in values.dtype.categories]
    table = pd.DataFrame(cells, index=pd.RangeIndex(1, len(typed) + 1), dtype=str)
    table[binary] = ""
    table.attrs.update(levels=levels, binary=binary)
    return table


def _json_lines(path: Path) -> pd.DataFrame:
    records = {}
    for line, text in enumerate(_text(path).split("\n"), 1):
        if not text.strip():
            continue
        remedy = "Write one JSON object on each line."
        try:
            record = json.loads(text, parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not JSON ({error}). {remedy}") from error
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: not an object. {remedy}")
        records[line] = {name.strip(): "" if x is None else str(x).strip() for name, x in record.items()}
    return pd.DataFrame(list(records.values()), index=list(records), dtype=str).fillna("")


def _rows(file: io.StringIO, separator: str, strict: bool) -> Iterable[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line and without its trailing blank cells. Cells are not stripped."""
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"line {line}: {error}. Check the quotation marks there.") from error


def _layout(file: io.StringIO, separator: str, columns: Sequence[str]) -> tuple[tuple[bool, int, int], int]:
    """How well `separator` fits the first rows (more is better), and which row is then the header."""
    head = [cells for _, cells in islice(_rows(file, separator, strict=False), _HEAD_ROWS)]
    if not head:
        return (False, 0, 0), 0
    widths = Counter(len(cells) for cells in head)
    width = max(widths, key=lambda width: (widths[width], width))
    wanted = {key(name) for name in columns}
    named = [k for k, cells in enumerate(head) if wanted and wanted <= set(map(key, cells))]
    header = named[0] if named else next(k for k, cells in enumerate(head) if len(cells) >= width)
    fitting = sum(1 < len(cells) <= len(head[header]) for cells in head[header:])
    return (bool(named), fitting, width), header


def _body(rows: Iterable[tuple[int, list[str]]], width: int, separator: str) -> pd.DataFrame:
    """The rows' stripped cells, by line. They move to Arrow a block at a time, since many Python objects are slow."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lines, blocks, cells = [], [], []
    for line, row in rows:
        if len(row) > width:
            raise InputError(
                f"line {line}: {len(row)} cells under a header of {width}. "
                f"Name every column, and quote cells that hold {separator!r}."
            )
        lines.append(line)
        cells += row if len(row) == width else row + [""] * (width - len(row))
        if len(cells) >= _BLOCK_CELLS:
            blocks.append(pa.array(cells, pa.large_string()))
            cells = []
    flat = pc.utf8_trim_whitespace(pa.concat_arrays([*blocks, pa.array(cells, pa.large_string())]))
    columns = [flat.take(np.arange(place, len(flat), width)).to_pandas().array for place in range(width)]
    return pd.DataFrame(dict(enumerate(columns)), np.array(lines), dtype=str)


def _delimited(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    text = _text(path)
    if fenced := re.fullmatch(r"(?s)(\s*)```\w* *(\n.*\n)```\s*", text):  # as pasted from Markdown
        text = fenced[1] + fenced[2]
    file = io.StringIO(re.sub(r"\Asep=.(?=\n)", "", re.sub(r'(?m)" +$', '"', text)))
    layouts = {separator: _layout(file, separator, columns) for separator in ",;\t|"}
    separator = max(layouts, key=lambda separator: layouts[separator][0])
    rows = islice(_rows(file, separator, strict=True), layouts[separator][1], None)
    try:
        header = [name.strip() for name in next(rows, (0, []))[1]]
        table = _body(rows, len(header), separator).set_axis(header, axis=1)
    except InputError as error:
        raise InputError(f"{path}, {error}") from error
    table.attrs["separator"] = separator
    while len(table) > 2 and _ends_with_summary(table):
        table = table.iloc[:-1]
    return table.loc[:, (table.columns != "") | (table != "").any().to_numpy()]


def _ends_with_summary(table: pd.DataFrame) -> bool:
    """Whether the last row is a word such as Total, and then cells of which one is its column's sum or mean."""
    filled = [(place, cell) for place, cell in enumerate(table.iloc[-1]) if cell]
    place, label = filled[0]
    if key(label).rstrip(":") not in _SUMMARIES or (table.iloc[:, place] == label).sum() > 1:
        return False
    units = table[[key(cell).rstrip(":") not in _SUMMARIES for cell in table.iloc[:, place]]]
    for mark in ".,":
        for place, cell in filled[1:]:
            values = pd.Series([_number(text, mark) for text in units.iloc[:, place]], dtype=float)
            summary = values.mean() if key(label).startswith(("mean", "average")) else values.sum()
            if np.isclose(_number(cell, mark), summary, rtol=0.01, atol=0):
                return True
    return False
