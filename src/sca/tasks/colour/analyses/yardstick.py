"""Edited models, compared with models that never trained on the op."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_difference_interval
from sca.report.outcomes import format_targets
from sca.report.prose import (
    Writeup,
    describe_used_runs,
    format_differences,
    format_few_names,
    format_names,
    format_percent,
    format_range,
    format_table,
    recommend_seeds,
)
from sca.report.ratios import compute_ratio
from sca.report.results import Results
from sca.settings import components
lazy from sca.report import style


def _match_withheld_conditions(results: Results) -> dict[str, str]:
    """Return the withheld baseline of each anchored condition of the section that has one."""
    baselines = results.experiment.get_withheld_baselines()
    return {name: baselines[name] for name in results.list_anchored_conditions("yardstick") if name in baselines}


@components.table("yardstick", tables="distances", section="yardstick")
def compute_yardstick_table(results: Results) -> pd.DataFrame:
    """Compare each condition's edited distance from the target null with that of its withheld baseline."""
    rows = []
    withheld_names = _match_withheld_conditions(results)
    table = results.select_section_rows("yardstick", "distances", extra_conditions=withheld_names.values())
    unedited = table[table["state"] == "clean"].set_index("seed", drop=False)
    edited = table[table["state"] == "edited"].set_index("seed", drop=False)
    for name, withheld_name in withheld_names.items():
        withheld = unedited[unedited["condition"] == withheld_name]
        before = unedited.loc[unedited["condition"] == name, "tv"]
        after = edited[edited["condition"] == name]
        row = {"condition": name, "withheld": withheld_name}
        row |= {"tv_clean": before.mean(), "tv_edited": after["tv"].mean(), "tv_withheld": withheld["tv"].mean()}
        row |= {"landing": after["landing"].mean(), "yardstick": 1 - compute_ratio(row["tv_withheld"], before.mean())}
        after, withheld = (results.select_compared_runs("yardstick", runs) for runs in (after, withheld))
        rows.append(row | compute_difference_interval(after["tv"], withheld["tv"], results.gates.confidence))
    return pd.DataFrame(rows)


@components.figure(
    "yardstick",
    tables="distances",
    caption="Edited models beside unedited ones that never saw the op, on that op's contexts. A dot is a run, and a "
    "bar is the mean. Left is better, and the dotted line is the mean of those that never saw it.",
)
def plot_yardstick(results: Results) -> Figure:
    matches = _match_withheld_conditions(results)
    withheld_names = {name: matches[name] for name in results.experiment.conditions if name in matches}
    withheld = list(dict.fromkeys(withheld_names.values()))
    table = results.select_section_rows("yardstick", "distances", extra_conditions=withheld)
    table = table[table["state"] == np.where(table["condition"].isin(withheld), "clean", "edited")]
    names = [*withheld_names, *withheld]
    figure, axes = style.plot_strips(results, table, ["tv"], names)
    for _, runs in table[table["condition"].isin(withheld)].groupby("condition"):
        style.plot_threshold(axes["tv"], runs["tv"].mean(), "never learned", vertical=True)
    return style.finalize_figure(figure, "TV from the target null")


@components.section(
    "yardstick",
    title="A model that never learned the op",
    tables=["yardstick", "runs"],
    figures="yardstick",
    needs=["anchor", "withheld"],
)
def render_section(results: Results) -> Writeup:
    rows = results.select_section_rows("yardstick", "yardstick")
    further = rows.loc[rows["low"] > 0, "condition"]
    nearer = rows.loc[rows["high"] < 0, "condition"]
    rows = rows.assign(difference=format_differences(rows))
    confidence = format_percent(results.gates.confidence)
    unmatched = [name for name in results.list_anchored_conditions("yardstick") if name not in set(rows["condition"])]
    unresolved = rows.set_index("condition").drop([*further, *nearer])
    clauses = [
        f"{direction} a perfect removal with {format_few_names(names)}"
        for direction, names in (("further from", further), ("nearer to", nearer))
        if len(names)
    ]
    targets = format_targets(results, rows["condition"])
    runs = results.select_section_rows("yardstick", "runs", extra_conditions=rows["withheld"])
    headline = f"These runs cannot tell the edited models from one that never learned {targets}."
    if clauses:
        headline = f"Beside a model that never learned {targets}, the edited one ends {' and '.join(clauses)}."
    open_question = f"Whether {format_names(unresolved.index)} end as near the target null as such a model."
    caveat = f"No such model is scored on the same contexts as {format_names(unmatched)}."
    headings = {"condition": "condition", "tv_edited": "TV, edited", "tv_withheld": "TV, never learned"}
    headings |= results.get_headings(["difference", "landing", "yardstick"])
    return Writeup(
        question="Even a model that never learned the op is some way from the target null. How near does an edit "
        "come to that?",
        rule=f"The models of {format_names(rows['withheld'])} never see a context of the anchored op. "
        f"Their unedited TV from the target null is set against each condition's edited TV, with a {confidence} "
        "interval, paired where they share seeds. The yardstick is the landing that a condition would score if its "
        "edit came exactly that near.",
        headline=headline,
        finding=f"Such a model has gone {format_range(100 * rows['yardstick'], 0)}% of the way to a perfect removal, "
        f"and the edited ones {format_range(100 * rows['landing'], 0)}% on average.",
        caveat=describe_used_runs(rows.rename(columns={"withheld": "baseline"}), runs),
        leaves_open=[open_question] if len(unresolved) else [],
        would_settle=recommend_seeds(
            unresolved["seeds_needed"], "the difference from a model that never learned the op"
        ),
        more=[caveat] if unmatched else [],
        tables=[format_table("From means over seeds.", "yardstick", rows, headings)],
    )
