"""The table with one row per run, which most analyses read."""

import pandas as pd

from sca.report.provenance import read_provenance
from sca.report.results import RUN, Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.tasks.colour.analyses.scores import average_hsv_ops, select_main_holdout


@components.table(
    "runs",
    files="checkpoint.safetensors",
    tables=["scores", "margins", "trajectories"],
    optional=["run-criteria", "distances"],
)
def compute_runs_table(results: Results) -> pd.DataFrame:
    """Return a row per run, with its scores, the main edit's criteria and its provenance."""
    experiment = results.experiment
    scores = select_main_holdout(results.table("scores"), results)
    table = scores[scores["op"] == "all"].set_index(RUN)[["eem", "ceiling", "floor", "gap", "skill"]]
    table["net_eem"] = table["eem"] - results.get_control_values(table["eem"], table.index)
    table["hsv_skill"] = average_hsv_ops(scores, "skill", RUN)
    margins = results.select_main_concept(results.table("margins"))
    table["margin"] = margins.groupby(RUN)["margin"].max()  # over slices
    if experiment.edits:
        criteria = results.table("run-criteria")
        table = table.join(criteria[criteria["edit"] == MAIN_EDIT].drop(columns="edit").set_index(RUN))
        table["landing"] = results.table("distances").groupby(RUN)["landing"].first()

    provenance = read_provenance(results)
    records = results.table("trajectories")
    peak_hsv_skill = records[~records["coarse"]].groupby(RUN)["hsv_skill"].max().reindex(table.index)
    has_hsv = [bool(condition.recipe.task.hsv_ops) for condition, _ in experiment.runs]
    has_risen = (peak_hsv_skill >= experiment.gates.risen) & ~provenance["diverged"]
    table["rose"] = has_risen.where(has_hsv)
    if "pseudo_labels_unsound" in records:
        table["pseudo_labels_unsound"] = records.groupby(RUN)["pseudo_labels_unsound"].last()
    return table.join(provenance).reset_index()
