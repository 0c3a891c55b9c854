"""Edit-aware training: a second, small pass through the edited model, on lines that the axis labels as negative.

No step reads a tensor on the host, so a CUDA graph can capture it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sca.method.pseudo_labels import assign_pseudo_labels, update_labelled_sums
from sca.tasks.colour.model.ngpt import NGPT, TokenPositions
from sca.tasks.colour.model.reference import AxisRemoval, Targets, remove_axis
from sca.tasks.colour.settings.recipe import Recipe
from sca.tasks.colour.training.batches import Batch, get_own_targets
from sca.tasks.colour.training.schedules import EDITED_COLUMN

# Past either rate, pseudo-labels are unsound. The first is stricter, since a missed line retrains the concept.
MIN_TRUE_POSITIVE_RATE = 0.8
MAX_FALSE_POSITIVE_RATE = 1 / 3


class EditedBatch(NamedTuple):
    """The input of the edited pass."""

    tokens: Tensor  # [run, row, T]
    positions: TokenPositions
    target: Tensor  # [run, row, T]
    axis: Tensor  # [D]: the axis to remove
    weight: Tensor  # [run]: the loss weight


def compute_mean_alignments(alpha: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each line's mean α [run, concept, B × line], and a mask [run, 1, B × line] of complete lines."""
    line_count, concept_count = batch.labelled.shape[-2:]
    token_alpha = alpha[..., :concept_count, :].mean(2).transpose(1, 2)  # [run, concept, B, T]
    in_line = batch.line[:, :, None] == torch.arange(line_count, device=alpha.device)[:, None]  # [run, B, line, T]
    lengths = in_line.sum(-1)
    means = (token_alpha[..., None, :] * in_line[:, None]).sum(-1) / lengths[:, None].clamp(min=1)
    is_valid = batch.is_complete & (lengths > 0)
    return means.flatten(2), is_valid.flatten(1)[:, None]


def gather_lines(batch: Batch, is_chosen: Tensor, row_count: int) -> tuple[Tensor, TokenPositions, Tensor]:
    """Return the tokens, positions and targets [run, row_count, T] of the first lines in `is_chosen` [run, B, line].

    The lines are concatenated, repeated if they are too few, and split into rows as the corpus is into windows.
    A run without a chosen line gets its first windows, since the kernels need valid lines even at weight 0.
    """
    T = batch.tokens.shape[-1]
    is_token_chosen = is_chosen.gather(2, batch.line).flatten(1)  # [run, B × T]
    is_token_chosen = is_token_chosen | ~is_token_chosen.any(1, keepdim=True)
    cumulative_count = is_token_chosen.cumsum(1)
    ranks = torch.arange(row_count * T, device=is_chosen.device) % cumulative_count[:, -1:]
    indices = torch.searchsorted(cumulative_count, ranks + 1)
    edited_target = get_own_targets(batch)  # exact ones would retrain the edited model on the concept
    fields = torch.stack([batch.tokens, batch.position, batch.length, edited_target]).flatten(2)  # [4, run, B × T]
    tokens, position, length, target = fields.gather(2, indices.expand(4, -1, -1)).unflatten(2, (row_count, T))
    return tokens, TokenPositions(position, length), target


