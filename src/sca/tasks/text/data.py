"""Reading a file of texts."""

import csv
import re
from pathlib import Path

import pandas as pd
import pyarrow.parquet

from sca.settings.errors import ScaError, describe_unknown, prefix_errors
from sca.tasks.text.settings.recipe import TaskConfig
from sca.tasks.text.settings.sources import (
    FORTUNE_DIRECTORIES,
    MAX_FILE_BYTES,
    hash_data,
    list_fortune_files,
)

MAX_ROW_COUNT = 2_000_000
SEPARATORS = ",;\t|"


def read_fortunes(directory: Path) -> pd.DataFrame:
    """Return the `text` of each fortune under `directory`, without its attribution, and its language as `group`."""
    languages = list_fortune_files(directory.absolute())
    if set(languages.values()) != set(FORTUNE_DIRECTORIES):
        raise ScaError(
            f"{directory} is not a directory of English, Spanish and German fortunes. Install Debian's fortunes, "
            "fortunes-es and fortunes-de, or give a file of your own texts."
        )
    rows = []
    for path, language in languages.items():
        for fortune in path.read_text(encoding="utf-8", errors="replace").split("\n%\n"):
            text = re.split(r"\n\s+-- ", fortune)[0]
            rows.append((" ".join(text.split()), language))
    return pd.DataFrame(rows, columns=["text", "group"])


def _read_csv(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        header = next(filter(str.strip, file), "")
    csv.field_size_limit(MAX_FILE_BYTES)
    # Only this engine refuses a stray quote. With a header, pandas would take an extra field as the index.
    cells = pd.read_csv(
        path,
        sep=max(SEPARATORS, key=header.count),
        engine="python",
        header=None,
        dtype=str,
        keep_default_na=False,
        skipinitialspace=True,
        encoding="utf-8-sig",
        nrows=MAX_ROW_COUNT + 2,
    )
    return cells.iloc[1:].set_axis(cells.iloc[0], axis="columns")


def _read_file(path: Path) -> pd.DataFrame:
    """Return the columns of the file at `path`, with rows numbered from 1."""
    try:
        match path.suffix.lower():
            case ".parquet":
                _check_row_count(pyarrow.parquet.read_metadata(path).num_rows, path)
                table = pd.read_parquet(path)
            case ".jsonl":
                table = pd.read_json(path, lines=True, dtype=False, encoding="utf-8-sig", nrows=MAX_ROW_COUNT + 1)
            case _:
                table = _read_csv(path)
    except ScaError:
        raise
    except UnicodeError:
        raise ScaError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ScaError(
            f"{path} is not valid CSV: {str(error).strip()}. Put a text that has a separator, a quote or a line break "
            'in "quotes", and double each quote within it.'
        ) from None
    except (ValueError, TypeError) as error:
        raise ScaError(f"{path} cannot be read as {path.suffix[1:].upper()}: {error}") from None
    _check_row_count(len(table), path)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1))


def _check_row_count(row_count: int, path: Path) -> None:
    if row_count > MAX_ROW_COUNT:
        raise ScaError(f"{path} has more than the limit of {MAX_ROW_COUNT:,} rows; give a sample of it.")


def _select_column(table: pd.DataFrame, setting: str, name: str) -> pd.Series:
    """Return the column `name`, in any letter case, as stripped text. A missing value is ""."""
    names = [str(column).strip().casefold() for column in table.columns]
    match_count = names.count(name.casefold())
    if match_count == 0:
        raise ScaError(f"task.{setting}: {describe_unknown('column', name, names)}")
    if match_count > 1:
        raise ScaError(f"task.{setting}: expected one column called {name!r}, got {match_count}.")
    column = table.iloc[:, names.index(name.casefold())]
    if column.dtype == object and column.map(pd.api.types.is_list_like).any():
        raise ScaError(f"task.{setting}: expected text in the column {name!r}, got lists or mappings.")
    # `convert_dtypes` restores the integers that a missing value has turned into floats.
    return column.convert_dtypes().astype(str).fillna("").str.strip()


def _check_groups(table: pd.DataFrame, path: Path) -> None:
    ungrouped_rows = table.index[table["group"] == ""]
    if len(ungrouped_rows):
        raise ScaError(f"text number {ungrouped_rows[0]} of {path} has no group.")
    names = table["group"].drop_duplicates()
    variants = names[names.str.casefold().duplicated(keep=False)].sort_values(key=lambda names: names.str.casefold())
    if len(variants):
        first, second = variants.head(2)
        raise ScaError(f"the groups {first!r} and {second!r} of {path} differ only in letter case; spell them alike.")


def read_texts(path: Path, text_column: str = "text", group_column: str = "group") -> pd.DataFrame:
    """Return the `text`, `group` and `exclusion` of each row that is not blank, by its number from 1.

    `exclusion` is `empty`, `duplicate` or missing. A duplicate differs from an earlier text only in letter case,
    spacing or Unicode form. Leaving it out keeps copies from being on both sides of the split.
    """
    with prefix_errors("task.data_file: "):
        columns = _read_file(path) if path.suffix else read_fortunes(path)
    texts = _select_column(columns, "text_column", text_column)
    groups = _select_column(columns, "group_column", group_column)
    table = pd.DataFrame({"text": texts, "group": groups})[(texts != "") | (groups != "")]
    with prefix_errors("task.data_file: "):
        _check_groups(table, path)
    canonical_texts = table["text"].str.normalize("NFKC").str.casefold().str.replace(r"\s+", " ", regex=True)
    exclusion = pd.Series(None, table.index, str).mask(canonical_texts.duplicated(), "duplicate")
    # With the dtype `object`, selecting a batch's rows takes a time that does not grow with the table.
    return table.assign(text=table["text"].astype(object), exclusion=exclusion.mask(table["text"] == "", "empty"))


def read_examples(task: TaskConfig) -> pd.DataFrame:
    """Return `read_texts` for the file of `task`, if that still has the contents that its keys describe."""
    if not task.data_file:
        raise ScaError("task.data_file: a checkpoint does not store the path of its texts, so they cannot be read.")
    table = read_texts(task.data_file, task.text_column, task.group_column)
    if hash_data(task.data_file) != task.data_hash:
        raise ScaError(f"task.data_file: {task.data_file} changed after the settings were read; run the call again.")
    return table
