"""The choice of examples for edit-aware training, by the rule in `sca.method.pseudo_labels`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sca import method
from sca.anchoring.alignment import compute_alignment
from sca.anchoring.batch import Batch, unpack_rows

HISTORY_LENGTH = 64  # earlier examples that count towards the median, as a micro-batch may have only one or two


class PseudoLabeller:
    """Classifies each batch's examples by their mean α. Its state is on the CPU."""

    def __init__(self, concept_count: int, threshold: float) -> None:
        self.threshold = threshold
        self.labelled_sums = torch.zeros(concept_count, 2)
        self.history = torch.zeros(concept_count, 0)  # [concept, example]: mean α

    @torch.no_grad()
    def find_negatives(self, site_features: list[Tensor], batch: Batch) -> Tensor:
        """Update the state, and return whether each example is pseudo-negative, as [concept, example]."""
        site_means = []
        for features in site_features:
            alpha = unpack_rows(compute_alignment(features).to(batch.labels.device), batch.layout)
            site_means.append(
                (alpha if batch.mask is None else alpha.where(batch.mask[..., None], math.nan)).nanmean(1)
            )
        means = torch.stack(site_means).mean(0).T.cpu()  # [concept, example]; NaN for an example of only padding
        is_valid = means.isfinite().all(0)
        labelled = batch.is_labelled.T.cpu()
        self.labelled_sums = method.update_labelled_sums(self.labelled_sums, means.nan_to_num(), labelled & is_valid)

        all_means = torch.cat([self.history, means], 1)
        all_labelled = torch.cat([torch.zeros_like(self.history, dtype=torch.bool), labelled], 1)
        # Labelled examples would dominate the median of a small batch from `LabelledBatches`.
        is_reference = all_means.isfinite() & ~all_labelled
        is_positive = method.assign_pseudo_labels(
            all_means, all_labelled, is_reference, self.labelled_sums, self.threshold
        )
        self.history = all_means[:, is_reference.all(0)][:, -HISTORY_LENGTH:]
        return ~is_positive[:, -len(is_valid) :]

    def state_dict(self) -> dict[str, Any]:
        """Return the state as lists."""
        return {"labelled_sums": self.labelled_sums.tolist(), "history": self.history.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, as `state_dict` returned it."""
        self.labelled_sums = torch.tensor(state["labelled_sums"])
        self.history = torch.tensor(state["history"])


def select_examples(is_negative: Tensor, batch_fraction: float, step: int) -> tuple[int, Tensor, float]:
    """Return a concept's index, the indices of examples to run with it removed, and the weight of their mean loss.

    `is_negative` is [concept, example]. Over many steps, `batch_fraction` of the examples are selected and the mean
    weight is 1, at any batch size. Whether any are selected depends on `step` alone, so all processes run alike.
    """
    concept_count, example_count = is_negative.shape
    quota = batch_fraction * example_count
    count = math.floor(step * quota) - math.floor((step - 1) * quota)
    rng = np.random.default_rng(step)
    concept_index = int(rng.integers(concept_count))
    negatives = rng.permutation(np.flatnonzero(is_negative[concept_index]))[:count]
    if count and not len(negatives):
        return concept_index, torch.tensor([0]), 0.0
    return concept_index, torch.from_numpy(negatives), len(negatives) / quota


def substitute_states(concept_states: Tensor, step: int, states: Tensor) -> Tensor:
    """Return `states` [example, token, D], with each example's replaced by a random one of `concept_states`.

    A classifier that has lost the axis still recognises the concept, by the absence of every other class's features.
    No pseudo-negative example looks like that. So the concept's edited states are trained on the others' targets.
    """
    if not len(concept_states):
        return states
    rng = np.random.default_rng([step, 1])  # activation checkpointing must repeat the choice
    return concept_states[rng.integers(len(concept_states), size=len(states))]
