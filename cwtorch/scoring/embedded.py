"""Image bytes inside Parquet files, read a few rows at a time."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

_ROWS = 16


class Embedded:
    """A cursor over the rows of `files`. Reading in order is cheap, and never loads a whole row group.

    `columns` maps a field to a column of bytes, or of `{"bytes", "path"}` as Hugging Face stores images.
    """

    def __init__(self, files: Sequence[Path], lengths: Sequence[int], columns: Mapping[str, str]) -> None:
        self.columns = dict(columns)
        self._files, self._starts = [os.path.abspath(file) for file in files], [0, *accumulate(lengths)]
        self._cursor: _Cursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cursor": None}

    def cell(self, name: str, index: int) -> bytes | str | None:
        """The bytes of an image, or else its path, or None."""
        file = bisect_right(self._starts, index) - 1
        row, cursor, self._cursor = index - self._starts[file], self._cursor, None  # a failed read drops the cursor
        if cursor is None or cursor.owner != (os.getpid(), self._files[file]):
            cursor = _Cursor(self._files[file], sorted(set(self.columns.values())))
        value = cursor.cell(self.columns[name], row)
        self._cursor = cursor
        found: bytes | str | None = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
        return found


class _Cursor:
    def __init__(self, path: str, columns: list[str]) -> None:
        self.owner, self._columns = (os.getpid(), path), columns
        self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups))
        self._groups = [0, *accumulate(sizes)]
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._first = self._next = self._end = 0

    def cell(self, column: str, row: int) -> Any:
        if not self._first <= row < self._end:
            group = bisect_right(self._groups, row) - 1
            self._batches = self._file.iter_batches(_ROWS, [group], self._columns, use_threads=False)
            self._next, self._end = self._groups[group : group + 2]
        while row >= self._next:
            self._batch = next(self._batches)
            self._first, self._next = self._next, self._next + len(self._batch)
        return self._batch[column][row - self._first].as_py()
