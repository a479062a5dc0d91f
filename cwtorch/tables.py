"""Read a table as the commands do."""

from cwtorch.io.labels import key
from cwtorch.io.tables import column, find_column, missing, numbers, read_table, some_rows

__all__ = ["column", "find_column", "key", "missing", "numbers", "read_table", "some_rows"]
