"""The distance from the target null, split by which op gives each colour."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.palette import STATE_COLOURS
from sca.report.prose import Writeup, format_count, format_number, format_percent, format_table
from sca.report.ratios import compute_ratio
from sca.report.results import Results, join_runs
from sca.settings import components
lazy from sca.report import style

SOURCE_LABELS = {"distance_other": "another op", "distance_concept": "only the removed op", "distance_none": "no op"}


@components.table("distances", files="distance.csv", needs="edit")
def compute_distances_table(results: Results) -> pd.DataFrame:
    """Return each run's distances on the anchored op's contexts, before and after the edit, and its landing."""
    frames = []
    for condition, seed, states in results.each_run("distance.csv"):
        tv = states.set_index("state")["tv"]
        frames.append((condition, seed, states.assign(landing=1 - compute_ratio(tv["edited"], tv["clean"]))))
    return join_runs(frames)


@components.figure(
    "distance-split",
    tables="distances",
    caption="The distance from the target null on the removed op's contexts, split by who gives the colour. Bars are "
    "means and dots are runs. Shorter is better.",
)
def plot_distance_split(results: Results) -> Figure:
    names = results.list_anchored_conditions("distance")
    table = results.select_section_rows("distance", "distances")
    table = table.melt(["condition", "state"], list(SOURCE_LABELS), "kind", "distance")
    table = table.replace({"kind": SOURCE_LABELS, "state": dict(zip(["clean", "edited"], STATE_COLOURS, strict=True))})
    figure, axes = style.create_facets(names, 4, 1.6, min_panel_width=2)
    for name, ax in axes.items():
        rows = table[table["condition"] == name]
        style.plot_state_bars(ax, rows, STATE_COLOURS, dot_size=2.5, jitter=True, x="distance", y="kind")
    return style.finalize_figure(figure, "distance from the target null", "on colours given by")


@components.section(
    "distance", title="Where the distance remains", tables="distances", figures="distance-split", needs="anchor"
)
def render_section(results: Results) -> Writeup:
    rows = results.select_anchored_rows("distance", "distances")
    columns = [*SOURCE_LABELS, "r", "tv_bayes"]
    means = rows.groupby("state")[columns].mean()
    distances = means[list(SOURCE_LABELS)]
    before = compute_ratio(distances.loc["clean"], distances.loc["clean"].sum())
    after = compute_ratio(distances.loc["edited"], distances.loc["edited"].sum())
    headline = "No distance remains to be split."
    if after.notna().all():
        headline = (
            "Where an edited model still differs from a perfect removal, that is chiefly on colours that "
            f"{SOURCE_LABELS[after.idxmax()]} gives."
        )
    by_condition = rows.groupby(["condition", "state"], sort=False)[columns].mean().reset_index()
    by_condition = by_condition.replace({"state": {"clean": "unedited"}})
    headings = {"condition": "condition", "state": "model", "distance_other": "on other ops' colours"}
    headings |= {"distance_concept": "on the anchored op's only", "distance_none": "on no op's"}
    headings |= {"r": "r", "tv_bayes": "TV from Bayes"}
    return Writeup(
        question="Where the edited model still differs from the target null, what kind of answer is it giving?",
        rule="The distance on each context of the anchored op is split by who gives the colour: another op, only the "
        "anchored op, or none. Beside it, r is the correlation over contexts between the model's and the target "
        "null's mass on an op's colours, averaged over the other ops. There is no gate.",
        headline=headline,
        finding=f"Over {format_count(len(rows) // 2, 'anchored run')}, their share of the distance is "
        f"{format_percent(after.max())}. The share on colours that only the removed op gives goes from "
        f"{format_percent(before['distance_concept'])} before the edit to {format_percent(after['distance_concept'])} "
        "after.",
        more=[
            f"The edited r is {format_number(means.loc['edited', 'r'], 2)}. For scale, the unedited model's own "
            f"TV from the Bayes predictive is {format_number(means.loc['clean', 'tv_bayes'], 2)}."
        ],
        tables=[format_table("Means over seeds.", "distances", by_condition, headings)],
    )
