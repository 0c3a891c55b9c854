"""Coarse-to-fine training: learn the ops on a small grid, then interpolate the token tables to the full grid."""

import numpy as np
import torch
from torch import Tensor

from sca.tasks.colour.data.colours import compute_rounding_distribution, get_colour_grid
from sca.tasks.colour.data.contexts import SYNTAX_TOKENS, get_vocabulary_size
from sca.tasks.colour.model.reference import normalise_vectors
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.stack import BatchedTrainer


def get_coarse_run(run: Run) -> Run:
    """Return `run` with the coarse task. Its schedules still span all of its steps."""
    recipe = run.recipe.model_copy(update={"task": run.recipe.coarse_task})
    return run.model_copy(update={"recipe": recipe})


def _refine_table(table: Tensor, coarse_levels: int, fine_levels: int) -> Tensor:
    """Return `table` [V, D] for `fine_levels`, with each colour's row interpolated trilinearly."""
    coordinates = get_colour_grid(fine_levels) * (coarse_levels - 1) / (fine_levels - 1)
    coefficients = compute_rounding_distribution(coordinates, np.arange(coarse_levels))  # [fine colour, coarse colour]
    colours = normalise_vectors(torch.from_numpy(coefficients).to(table) @ table[: coarse_levels**3])
    syntax = table[coarse_levels**3 :][: len(SYNTAX_TOKENS)]
    padding = table[-1].expand(get_vocabulary_size(fine_levels) - len(colours) - len(syntax), -1)
    return torch.cat([colours, syntax, padding])


def refine_weights(weights: Tensor, coarse_levels: int, fine_levels: int) -> Tensor:
    """Return one model's `weights` [rows, D] with the embedding and readout interpolated to `fine_levels`."""
    V = get_vocabulary_size(coarse_levels)
    embedding = _refine_table(weights[:V], coarse_levels, fine_levels)
    readout = _refine_table(weights[V : 2 * V], coarse_levels, fine_levels)
    return torch.cat([embedding, readout, weights[2 * V :]])


@torch.no_grad()
def transfer_state(coarse: BatchedTrainer, fine: BatchedTrainer) -> None:
    """Initialise the new trainer `fine` from `coarse`. The moments of the embedding and readout restart at zero."""
    for index, weights in enumerate(coarse.weights):  # run by run, so that the stack size does not affect rounding
        fine.weights[index] = refine_weights(weights, coarse.model.levels, fine.model.levels)
    for name in ("step", "gains", "loss_sums", "backoff"):
        getattr(fine, name).copy_(getattr(coarse, name))
    fine.labelled_before.copy_(coarse.count_labelled_contexts())
    for name, moment in coarse.optimiser.moments.items():
        if name.startswith("weights"):
            fine.optimiser.moments[name][:, fine.optimiser.table_rows :] = moment[:, coarse.optimiser.table_rows :]
        else:
            fine.optimiser.moments[name].copy_(moment)
    if coarse.edited_pass and fine.edited_pass:
        for name, tensor in coarse.edited_pass.get_state().items():
            fine.edited_pass.get_state()[name].copy_(tensor)
