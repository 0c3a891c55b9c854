"""What became of the texts of each group."""

import numpy as np
import pandas as pd

from sca.report.prose import Writeup, format_count, format_percent, format_table, join_sentences
from sca.report.results import Results
from sca.settings import components

SPLITS = ["training", "tuning", "holdout", "duplicate", "empty"]
HEADINGS = {"group": "group", **{name: name for name in SPLITS}, "full_windows": "held out, and fill the window"}


@components.table("texts", files=["corpus.npz", "losses.parquet"])
def compute_texts_table(results: Results) -> pd.DataFrame:
    """Return the count of texts in each split, for each group of each distinct holdout, named by a `condition`."""
    tables = {}
    for condition, _, losses in results.each_run("losses.parquet"):
        identity = condition.get_holdout_identity()
        if losses.empty or identity in tables:  # empty if the run diverged
            continue
        with np.load(results.get_input_path("corpus", task=condition.task_name)) as corpus:
            counts = pd.crosstab(corpus["group"], corpus["split"]).reindex(columns=SPLITS, fill_value=0)
        holdout = losses[losses["dose"] == 0]
        counts["full_windows"] = (holdout["length"] == condition.recipe.task.window).groupby(holdout["group"]).sum()
        tables[identity] = counts.reset_index(names="group").assign(condition=condition.name)
    columns = ["condition", "group", *SPLITS, "full_windows"]
    return pd.concat(tables.values())[columns] if tables else pd.DataFrame(columns=columns)


@components.section("texts", title="The texts", tables="texts", takes=[])
def render_section(results: Results) -> Writeup:
    table = results.table("texts")
    if table.empty:
        return Writeup()
    first_condition = table["condition"].iloc[0]
    totals = table[table["condition"] == first_condition].sum(numeric_only=True)
    window = results.experiment.conditions[first_condition].recipe.task.window
    headings = HEADINGS if table["condition"].nunique() == 1 else {"condition": "condition"} | HEADINGS
    return Writeup(
        rule="A duplicate differs from an earlier text only in letter case, spacing or Unicode form. It is left out, "
        "whatever its group, so no text is both trained on and scored. Of a text that is longer than the window, "
        "training reads random spans and scoring reads the start.",
        finding=join_sentences(
            f"Of {format_count(totals[SPLITS].sum(), 'text')}, {totals['training']:,} are for training and "
            f"{totals['holdout']:,} are scored.",
            totals["duplicate"] + totals["empty"]
            and f"Left out are {format_count(totals['duplicate'], 'duplicate')} and "
            f"{format_count(totals['empty'], 'empty text')}.",
            f"{format_percent(totals['full_windows'] / totals['holdout'])} of the scored texts fill the window of "
            f"{window:,} tokens, and anything past it is not scored.",
        ),
        tables=[format_table("Texts by group.", "texts", table, headings)],
    )