class EditedPass:
    """The loss of the edited model, for a stack whose runs all have `anchor.edit_aware`."""

    def __init__(self, recipes: Sequence[Recipe], device: torch.device) -> None:
        task = recipes[0].task
        settings = [recipe.edit_aware for recipe in recipes if recipe.edit_aware]
        self.row_count = recipes[0].edited_row_count
        self.thresholds = torch.tensor([config.pseudo_label_threshold for config in settings], device=device)  # [run]
        self.axes = torch.eye(len(task.concepts), recipes[0].model.width, device=device)  # [concept, D]
        self.labelled_sums = torch.zeros(len(recipes), len(task.concepts), 2, device=device)
        # [run, concept, is the concept's, is pseudo-positive]: lines since the last record. Training never reads it.
        self.line_counts = torch.zeros(len(recipes), len(task.concepts), 2, 2, dtype=torch.long, device=device)
        self._select_batch = EditedPass.select_batch
        self._remove_axis = remove_axis

    def compile_with(self, compile_function: Callable[..., Any]) -> None:
        """Apply `compile_function` to the parts of the pass outside the sublayers."""
        self._select_batch = compile_function(EditedPass.select_batch)
        self._remove_axis = compile_function(remove_axis)

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a resume needs, by name. Each has a leading run axis."""
        return {"labelled_sums": self.labelled_sums, "line_counts": self.line_counts}

    def _count_lines(self, batch: Batch, concept_ops: Tensor, is_counted: Tensor, is_positive: Tensor) -> None:
        is_concept = (batch.op[..., None] == concept_ops).flatten(1, 2).mT  # [run, concept, B × line]
        cell = 2 * is_concept + is_positive
        in_cell = cell[..., None, :] == torch.arange(4, device=cell.device)[:, None]
        self.line_counts += (in_cell & is_counted[..., None, :]).sum(-1).unflatten(-1, (2, 2))

    def select_batch(
        self, alpha: Tensor, batch: Batch, schedule: Tensor, step: Tensor, concept_ops: Tensor
    ) -> EditedBatch:
        """Assign this step's pseudo-labels, and gather negative lines. Several concepts rotate by `step`."""
        weight = schedule[:, EDITED_COLUMN]
        mean_alignment, is_valid = compute_mean_alignments(alpha, batch)
        is_valid = is_valid & (weight > 0)[:, None, None]  # another run of the stack may have started earlier
        labelled = batch.labelled.flatten(1, 2).mT & is_valid  # [run, concept, B × line]
        self.labelled_sums.copy_(update_labelled_sums(self.labelled_sums, mean_alignment, labelled))
        thresholds = self.thresholds[:, None, None]
        is_positive = assign_pseudo_labels(mean_alignment, labelled, is_valid, self.labelled_sums, thresholds)
        self._count_lines(batch, concept_ops, is_valid, is_positive)

        concept = (step % len(self.axes)).view(1)
        is_negative = (is_valid & ~is_positive).index_select(1, concept).view_as(batch.is_complete)
        weight = weight * is_negative.flatten(1).any(1)
        return EditedBatch(*gather_lines(batch, is_negative, self.row_count), self.axes[concept][0], weight)

    def compute_loss(
        self, model: NGPT, alpha: Tensor, batch: Batch, schedule: Tensor, step: Tensor, concept_ops: Tensor
    ) -> Tensor:
        """Return the weighted task loss [run] of the edited model. `alpha` is from the step's unedited pass."""
        edited = self._select_batch(self, alpha.detach(), batch, schedule, step, concept_ops)
        hook = AxisRemoval(edited.axis, self._remove_axis)
        h, _ = model.compute_state_and_alpha(edited.tokens, hook, edited.positions)
        table = None if batch.table is None else batch.table[:, :1]  # only its uniform row is still a target
        return edited.weight * model.compute_cross_entropy(h, Targets(edited.target, table))

    def pop_statistics(self, concepts: Sequence[Sequence[str]]) -> list[dict[str, float]]:
        """Return each run's pseudo-label rates since the last call (NaN before the pass starts), and reset them."""
        counts = self.line_counts.double()
        self.line_counts.zero_()
        fractions = counts[..., 1].sum(-1) / counts.sum((-2, -1))  # [run, concept]
        false_positive_rates, recalls = (counts[..., 1] / counts.sum(-1)).unbind(-1)
        is_unsound = (false_positive_rates > MAX_FALSE_POSITIVE_RATE) | (recalls < MIN_TRUE_POSITIVE_RATE)
        columns = {
            "pseudo_positive_fraction": fractions.tolist(),
            "pseudo_true_positive_rate": recalls.tolist(),
            "pseudo_false_positive_rate": false_positive_rates.tolist(),
        }
        records = [{"pseudo_labels_unsound": float(flag)} for flag in is_unsound.any(1).tolist()]
        for name, values in columns.items():
            for record, run_concepts, run_values in zip(records, concepts, values, strict=True):
                names = [name, *(f"{name}_{concept}" for concept in run_concepts[1:])]
                record |= zip(names, run_values, strict=True)
        return records
