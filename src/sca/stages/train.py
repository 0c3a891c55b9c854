"""The training stage. All that decides a run's result is here or imported from here, and so is in the run's key."""

import csv
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from sca.cache.backends import track_backends
from sca.settings.recipe import BaseRun
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.protocol import TrainingLoop, get_task

# Called before the first step and then whenever the state can be saved, with a function that returns each run's.
StepCallback = Callable[[TrainingLoop, Callable[[], list[BaseCheckpoint]]], None]


@dataclass(frozen=True)
class RunInputs:
    """What one run is trained from."""

    run: BaseRun
    corpus_path: Path | None = None  # None generates the corpus in memory
    parent: BaseCheckpoint | None = None  # of a fork
    resume_state: BaseCheckpoint | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # added to the `about` of each checkpoint


def save_trajectory(checkpoint: BaseCheckpoint, path: Path) -> None:
    """Write the records of `checkpoint` to `path` as CSV, with an empty cell for NaN."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(checkpoint.records[0]))
        writer.writeheader()
        for record in checkpoint.records:
            writer.writerow({name: value for name, value in record.items() if not math.isnan(value)})


@dataclass(frozen=True)
class TrainedRun:
    """The checkpoints of a run that has finished or diverged."""

    checkpoint: Any  # of the task's `checkpoint_type`
    snapshots: dict[int, Any]  # by step

    def save(self, output_directory: Path) -> None:
        """Write the final checkpoint, the snapshots and the trajectory to `output_directory`."""
        self.checkpoint.save(output_directory / "checkpoint.safetensors")
        for step, snapshot in self.snapshots.items():
            snapshot.save(output_directory / f"step-{step}.safetensors")
        save_trajectory(self.checkpoint, output_directory / "trajectory.csv")


def _join_sequences(earlier: str, current: str, separator: str) -> str:
    """Concatenate two `separator`-joined sequences, without consecutive duplicates."""
    items = [*earlier.split(separator), *current.split(separator)]
    return separator.join(item for item, _ in groupby(items))


def _merge_provenance(earlier: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return the provenance of a resumed run, which lists every device, backend and library version that it used."""
    merged: dict[str, Any] = {
        name: _join_sequences(earlier[name], current[name], ", then ") for name in ("device", "backend")
    }
    merged["versions"] = earlier["versions"] | current["versions"]
    for library in earlier["versions"].keys() & current["versions"].keys():
        versions = earlier["versions"][library], current["versions"][library]
        merged["versions"][library] = _join_sequences(*versions, " then ")
    # Where the fingerprints differ, the earlier one marks the run as trained by outdated code.
    merged["backends"] = current["backends"] | earlier.get("backends", {})
    return merged


def train_runs(run_inputs: Sequence[RunInputs], device: torch.device, on_step: StepCallback) -> list[TrainedRun]:
    """Train the runs of `run_inputs` as one stack. All or none are forks, and all resume from the same step."""
    runs = [inputs.run for inputs in run_inputs]
    task = get_task(runs[0].recipe.task.name)
    corpus_paths = {inputs.run.recipe.task: inputs.corpus_path for inputs in run_inputs if inputs.corpus_path}
    parents = [inputs.parent for inputs in run_inputs if inputs.parent]
    resume_states = [inputs.resume_state for inputs in run_inputs if inputs.resume_state]
    first_step = resume_states[0].about["step"] if resume_states else 0

    def create_about(inputs: RunInputs) -> dict[str, Any]:
        about = loop.get_provenance() | {"backends": dict(backends)}
        if inputs.resume_state:
            about = _merge_provenance(inputs.resume_state.about, about)
        if inputs.parent:
            about["started_from"] = inputs.parent.about
        return about | inputs.metadata

    def get_resume_states() -> list[BaseCheckpoint]:
        return [loop.get_resume_state(index, create_about(inputs)) for index, inputs in enumerate(run_inputs)]

    with track_backends() as backends:
        fork_state = task.create_fork_state(parents, runs) if parents else None
        loop = task.build_loop(runs, device, corpus_paths, first_step, fork_state)
        for index, state in enumerate(resume_states):
            loop.resume(index, state)
        on_step(loop, get_resume_states)
        for _ in loop:
            on_step(loop, get_resume_states)

    trained_runs = []
    for index, inputs in enumerate(run_inputs):
        about = create_about(inputs)
        snapshot_steps = inputs.run.recipe.training.snapshot_steps
        snapshots = {step: loop.get_checkpoint(index, step, about) for step in snapshot_steps}
        trained_runs.append(TrainedRun(loop.get_checkpoint(index, loop.total_steps, about), snapshots))
    return trained_runs
