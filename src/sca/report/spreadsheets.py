"""Keeping users' text in a CSV file from being evaluated by a spreadsheet, with a leading apostrophe."""

import re

import pandas as pd

USER_TEXT_COLUMNS = ("group", "worst_group_raw", "prompt", "before", "after")
FORMULA_START = r"'*[=+\-@\t\r]"  # after any apostrophes, so that escaping can be undone


def _replace_prefixes(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    texts = table.filter(USER_TEXT_COLUMNS).select_dtypes(str)
    return table.assign(**{name: texts[name].str.replace(pattern, replacement, regex=True) for name in texts})


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with an apostrophe before each text in `USER_TEXT_COLUMNS` that starts as a formula does."""
    return _replace_prefixes(table, f"^({FORMULA_START})", r"'\1")


def _escape_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and re.match(FORMULA_START, value) else value


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV that is not read back, with every heading and text cell escaped."""
    return table.astype(object).map(_escape_cell).rename(columns=_escape_cell).to_csv(index=False)


def unescape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Undo `escape_formulas`."""
    return _replace_prefixes(table, f"^'({FORMULA_START})", r"\1")
