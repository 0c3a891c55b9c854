"""Batched training of a stack of runs. A single run is a stack of one, and no run's values depend on another's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.datasets import Corpus
from sca.tasks.colour.model.ngpt import NGPT, Intervention, TokenPositions
from sca.tasks.colour.model.reference import Sublayers, Targets
from sca.tasks.colour.model.weights import create_initial_gains, create_initial_weights
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.batches import Batch, Sampler
from sca.tasks.colour.training.edit_aware import EditedPass
from sca.tasks.colour.training.optimisers import Optimiser
from sca.tasks.colour.training.schedules import RATE_COLUMN, compute_schedule
from sca.tasks.colour.training.terms import build_terms


class ForkState(NamedTuple):
    """The initial state of a stack of forks, which replaces the random initialisation."""

    weights: Tensor  # [run, rows, D]
    gains: Tensor  # [run, gain]
    edit: Intervention | None


class BatchedTrainer:
    """The weights, the optimiser and the batches of runs that share a `stack_shape`."""

    def __init__(
        self, runs: Sequence[Run], corpora: Mapping[TaskConfig, Corpus], sublayers: Sublayers, device: torch.device
    ) -> None:
        recipes = [run.recipe for run in runs]
        recipe = recipes[0]
        levels = recipe.task.levels
        self.runs = runs
        self.device = device
        self.weights = torch.stack([create_initial_weights(recipe.model, levels, run.seed) for run in runs]).to(device)
        self.gains = create_initial_gains(recipe.model).repeat(len(runs), 1).to(device)
        self.model = NGPT(sublayers, levels, self.weights, self.gains)
        self.sampler = Sampler(runs, corpora, device)
        self.terms = build_terms(recipes, device)
        self.edited_pass = EditedPass(recipes, device) if recipe.edit_aware else None
        self.skips_edited_pass = False  # may be set while its weight is 0 in every run, which changes no result
        self.loss_names = ["loss", *self.terms, *(["edited_loss"] if self.edited_pass else [])]
        self.axis_count = recipe.model.width if recipe.terms else len(recipe.task.concepts)  # of the terms' α
        self.optimiser = Optimiser(recipe, sublayers, self.weights, self.gains)
        schedules = [compute_schedule(run.recipe) for run in runs]
        self.schedule = torch.from_numpy(np.stack(schedules, 1)).to(device)  # [step, run, column]

        self.step = torch.zeros((), dtype=torch.long, device=device)
        self.loss_sums = torch.zeros(len(runs), len(self.loss_names), dtype=torch.float64, device=device)
        self.backoff = torch.ones(len(runs), device=device)  # multiplies the back end's loss scale
        # [run, 1 + context]. Unlabelled lines scatter to column 0.
        context_count = max(run.recipe.task.contexts for run in runs)
        self.ever_labelled = torch.zeros(len(runs), 1 + context_count, dtype=torch.bool, device=device)
        self.labelled_before = torch.zeros(len(runs), dtype=torch.long, device=device)  # in a coarse part's corpus
        # Steps per call of `train_steps`, drawn together because call overhead dominates for small batches.
        self.stride = max(1, 2**15 // (len(runs) * recipe.training.windows * recipe.training.window))

    def load_fork_state(self, start: ForkState) -> None:
        """Replace the weights, gains and edit with those of `start`, before the first step."""
        self.weights.copy_(start.weights)
        self.gains.copy_(start.gains)
        self.model.edit = start.edit

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a resume needs besides `step`, by name. Each has a leading run axis."""
        names = ("weights", "gains", "loss_sums", "backoff", "ever_labelled", "labelled_before")
        edited_pass_state = self.edited_pass.get_state() if self.edited_pass else {}
        return {name: getattr(self, name) for name in names} | self.optimiser.moments | edited_pass_state

    def copy_arrays(self, index: int) -> dict[str, Array]:
        """Return the weights and gains of run `index`, as a checkpoint holds them."""
        return {name: getattr(self, name)[index].numpy(force=True).copy() for name in ("weights", "gains")}

    def count_labelled_contexts(self) -> Tensor:
        """Return the count [run] of distinct contexts that have had a label."""
        return self.labelled_before + self.ever_labelled[:, 1:].sum(1)

    def draw_batches(self, step_count: int) -> tuple[Batch, Tensor]:
        """Return the batches and schedule rows of the next `step_count` steps."""
        steps = self.step + torch.arange(step_count, device=self.device)
        return self.sampler.draw_batches(steps), self.schedule[steps]

    def compute_task_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the next-token loss [run] on `batch`, and α [run, B, slice, axis, T] of the same pass."""
        positions = TokenPositions(batch.position, batch.length)
        h, alpha = self.model.compute_state_and_alpha(batch.tokens, positions=positions, axis_count=self.axis_count)
        return self.model.compute_cross_entropy(h, Targets(batch.target, batch.table)), alpha

    def compute_losses(self, batch: Batch, schedule_row: Tensor) -> Tensor:
        """Return the losses [run, loss] in the order of `loss_names`: the task loss, then each term."""
        return self._append_terms(*self.compute_task_loss(batch), batch, schedule_row)

    def _append_terms(self, task: Tensor, alpha: Tensor, batch: Batch, schedule_row: Tensor) -> Tensor:
        terms = [term(alpha, batch, schedule_row) if term else torch.zeros_like(task) for term in self.terms.values()]
        if self.edited_pass and self.skips_edited_pass:
            terms.append(torch.zeros_like(task))
        elif self.edited_pass:
            concept_ops = self.sampler.concept_ops
            terms.append(self.edited_pass.compute_loss(self.model, alpha, batch, schedule_row, self.step, concept_ops))
        return torch.stack([task, *terms], 1)

    def get_loss_scale(self) -> Tensor:
        """Return each run's current loss scale [run, 1]."""
        max_scale = self.model.sublayers.loss_scale
        return self.backoff[:, None] * max_scale if max_scale else torch.ones_like(self.backoff[:, None])

    def compute_gradients(self, losses: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of `losses`, times the loss scale, for each matrix of the model and then each gain."""
        total = (losses * self.get_loss_scale()).sum()  # with `grad_outputs`, torch would spend seconds importing SymPy
        return torch.autograd.grad(total, [*self.model.matrices, *self.model.gains], materialize_grads=True)

    def apply_gradients(self, gradients: Sequence[Tensor], losses: Tensor, schedule_row: Tensor) -> None:
        """Take one optimiser step with the result of `compute_gradients`, and accumulate `losses`."""
        matrix_count = len(self.model.matrices)
        dweights = torch.cat(list(gradients[:matrix_count]), 1)
        dgains = torch.stack(list(gradients[matrix_count:]), 1)
        if self.model.sublayers.loss_scale:
            # A run whose fp16 gradient overflows discards it and halves its loss scale, which then recovers slowly.
            is_finite = dweights.isfinite().all(2).all(1) & dgains.isfinite().all(1)
            dweights = torch.where(is_finite.view(-1, 1, 1), dweights / self.get_loss_scale()[..., None], 0)
            dgains = torch.where(is_finite[:, None], dgains / self.get_loss_scale(), 0)
            self.backoff.copy_((self.backoff * torch.where(is_finite, 1.001, 0.5)).clamp(max=1))
        self.optimiser(dweights, dgains, schedule_row[:, RATE_COLUMN], self.step)
        self.loss_sums += losses
        self.step += 1

    def train_steps(self, step_count: int) -> None:
        """Train for `step_count` steps, at most `stride`."""
        batches, schedule_rows = self.draw_batches(step_count)
        labelled = (batches.context + 1) * batches.labelled.any(-1)
        self.ever_labelled.scatter_(1, labelled.transpose(0, 1).flatten(1), True)
        for index in range(step_count):
            losses = self.compute_losses(batches.select_step(index), schedule_rows[index])
            gradients = self.compute_gradients(losses)
            with torch.no_grad():
                self.apply_gradients(gradients, losses.detach(), schedule_rows[index])

    def train_until(self, step: int) -> None:
        """Train until `step` steps are complete."""
        while int(self.step) < step:
            self.train_steps(min(self.stride, step - int(self.step)))
