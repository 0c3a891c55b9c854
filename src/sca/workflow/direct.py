"""`sca.train`: one run in this process, on its share of the machine, with no Snakemake and no store."""

from collections.abc import Callable
from typing import Any

import torch

from sca.settings.errors import ScaError, validate_settings
from sca.settings.recipe import BaseRecipe
from sca.stages.train import RunInputs, train_runs
from sca.tasks.protocol import DEFAULT_TASK_NAME, TrainingLoop, get_task
from sca.workflow.devices import acquire_device
from sca.workflow.memory import estimate_memory_fraction
from sca.workflow.progress import Progress


def _create_fork_inputs(run: Any, start: Any) -> RunInputs:
    if not hasattr(start, "to_checkpoint"):
        raise ScaError(f"start: expected a model from sca.load or sca.train, got {type(start).__name__}.")
    start.check_weights()
    parent = start.to_checkpoint()
    try:
        return RunInputs(parent.run.create_fork(run.recipe, run.seed), parent=parent)
    except ValueError as error:
        raise ScaError(f"start: {error}") from None


def train(
    recipe: BaseRecipe,
    seed: int,
    device: str = "cpu",
    start: Any = None,
    callback: Callable[[dict[str, float]], object] | None = None,
) -> Any:
    """Train one run in this process, to the same weights as the workflow would. Nothing is stored.

    With `start`, training continues from that model's weights and keeps its edits on. `start` is not modified.
    `callback` is called with each row of the trajectory, as soon as it is recorded.
    """
    task = get_task(recipe.task.name if isinstance(recipe, BaseRecipe) else DEFAULT_TASK_NAME)
    run = validate_settings(task.run_type, {"recipe": recipe, "seed": seed})
    if run.recipe.removal:
        raise ScaError("removal: sca.train only trains. The workflow makes a removal, and saves removed.safetensors.")
    if not (callback is None or callable(callback)):
        raise ScaError(f"callback: expected a function that takes one record, got {type(callback).__name__}.")
    inputs = RunInputs(run) if start is None else _create_fork_inputs(run, start)
    if device == "cpu":
        estimate_memory_fraction(run.recipe)
    progress = Progress(f"seed {seed}", run.recipe.training.total_steps, print)

    def report_step(loop: TrainingLoop, _get_resume_states: object) -> None:
        if loop.step:  # timing starts after the first steps, which include compilation
            progress.update(loop.step)
        records = loop.get_records(0)
        if callback and records and records[-1]["step"] == loop.step:
            callback(dict(records[-1]))

    with acquire_device(device) as device_name:
        (trained_run,) = train_runs([inputs], torch.device(device_name), report_step)
    about = trained_run.checkpoint.about
    if about["diverged"]:
        raise ScaError(f"the run diverged by step {about['step']}; try a lower training.rate.")
    model = task.create_model(trained_run.checkpoint)
    model.snapshots = {step: task.create_model(snapshot) for step, snapshot in trained_run.snapshots.items()}
    return model
