"""The loss and the states of a model on a table of examples."""

from collections.abc import Iterator
from itertools import batched

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sca.tasks.generic.data import select_split
from sca.tasks.generic.model import Batch, TaskModel

FLOOR_GROUP_SIZE = 500  # training examples of each group, from which the frequencies of the targets are estimated


def iter_batches(model: TaskModel, examples: pd.DataFrame) -> Iterator[Batch]:
    """Yield `examples` in batches of the training size, which are known to fit in memory."""
    for indices in batched(range(len(examples)), model.recipe.training.batch_size, strict=False):
        yield model.encode(examples.iloc[list(indices)])


@torch.no_grad()
def compute_example_losses(model: TaskModel, examples: pd.DataFrame) -> pd.Series:
    """Return the mean loss over the targets of each of `examples`."""
    losses = [model(batch).sum(1) / batch.mask.sum(1) for batch in iter_batches(model, examples)]
    return pd.Series(torch.cat(losses).double().numpy(force=True), examples.index)


def compute_group_losses(model: TaskModel, examples: pd.DataFrame) -> pd.Series:
    """Return the mean of `compute_example_losses` for each group."""
    return compute_example_losses(model, examples).groupby(examples["group"]).mean(skipna=False)


def list_targets(model: TaskModel, examples: pd.DataFrame) -> list[np.ndarray]:
    """Return the targets of each of `examples`, without padding."""
    rows = (row for batch in iter_batches(model, examples) for row in zip(batch.targets, batch.mask, strict=True))
    return [targets[mask].numpy(force=True) for targets, mask in rows]


def compute_floors(model: TaskModel, example_targets: list[np.ndarray]) -> list[float]:
    """Return the mean loss on each of `example_targets` of a model that knows only how frequent each class is."""
    training = np.concatenate(list_targets(model, select_split(model.recipe.task, "training", FLOOR_GROUP_SIZE)))
    counts = np.bincount(training, minlength=np.concatenate(example_targets).max() + 1) + 0.5
    class_losses = -np.log(counts / counts.sum())
    return [class_losses[targets].mean() for targets in example_targets]


@torch.no_grad()
def compute_slices(model: TaskModel, batch: Batch) -> dict[int, Tensor]:
    """Return the states [B, T, D] of each slice, after the model's edits."""
    states_by_slice: dict[int, Tensor] = {}
    with model.apply_edits(states_by_slice.setdefault):
        model.run_sites(batch.inputs)
    return states_by_slice


def compute_states(model: TaskModel, batch: Batch, slice_index: int) -> Tensor:
    """Return one slice of `compute_slices`."""
    return compute_slices(model, batch)[slice_index]
