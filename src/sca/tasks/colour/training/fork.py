"""Starting from another run's weights. Only the keys of forks cover this module and the model's edits."""

from collections.abc import Sequence

import torch

from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.stack import ForkState


def create_fork_state(parents: Sequence[Checkpoint], runs: Sequence[Run]) -> ForkState:
    """Return the state in which each of `runs` has its parent's weights, and a new optimiser and schedule."""
    weights, gains = zip(*(parent.to_tensors() for parent in parents), strict=True)
    # The weights of a run that diverged are meaningless, so its fork diverges too.
    has_diverged = torch.tensor([bool(parent.about["diverged"]) for parent in parents]).view(-1, 1, 1)
    initial_weights = torch.stack(weights).masked_fill(has_diverged, torch.nan)  # [run, rows, D]
    return ForkState(initial_weights, torch.stack(gains), compose_edits(runs[0].edits))
