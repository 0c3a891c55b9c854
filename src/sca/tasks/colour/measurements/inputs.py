"""Loading what the measurements of one checkpoint take."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from sca.cache.store import hash_file
from sca.settings.experiment import Condition
from sca.tasks.colour.api.model import load_checkpoint
from sca.tasks.colour.data.datasets import Holdout
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.measurements.evaluation import load_inference_model
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.settings.task_config import TaskConfig


@lru_cache(maxsize=5)
def _load_reference(task: TaskConfig, path: Path, _checksum: str) -> IdealReference:
    """Cached, since a holdout's ideal answers serve every run that this process measures."""
    return IdealReference(task, Holdout.load(path))


def load_for_condition(path: Path, condition: Condition) -> Checkpoint:
    """Return the checkpoint at `path` with the task of `condition`. A shared run's margins are another concept's."""
    checkpoint = load_checkpoint(path).copy_with_task_config(condition.recipe.task)
    if not condition.trained_concept:
        return checkpoint
    records = []
    for record in checkpoint.records:
        records.append(record | {name: math.nan for name in record if name.startswith("margin_")})
    return replace(checkpoint, records=records)


def load_measurement_inputs(
    checkpoint: Checkpoint, condition: Condition, input_paths: Mapping[str, list[Path]], device: torch.device
) -> dict[str, Any]:
    """Return what a measurement with `files` can take, by the names of its parameters."""
    recipe = condition.recipe.as_trained
    references = [_load_reference(recipe.task, path, hash_file(path)) for path in input_paths["holdouts"]]
    return {name: paths[0] for name, paths in input_paths.items() if paths} | {
        "checkpoint": checkpoint,
        "model": load_inference_model(checkpoint, device),
        "recipe": recipe,
        "references": references,
        "reference": references[0],
    }
