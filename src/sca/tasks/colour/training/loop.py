"""The training loop: steps, records, snapshots, and stopping a run that diverges."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sca.tasks.checkpoint import has_non_finite_values
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.contexts import get_vocabulary_size
from sca.tasks.colour.data.datasets import make_probe
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.coarse import get_coarse_run, refine_weights, transfer_state
from sca.tasks.colour.training.probe import ProbeEvaluator
from sca.tasks.colour.training.provenance import get_provenance
from sca.tasks.colour.training.schedules import RATE_COLUMN
from sca.tasks.colour.training.stack import BatchedTrainer

log = logging.getLogger("sca")
MAX_LOSS_RATIO = 10  # a run has diverged at this multiple of the loss of a uniform prediction
MIN_BACKOFF = 2.0**-16  # a loss scale this low means that gradients overflow at every step
MIN_VALIDATION_TOKENS = 3000  # in each record


def _copy_to_numpy(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy().copy()


@dataclass
class History:
    """The records and snapshots of one run so far."""

    run: Run
    records: list[dict[str, float]] = field(default_factory=list)
    snapshots: dict[int, dict[str, Array]] = field(default_factory=dict)  # by step; the last is the run's result
    diverged_step: int | None = None  # the step at which divergence was detected

    def get_checkpoint(self, step: int, about: dict[str, Any]) -> Checkpoint:
        """Return the run at `step`, which is a snapshot's or the last, or at the earlier step where it diverged."""
        reached_step = min(step, self.diverged_step or step)
        about = about | {"step": reached_step, "diverged": reached_step == self.diverged_step}
        records = [record for record in self.records if record["step"] <= reached_step]
        return Checkpoint(self.run, self.snapshots[reached_step], about, records)


