"""The section that sets the methods of removal side by side."""

from typing import Any

import pandas as pd

from sca.benchmark.analyses.removals import list_probe_columns
from sca.benchmark.criteria import OVER_UNLEARNING_REMOVAL
from sca.report.outcomes import format_targets
from sca.report.prose import (
    Writeup,
    format_exact_percent,
    format_few_names,
    format_interval,
    format_list,
    format_names,
    format_number,
    format_percent,
    format_range,
    format_run_count,
    format_table,
    join_sentences,
)
from sca.report.results import NO_VERDICT, Results
from sca.report.task_report import get_task_report
from sca.settings import components
from sca.settings.experiment import Experiment

MEASURE_DIGITS = {"removed": 2, "worst_raw": 3, "task_cost": 3, "landing": 2}
HEADINGS = {
    "method": "method",
    "rank": "rank",
    "labels": "lines labelled",
    "retain_labelled": "retain lines",
    "clean": "clean runs",
    "removed": "removed",
    "worst_raw": "spill, raw",
    "task_cost": "task cost",
    "landing": "landing",
    "probe": "probe AUC, above never having seen it",
    "compute": "training steps, against the control's",
    "tries": "tries",
}
ANCHOR_PHRASES = {  # by the other method's verdict against the anchor
    "loses": "beats",
    "wins": "loses to",
    "trades": "trades removal for harm with",
    "unresolved": "cannot be told from",
}
PROBE_PHRASES = {"gone": "is gone", "hidden": "is only hidden", "unresolved": "cannot be called hidden or gone"}


def _describe_share(results: Results, rows: pd.DataFrame) -> tuple[str, str]:
    """Return the headline and the finding for `rows`, the ranked methods at one share of labels."""
    experiment = results.experiment
    share = f"With {format_exact_percent(rows['labels'].iloc[0])} of its examples labelled"
    targets = format_targets(results, rows["condition"])
    damage = f"without damaging another {get_task_report(experiment).group_noun}"
    rivals = rows[~rows["condition"].isin(experiment.anchored)]
    reliable = rivals.loc[rivals["clean"] == rivals["n"], "method"]
    anchor_name = next((name for name in experiment.anchored if name in set(rows["condition"])), None)
    if not anchor_name:
        methods = format_few_names(reliable, "method") if len(reliable) else "no method"
        return f"{share}, {methods} removed {targets} on every run {damage}.", ""
    anchor = rows[rows["condition"] == anchor_name].iloc[0]
    subject = f"{share}, `{anchor['method']}` removed"
    outcome = f"{damage} on {format_run_count(anchor['clean'], anchor['n'])}"
    if rivals.empty or rivals["verdict"].eq(NO_VERDICT).all():
        return f"{subject} {targets} {outcome}.", ""
    winners, losers = (rivals.loc[rivals["verdict"] == verdict, "method"] for verdict in ("wins", "loses"))
    opponents = format_few_names(rivals["method"], "rival")
    if len(winners):
        names = format_few_names(winners, "rival")
        headline = f"Anchoring is not the best way to remove {targets}: it loses to {names}."
    elif losers.empty:
        headline = f"These runs cannot rank anchoring against {opponents} at removing {targets}."
    elif len(losers) == len(rivals):
        headline = f"Anchoring removes {targets} measurably better than {opponents}."
    else:
        headline = (
            f"No rival removes {targets} measurably better than anchoring, which beats {len(losers)} of {len(rivals)}."
        )
    reliable_names = format_few_names(reliable, "rival") if len(reliable) else "no rival"
    return headline, f"{subject} it {outcome}; {reliable_names} did so on every run."


def _describe_verdicts(ranked: pd.DataFrame, anchor: pd.Series) -> str:
    """Describe the row `anchor` of `ranked`, and the verdicts of the other methods against it."""
    others = ranked[(ranked["against"] == anchor["condition"]) & ranked["verdict"].isin(ANCHOR_PHRASES)]
    outcomes = [f"{ANCHOR_PHRASES[name]} {format_names(rows['method'])}" for name, rows in others.groupby("verdict")]
    return join_sentences(
        f"At {format_exact_percent(anchor['labels'])}, `{anchor['method']}` is clean on "
        f"{format_run_count(anchor['clean'], anchor['n'])}, and on average removes "
        f"{format_number(anchor['removed'], 2)} at a raw spill of {format_number(anchor['worst_raw'])}.",
        f"It {'; '.join(outcomes)}." if outcomes else "",
    )


