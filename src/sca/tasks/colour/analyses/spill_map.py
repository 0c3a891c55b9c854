"""Removal and spill by the slices and tokens that are edited, and the site with the least spill."""

from collections.abc import Iterator

import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.figure import Figure

from sca.benchmark.criteria import is_clean
from sca.report.prose import (
    Writeup,
    format_list,
    format_number,
    format_range,
    format_run_count,
    format_table,
)
from sca.report.results import RUN, Results, join_runs
from sca.settings import components
from sca.tasks.colour.analyses.edit_tables import is_run_clean
lazy from sca.report import style

TOP_TOKEN_COUNT = 5  # per run
ROLE_SYMBOLS = {"operands": "a, b", "operators": "?", "equals": "=", "answers": "y", "separators": ", ⏎", "all": "all"}
METRIC_STYLES = {"removal_raw": ("removal", "Blues"), "worst_raw": ("spill", "Oranges")}
ROLE_NAMES = {
    "operands": "the operands",
    "operators": "the `?` tokens",
    "equals": "the `=` tokens",
    "answers": "the answers",
    "separators": "the commas and newlines",
    "all": "every token",
}


@components.table("sites", files="sites.csv", section="spill-map")
def compute_sites_table(results: Results) -> pd.DataFrame:
    """Return each run's raw removal and spill at every site on the tuning set, and at the best one on the holdout."""
    return join_runs(results.each_run("sites.csv"))


@components.table("tokens", files="tokens.csv", section="spill-map")
def compute_tokens_table(results: Results) -> pd.DataFrame:
    """Return each run's tokens with the largest |α| in the embedding, in descending order."""
    return results.aggregate_runs(
        "tokens.csv", lambda rows: rows.sort_values("alpha", key=abs, ascending=False).head(TOP_TOKEN_COUNT)
    )


@components.table("states", files="states.csv", section="spill-map")
def compute_states_table(results: Results) -> pd.DataFrame:
    """Return the projected states of each condition's first run, before and after the main edit."""
    rows = results.select_section_rows("spill-map", join_runs(results.each_run("states.csv")))
    return rows[rows["seed"] == rows.groupby("condition")["seed"].transform("first")]


@components.figure(
    "spill-map",
    tables="sites",
    caption="Each cell is the edit made at only those slices and tokens, as a mean over seeds on the tuning contexts."
    " A good site is dark under removal and pale under spill. A blank cell is under 0.005.",
)
def plot_spill_map(results: Results) -> Figure:
    rows = results.select_section_rows("spill-map", "sites").query("contexts == 'tuning'")
    if rows.empty:
        return style.create_empty_figure()
    names = list(rows["condition"].unique())
    panels = [(name, column) for name in names for column in METRIC_STYLES]
    height = 0.8 + 0.2 * rows["slices"].nunique()
    figure, axes = style.create_facets(panels, 2, height, 1.6, show_titles=False, sharex=False, sharey=False)
    for column, (label, colormap) in METRIC_STYLES.items():
        matrices = {}
        for name in names:
            cells = rows[rows["condition"] == name].groupby(["slices", "roles"], sort=False)[column].mean()
            matrix = cells.unstack().loc[cells.index.unique("slices")[::-1], list(ROLE_SYMBOLS)]
            matrices[name] = matrix.rename(columns=ROLE_SYMBOLS)
            axes[name, column].set_title(name)
        max_value = 1 if column == "removal_raw" else max(0.1, *(matrix.max(axis=None) for matrix in matrices.values()))
        metric_axes = {name: axes[name, column] for name in names}
        style.plot_heatmaps(metric_axes, matrices, f"{label}, raw", min_annotated=0.005, cmap=colormap, vmax=max_value)
    return style.finalize_figure(figure, "tokens edited, in a ? b = y ,", "slices edited")


