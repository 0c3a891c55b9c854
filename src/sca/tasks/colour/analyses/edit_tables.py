"""The tables on the page that summarise an edit by run and by condition."""

import pandas as pd

from sca.benchmark.criteria import is_clean
from sca.report.prose import Table, format_counts, format_table
from sca.report.results import NO_VERDICT, Results

CRITERIA_COLUMNS = ["removal_raw", "removal", "spill_raw", "worst_op_raw", "spill", "worst_op", "spill_verdict"]
CRITERIA_COLUMNS += ["reach", "grades"]
MEAN_COLUMNS = ["removal_raw", "spill_raw", "removal", "spill"]


def is_run_clean(results: Results, runs: pd.DataFrame) -> pd.Series:
    """Return whether the edit is clean on each of `runs`. A model that learned too little has nothing to spill."""
    gates = results.gates
    has_learned = runs["spill_verdict"] != NO_VERDICT
    return has_learned & is_clean(runs["removal_raw"], runs["spill_raw"], gates.removal, gates.spill)


def _label_spill_verdicts(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` for display. The stored verdict `clean` covers only spill, but on the page it includes removal."""
    return rows.replace({"spill_verdict": {"clean": "within the gate", "spills": "past the gate"}})


def format_run_table(results: Results, caption: str, runs: pd.DataFrame) -> Table:
    """Format the criteria of the main edit on each of `runs`."""
    headings = results.get_headings(["condition", "seed", *CRITERIA_COLUMNS, "hsv_skill"])
    return format_table(caption, "runs", _label_spill_verdicts(runs), headings)


def format_condition_table(results: Results, source: str, runs: pd.DataFrame, keys: list[str]) -> Table:
    """Format the count of clean `runs` and the means of their own figures, by `keys`."""
    groups = runs.assign(clean=is_run_clean(results, runs)).groupby(keys, sort=False)
    cells = groups[MEAN_COLUMNS].mean()
    cells["clean"] = format_counts(groups["clean"].sum(), groups.size())
    cells["spill_max"] = groups["spill_raw"].max()
    headings = results.get_headings(keys) | {"clean": "clean runs"} | results.get_headings(MEAN_COLUMNS)
    headings["spill_max"] = "largest spill, raw"
    return format_table("Means of each run's own figures.", source, cells.reset_index(), headings)


def format_seed_mean_table(results: Results, source: str, criteria: pd.DataFrame, keys: list[str]) -> Table:
    """Format the result `criteria` of `compute_criteria`, under headings that no table of runs' own figures has."""
    caption = (
        "The authors' criteria. They average each op's drop over seeds first, so runs that damage different ops "
        "dilute each other."
    )
    headings = results.get_headings([*keys, *CRITERIA_COLUMNS])
    for column in MEAN_COLUMNS:
        headings[column] = headings[column].replace(",", " of the seed mean,")
    return format_table(caption, source, _label_spill_verdicts(criteria), headings, collapsed=True)
