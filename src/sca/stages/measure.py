"""One measurement of one checkpoint."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sca.report.typed_csv import flatten_labels
from sca.settings.components import Component
from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.settings.experiment import Condition
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.protocol import get_task


def _write_table(
    measurement: Component, settings: dict[str, Any], checkpoint: BaseCheckpoint, path: Path, device: str
) -> None:
    description = f"the measurement {measurement.name!r}"
    frame = pd.DataFrame()
    if not checkpoint.has_diverged:
        model = get_task(checkpoint.run.recipe.task.name).create_model(checkpoint)
        if measurement.built_in:
            model.to(device)
        with wrap_plugin_errors(description):
            frame = measurement.function(model, **settings)
        frame = flatten_labels(frame, description)
    if reserved_columns := {"condition", "seed"} & set(frame):
        raise ScaError(f"{description} has a column {reserved_columns.pop()!r}, which its table adds.")
    with wrap_plugin_errors(f"saving {description}"):
        frame.to_parquet(path, index=False)


def measure_checkpoint(
    measurement: Component,
    settings: dict[str, Any],
    condition: Condition,
    inputs: Mapping[str, list[Path]],
    output_directory: Path,
    device: str,
) -> None:
    """Write the `files` of `measurement` to `output_directory`, or else its result as measurement.parquet."""
    task = get_task(condition.recipe.task.name)
    checkpoint = task.load_for_condition(inputs["checkpoint"][0], condition)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):  # so that a plugin's result follows from its key
        set_seed(checkpoint.run.seed)
    if not measurement.files:
        _write_table(measurement, settings, checkpoint, output_directory / "measurement.parquet", device)
        return
    arguments = task.load_measurement_inputs(checkpoint, condition, inputs, torch.device(device)) | settings
    arguments |= {"output_directory": output_directory}
    if "adapter" in measurement.inputs:
        arguments["adapter"] = task.create_adapter(arguments)
    if "control" in measurement.inputs:
        controls = (task.load_for_condition(path, condition) for path in inputs.get("control", ()))
        arguments["control"] = next(map(task.create_model, controls), None)
    measurement.function(*(arguments[name] for name in measurement.inputs))
