"""Our values and recipe, compared with those that the original authors published."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sca.report.intervals import compute_wilson_interval
from sca.report.prose import (
    Writeup,
    format_count,
    format_list,
    format_names,
    format_number,
    format_table,
    join_sentences,
)
from sca.report.results import Results
from sca.settings import components
from sca.tasks.colour.analyses.published_recipe import load_published_values

COLUMNS = ["measure", "condition", "at", "published", "ours", "low", "high", "tolerance", "agreement"]
COLUMNS += ["our_count", "against", "published_effect", "our_effect"]
HEADINGS = {
    "condition": "condition",
    "at": "",
    "published": "published",
    "ours": "ours",
    "range": "ours, range",
    "agreement": "agreement",
}
EFFECT_PHRASES = {"lower": "smaller", "higher": "larger", "agrees": "about the same"}


def judge_agreement(low: float, high: float, published: tuple[float, float], tolerance: float) -> str:
    """Compare the range from `low` to `high`, widened by `tolerance`, with the `published` range."""
    if np.isnan(low):
        return "undefined"
    if low - tolerance > published[1]:
        return "higher"
    return "lower" if high + tolerance < published[0] else "agrees"


def _compare_with_published(
    values: pd.Series, published: Any, entry: dict[str, Any], confidence: float
) -> dict[str, Any]:
    if isinstance(published, str):  # a verdict
        if values.empty:
            return {"published": published, "agreement": "undefined"}
        actual = values.iloc[0]
        agreement = "agrees" if actual == published else "differs"
        return {"published": published, "at": f"ours: {actual}", "agreement": agreement}
    values = values.dropna().astype(float)
    tolerance = entry.get("tolerance", 0)
    low, high = values.min(), values.max()
    count_text = None
    if isinstance(published, dict) and ("of" in published or "share" in published):  # a rate of runs
        rate = compute_wilson_interval(values, confidence)
        low, high = rate["low"], rate["high"]
        count_text = f"{rate['count']} of {rate['n']}"
    if isinstance(published, dict) and "of" in published:  # a count, which has an interval too
        rate = compute_wilson_interval(pd.Series(np.arange(published["of"]) < published["count"]), confidence)
        bounds = (rate["low"], rate["high"])
        text = f"{published['count']} of {published['of']}"
    elif isinstance(published, dict) and "share" in published:
        bounds = (published["share"], published["share"])
        text = f"about {published['share']:g}"
    else:
        bounds = (published["low"], published["high"]) if isinstance(published, dict) else (published, published)
        text = " to ".join(dict.fromkeys(f"{bound:g}" for bound in bounds))
    row = {"published": text, "ours": values.mean(), "low": low, "high": high, "tolerance": tolerance}
    row |= {"our_count": count_text, "published_low": bounds[0], "published_high": bounds[1]}
    return row | {"agreement": judge_agreement(low, high, bounds, tolerance)}


def _compare_entry(results: Results, entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    experiment = results.experiment
    table = results.table(entry["table"])
    if "concept" in table:
        table = results.select_main_concept(table)
    if "where" in entry:
        table = table.query(entry["where"])
    by_column = entry.get("by")
    for name, published in entry["published"].items():
        if name not in experiment.conditions:
            continue
        rows = table[table["condition"] == name]
        if by_column == "slice" and rows["slice"].max() != entry["at"][-1]:
            continue  # slices are not comparable between models of different depth
        comparisons = [("", rows, published)]
        if by_column:
            comparisons = [
                (f"{by_column} {key}".replace("state clean", "state unedited"), rows[rows[by_column] == key], value)
                for key, value in zip(entry["at"], published, strict=True)
            ]
        for location, matching_rows, value in comparisons:
            row = {"measure": entry["measure"], "condition": name, "at": location}
            yield row | _compare_with_published(matching_rows[entry["column"]], value, entry, results.gates.confidence)


def _add_effects(rows: list[dict[str, Any]], against: str | None) -> list[dict[str, Any]]:
    """Return `rows`, with each one's direction from the condition `against`, as published and in our runs."""
    reference = next((row for row in rows if row["condition"] == against), None)
    if not reference:
        return rows

    def judge_effects(row: dict[str, Any]) -> dict[str, Any]:
        effects = {"against": against}
        for column, prefix in (("published_effect", "published_"), ("our_effect", "")):
            bounds = reference[f"{prefix}low"], reference[f"{prefix}high"]
            effects[column] = judge_agreement(row[f"{prefix}low"], row[f"{prefix}high"], bounds, 0)
        return effects

    return [row if row is reference else row | judge_effects(row) for row in rows]


@components.table(
    "published",
    tables=["runs", "margins", "leak-pairs"],
    optional=["criteria", "doses", "distances", "mixed-counts", "landing", "yardstick", "removals"],
    reads="published.yaml",
    section="published",
)
def compute_published_table(results: Results) -> pd.DataFrame:
    """Return a row for each published value that has a counterpart in this experiment."""
    entries = load_published_values()[str(results.experiment.published)]
    rows = []
    for entry in entries:
        if results.has_table(entry["table"]):
            rows += _add_effects(list(_compare_entry(results, entry)), entry.get("against"))
    return pd.DataFrame(rows, columns=COLUMNS)