def _format_probe_finding(group: str, ranked: pd.DataFrame) -> str:
    """Say after which methods the concept is hidden or gone, or return "" if none has that verdict."""
    judged = ranked[ranked["probe"].isin(PROBE_PHRASES)]
    outcomes = []
    for verdict, rows in judged.groupby("probe"):
        is_at_every_share = rows["method"].map(rows["method"].value_counts() - ranked["method"].value_counts()) == 0
        names = rows["method"].where(is_at_every_share, rows["condition"])
        outcomes.append(f"{PROBE_PHRASES[verdict]} after {format_names(names)}")
    return f"To a linear probe, the {group} {'; it '.join(outcomes)}." if outcomes else ""


def _format_over_unlearning(group: str, ranked: pd.DataFrame) -> str:
    """Name the conditions that go far past the target null, or return "" if none does."""
    names = ranked.loc[ranked["removed"] > OVER_UNLEARNING_REMOVAL, "condition"]
    return f"With {format_names(names)} the {group} is over-unlearned, far past the target null." if len(names) else ""


def _format_row(row: dict[str, Any], probe_column: str) -> dict[str, str]:
    """Return the cells of one row of the ranking."""
    cells = {
        measure: format_interval(row[measure], row[f"{measure}_low"], row[f"{measure}_high"], digits, signed=False)
        for measure, digits in MEASURE_DIGITS.items()
    }
    cells |= {name: format_number(row[name], 0) if pd.notna(row[name]) else "" for name in ("rank", "tries")}
    cells["labels"] = format_exact_percent(row["labels"]) if pd.notna(row["labels"]) else "all"
    if row["labelled"]:
        cells["labels"] += f" ({row['labelled']:,.0f})"
    cells["retain_labelled"] = f"{row['retain_labelled']:,.0f}" if row["retain_labelled"] else ""
    cells["compute"] = format_number(row["compute"], 2)
    excess_auc = format_number(row[probe_column] - row[f"{probe_column}_floor"], signed=True)
    cells["probe"] = f"{excess_auc} {row['probe']}" if row["probe"] else ""
    return cells | {"method": row["method"], "clean": f"{row['clean']}\u00a0of\u00a0{row['n']}"}


def _format_rules(experiment: Experiment) -> list[str]:
    """Return the paragraphs that state how methods are measured, ranked and tuned."""
    gates = experiment.gates
    group, score = experiment.task.group_column, experiment.task.score_label
    test_set = "the holdout" if experiment.benchmark.scored_on == "holdout" else "the tuning set"
    landing = ", and landing is the same in TV" if experiment.task.has_null_formula else ""
    paragraphs = [
        f"At each seed, every method with the same `labels` is given the same fixed labels on that share of the "
        f"{group}'s training lines. One that needs lines known to be of other {group}s may also use the retain "
        f"lines that the table counts. An anchor uses none. Each model is scored on {test_set}, against the "
        f"control at its seed. Removed is how far its {score} on the {group} has gone from the control's towards the "
        f"target null's{landing}. Spill is the most that the removal itself worsens another {group}'s {score}; "
        "where that is part of training, it is measured against the control. "
        f"Task cost is how much worse the other {group}s' mean "
        f"{score} ends than the control's.",
        f"A run's harm is the larger of its spill and task cost. It is clean if at least {gates.removal:g} is "
        f"removed, at a harm of at most {gates.spill:g}. One method beats another if Fisher's test finds it clean on "
        f"more runs, at p < {1 - gates.confidence:.2g}. Failing that, it must be clean on no fewer, and a "
        f"{format_percent(gates.confidence)} interval must favour it on removal up to 1, or on harm past the gate, "
        "and not go against it on the other. A method's rank is one more than the number that beat it, so methods that "
        "these runs cannot tell apart can share a rank. Nothing is adjusted for the number of comparisons. The order "
        "within a rank is no finding.",
        "The probe is fitted afresh to the last slice, and is set against "
        f"the same probe on models that never saw the {group}. It is linear, so what it finds gone may still be "
        "quick to relearn. Tries are the settings that the config says were tried, on other seeds and data.",
    ]
    if experiment.tuned:
        is_listed = experiment.benchmark.tune_removals is not True
        subject = f"the removal of {format_names(experiment.tuned)}" if is_listed else "every edit and fitted removal"
        paragraphs.append(
            f"On each run, {subject} chooses its slices, tokens and dose among the same "
            f"candidates, on a tuning set of {experiment.erasure.tune:,} per {group}. It takes the clean one that "
            "removes most, or else the one that spills least of those that reach the removal gate. If none does, it "
            "keeps its own settings."
        )
    unlabelled = [name for name in experiment.list_methods("rivals") if not experiment.conditions[name].recipe.labels]
    if unlabelled:
        paragraphs.append(
            f"An anchor without `labels`, here {format_names(unlabelled)}, draws its own at its label rate. Any line "
            "may get one, so it is ranked with the methods that have every label."
        )
    return paragraphs


