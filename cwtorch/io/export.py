"""Tables for spreadsheets, in which a user's text stays text."""

import csv
import json
import re
from collections.abc import Iterable
from typing import TextIO

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def spreadsheet_cell(value: object) -> object:
    """A list as JSON, and text that a spreadsheet would run with a leading `'`. A negative number is no formula.

    >>> spreadsheet_cell("=1+1"), spreadsheet_cell("-1.5"), spreadsheet_cell(["a"])
    ("'=1+1", '-1.5', '["a"]')
    """
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def write_csv(file: TextIO, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    """Write to a UTF-8 file that was opened with `newline=""`. None gives an empty cell."""
    file.write("\ufeff")  # without this mark, Excel takes the file to be in the system's code page
    writer = csv.writer(file)
    writer.writerow(map(spreadsheet_cell, header))
    writer.writerows(map(spreadsheet_cell, row) for row in rows)
