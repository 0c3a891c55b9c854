"""The loss on each held-out example: unedited, after each edit, and after the main edit along other directions."""

from collections.abc import Mapping

import pandas as pd

from sca.settings.components import measurement
from sca.settings.edits import MAIN_EDIT
from sca.settings.fields import Count
from sca.tasks.generic.data import select_split
from sca.tasks.generic.model import TaskModel
from sca.tasks.generic.scoring import compute_example_losses, compute_floors, list_targets
from sca.tasks.generic.settings.edits import Edit


@measurement("losses")
def measure_losses(model: TaskModel, edits: Mapping[str, Edit], null_directions: Count = 3) -> pd.DataFrame:
    """Return a row for each example, edit, direction and dose. Only an anchored model is edited.

    The unedited model has dose 0. `direction` is 0 for the edit's own, and from 1 up for the null directions.
    """
    holdout = select_split(model.recipe.task, "holdout").sort_index()
    targets = list_targets(model, holdout)
    examples = holdout[["group"]].assign(length=list(map(len, targets)), floor=compute_floors(model, targets))
    frames = [examples.assign(edit="", direction=0, dose=0.0, loss=compute_example_losses(model, holdout))]
    variants = {(name, 0): edit for name, edit in edits.items() if model.recipe.anchor}
    if variants and model.anchor:
        for index, arguments in enumerate(model.anchor.create_null_edits(null_directions).values(), 1):
            variants[MAIN_EDIT, index] = edits[MAIN_EDIT].model_copy(
                update={"axis": None, "direction": None} | arguments
            )
    for (name, direction), edit in variants.items():
        for dose in edit.doses:
            losses = compute_example_losses(model.copy_with_anchor_edit(edit, dose), holdout)
            frames.append(examples.assign(edit=name, direction=direction, dose=dose, loss=losses))
    return pd.concat(frames).reset_index(names="row")
