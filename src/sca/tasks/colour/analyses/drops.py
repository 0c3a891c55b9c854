"""The drop in each op's score under each edit and dose, and the criteria computed from it."""

from typing import Any

import numpy as np
import pandas as pd

from sca.report.ratios import compute_ratio
from sca.report.results import NO_VERDICT, RUN, Results, join_runs
from sca.settings import components
from sca.settings.report import Thresholds
from sca.tasks.colour.analyses.scores import select_main_holdout
from sca.tasks.colour.settings.edits import Edit

EDIT_KEYS = ["edit", "dose", "op"]


def average_edited_eem(contexts: pd.DataFrame) -> pd.DataFrame:
    """Return the mean EEM of `contexts` by edit, dose and op, in the column `edited`."""
    means = contexts.groupby(EDIT_KEYS, observed=True, sort=False)["eem"].mean().astype(float)
    return means.rename("edited").reset_index().astype({"op": str})


def compute_raw_drops(
    edited: pd.DataFrame, unedited: pd.DataFrame, targets: pd.DataFrame, keys: list[str]
) -> pd.DataFrame:
    """Join `edited`, `unedited` and `targets` on `keys` and the op, and add `drop`, `room` and `aimed`.

    `aimed` marks the ops that the edit targets. For those, `room` is the unedited EEM minus the target null's.
    """
    table = edited.merge(unedited[[*keys, "op", "eem"]], on=[*keys, "op"])
    table = table.merge(targets[[*keys, *EDIT_KEYS, "null"]], on=[*keys, *EDIT_KEYS], how="left")
    table["drop"] = table["eem"] - table["edited"]
    table["room"] = table["eem"] - table["null"]
    table["aimed"] = table.pop("null").notna()
    return table


@components.table("targets", files="targets.csv", needs="edit")
def compute_targets_table(results: Results) -> pd.DataFrame:
    """Return a row per run, edit, dose and target op, with the landing of a removal or the take-up of other kinds."""
    table = join_runs(results.each_run("targets.csv"))
    is_removal = table["edit"].map({name: edit.kind == "remove" for name, edit in results.experiment.edits.items()})
    table["landing"] = (1 - compute_ratio(table["tv"], table["tv_clean"])).where(is_removal)
    table["take_up"] = compute_ratio(table["match"] - table["match_clean"], table["eem_clean"] - table["match_clean"])
    return table


@components.table("drops", files="edits.parquet", tables=["scores", "targets"])
def compute_drops_table(results: Results) -> pd.DataFrame:
    """Return a row per run, edit, dose and op. `net` is the drop minus the control's mean, or NaN without a control.

    For a run of the control itself, that mean excludes the run.
    """
    edited = results.aggregate_runs("edits.parquet", average_edited_eem, [*EDIT_KEYS, "eem"])
    scores = select_main_holdout(results.table("scores"), results)
    table = compute_raw_drops(edited, scores, results.table("targets"), RUN)
    table = table.merge(scores.loc[scores["op"] == "all", [*RUN, "skill"]], on=RUN)
    controls = {name: condition.control or "" for name, condition in results.experiment.conditions.items()}
    control = table["condition"].map(controls)
    control_keys = pd.MultiIndex.from_arrays([control, *(table[key] for key in EDIT_KEYS)])
    totals = table.groupby(["condition", *EDIT_KEYS])["drop"].agg(["sum", "count"]).reindex(control_keys)
    excluded_drop = table["drop"].where(control == table["condition"])
    control_sum = totals["sum"].to_numpy() - excluded_drop.fillna(0)
    control_count = totals["count"].to_numpy() - excluded_drop.notna()
    return table.assign(net=table["drop"] - control_sum / control_count.where(control_count > 0))


