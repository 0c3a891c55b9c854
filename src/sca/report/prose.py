"""The `Writeup` that a section returns, and formatters for its text. The templates escape all of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sca.report.intervals import MAX_SEED_COUNT
from sca.report.spreadsheets import format_csv

UNDEFINED = "undefined"
MAX_HEADLINE_NAME_COUNT = 3
MAX_EXPANDED_ROW_COUNT = 14


def format_number(value: Any, digits: int = 3, signed: bool = False) -> str:
    """Format `value` with `digits` decimals and a Unicode minus sign, or as "undefined" if it is NaN."""
    if pd.isna(value):
        return UNDEFINED
    sign = "+" if signed else ""
    rounded = round(value, digits) + 0.0  # the addition turns -0.0 into 0.0
    return f"{rounded:{sign}.{digits}f}".replace("-", "−")


def format_percent(value: Any) -> str:
    """Format the fraction `value` as an integer percentage."""
    return UNDEFINED if pd.isna(value) else f"{format_number(100 * value, 0)}%"


def format_exact_percent(value: float) -> str:
    """Format the fraction `value` as a percentage without rounding."""
    return f"{100 * value:.10g}%"


def format_range(values: pd.Series, digits: int = 2) -> str:
    """Format the range of `values`, with the number of NaN if some are: "0.41 to 0.48 (1 undefined)"."""
    bounds = " to ".join(dict.fromkeys(format_number(value, digits) for value in (values.min(), values.max())))
    undefined_count = int(values.isna().sum())
    return f"{bounds} ({undefined_count} {UNDEFINED})" if 0 < undefined_count < len(values) else bounds


def format_interval(estimate: Any, low: Any, high: Any, digits: int = 3, signed: bool = True) -> str:
    """Format `estimate` with its interval: "+0.010 (−0.002 to 0.022)"."""
    value = format_number(estimate, digits, signed)
    if pd.isna(low):
        return value
    return f"{value} ({format_number(low, digits)}\u00a0to\u00a0{format_number(high, digits)})"


def format_differences(rows: pd.DataFrame, prefix: str = "") -> list[str]:
    """Format the interval in each of `rows`: the columns `difference`, `low` and `high`, each after `prefix`."""
    columns = [f"{prefix}{name}" for name in ("difference", "low", "high")]
    return [format_interval(*row) for row in rows[columns].itertuples(index=False)]


def format_rates(rows: pd.DataFrame) -> list[str]:
    """Format `count` out of `n` in each of `rows`, with the rate's `low` and `high`: "2 of 3 (21% to 94%)"."""
    return [
        f"{count} of {n} ({format_percent(low)} to {format_percent(high)})" if n else UNDEFINED
        for count, n, low, high in rows[["count", "n", "low", "high"]].itertuples(index=False)
    ]


def format_counts(counts: pd.Series, totals: pd.Series) -> pd.Series:
    """Format each of `counts` with its total: "2 of 3"."""
    return counts.astype(str) + " of " + totals.astype(str)


def format_list(names: Iterable[Any]) -> str:
    """Join `names`: "a, b and c"."""
    *leading, last = [str(name) for name in names] or ["none"]
    return f"{', '.join(leading)} and {last}" if leading else last


def format_names(names: Iterable[Any]) -> str:
    """Join the distinct `names` of conditions, ops or edits, each in backticks."""
    return format_list(f"`{name}`" for name in dict.fromkeys(names))


def format_by_condition(texts: Mapping[Any, str]) -> str:
    """Join `texts`, which is keyed by condition: "0.1 with `a` and 0.2 with `b`"."""
    return format_list(f"{text} with `{name}`" for name, text in texts.items())


def format_subset(names: Iterable[Any], all_names: Iterable[Any]) -> str:
    """Join `names`, or abbreviate nearly `all_names` as "all 9 conditions" or "every condition but `a`"."""
    distinct = list(dict.fromkeys(names))
    other_names = [name for name in dict.fromkeys(all_names) if name not in distinct]
    if len(distinct) <= 4 or len(other_names) > 2:
        return format_names(distinct)
    return f"every condition but {format_names(other_names)}" if other_names else f"all {len(distinct)} conditions"


def format_few_names(names: Iterable[Any], noun: str = "condition") -> str:
    """Join the distinct `names`, or count them if they are too many for a headline: "5 conditions"."""
    distinct = list(dict.fromkeys(names))
    return format_names(distinct) if len(distinct) <= MAX_HEADLINE_NAME_COUNT else format_count(len(distinct), noun)


