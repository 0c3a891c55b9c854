"""The GPU kernels' start-up check. It runs in a process of its own, and prints the cause of any failure."""

import json
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from sca.settings.plugins import load_plugin
from sca.tasks.colour.data.datasets import Corpus, make_corpus
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.stack import BatchedTrainer
lazy from sca.tasks.colour.model.backends.gpu import GpuSublayers  # importing Triton may itself be what fails

TOLERANCE = 0.02  # fp16 operands give about 0.001


def _compute_test_gradients(trainer: BatchedTrainer) -> list[torch.Tensor]:
    """Return the unscaled gradient [run, element] of each matrix, and then of all gains together."""
    trainer.step.fill_(len(trainer.schedule) // 3)  # both anchor terms are on by then
    trainer.gains[:, 0] = 8  # a confident readout, as in a trained model
    batches, schedule_rows = trainer.draw_batches(1)
    gradients = trainer.compute_gradients(trainer.compute_losses(batches.select_step(0), schedule_rows[0]))
    matrix_count = len(trainer.model.matrices)
    groups = [*gradients[:matrix_count], torch.stack(gradients[matrix_count:], 1)]
    return [group.flatten(1) / trainer.get_loss_scale() for group in groups]


def compute_gradient_error(trainer: BatchedTrainer, reference_trainer: BatchedTrainer) -> float:
    """Return the largest relative error between the gradients of two trainers of the same runs."""
    pairs = zip(_compute_test_gradients(trainer), _compute_test_gradients(reference_trainer), strict=True)
    errors = [(actual - expected).norm() / expected.norm() for actual, expected in pairs]
    return float(torch.stack(errors).max())


def check_gpu_gradients(runs: Sequence[Run], corpora: Mapping[TaskConfig, Corpus], device: torch.device) -> str | None:
    """Return how the kernels' gradients differ from the reference backend's on `device`, or None if they agree."""
    model_config = runs[0].recipe.model
    trainer = BatchedTrainer(runs, corpora, GpuSublayers(model_config, device), device)
    reference_trainer = BatchedTrainer(runs, corpora, Sublayers(model_config), device)
    error = compute_gradient_error(trainer, reference_trainer)
    return None if error < TOLERANCE else f"fused gradients differ from plain ones by {error:.2g}"


def describe_root_cause(error: BaseException) -> str:
    """Return one line about the innermost cause of `error`. torch.compile wraps it, and appends advice."""
    while inner := getattr(error, "inner_exception", None) or error.__cause__:
        error = inner
    lines = str(error).strip().splitlines() or [""]
    # Triton's compilation errors begin with the location and its source, and end with the message.
    return f"{type(error).__name__}: {lines[-1] if lines[0].startswith('at ') else lines[0]}"


def main() -> None:
    """Check the runs that are described on the standard input."""
    request = json.load(sys.stdin)
    try:
        for plugin in request["plugins"]:
            load_plugin(Path(plugin))
        runs = [Run.model_validate_json(run) for run in request["runs"]]
        corpora = {task: make_corpus(task) for task in {run.recipe.task for run in runs}}
        torch.cuda.set_device(request["device"])
        cause = check_gpu_gradients(runs, corpora, torch.device(request["device"]))
    except Exception as error:
        traceback.print_exc()
        cause = describe_root_cause(error)
    if cause:
        print(cause)
        sys.exit(1)


if __name__ == "__main__":
    main()
