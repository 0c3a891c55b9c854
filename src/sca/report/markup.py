"""A table as LaTeX or Markdown, with each estimate beside its interval, and all text escaped."""

import re
from typing import Any

import numpy as np
import pandas as pd

from sca.report.prose import format_interval, format_number, format_percent, format_rates
from sca.report.results import Results

MISSING = "–"
MAX_UNBROKEN_ROW_COUNT = 45  # a longer LaTeX table breaks across pages
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`'"}  # which `\\` would consume, or would form a ligature
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "\u00a0": "~"}
    # The symbols in sca's own tables, which pdfLaTeX lacks:
    | {"−": "$-$", "α": r"$\alpha$", "Δ": r"$\Delta$", "⏎": r"$\hookleftarrow$", "≥": r"$\geq$", "≤": r"$\leq$"}
)


def _join_lines(text: Any) -> str:
    return re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", str(text))


def escape_latex(text: Any) -> str:
    """Return LaTeX that displays `text` literally, on one line."""
    return re.sub("-(?=-)", "-{}", _join_lines(text).translate(LATEX_ESCAPES))  # `--` would be a dash


def escape_markdown(text: Any) -> str:
    """Return Markdown that displays `text` literally, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", _join_lines(text))


def _count_decimals(values: pd.Series) -> int:
    """Return 0 for whole numbers, and otherwise at least 3: enough for two significant digits of the median."""
    magnitudes = values[np.isfinite(values) & (values != 0)].abs()
    if (magnitudes % 1 == 0).all():
        return 0
    return int(np.clip(1 - np.floor(np.log10(magnitudes.median())), 3, 8))


def _format_column(values: pd.Series) -> pd.Series:
    decimals = _count_decimals(values) if pd.api.types.is_float_dtype(values) else 3

    def format_cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            is_p_value = values.name in ("p", "fisher_p") and value < 0.001
            return "< 0.001" if is_p_value else format_number(value, decimals)
        return str(value)

    return values.astype(object).map(format_cell, na_action="ignore").fillna(MISSING)


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each value as text."""
    return pd.DataFrame({name: _format_column(values) for name, values in table.items()})


def format_with_intervals(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Return a built-in `table` as text under the report's headings. `low` and `high` join their estimate's cell."""
    cells = format_cells(table)
    headings = results.get_headings(table)
    for prefix in (name.removesuffix("low") for name in table if re.fullmatch("(.+_)?low", name)):
        bounds = [f"{prefix}low", f"{prefix}high"]
        candidates = (f"{prefix}difference", prefix.removesuffix("_"), f"{prefix}count")
        estimate = next((name for name in candidates if name in table), None)
        if not estimate:
            continue
        if estimate == "count":
            texts = format_rates(table)
            cells = cells.drop(columns="n")
        else:
            rows = table[[estimate, *bounds]].astype(float)
            decimals = max(3, _count_decimals(rows[estimate]))
            is_signed = estimate.endswith("difference")
            texts = [format_interval(value, low, high, decimals, is_signed) for value, low, high in rows.to_numpy()]
        cells[estimate] = pd.Series(texts, table.index).where(table[estimate].notna(), MISSING)
        cells = cells.drop(columns=bounds)
        headings[estimate] += f" ({format_percent(results.gates.confidence)} CI)"
    if "n_other" in cells and cells["n_other"].equals(cells["n"]):
        cells = cells.drop(columns="n_other")
    cells = cells.drop(columns="seeds_needed", errors="ignore")  # which plans an experiment, and reports none
    if "measure" in cells:
        headings["control"] = "baseline"
        cells["measure"] = cells["measure"].map(results.get_heading)
    return cells.set_axis([headings[name] for name in cells], axis="columns")


def _list_alignments(cells: pd.DataFrame) -> list[str]:
    is_numeric = (values.str.fullmatch(rf"[<+−-]? ?[\d.]+|inf|{MISSING}").all() for _, values in cells.items())
    return ["right" if value else "left" for value in is_numeric]


def render_markdown_table(cells: pd.DataFrame) -> str:
    """Return the text `cells` as a pipe table."""
    escaped = cells.map(escape_markdown).rename(columns=escape_markdown)
    alignments = _list_alignments(cells) if len(cells) else None
    return f"{escaped.to_markdown(index=False, disable_numparse=True, colalign=alignments)}\n"


def render_latex_table(cells: pd.DataFrame) -> str:
    """Return the text `cells` as a `tabular` or a `longtable`, after a comment that names the packages it needs."""
    if cells.columns.empty:
        return "% This table has no columns.\n"
    is_long = len(cells) > MAX_UNBROKEN_ROW_COUNT
    styler = cells.style.format(escape_latex).format_index(escape_latex, axis="columns").hide()
    column_format = "".join(alignment[0] for alignment in _list_alignments(cells))
    body = styler.to_latex(column_format=column_format, hrules=True, environment="longtable" if is_long else None)
    return f"% Needs \\usepackage{{{'booktabs,longtable' if is_long else 'booktabs'}}}\n{body}"
