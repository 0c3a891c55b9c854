"""Training one run: on its task loss, with `sca.Anchor`, or on an objective."""

import math
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sca import DISTRIBUTION
from sca.cache.registry import resolve_objective
from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.generic.batches import Indices, Sampler
from sca.tasks.generic.model import TaskModel, create_initial_model
from sca.tasks.generic.objective import Step
from sca.tasks.generic.settings.recipe import TrainingConfig
from sca.tasks.protocol import get_task

WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.4  # of the steps, at the end, over which the rate falls linearly
OPTIMISER_PREFIX = "optimiser."  # of the arrays that only a resume state has


def create_optimiser(model: TaskModel) -> torch.optim.AdamW:
    """Return the optimiser of the trainable weights. `update_weights` sets its rate."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.01, fused=True)


def compute_rate(training: TrainingConfig, step: int) -> float:
    """Return the learning rate at `step`: a linear warmup, the peak, and a linear decay."""
    warmup = (step + 1) / (WARMUP_FRACTION * training.steps)
    decay = (training.steps - step) / (DECAY_FRACTION * training.steps)
    return training.rate * min(1, warmup, decay)


def update_weights(optimiser: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    """Take one step on `loss`, with the gradient's norm clipped to 1."""
    (parameter_group,) = optimiser.param_groups
    parameter_group["lr"] = rate
    optimiser.zero_grad()
    if loss.requires_grad:  # an objective skips a step by returning 0
        loss.backward()
    torch.nn.utils.clip_grad_norm_(parameter_group["params"], 1)
    optimiser.step()


def seed_step(seed: int, generation: int, step: int) -> np.random.Generator:
    """Seed torch for one step, and return its NumPy generator, so that a resumed run needs no generator state."""
    rng = np.random.default_rng([seed, generation + 1, step])
    torch.manual_seed(rng.integers(2**63))
    return rng