class Loop:
    """Implements `sca.tasks.protocol.TrainingLoop`, from `step` on.

    `build_trainer` is called for the coarse phase and for the fine one. `inference_backend` scores the probe sets.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        build_trainer: Callable[[Sequence[Run]], BatchedTrainer],
        inference_backend: Sublayers,
        step: int = 0,
    ) -> None:
        self.runs = runs
        self.build_trainer = build_trainer
        self.inference_backend = inference_backend
        self.step = step
        self.histories = [History(run) for run in runs]
        self.training = runs[0].recipe.training
        self.total_steps = self.training.total_steps
        record_count = self.training.records
        self.record_steps = {math.ceil(self.total_steps * (index + 1) / record_count) for index in range(record_count)}
        self.snapshot_steps = [{*run.recipe.training.snapshot_steps, self.total_steps} for run in runs]
        self.backend_names: list[str] = []  # of each phase so far
        self._start_phase(list(map(get_coarse_run, runs)) if step < self.training.coarse_steps else runs)

    def _start_phase(self, runs: Sequence[Run]) -> None:
        self.trainer = self.build_trainer(runs)
        self.probes = {task: ProbeEvaluator(task, make_probe(task)) for task in {run.recipe.task for run in runs}}
        self.backend_names.append(self.trainer.model.sublayers.name)

    def _start_fine_phase(self) -> None:
        coarse_trainer = self.trainer
        del coarse_trainer.sampler  # so that two corpora are never in memory together
        self._start_phase(self.runs)
        transfer_state(coarse_trainer, self.trainer)

    def __iter__(self) -> Iterator[int]:
        first_edited_step = min(run.recipe.first_edited_step for run in self.runs)
        event_steps = self.record_steps.union(*self.snapshot_steps, [self.training.coarse_steps, first_edited_step])
        for event_step in sorted(step for step in event_steps if step > self.step):
            if all(history.diverged_step is not None for history in self.histories):
                return
            self.trainer.skips_edited_pass = self.trainer.edited_pass is not None and self.step < first_edited_step
            while self.step < event_step:
                self.trainer.train_steps(min(self.trainer.stride, event_step - self.step))
                self.step = int(self.trainer.step)
                if self.step < event_step:
                    yield self.step
            if self.step in self.record_steps:
                self._record_metrics()
            self._save_snapshots()
            if self.step == self.training.coarse_steps:
                self._start_fine_phase()
            yield self.step

    def _save_snapshots(self) -> None:
        """Keep the weights of each run that is at one of its snapshot steps, or that has just diverged."""
        for index, history in enumerate(self.histories):
            is_snapshot_step = history.diverged_step is None and self.step in self.snapshot_steps[index]
            if is_snapshot_step or history.diverged_step == self.step:
                history.snapshots[self.step] = self._take_snapshot(index)
                if has_non_finite_values(history.snapshots[self.step]):  # it may have diverged since its last record
                    history.diverged_step = self.step

    def _take_snapshot(self, index: int) -> dict[str, Array]:
        """Return the arrays of run `index`. In the coarse phase, these are refined as for the fine phase."""
        weights = self.trainer.weights[index]
        current_levels = self.trainer.model.levels
        final_levels = self.runs[index].recipe.task.levels
        if current_levels < final_levels:
            weights = refine_weights(weights, current_levels, final_levels)
        return {"weights": _copy_to_numpy(weights), "gains": _copy_to_numpy(self.trainer.gains[index])}

    def _compute_validation_losses(self) -> list[float]:
        trainer = self.trainer
        batch_count = math.ceil(MIN_VALIDATION_TOKENS / (self.training.windows * self.training.window))
        batches = trainer.sampler.draw_batches(torch.arange(batch_count, device=trainer.device), validation=True)
        losses = [trainer.compute_task_loss(batches.select_step(index))[0] for index in range(batch_count)]
        return torch.stack(losses).double().mean(0).tolist()

    @torch.no_grad()
    def _record_metrics(self) -> None:
        """Append a record to the history of each run that has not diverged, and detect divergence."""
        trainer = self.trainer
        levels = trainer.model.levels
        previous_step = max((step for step in self.record_steps if step < self.step), default=0)
        mean_losses = (trainer.loss_sums / (self.step - previous_step)).tolist()  # [run][loss]
        trainer.loss_sums.zero_()
        validation_losses = self._compute_validation_losses()
        labelled_counts = trainer.count_labelled_contexts().tolist()
        concepts = [run.recipe.task.concepts for run in self.runs]
        pseudo_labels = trainer.edited_pass.pop_statistics(concepts) if trainer.edited_pass else [{}] * len(self.runs)
        max_loss = MAX_LOSS_RATIO * math.log(get_vocabulary_size(levels))
        for index, history in enumerate(self.histories):
            if history.diverged_step is not None:
                continue
            weights, gains = trainer.weights[index], trainer.gains[index]
            model = NGPT(self.inference_backend, levels, weights, gains, trainer.model.edit)
            learning_rate = float(trainer.schedule[self.step - 1, index, RATE_COLUMN])
            history.records.append(
                {"step": self.step, "levels": levels, "rate": learning_rate}
                | dict(zip(trainer.loss_names, mean_losses[index], strict=True))
                | {"validation_loss": validation_losses[index], "labelled": labelled_counts[index]}
                | pseudo_labels[index]
                | self.probes[trainer.runs[index].recipe.task](model)
            )
            if self.step == self.total_steps and pseudo_labels[index].get("pseudo_labels_unsound"):
                log.warning(
                    "anchor.edit_aware: the pseudo-labels of seed %d are unsound: %.0f%% of all lines are "
                    "pseudo-positive, and %.0f%% of the concept's. Its edit may not be clean.",
                    history.run.seed,
                    100 * pseudo_labels[index]["pseudo_positive_fraction"],
                    100 * pseudo_labels[index]["pseudo_true_positive_rate"],
                )
            # NaN fails each of these comparisons.
            is_finite = sum(mean_losses[index]) < math.inf
            is_within_limit = mean_losses[index][0] < max_loss and validation_losses[index] < max_loss
            if not (is_finite and is_within_limit and trainer.backoff[index] > MIN_BACKOFF):
                history.diverged_step = self.step

    def get_diverged_step(self, index: int) -> int | None:
        """Return the step at which run `index` was found to have diverged, or None."""
        return self.histories[index].diverged_step

    def get_records(self, index: int) -> list[dict[str, float]]:
        """Return the trajectory of run `index` so far."""
        return self.histories[index].records

    def get_checkpoint(self, index: int, step: int, about: dict[str, Any]) -> Checkpoint:
        """Return run `index` at `step`, which is the last step or a snapshot's."""
        return self.histories[index].get_checkpoint(step, about)

    def get_provenance(self) -> dict[str, Any]:
        """Return the device, the backends and the library versions that have been used so far."""
        return get_provenance(self.backend_names, self.trainer.device)

    def get_resume_state(self, index: int, about: dict[str, Any]) -> Checkpoint:
        """Return the state from which run `index` can resume, in this stack or in any other."""
        history = self.histories[index]
        arrays = {name: _copy_to_numpy(tensor[index]) for name, tensor in self.trainer.get_state().items()}
        arrays["ever_labelled"] = np.flatnonzero(arrays["ever_labelled"][1:])  # its length depends on the stack
        for step, snapshot in history.snapshots.items():
            arrays |= {f"{step}/{name}": array for name, array in snapshot.items()}
        about = about | {"step": self.step, "diverged": history.diverged_step}
        return Checkpoint(history.run, arrays, about, history.records)

    def resume(self, index: int, state: Checkpoint) -> None:
        """Restore run `index` from `state`. Every run of the stack must have been saved at the same step."""
        history = self.histories[index]
        history.records = list(state.records)
        history.diverged_step = state.about["diverged"]
        self.step = state.about["step"]
        self.trainer.step.fill_(self.step)
        tensors = self.trainer.get_state()
        for name, array in state.arrays.items():
            snapshot_step, _, array_name = name.rpartition("/")
            if snapshot_step:
                history.snapshots.setdefault(int(snapshot_step), {})[array_name] = array
            elif name == "ever_labelled":
                tensors[name][index, torch.from_numpy(array + 1)] = True
            else:
                tensors[name][index].copy_(torch.from_numpy(array).reshape(tensors[name][index].shape))