@components.figure(
    "states",
    tables="states",
    caption="A dot is one context's mean state at its example answers, from each condition's first seed. The plane is"
    " the one that best separates the ops before the edit, and is the same in both panels. The removed op is "
    "black, and the dotted line is the axis as seen in this plane.",
)
def plot_states(results: Results) -> Figure:
    experiment = results.experiment
    table = results.table("states")
    if table.empty:
        return style.create_empty_figure()
    ops = list(table["op"].dropna().unique())
    removed = {op for name in table["condition"].unique() for op in experiment.get_targets(experiment.conditions[name])}
    others = [op for op in ops if op not in removed]
    palette = dict.fromkeys(removed, "black") | dict(zip(others, sns.color_palette("husl", len(others)), strict=True))
    panels = [(name, state) for name in table["condition"].unique() for state in ("clean", "edited")]
    figure, axes = style.create_facets(
        panels, 4 if len(panels) % 4 == 0 else 2, 2.3, show_titles=False, sharex=False, sharey=False
    )
    for (name, state), ax in axes.items():
        condition_rows = table[table["condition"] == name]
        points = condition_rows[condition_rows["state"] == state]
        points = points.sort_values("op", key=lambda op: op.isin(removed), kind="stable")  # the removed op is on top
        sns.scatterplot(points, x="x", y="y", hue="op", palette=palette, s=11, linewidth=0, legend=False, ax=ax)
        coordinates = condition_rows.loc[condition_rows["state"] != "axis", ["x", "y"]]
        low, high = coordinates.min() - 0.05, coordinates.max() + 0.05
        ((x, y),) = condition_rows.loc[condition_rows["state"] == "axis", ["x", "y"]].to_numpy()
        ax.axline((0, 0), (x, y + 1e-9), color="#999999", lw=0.8, ls=":", zorder=0, label="the axis")
        stage = "before" if state == "clean" else "after"
        ax.set_title(f"{name}, slice {condition_rows['slice'].iloc[0]}\n{stage} the edit")
        ax.set(xlim=(low["x"], high["x"]), ylim=(low["y"], high["y"]), xticks=[], yticks=[], xlabel="", ylabel="")
        for op in ops:
            style.add_legend_entry(ax, op, palette[op], marker="o", ls="", ms=5)
    return style.finalize_figure(figure, "first direction that separates the ops", "second direction")


def _format_site(slices: str, roles: str) -> str:
    slice_text = {"all": "every slice", "no-emb": "every slice but the embedding"}.get(slices, f"slice {slices}")
    return f"{ROLE_NAMES[roles]} at {slice_text}"


def _describe_aligned_tokens(results: Results, tokens: pd.DataFrame) -> str:
    """Return a sentence on which of `tokens`, the most aligned one of each run, lie on the axis."""
    aligned = tokens[tokens["alpha"].abs() >= results.gates.on_axis]
    if aligned.empty:
        max_alpha = format_number(tokens["alpha"].abs().max(), 2)
        return f"Apart from the newline, no token's embedding sits on the axis: the largest |α| is {max_alpha}."
    clauses = []
    for token, rows in aligned.groupby("token", sort=False):
        run_names = format_list(f"{run.condition}/{run.seed}" for run in rows.itertuples())
        clauses.append(f"“{token}” (α = {format_range(rows['alpha'])}) in {run_names}")
    return (
        "Apart from the newline, a token's embedding sits on the axis on "
        f"{format_run_count(len(aligned), len(tokens))}: {'; '.join(clauses)}."
    )


