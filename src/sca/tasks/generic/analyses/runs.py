"""The mean loss of each group, and the table with one row per run that the general analyses read."""

import pandas as pd

from sca.benchmark.criteria import OVER_UNLEARNING_REMOVAL
from sca.report.provenance import read_provenance
from sca.report.ratios import compute_ratio
from sca.report.results import RUN, Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT

NUMBER_COLUMNS = ["direction", "dose", "loss", "floor", "increase"]


@components.table("group-losses", files="losses.parquet")
def compute_group_losses_table(results: Results) -> pd.DataFrame:
    """Return the mean loss per run, edit, direction, dose and group, with its `increase` over the unedited model's."""
    rows = []
    for condition, seed, examples in results.each_run("losses.parquet"):
        if examples.empty:  # the run diverged
            continue
        keys = ["edit", "direction", "dose", "group"]
        means = examples.groupby(keys, as_index=False)[["loss", "floor"]].mean(skipna=False)
        unedited = means[means["dose"] == 0].set_index("group")["loss"]
        means["increase"] = means["loss"] - means["group"].map(unedited)
        means["is_concept"] = means["group"] == condition.recipe.task.concept
        rows += means.assign(condition=condition.name, seed=seed).to_dict("records")
    return pd.DataFrame(rows, columns=[*RUN, "edit", "group", "is_concept", *NUMBER_COLUMNS])


def read_group_losses(results: Results) -> pd.DataFrame:
    """Return the table `group-losses`, with its types even if every run has diverged."""
    return results.table("group-losses").astype({"is_concept": bool} | dict.fromkeys(NUMBER_COLUMNS, float))


def _compute_pre_edit_increases(results: Results, unedited: pd.DataFrame) -> pd.Series:
    """Return the most that a group's loss exceeds the control's at the same seed, for each run."""
    losses = unedited.pivot(index=RUN, columns="group", values="loss")  # [run, group]
    control_losses = {group: results.get_control_values(losses[group], losses.index) for group in losses}
    return (losses - pd.DataFrame(control_losses, losses.index)).max(axis=1)


def _compute_edit_columns(results: Results, losses: pd.DataFrame) -> pd.DataFrame:
    """Return what the main edit does to each run: to the concept at its full dose, and to the worst other group."""
    experiment = results.experiment
    edited = losses[losses["edit"] == MAIN_EDIT]
    is_null = edited["direction"] > 0
    is_full_removal = edited["is_concept"] & (edited["dose"] == experiment.edits[MAIN_EDIT].full_dose)
    table = edited[is_full_removal & ~is_null].set_index(RUN)[["increase"]]
    table["null_increase"] = edited[is_full_removal & is_null].groupby(RUN)["increase"].max()
    table["spill_raw"] = edited[~edited["is_concept"] & ~is_null].groupby(RUN)["increase"].max()
    unedited = losses[(losses["dose"] == 0) & losses["is_concept"]].set_index(RUN)["loss"]
    withheld_runs = [experiment.get_withheld_run(name, seed) for name, seed in table.index]
    table["withheld_increase"] = [unedited.get(run, float("nan")) if run else float("nan") for run in withheld_runs]
    table["withheld_increase"] -= unedited
    table["removal_raw"] = compute_ratio(table["increase"], table["withheld_increase"])
    return table


@components.table("runs", files="checkpoint.safetensors", tables="group-losses")
def compute_runs_table(results: Results) -> pd.DataFrame:
    """Return each run's loss and skill, what the main edit does to it if it is anchored, and its provenance."""
    experiment = results.experiment
    provenance = read_provenance(results)
    losses = read_group_losses(results)
    unedited = losses[losses["dose"] == 0]
    table = unedited.groupby(RUN)[["loss", "floor"]].mean().reindex(provenance.index)
    table["net_loss"] = table["loss"] - results.get_control_values(table["loss"], table.index)
    withheld_groups = {name: condition.recipe.task.withhold for name, condition in experiment.conditions.items()}
    is_trained = [row.group not in withheld_groups[row.condition] for row in unedited.itertuples()]
    trained = unedited.loc[is_trained].groupby(RUN)[["loss", "floor"]].mean()
    table["skill"] = 1 - trained["loss"] / trained["floor"]  # a withheld group's loss has no upper bound
    table["pre_edit_loss_increase"] = _compute_pre_edit_increases(results, unedited)
    if experiment.anchored:
        table = table.join(_compute_edit_columns(results, losses))
        is_anchored = table.index.isin(experiment.anchored, level="condition")
        table["selective"] = (table["spill_raw"] <= experiment.gates.spill).where(is_anchored)
        is_over_unlearned = table["removal_raw"] > OVER_UNLEARNING_REMOVAL
        table["over_unlearned"] = is_over_unlearned.where(table["removal_raw"].notna())
    return table.join(provenance).reset_index()
