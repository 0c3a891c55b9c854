"""Loading what the measurements of one checkpoint take."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sca.settings.experiment import Condition
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.protocol import get_task


def load_for_condition(path: Path, condition: Condition) -> BaseCheckpoint:
    """Return the checkpoint at `path` with the task and the input paths of `condition`."""
    checkpoint: BaseCheckpoint = get_task(condition.recipe.task.name).checkpoint_type.load(path)
    recipe = checkpoint.run.recipe.copy_with_inputs(condition.recipe)
    return replace(checkpoint, run=checkpoint.run.model_copy(update={"recipe": recipe}))


def load_measurement_inputs(
    checkpoint: BaseCheckpoint, condition: Condition, input_paths: Mapping[str, list[Path]], device: torch.device
) -> dict[str, Any]:
    """Return what a measurement with `files` can take. `withheld` is the run that gives the null, or None."""
    withheld_paths = input_paths.get("withheld")
    withheld = load_for_condition(withheld_paths[0], condition) if withheld_paths else None
    return {"checkpoint": checkpoint, "withheld": withheld, "device": device}