def _describe_spill_sources(results: Results, tuning: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence per condition, naming the slice and the role whose edit alone spills most."""
    for name, rows in tuning.groupby("condition", sort=False):
        spill = rows.groupby(["slices", "roles"])["worst_raw"].mean()
        if not spill["all", "all"] > results.gates.spill:
            continue
        by_slice = spill[:, "all"].drop(["all", "no-emb"])
        by_role = spill["all"].drop("all")
        yield (
            f"With `{name}`, the mean raw spill on the tuning contexts is {format_number(spill['all', 'all'])}. "
            f"Editing slice {by_slice.idxmax()} alone gives {format_number(by_slice.max())}, and "
            f"{ROLE_NAMES[by_role.idxmax()]} alone {format_number(by_role.max())}."
        )


@components.section(
    "spill-map",
    title="Would a narrower edit spill less?",
    tables=["sites", "tokens", "runs"],
    figures=["spill-map", "states"],
    needs="anchor",
)
def render_section(results: Results) -> Writeup:
    gates = results.gates
    runs = results.select_anchored_rows("spill-map", "runs")
    learned = runs.loc[runs["skill"] >= gates.learned, RUN]  # the others count as failures
    sites = results.table("sites").merge(learned, on=RUN)
    tokens = results.table("tokens").merge(learned, on=RUN)
    newlines = tokens[(tokens["token"] == "⏎") & (tokens["alpha"].abs() >= gates.on_axis)]
    tokens = tokens[tokens["token"] != "⏎"].drop_duplicates(RUN)
    best_sites = sites[sites["contexts"] == "holdout"]
    best_sites = best_sites.assign(site=[_format_site(*site) for site in best_sites[["slices", "roles"]].to_numpy()])
    clean_count = int(is_clean(best_sites["removal_raw"], best_sites["worst_raw"], gates.removal, gates.spill).sum())
    main_clean_count = int(is_run_clean(results, runs).sum())
    headline = "No verdict: there is no trained run to map."
    finding = ""
    if len(sites):
        headline = (
            "Made only at each run's best slices and tokens, the edit is clean on "
            f"{format_run_count(clean_count, len(runs))}; as it stands, on "
            f"{format_run_count(main_clean_count, len(runs))}."
        )
    if len(best_sites):
        site, rows = max(best_sites.groupby("site", sort=False), key=lambda group: len(group[1]))
        finding = (
            f"The site chosen most often is {site} ({format_run_count(len(rows), len(runs))}), where raw removal is "
            f"{format_range(rows['removal_raw'])} and raw spill {format_range(rows['worst_raw'], 3)}."
        )
    sentences = []
    if len(tokens):
        sentences.append(_describe_aligned_tokens(results, tokens))
    if len(newlines):
        run_count = format_run_count(len(newlines), len(tokens))
        sentences.append(f"The newline's does on {run_count}, with α of {format_range(newlines['alpha'])}.")
    cells = runs[[*RUN, "spill_raw"]].merge(tokens, how="left", on=RUN).merge(best_sites, how="left", on=RUN)
    cells["site"] = [site.replace("`", "") if pd.notna(site) else "none removes the op" for site in cells["site"]]
    headings = {"condition": "condition", "seed": "seed", "spill_raw": "spill of the main edit, raw"}
    headings |= {"token": "most aligned token but ⏎", "alpha": "its α", "site": "cleanest site"}
    headings |= {"removal_raw": "removal there, raw", "worst_raw": "spill there, raw"}
    return Writeup(
        question="Which slices and tokens does the damage come from, and would a narrower edit avoid it?",
        rule="The main edit is made at its full dose, at one slice or several and on one kind of token or all. Each "
        f"run's cleanest site is chosen on up to {results.experiment.erasure.sites:,} tuning contexts per op: of "
        "the sites that remove the op, the one that removes most within the gate, or else spills least. That "
        "site is then scored on the holdout. A token sits on the axis if its embedding has |α| of "
        f"{gates.on_axis:g} or more. An edit then moves it in every context that has it, whatever the op. The "
        "newline is counted apart, as no answer reads it.",
        headline=headline,
        finding=finding,
        more=sentences,
        points=list(_describe_spill_sources(results, sites[sites["contexts"] == "tuning"])),
        tables=[
            format_table(
                "Each run's most aligned token, and its cleanest site on the holdout.", "sites", cells, headings
            )
        ],
    )
