"""Plugins' tables as CSV in which every string is quoted, so that `007` reads back as text and 7 as a number."""

import csv
import math
import re
from io import StringIO
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sca.settings.errors import ScaError

QUOTED_FIELD = re.compile(r'(?:"[^"]*")+')


def flatten_labels(frame: Any, description: str) -> pd.DataFrame:
    """Return `frame` with its index as columns and one string as each column's name. `description` is for errors."""
    if not isinstance(frame, pd.DataFrame):
        raise ScaError(f"{description} must return a DataFrame, not a {type(frame).__name__}.")
    if any(frame.index.names) or not frame.index.equals(pd.RangeIndex(len(frame))):
        frame = frame.reset_index(allow_duplicates=True)
    levels = (label if isinstance(label, tuple) else (label,) for label in frame.columns)
    names = pd.Index(["_".join(str(part) for part in parts if part != "") for parts in levels], dtype=str)
    if names.has_duplicates:
        raise ScaError(f"{description} has two columns or index levels named {names[names.duplicated()][0]!r}.")
    return frame.set_axis(names, axis="columns")


def _convert_cell(value: Any, missing_value: float | None, location: str) -> Any:
    if pd.api.types.is_list_like(value):
        raise ScaError(
            f"{location} has a cell of type {type(value).__name__}, which a table cannot hold. "
            "Give each value its own row, as `DataFrame.explode` does."
        )
    if pd.isna(value):
        return missing_value
    return value if isinstance(value, Real | np.bool_) else str(value)


def write_typed_csv(frame: pd.DataFrame, path: Path, description: str) -> None:
    """Write the columns of `frame`. A missing value is an empty cell, and an empty string is `""`."""
    missing_value = math.nan if len(frame.columns) == 1 else None  # a lone empty cell would be a blank line
    columns = [f"the column {name!r} of {description}" for name in frame]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
        writer.writerow(frame.columns)
        for row in frame.itertuples(index=False, name=None):
            writer.writerow(
                _convert_cell(value, missing_value, location) for value, location in zip(row, columns, strict=True)
            )


def read_typed_csv(path: Path) -> pd.DataFrame:
    """Read the file that `write_typed_csv` wrote to `path`."""
    text = path.read_text(encoding="utf-8", newline="")
    if not text.strip():
        return pd.DataFrame()
    strings = pd.read_csv(StringIO(text), dtype=str, keep_default_na=False)
    # pandas ignores quotes when it infers a column's type, so it infers from a copy with each string masked.
    frame = pd.read_csv(StringIO(QUOTED_FIELD.sub("text", text)), low_memory=False)
    frame.columns = strings.columns
    for column in frame.select_dtypes("str"):
        frame[column] = strings[column].where(frame[column].notna())
    return frame