def describe_used_runs(comparisons: pd.DataFrame, runs: pd.DataFrame) -> str:
    """Return a sentence on the conditions of which `comparisons` use only some `runs`, or "" if there are none.

    `comparisons` has a row per interval, whose `n` runs are of `condition` and whose `n_other` are of `baseline`.
    """
    if comparisons.empty:
        return ""
    sides = [comparisons.set_index("condition")["n"], comparisons.set_index("baseline")["n_other"]]
    counts = pd.DataFrame({"used": pd.concat(sides).groupby(level=0, sort=False).min()})
    counts["total"] = runs["condition"].value_counts()
    groups = counts[counts["used"] < counts["total"]].groupby(["used", "total"], sort=False)
    clauses = [f"{used:.0f} of the {total} runs of {format_few_names(rows.index)}" for (used, total), rows in groups]
    return f"Differences use only {format_list(clauses)}." if clauses else ""


def join_sentences(*sentences: object) -> str:
    """Join the nonempty `sentences` with spaces."""
    return " ".join(str(sentence) for sentence in sentences if sentence)


def format_run_count(count: int, total: int) -> str:
    """Format `count` out of `total`: "all 6 runs", "2 of 6 runs" or "none of the 6 runs"."""
    if total == 1:
        return "the one run" if count else "no run"
    if count in (0, total):
        return f"all {total} runs" if count else f"none of the {total} runs"
    return f"{count} of {total} runs"


def recommend_seeds(seed_counts: pd.Series, subject: str) -> list[str]:
    """Return sentences on how many seeds would resolve `subject`. `seed_counts` is indexed by condition."""
    sentences = []
    feasible = seed_counts[np.isfinite(seed_counts.astype(float))].sort_values()
    infeasible = seed_counts.index[seed_counts == np.inf]
    unknown = seed_counts.index[seed_counts.isna()]
    if len(feasible):
        clauses = format_list(f"{seeds:.0f} for `{name}`" for name, seeds in feasible.items())
        sentences.append(f"Seeds needed to show {subject}, if it is as large as it looks here: about {clauses}.")
    if len(infeasible):
        sentences.append(
            f"For {format_names(infeasible)}, {subject} looks too small for even {MAX_SEED_COUNT} seeds to show."
        )
    if len(unknown):
        sentences.append(
            f"For {format_names(unknown)}, {subject} needs at least two seeds before its noise can be judged."
        )
    return sentences


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: "1 run", "2 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) or pd.isna(value):
        return format_number(value)
    return str(value)


@dataclass(frozen=True)
class Table:
    """A table whose cells are formatted for the page."""

    caption: str
    source: str  # the name of its file in tables/
    headings: list[str]
    rows: list[list[str]]
    collapsed: bool
    csv: str  # the same cells, with numbers unrounded


def format_table(
    caption: str, source: str, frame: pd.DataFrame, headings: Mapping[str, str], collapsed: bool | None = None
) -> Table:
    """Format the columns of `frame` that `headings` names. `source` is the table that they are computed from.

    By default, it is `collapsed` if it is long.
    """
    rows = [[_format_cell(row[name]) for name in headings] for row in frame.to_dict("records")]
    csv = format_csv(frame[list(headings)].set_axis(list(headings.values()), axis="columns"))
    return Table(
        caption,
        source,
        list(headings.values()),
        rows,
        len(rows) > MAX_EXPANDED_ROW_COUNT if collapsed is None else collapsed,
        csv,
    )


@dataclass(frozen=True)
class Writeup:
    """The text of a section. Every field is optional, and a name in backticks is displayed as code."""

    finding: str = ""  # follows the headline, and ends the report's answer if that has room for it
    headline: str = ""  # the verdict in plain words, which is displayed while the section is collapsed
    caveat: str = ""  # the runs that the headline does not use; displayed with it
    question: str = ""
    rule: str = ""
    paragraphs: list[str] = field(default_factory=list)  # displayed before the figures
    more: list[str] = field(default_factory=list)  # sentences displayed after the figures
    points: list[str] = field(default_factory=list)  # list items displayed after `more`
    captions: dict[str, str] = field(default_factory=dict)  # by figure name
    tables: list[Table] = field(default_factory=list)
    verdict: str = ""  # of a rule that was fixed in advance
    # Points for the section on limits:
    leaves_open: list[str] = field(default_factory=list)
    would_settle: list[str] = field(default_factory=list)
    widget: tuple[str, Any] | None = None  # (template name, its `data`)
