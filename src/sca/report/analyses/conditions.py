"""The table of an experiment's conditions."""

import pandas as pd

from sca.report.results import Results
from sca.settings import components


@components.table("conditions")
def compute_conditions_table(results: Results) -> pd.DataFrame:
    """Return a row per condition, with its differences from the experiment's recipe."""
    rows = []
    for condition in results.experiment.conditions.values():
        seeds = " ".join(map(str, condition.seeds))
        changes = "; ".join(f"{path}: {value}" for path, value in condition.changes.items())
        rows.append((condition.name, seeds, condition.task_name, condition.control, changes))
    return pd.DataFrame(rows, columns=["condition", "seeds", "task", "control", "changes"])
