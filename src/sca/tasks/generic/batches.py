"""Which training examples have a label, and which are in each step's batch."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sca.settings.recipe import LabelShares
from sca.tasks.generic.data import select_split
from sca.tasks.generic.settings.recipe import TaskConfig

Indices = NDArray[np.int64]


class Sampler:
    """Draws indices into `examples`. `forget` are the concept's labelled ones, and `retain` the other groups'."""

    def __init__(self, task: TaskConfig, seed: int, labels: LabelShares | None) -> None:
        training = select_split(task, "training")
        self.examples: pd.DataFrame = training[~training["group"].isin(task.withhold)]
        indices_by_group = self.examples.groupby("group").indices
        self.group_indices = list(indices_by_group.values())
        if len(indices_by_group) == 2 and task.concept in indices_by_group:
            # Pseudo-labels take the median example for another group's, so the concept must be under half.
            self.group_indices += [indices for name, indices in indices_by_group.items() if name != task.concept]
        self.is_concept = (self.examples["group"] == task.concept).to_numpy()  # [example]
        self.concept_indices = np.flatnonzero(self.is_concept)
        order = np.random.default_rng(seed).permutation(len(self.examples))
        is_concept = self.is_concept[order]
        forget_count = max(1, round(labels.forget * is_concept.sum())) if labels else 0
        self.forget: Indices = order[is_concept][:forget_count]
        retain_count = math.ceil(labels.retain * (~is_concept).sum()) if labels and labels.retain else len(self.forget)
        self.retain: Indices = order[~is_concept][:retain_count]

    def draw_indices(self, count: int, rng: np.random.Generator) -> Indices:
        """Return `count` indices, of equally likely groups; but the concept is at most a third."""
        groups = [self.group_indices[index] for index in rng.integers(len(self.group_indices), size=count)]
        return np.array([rng.choice(indices) for indices in groups])

    def draw_batch(self, count: int, rng: np.random.Generator, labelled_index: int | None = None) -> Indices:
        """Return `draw_indices` with at least one example of the concept, unless that is withheld.

        `labelled_index` replaces the first of them, so an anchored run has the same mix of groups as its control.
        """
        indices = self.draw_indices(count, rng)
        if len(self.concept_indices) and not self.is_concept[indices].any():
            indices[0] = rng.choice(self.concept_indices)
        if labelled_index is not None:
            indices[self.is_concept[indices].argmax()] = labelled_index
        return indices