def select_removal_edits(results: Results, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` of edits of kind `remove`. The criteria do not apply to the other kinds."""
    return rows[rows["edit"].isin([name for name, edit in results.experiment.edits.items() if edit.kind == "remove"])]


def summarize_doses(rows: pd.DataFrame) -> pd.DataFrame:
    """Return, by dose, the mean drop of the target ops and the largest drop of any other op.

    `rows` has the drops of one edit, on one run or averaged over seeds.
    """
    target_groups = rows[rows["aimed"]].groupby("dose")
    table = target_groups[["room"]].mean()
    for column, suffix in (("net", ""), ("drop", "_raw")):
        others = rows[~rows["aimed"]].pivot(index="dose", columns="op", values=column)
        table[f"target{suffix}"] = target_groups[column].mean()
        table[f"worst{suffix}"] = others.max(axis=1)
        table[f"worst_op{suffix}"] = others.fillna(-np.inf).idxmax(axis=1).where(others.notna().any(axis=1))
        table[f"removal{suffix}"] = compute_ratio(table[f"target{suffix}"], table["room"])
    return table.reset_index()


def judge_spill(raw: float, net: float, gate: float) -> tuple[str, str]:
    """Return (verdict, reason). The verdict is `unresolved` unless `raw` and `net` are on the same side of `gate`."""
    if np.isnan(raw):
        return "unresolved", "there are no scores"
    if np.isnan(net):
        return "unresolved", "there is no control run to set it against"
    if (raw <= gate) == (net <= gate):
        return "clean" if raw <= gate else "spills", ""
    if raw <= gate:
        return "unresolved", "net spill is past the gate only because the controls gain from the edit"
    return "unresolved", "raw spill is past the gate, but the edit costs the controls nearly as much or more"


def judge_edit(doses: pd.DataFrame, edit: Edit, gates: Thresholds, skill: float) -> dict[str, Any]:
    """Return the criteria of `edit`, from the result `doses` of `summarize_doses` and the model's `skill`.

    They use net drops if any are defined, and otherwise raw ones. NaN meets no criterion.
    """
    full_dose_row = doses[np.isclose(doses["dose"], edit.full_dose)].iloc[0]
    criteria = {}
    for suffix in ("", "_raw"):
        worst = doses.sort_values(f"worst{suffix}", ascending=False).iloc[0]
        criteria[f"removal{suffix}"] = full_dose_row[f"removal{suffix}"]
        criteria[f"spill{suffix}"] = worst[f"worst{suffix}"]
        criteria[f"worst_op{suffix}"] = worst[f"worst_op{suffix}"]
    basis_suffix = "" if doses["target"].notna().any() else "_raw"
    removal = criteria[f"removal{basis_suffix}"]
    selective_removals = doses.loc[doses[f"worst{basis_suffix}"] <= gates.spill, f"removal{basis_suffix}"]
    reach = selective_removals.max() if len(selective_removals) else 0.0
    has_dip = (doses[f"target{basis_suffix}"].diff() < -gates.dip).any()
    verdict, reason = judge_spill(criteria["spill_raw"], criteria["spill"], gates.spill)
    if not skill >= gates.learned:  # an untrained model has no score to lose, so it would always pass
        verdict, reason = NO_VERDICT, "too little of the task was learned"
    return criteria | {
        "reach": np.nan if np.isnan(removal) else reach,
        "kept": bool(removal >= gates.removal),
        "selective": bool(criteria[f"spill{basis_suffix}"] <= gates.spill),
        "grades": bool(removal >= gates.removal and not has_dip),
        "spill_verdict": verdict,
        "spill_reason": reason,
    }


@components.table("doses", tables="drops")
def compute_doses_table(results: Results) -> pd.DataFrame:
    """Return a row per run, removal edit and dose."""
    conditions = results.experiment.conditions
    groups = select_removal_edits(results, results.table("drops")).groupby([*RUN, "edit"], sort=False)
    return join_runs(
        (conditions[name], seed, summarize_doses(rows).assign(edit=edit)) for (name, seed, edit), rows in groups
    )


@components.table("run-criteria", tables=["doses", "drops"])
def compute_run_criteria_table(results: Results) -> pd.DataFrame:
    """Return the criteria of each run and removal edit."""
    experiment = results.experiment
    skills = results.table("drops").groupby(RUN)["skill"].first()
    rows = []
    for (name, seed, edit), doses in results.table("doses").groupby([*RUN, "edit"], sort=False):
        criteria = judge_edit(doses, experiment.edits[edit], experiment.gates, skills[name, seed])
        rows.append({"condition": name, "seed": seed, "edit": edit, **criteria})
    return pd.DataFrame(rows)


def compute_criteria(results: Results, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the criteria by condition and edit, after averaging `rows` of the table `drops` over seeds."""
    experiment = results.experiment
    criteria = []
    for (name, edit), runs in select_removal_edits(results, rows).groupby(["condition", "edit"], sort=False):
        condition = experiment.conditions[name]
        mean = runs.groupby(["dose", "op", "aimed"])[["net", "drop", "room"]].mean().reset_index()
        if condition.control == name:  # the mean includes every control run, which leaves none to subtract
            mean["net"] = np.nan
        verdict = judge_edit(summarize_doses(mean), experiment.edits[edit], experiment.gates, runs["skill"].mean())
        seeds = " ".join(map(str, runs.dropna(subset="drop")["seed"].unique()))
        criteria.append({"condition": name, "edit": edit, **verdict, "seeds_used": seeds})
    return pd.DataFrame(criteria)
