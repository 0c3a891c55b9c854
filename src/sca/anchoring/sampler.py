"""A batch sampler for sparse labels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from sca.settings.errors import ScaError


class LabelledBatches(Sampler[list[int]]):
    """A DataLoader's `batch_sampler`. Each batch starts with one labelled example of each concept, drawn at random.

    The remaining entries cover every example once per epoch, shuffled. `labels` is [example] or [example, concept].
    With several `processes`, give each its `rank` and the same `seed`.
    """

    def __init__(self, labels: Any, batch_size: int, seed: int = 0, rank: int = 0, processes: int = 1) -> None:
        labels = np.asarray(labels, bool)
        if labels.ndim not in (1, 2):
            raise ScaError(f"labels: expected [example] or [example, concept], got the shape {list(labels.shape)}.")
        self.labelled_indices = [np.flatnonzero(column) for column in np.atleast_2d(labels.T)]  # by concept
        concept_count = len(self.labelled_indices)
        for concept, indices in enumerate(self.labelled_indices):
            if not len(indices):
                raise ScaError(f"labels: no example has the label of concept {concept}.")
        if batch_size <= concept_count:
            raise ScaError(f"batch_size: expected more than the number of concepts, {concept_count}, got {batch_size}.")
        if not 0 <= rank < processes:
            raise ScaError(f"rank: expected 0 to {processes - 1}, got {rank}.")
        self.example_count = len(labels)
        self.batch_size = batch_size
        self.shuffled_count = batch_size - concept_count  # per batch
        self.seed = seed
        self.rank = rank
        self.processes = processes
        self.epoch = 0  # `__iter__` increments it

    def set_epoch(self, epoch: int) -> None:
        """Set the `epoch` that seeds the next iteration, as when training resumes."""
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.example_count / (self.shuffled_count * self.processes))

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        shape = (len(self), self.processes)
        shuffled = np.resize(rng.permutation(self.example_count), (*shape, self.shuffled_count))
        labelled = np.stack([rng.choice(indices, shape) for indices in self.labelled_indices], -1)
        batches = np.concatenate([labelled, shuffled], -1)  # [batch, process, entry]
        return iter(batches[:, self.rank].tolist())