def _format_locations(rows: pd.DataFrame) -> str:
    """Format the conditions and locations of `rows`: "hinge and middle (slice 1); 12 conditions (slice 3)"."""
    locations: dict[str, list[str]] = {}
    for location, group in rows.groupby("at", sort=False):
        names = format_names(group["condition"]) if len(group) <= 4 else format_count(len(group), "condition")
        locations.setdefault(names, []).append(location)
    return "; ".join(
        f"{names} ({', '.join(group_locations)})" if any(group_locations) else names
        for names, group_locations in locations.items()
    )


def _describe_disagreement(measure: str, rows: pd.DataFrame) -> str:
    clauses = []
    for agreement, group in rows[rows["agreement"] != "agrees"].groupby("agreement", sort=False):
        predicate = "it differs" if agreement == "differs" else f"ours is {agreement}"
        clauses.append(f"{predicate} on {_format_locations(group)}")
    description = f"For {measure}, {', and '.join(clauses)}."
    if agreed_count := (rows["agreement"] == "agrees").sum():
        description += f" The other {agreed_count} of {len(rows)} {'agrees' if agreed_count == 1 else 'agree'}."
    return description


def _describe_effects(rows: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each measure whose `rows` have a direction from another condition, as published and here."""
    rows = rows[rows["our_effect"].isin(EFFECT_PHRASES)]
    rows = rows.assign(differs=rows["published_effect"] != rows["our_effect"])
    for (measure, against), measure_rows in rows.groupby(["measure", "against"]):
        clauses = []
        for (differs, published, ours), group in measure_rows.groupby(["differs", "published_effect", "our_effect"]):
            effect = f"{EFFECT_PHRASES[published]} for the authors and {EFFECT_PHRASES[ours]} for us"
            effect = effect if differs else f"{EFFECT_PHRASES[ours]} for both the authors and us"
            clauses.append(f"with {format_names(group['condition'])}, {effect}")
        yield f"Against `{against}`, {measure} is: {'; '.join(clauses)}."


def _describe_directions(defined: pd.DataFrame) -> str:
    """Say in which direction each measure differs from the published values, among the `defined` comparisons."""
    measures_by_directions: dict[tuple[str, ...], list[str]] = {}
    for measure, rows in defined[defined["agreement"] != "agrees"].groupby("measure", sort=False):
        measures_by_directions.setdefault(tuple(sorted(set(rows["agreement"]))), []).append(str(measure))
    clauses = [
        f"{' or '.join(directions).replace('differs', 'different')} for {format_list(measures)}"
        for directions, measures in measures_by_directions.items()
    ]
    return f"Among the rest, ours are {'; '.join(clauses)}." if clauses else ""


@components.section("published", title="Beside the published values", tables="published", needs="published", takes=[])
def render_section(results: Results) -> Writeup:
    rows = results.table("published").fillna({"at": ""})
    rows["range"] = [
        f"{format_number(low)} to {format_number(high)}" if low < high else ""
        for low, high in rows[["low", "high"]].to_numpy()
    ]
    rows["published"] = rows["published"].str.replace(r"-(?=\d)", "−", regex=True)
    rows["ours"] = rows["our_count"].astype(object).fillna(rows["ours"])
    defined = rows[rows["agreement"] != "undefined"]
    compared = dict(list(defined.groupby("measure", sort=False)))
    agreed = [measure for measure, measure_rows in compared.items() if (measure_rows["agreement"] == "agrees").all()]
    differing = [measure for measure in compared if measure not in agreed]
    agreement = join_sentences(
        f"Ours agree with {(rows['agreement'] == 'agrees').sum()} of {format_count(len(rows), 'published figure')}.",
        _describe_directions(defined),
    )
    effects = join_sentences(*_describe_effects(rows))
    finding = agreement if effects else ""
    if len(defined) < len(rows):
        finding += f" Ours is undefined for {len(rows) - len(defined)}."
    if agreed:
        finding += f" We agree throughout on {format_list(agreed)}."
    tables = []
    for measure, measure_rows in rows.groupby("measure", sort=False):
        tolerance = measure_rows["tolerance"].iloc[0]
        caption = measure[0].upper() + measure[1:] + (f", with a tolerance of {tolerance:g}." if tolerance > 0 else ".")
        headings = {
            name: heading for name, heading in HEADINGS.items() if measure_rows[name].replace("", None).notna().any()
        }
        tables.append(format_table(caption, "published", measure_rows, headings))
    return Writeup(
        question="Do these runs agree with the published ones?",
        rule="The published values are those of the authors of Sparse Concept Anchoring (github.com/z0u/sca2). Seeds "
        "do not carry over between implementations, so we compare ranges: a figure agrees if the range over our "
        "runs, widened by the tolerance above its table, reaches it. Ours is the mean of those runs. A "
        "count of runs has the Wilson interval of its share as its range, and a figure of the seed mean has none. One "
        "condition is larger or smaller than another if their ranges do not meet. With few seeds on both sides, some "
        "will differ by chance.",
        headline=effects or agreement,
        finding=finding.strip(),
        leaves_open=[f"Why we differ from the published runs on {format_list(differing)}."] if differing else [],
        points=[_describe_disagreement(measure, compared[measure]) for measure in differing],
        tables=tables,
    )