class Loop:
    """Implements `sca.tasks.protocol.TrainingLoop` for a stack of one run, so `index` is always 0."""

    def __init__(self, run: Any, device: torch.device, step: int, parent: BaseCheckpoint | None) -> None:
        self.run = run
        self.step = step
        self.total_steps = run.recipe.training.steps
        self.diverged_step: int | None = None
        self.records: list[dict[str, float]] = []
        self.sampler = Sampler(run.recipe.task, run.seed, run.recipe.label_shares)
        self.model = create_initial_model(run).to(device).eval()
        if parent:
            self.model.load_weights(parent)
        self.anchor = self.model.attach_anchor() if run.recipe.anchor else None
        self.objective = resolve_objective(run.recipe)
        self.objective_step = Step(self.model, self.sampler) if self.objective else None
        self.optimiser = create_optimiser(self.model.train())

    def _compute_objective(self, indices: Indices, rng: np.random.Generator) -> Tensor:
        assert self.objective and self.objective_step
        objective, settings = self.objective
        description = f"the objective {objective.name!r}"
        self.objective_step.start(indices, rng, self.step / self.total_steps)
        with wrap_plugin_errors(description):
            loss = torch.as_tensor(objective.function(self.objective_step, **settings)).reshape(())
        if not loss.requires_grad and loss != 0:
            raise ScaError(f"{description} must return a loss that has a gradient, or 0; got a detached {loss:g}.")
        return loss

    def _compute_losses(self) -> tuple[Tensor, Tensor | float]:
        """Return this step's task loss or objective, and the anchor's terms."""
        rng = seed_step(self.run.seed, self.run.generation, self.step)
        # With an anchor, every batch has a labelled example, as with `sca.LabelledBatches`.
        labelled_index = self.sampler.forget[self.step % len(self.sampler.forget)] if self.anchor else None
        indices = self.sampler.draw_batch(self.run.recipe.training.batch_size, rng, labelled_index)
        if self.objective:
            return self._compute_objective(indices, rng), 0
        batch = self.model.encode(self.sampler.examples.iloc[indices], rng)
        task_loss = self.model.compute_loss(batch)
        if not self.anchor:
            return task_loss, 0
        labels = np.isin(indices, self.sampler.forget)[:, None]  # [B, concept]
        anchor_loss = self.anchor.loss(labels, self.model.get_state_mask(batch))
        edited_loss = self.anchor.compute_edited_loss(lambda rows: self.model.compute_loss(batch[rows]))
        return task_loss, anchor_loss + edited_loss

    def __iter__(self) -> Iterator[int]:
        record_interval = math.ceil(self.total_steps / self.run.recipe.training.records)
        while self.step < self.total_steps and self.diverged_step is None:
            rate = compute_rate(self.run.recipe.training, self.step)
            task_loss, anchor_terms = self._compute_losses()
            loss = task_loss + anchor_terms
            update_weights(self.optimiser, loss, rate)
            self.step += 1
            if not loss.isfinite():
                self.diverged_step = self.step
            if self.step % record_interval == 0 or self.step in (self.total_steps, self.diverged_step):
                metrics = self.anchor.get_metrics() if self.anchor else {}
                self.records.append({"step": self.step, "rate": rate, "loss": task_loss.item(), **metrics})
            yield self.step

    def get_diverged_step(self, index: int) -> int | None:
        return self.diverged_step

    def get_records(self, index: int) -> list[dict[str, float]]:
        return self.records

    def get_provenance(self) -> dict[str, Any]:
        device = self.model.device
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
        versions = {"sca": version(DISTRIBUTION), "torch": str(torch.__version__)}
        versions |= {library: version(library) for library in self.model.libraries}
        return {"device": device_name, "backend": "PyTorch", "versions": versions}

    def get_checkpoint(self, index: int, step: int, about: dict[str, Any]) -> BaseCheckpoint:
        """Return the current weights. There are no snapshots, so `step` is always the last."""
        about = about | {"step": self.step, "diverged": self.diverged_step is not None}
        about["anchor"] = self.anchor and self.anchor.state_dict()
        about["anchor_options"] = self.anchor and self.anchor.options.model_dump(mode="json")  # with its defaults
        records = pd.DataFrame(self.records).to_dict("records")  # with NaN for a metric that starts later
        checkpoint_type = get_task(self.run.recipe.task.name).checkpoint_type
        checkpoint: BaseCheckpoint = checkpoint_type(self.run, self.model.get_trained_arrays(), about, records)
        return checkpoint

    def get_resume_state(self, index: int, about: dict[str, Any]) -> BaseCheckpoint:
        """Return the current checkpoint, with the state of the optimiser."""
        checkpoint = self.get_checkpoint(index, self.step, about)
        optimiser_arrays = {
            f"{OPTIMISER_PREFIX}{parameter_index}.{name}": tensor.numpy(force=True).copy()
            for parameter_index, tensors in self.optimiser.state_dict()["state"].items()
            for name, tensor in tensors.items()
        }
        return replace(checkpoint, arrays=checkpoint.arrays | optimiser_arrays)

    def resume(self, index: int, state: BaseCheckpoint) -> None:
        self.model.load_weights(state)
        self.records = list(state.records)
        self.diverged_step = state.about["step"] if state.about["diverged"] else None
        if self.anchor:
            self.anchor.load_state_dict(state.about["anchor"])
        optimiser_state = self.optimiser.state_dict()
        for key, array in state.arrays.items():
            if key.startswith(OPTIMISER_PREFIX):
                _, parameter_index, name = key.split(".")
                optimiser_state["state"].setdefault(int(parameter_index), {})[name] = torch.tensor(array)
        self.optimiser.load_state_dict(optimiser_state)


def create_fork_state(parents: Sequence[BaseCheckpoint], runs: Sequence[Any]) -> BaseCheckpoint:
    """Return the checkpoint that the one run in `runs` starts from."""
    return parents[0]


def build_loop(
    runs: Sequence[Any],
    device: torch.device,
    corpus_paths: Mapping[Any, Path],
    step: int,
    fork_state: BaseCheckpoint | None,
) -> Loop:
    """Return the loop that trains the one run in `runs` from `step` on."""
    (run,) = runs
    return Loop(run, device, step, fork_state)
