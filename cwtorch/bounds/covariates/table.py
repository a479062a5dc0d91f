"""Covariates as users have them, turned into numbers. What the numbers mean is learned from training rows alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cwtorch import states
from cwtorch.bounds import inputs
from cwtorch.bounds.inputs import Floats, Ints
from cwtorch.errors import InputError

MAX_LEVELS = 100
"""Of a text column, only this many of the most frequent values get an indicator."""

LEAST_LEVEL_COUNT = 3


@dataclass(frozen=True, eq=False)
class Covariates:
    """N rows of covariates.

    Attributes:
        numbers: (N,D) with NaN where a value is missing.
        codes: (N,C) a number for each value of the text and categorical columns. Missing is one more value.
    """

    numbers: Floats
    codes: Ints

    def encode(self, train: Ints, test: Ints) -> Floats:
        """The rows `train` and then `test`, with gaps filled by the mean, and indicators of gaps and of each level."""
        rows, count = np.concatenate([train, test]), len(train)
        numbers = self.numbers[rows]
        gaps = np.isnan(numbers)
        parts = [numbers]
        if gaps.any():
            means = np.nansum(numbers[:count], 0) / (~gaps[:count]).sum(0).clip(min=1)
            parts = [np.where(gaps, means, numbers), gaps[:, gaps[:count].any(0)]]
        for codes in self.codes[rows].T:
            levels, first, counts = np.unique(codes[:count], return_index=True, return_counts=True)
            frequent = np.lexsort((first, -counts))[:MAX_LEVELS]
            parts.append(codes[:, None] == levels[frequent[counts[frequent] >= LEAST_LEVEL_COUNT]])
        return np.concatenate(parts, axis=1, dtype=np.float64)


def read_covariates(covariates: Any, rows: int) -> Covariates:
    """A DataFrame, a Series, an array (N,...) whose other dimensions are flattened, or None."""
    if covariates is None:
        return Covariates(np.zeros((rows, 0)), np.zeros((rows, 0), np.int64))
    if states.is_pandas(covariates) or (isinstance(covariates, np.ndarray) and covariates.dtype.kind in "OUS"):
        table = _from_frame(covariates)
    else:
        numbers = np.atleast_1d(inputs.array("covariates", covariates)).astype(np.float64, copy=False)
        table = Covariates(numbers.reshape(len(numbers), numbers[:1].size), np.zeros((len(numbers), 0), np.int64))
    if len(table.numbers) != rows:
        raise InputError(f"covariates has {len(table.numbers)} rows and treatment {rows}. Pass one row for each unit.")
    remedy = "Pass finite numbers, and NaN for a missing one."
    inputs.refuse_entries("the numeric covariates", table.numbers, np.isinf(table.numbers), remedy)
    return table


def label_codes(name: str, labels: Any) -> Ints:
    """(N,) the labels numbered by first appearance, and −1 where one is missing."""
    import pandas as pd

    try:
        return pd.Series(labels).factorize()[0].astype(np.int64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} does not hold one label for each unit ({error}).") from error


def _from_frame(covariates: Any) -> Covariates:
    import pandas as pd

    frame, numbers, codes = pd.DataFrame(covariates), [], []
    for name, column in frame.items():
        values = _as_numbers(column)
        if not np.isnan(values).all():
            numbers.append(values)
        # A column of numerals may hold a few words, such as "n/a", so each cell is a number or a label by itself.
        if (labels := np.isnan(values) & column.notna().to_numpy()).any():
            codes.append(np.where(labels, label_codes(f"the covariate {name!r}", column), -1))
    return Covariates(
        np.array(numbers, np.float64).reshape(len(numbers), len(frame)).T,
        np.array(codes, np.int64).reshape(len(codes), len(frame)).T,
    )


def _as_numbers(column: Any) -> Floats:
    """Numbers, numerals, dates and ordered categories as floats, and NaN for any other cell."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.where(column.notna() & column.dtype.ordered, column.cat.codes, np.nan)
    if pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = pd.to_datetime(column, utc=True)
    return np.where(column.isna(), np.nan, pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan))
