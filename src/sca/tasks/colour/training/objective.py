"""Training with an objective in place of the task loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from sca.cache.registry import resolve_objective
from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.settings.fields import Roles
from sca.tasks.colour.data.datasets import Corpus
from sca.tasks.colour.model.checkpoint import get_row_counts
from sca.tasks.colour.model.ngpt import NGPT, TokenPositions
from sca.tasks.colour.model.parts import get_row_mask
from sca.tasks.colour.model.reference import ActivationHook, Sublayers, Targets
from sca.tasks.colour.model.roles import get_role_mask
from sca.tasks.colour.settings.recipe import ModelConfig, Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.batches import LABELLED_LINE_STREAM, Batch, draw_uniform, get_own_targets
from sca.tasks.colour.training.labels import condition_targets_on_labels, draw_fixed_labels
from sca.tasks.colour.training.lines import Lines
from sca.tasks.colour.training.schedules import PROGRESS_COLUMN
from sca.tasks.colour.training.stack import BatchedTrainer, ForkState
from sca.tasks.colour.training.terms import validate_loss

FORGET, RETAIN = range(2)  # indices of the two kinds of label


class _UnitHookSublayers(Sublayers):
    """The reference sublayers for one pass, in which `visit_units` replaces each MLP's activations."""

    def __init__(self, shape: ModelConfig, visit_units: ActivationHook) -> None:
        super().__init__(shape)
        self.visit_units = visit_units
        self.block_indices = iter(range(shape.blocks))

    def visit_activation(self, name: str, x: Tensor) -> Tensor:
        return self.visit_units(next(self.block_indices), x[0])[None] if name == "mlp.hook_post" else x


class _ForwardPass(nn.Module):
    """A model's pass over some lines, as a module, so that `functional_call` can substitute its parameters."""

    def __init__(self, model: NGPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, lines: Lines, visit: ActivationHook | None, return_states: bool) -> Tensor:
        """Return the states [slice, row, token, D] if `return_states`, and otherwise the losses [row, token]."""
        model = self.model

        def hook(slice_index: int, h: Tensor) -> Tensor:
            assert visit
            states = h[0].clone()  # `visit` may modify it in place, and the backward pass reads `h`
            return visit(slice_index, states)[None].to(h.dtype)

        positions = TokenPositions(lines.positions.position[None], lines.positions.length[None])
        axis_count = model.shape.width if return_states else 1
        h, alpha = model.compute_state_and_alpha(lines.tokens[None], hook if visit else None, positions, axis_count)
        if return_states:
            return alpha[0].permute(1, 0, 3, 2)  # α on every axis is the state itself
        targets = Targets(lines.targets.index[None], lines.targets.table)
        return model.sublayers.compute_token_losses(h.float(), model.readout.weight, model.s_z, targets)[0]


class ColourStep:
    """The nGPT's implementation of `sca.benchmark.step.Step`, which documents each member.

    A weight mask is [row], over the rows of the packed weights. A pass with `updates` gives no gain a gradient.
    """

    def __init__(self, trainer: ObjectiveTrainer, batch: Batch, progress: Tensor) -> None:
        self._trainer = trainer
        self.lines = trainer.get_lines(batch)
        self.progress = progress.clone()
        self.task = trainer.runs[0].recipe.task  # in a coarse part, the coarse task
        self.shape = trainer.model.shape

    def loss(
        self,
        lines: Lines,
        among: Tensor | None = None,
        *,
        updates: Tensor | None = None,
        off: Tensor | None = None,
        visit: ActivationHook | None = None,
        visit_units: ActivationHook | None = None,
    ) -> Tensor:
        if not len(lines.tokens):
            return self._trainer.weights.new_zeros(())
        parameters = self._trainer.mask_parameters(updates, off)
        losses = self._run_pass(lines, parameters, visit, return_states=False, visit_units=visit_units)
        token_mask = lines.real if among is None else lines.real & among
        return (losses * token_mask).sum() / lines.loss_divisor

    def compute_token_losses(self, lines: Lines, *, frozen: bool = False) -> Tensor:
        parameters = self._trainer.get_initial_parameters() if frozen else self._trainer.mask_parameters(None, None)
        with torch.set_grad_enabled(not frozen):
            return self._run_pass(lines, parameters, None, return_states=False) * lines.real

    def select_tokens(self, lines: Lines, roles: Roles) -> Tensor:
        return lines.real & get_role_mask(roles, lines.positions) if roles else lines.real

    def states(self, lines: Lines, *, updates: Tensor | None = None, frozen: bool = False) -> Tensor:
        trainer = self._trainer
        with torch.set_grad_enabled(not frozen):
            parameters = trainer.get_initial_parameters() if frozen else trainer.mask_parameters(updates, None)
            return self._run_pass(lines, parameters, None, return_states=True)

    def labelled(self, count: int) -> tuple[Lines, Lines]:
        return self._trainer.draw_labelled_lines(count, FORGET), self._trainer.draw_labelled_lines(count, RETAIN)

    def rows(self, heads: int = 0, units: int = 0, blocks: Sequence[int] | None = None) -> Tensor:
        return get_row_mask(self.shape, self.task.levels, heads, units, blocks).to(self._trainer.device)

    def keep_apart(self, rows: Tensor) -> None:
        """Have Muon orthogonalise `rows` as matrices of their own."""
        self._trainer.optimiser.isolated_rows = rows.clone()

    def _run_pass(
        self,
        lines: Lines,
        parameters: dict[str, Tensor],
        visit: ActivationHook | None,
        return_states: bool,
        visit_units: ActivationHook | None = None,
    ) -> Tensor:
        trainer = self._trainer
        module = trainer.batch_pass if lines.tokens is self.lines.tokens else trainer.subset_pass
        if visit_units:
            sublayers = _UnitHookSublayers(self.shape, visit_units)
            module = _ForwardPass(NGPT(sublayers, self.task.levels, trainer.weights, trainer.gains, trainer.model.edit))
        output: Tensor = functional_call(module, parameters, (lines, visit, return_states))
        return output


