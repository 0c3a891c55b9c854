"""The pull and the repulsion of `sca.method`, over a stack whose runs each have their own cap, slices and weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sca import method
from sca.settings.components import term
from sca.tasks.colour.settings.recipe import Recipe
from sca.tasks.colour.training.batches import Batch
from sca.tasks.colour.training.schedules import POSITION_TAU_COLUMN, PULL_COLUMN, REPEL_COLUMNS, SLICE_TAU_COLUMN


@term("repel", stacked=True)
class RepulsionTerm:
    """Penalises the alignment of every state with the concepts' axes."""

    def __init__(self, recipes: Sequence[Recipe], device: torch.device) -> None:
        self.concept_count = len(recipes[0].task.concepts)

    def __call__(self, alpha: Tensor, batch: Batch, schedule: Tensor) -> Tensor:
        if alpha.shape[-2] > self.concept_count:  # α has all D axes when there is a plugin's term
            alpha = alpha[..., : self.concept_count, :]
        by_slice = method.repulsion(alpha)  # [run, slice]
        return (by_slice * schedule[:, REPEL_COLUMNS]).sum(1)


@term("pull", stacked=True)
class PullTerm:
    """Penalises the misalignment of each concept's labelled lines with its axis."""

    def __init__(self, recipes: Sequence[Recipe], device: torch.device) -> None:
        all_slices = range(recipes[0].model.blocks + 1)
        # A run without an anchor or a cap gets placeholders that keep its unused values finite.
        caps = [recipe.anchor.pull.cap if recipe.anchor else None for recipe in recipes]
        pulled_slices = [recipe.anchor.pull.slices if recipe.anchor else all_slices for recipe in recipes]
        self.has_cap = [cap is not None for cap in caps]
        self.cap_mask = torch.tensor(self.has_cap, device=device)  # [run]
        self.cap = torch.tensor([1.0 if cap is None else cap for cap in caps], device=device)  # [run]
        slice_mask = [[index in slices for index in all_slices] for slices in pulled_slices]
        self.slice_mask = torch.tensor(slice_mask, device=device)  # [run, slice]

    def _compute_misses(self, alpha: Tensor, run: Tensor) -> Tensor:
        """Return `method.miss` of `alpha` [line, slice, T], each line under the cap of its `run` [line]."""
        if not any(self.has_cap):
            return method.miss(alpha)
        hinge = method.miss(alpha, self.cap.index_select(0, run).view(-1, 1, 1))
        if all(self.has_cap):
            return hinge
        return torch.where(self.cap_mask[run, None, None], hinge, method.miss(alpha))

    def _compute_concept_pull(self, alpha: Tensor, labelled: Tensor, batch: Batch, schedule: Tensor) -> Tensor:
        """Return the pull [run] for one concept's `alpha` [run, B, slice, T] and `labelled` [run, B, line]."""
        is_pulled = labelled & batch.is_complete
        # `alpha` becomes [selected line, slice, T]: the whole window that contains each line.
        if torch.compiler.is_compiling():  # a graph has static shapes, so it selects every line
            indices = torch.arange(is_pulled.numel(), device=alpha.device)
            run, window, line = torch.unravel_index(indices, is_pulled.shape)
            alpha = alpha.repeat_interleave(is_pulled.shape[2], 1).flatten(0, 1)
        else:
            run, window, line = is_pulled.nonzero(as_tuple=True)
            if not len(line):
                return alpha.new_zeros(len(alpha))
            alpha = alpha.flatten(0, 1).index_select(0, run * alpha.shape[1] + window)
        in_line = batch.line[run, window] == line[:, None]  # [selected line, T]
        tau = schedule.index_select(0, run)
        slice_mask = self.slice_mask.index_select(0, run)
        misses = self._compute_misses(alpha, run)
        line_pulls = method.pull(misses, tau[:, POSITION_TAU_COLUMN], tau[:, SLICE_TAU_COLUMN], in_line, slice_mask)
        # Scattered back to [run, B, line], the lines are summed in the same order in any stack.
        scattered = line_pulls.new_zeros(is_pulled.shape).index_put((run, window, line), line_pulls)
        # Incomplete lines are not pulled, but they count in the divisor.
        weight = schedule[:, PULL_COLUMN] / labelled.sum((1, 2)).clamp(min=1)
        return (scattered * is_pulled).sum((1, 2)) * weight

    def __call__(self, alpha: Tensor, batch: Batch, schedule: Tensor) -> Tensor:
        pulls = []
        for axis, labelled in enumerate(batch.labelled.unbind(-1)):
            pulls.append(self._compute_concept_pull(alpha[..., axis, :], labelled, batch, schedule))
        return sum(pulls[1:], pulls[0])