@components.section("rivals", title="The methods, side by side", tables="ranking", figures="rivals", needs="methods")
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    group = experiment.task.group_column
    rows = results.table("ranking").fillna({"verdict": "", "probe": ""})
    ranked = rows[~rows["yardstick"]]
    probe_column = list_probe_columns(rows)[0]
    # The scarcest labels come first, as the case that anchoring is for.
    scarcest = ranked[ranked["labels"] == ranked["labels"].min()]
    headline, finding = _describe_share(results, scarcest) if len(scarcest) else ("", "")
    is_first_anchor = ranked["condition"].isin(experiment.anchored) & (ranked["against"].isna())
    points = [_describe_verdicts(ranked, anchor) for _, anchor in ranked[is_first_anchor].iterrows()]
    details = [_format_over_unlearning(group, ranked), _format_probe_finding(group, ranked)]
    caveat = (
        "This is for the smallest share of labels; the table has the others." if len(scarcest) < len(ranked) else ""
    )
    filters = rows[rows["yardstick"]].groupby("method", sort=False)["removed"]
    if len(filters):
        removals = format_list(f"`{method}` removes {format_range(removed)}" for method, removed in filters)
        details.append(f"Of the filters, on average {removals}.")
    floors = rows[f"{probe_column}_floor"].dropna()
    if len(floors):
        details.append(
            f"On models that never saw the {group}, the probe in the table has an AUC of "
            f"{format_number(floors.iloc[0])}."
        )

    open_questions = ["That no method would do better with more tuning."]
    for share, unresolved in ranked[ranked["verdict"].isin(["unresolved", NO_VERDICT])].groupby("labels"):
        names = format_names(unresolved["method"])
        open_questions.append(
            f"How `{unresolved['against'].iloc[0]}` compares with {names}, at {format_exact_percent(share)} labelled."
        )

    confidence = format_percent(results.gates.confidence)
    caption = (
        f"Means over seeds, with {confidence} intervals. Filters have no rank, and one that withholds needs every "
        "label."
    )
    caption += " A training step with extra passes, such as a teacher's, counts as one."
    cells = pd.DataFrame([_format_row(row, probe_column) for row in rows.to_dict("records")])
    headings = {name: text for name, text in HEADINGS.items() if name != "landing" or experiment.task.has_null_formula}
    rule, *paragraphs = _format_rules(experiment)
    return Writeup(
        question=f"Given the same labels, which method takes the {group} out and spares the rest?",
        rule=rule,
        paragraphs=paragraphs,
        headline=headline,
        finding=finding,
        caveat=caveat,
        more=list(filter(None, details)),
        points=points,
        leaves_open=open_questions,
        tables=[format_table(caption, "ranking", cells, headings, collapsed=False)],
    )