class ObjectiveTrainer(BatchedTrainer):
    """A stack of one run. `subset_sublayers` must accept any number of rows, which a GPU's `sublayers` do not."""

    def __init__(
        self,
        runs: Sequence[Run],
        corpora: Mapping[TaskConfig, Corpus],
        sublayers: Sublayers,
        device: torch.device,
        subset_sublayers: Sublayers,
    ) -> None:
        (run,) = runs
        recipe, task = run.recipe, run.recipe.task
        objective = resolve_objective(recipe)
        assert objective and recipe.label_shares
        self.objective, self.settings = objective
        corpus = corpora[task]
        labels = draw_fixed_labels(task, corpus, run.seed, recipe.label_shares)
        if recipe.training.targets == "exact":
            corpus = condition_targets_on_labels(task, corpus, labels)
        super().__init__(runs, {task: corpus}, sublayers, device)
        self.label_masks = torch.from_numpy(np.stack([labels.forget, labels.retain])).to(device)  # [label, line]
        self.labelled_indices = [
            torch.from_numpy(np.flatnonzero(mask[: task.training_contexts])).to(device)
            for mask in (labels.forget, labels.retain)
        ]
        self.batch_pass = _ForwardPass(self.model)
        self.subset_pass = _ForwardPass(NGPT(subset_sublayers, task.levels, self.weights, self.gains))
        row_multiple = subset_sublayers.row_multiple
        self.row_length = math.ceil(task.longest_line / row_multiple) * row_multiple
        self.parameters = dict(self.batch_pass.named_parameters())
        names = {parameter: name for name, parameter in self.parameters.items()}
        self.matrix_names = [names[matrix] for matrix in self.model.matrices]
        self.initial_parameters: dict[str, Tensor] = {}

    def load_fork_state(self, start: ForkState) -> None:
        super().load_fork_state(start)
        self.subset_pass.model.edit = start.edit
        self.initial_parameters = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def get_initial_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that a fork started from."""
        if not self.initial_parameters:
            raise ScaError(f"the objective {self.objective.name!r} fine-tunes a trained model; give it a `from`.")
        return self.initial_parameters

    def mask_parameters(self, updates: Tensor | None, off: Tensor | None) -> dict[str, Tensor]:
        """Return the parameters for one pass: detached outside the row mask `updates`, and zero within `off`."""
        parameters: dict[str, Tensor] = dict(self.parameters)
        row_counts = get_row_counts(self.model.shape, self.model.levels)
        if updates is not None:
            parameters = {name: parameter.detach() for name, parameter in parameters.items()}
            for name, row_mask in zip(self.matrix_names, updates[:, None].split(row_counts), strict=True):
                parameters[name] = torch.where(row_mask, self.parameters[name], parameters[name])
        if off is not None:
            for name, row_mask in zip(self.matrix_names, off[:, None].split(row_counts), strict=True):
                parameters[name] = parameters[name] * ~row_mask
        return parameters

    def get_lines(self, batch: Batch) -> Lines:
        """Return the windows of `batch` with their labels. They are copies, since the terms read `batch` too."""
        tokens = batch.tokens[0].clone()
        forget, retain = self.label_masks[:, batch.context[0].gather(1, batch.line[0])]
        positions = TokenPositions(batch.position[0].clone(), batch.length[0].clone())
        targets = Targets(batch.target[0].clone(), None if batch.table is None else batch.table.clone())
        is_real = torch.ones_like(forget)
        return Lines(tokens, positions, targets, forget, retain, is_real, tokens.numel(), self.row_length)

    def draw_labelled_lines(self, count: int, label: int) -> Lines:
        """Draw this step's `count` lines with `label`, FORGET or RETAIN. Their loss is the mean over their tokens."""
        candidates = self.labelled_indices[label]
        if not len(candidates):
            raise ScaError("labels: no training line has a label; raise this share, or task.contexts.")
        first_counter = (2 * self.step + label) * count
        counters = (first_counter + torch.arange(count, device=self.device)).view(1, 1, -1, 1)
        uniform = draw_uniform(self.sampler.draw_seed, LABELLED_LINE_STREAM, counters)
        line_indices = candidates[(uniform * len(candidates)).long()]
        batch = self.sampler.read_windows(self.sampler.line_start[line_indices], counters).select_step(0)
        table = None if batch.table is None else batch.table[:, :1]  # only its uniform row is still a target
        lines = self.get_lines(batch._replace(target=get_own_targets(batch), table=table)).only(batch.line[0] == 0)
        return replace(lines, loss_divisor=lines.real.sum())

    def compute_losses(self, batch: Batch, schedule_row: Tensor) -> Tensor:
        description = f"the objective {self.objective.name!r}"
        with wrap_plugin_errors(description):
            loss = self.objective.function(ColourStep(self, batch, schedule_row[0, PROGRESS_COLUMN]), **self.settings)
        # Tied to a gain, so that a step with no lines to learn from still has a gradient, of zero.
        task_loss = validate_loss(loss, description, self.device) + 0 * self.model.s_z
        alpha = self.compute_task_loss(batch)[1] if any(self.terms.values()) else task_loss
        return self._append_terms(task_loss, alpha, batch, schedule_row)
