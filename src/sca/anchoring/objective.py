"""The pull and the repulsion of one batch, with the state that training accumulates."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sca.anchoring.alignment import MIN_SQUARED_NORM
from sca.anchoring.balance import EXAMPLE_CONTROL, SEQUENCE_CONTROL, LossBalancer
from sca.anchoring.batch import Batch, unpack_rows
from sca.anchoring.options import AnchorOptions, get_scheduled_value
from sca.anchoring.terms import Array, PrecomputedLoss, compute_feature_gradient, compute_pull, compute_repulsion

DEFAULT_STEP_COUNT = 1000
ALIGNMENT_DECAY = 0.8  # of the moving average of labelled examples' α
FIT_FRACTION = 0.1  # of the steps, in which a mean difference is only measured
CAP_MARGIN = 0.05  # of the pull's hinge, above the α that the concept has by then


@dataclass
class ConceptStatistics:
    """What training has seen of one concept."""

    labelled_count: int = 0  # examples
    call_count: int = 0  # calls of `Anchor.loss`, from the first with a label
    alignment: float = 0.0  # labelled examples' mean α at their best site
    initial_alignment: float | None = None  # `alignment` after `FIT_FRACTION` of the steps


class _SiteGroup(NamedTuple):
    """The α of sites with equal token counts."""

    alpha: Array  # [site, example, token, concept]
    inverse_norm: Array  # [site, example, token, 1]
    mask: Array  # [example, token]
    repelled_mask: Array  # [example, token]
    pulled: Array  # [pulled site, 1]: indices into `alpha`


class Objective:
    """Computes the weighted terms. Calls with gradients enabled are the steps of training."""

    def __init__(self, options: AnchorOptions, device: torch.device) -> None:
        self.options = options
        self.step = 0
        self.steps = options.steps or DEFAULT_STEP_COUNT
        self.balancer = LossBalancer(len(options.concepts), device)
        self.statistics = [ConceptStatistics() for _ in options.concepts]

    def _get_value(self, points: tuple[tuple[float, float], ...]) -> float:
        return get_scheduled_value(points, self.step, self.steps)

    def _group_sites(self, features: list[Tensor], batch: Batch, repelled: Tensor | None) -> list[_SiteGroup]:
        """Return each run of consecutive sites whose `features` [example, token, concept + 1] have one shape."""
        groups = []
        for shape, pairs in groupby(zip(self.options.sites, features, strict=True), lambda pair: pair[1].shape):
            sites, tensors = zip(*pairs, strict=True)
            mask = np.ones(shape[:2], bool) if batch.mask is None else batch.mask.numpy(force=True)
            values = np.array([tensor.numpy(force=True) for tensor in tensors])
            values[:, ~mask] = 0  # a masked state may be NaN
            inverse_norm = 1 / np.sqrt(np.maximum(values[..., -1:], MIN_SQUARED_NORM))
            alpha = values[..., :-1] * inverse_norm
            repelled_mask = mask if repelled is None else repelled.numpy(force=True) & mask
            pulled = [index for index, site in enumerate(sites) if site in self.options.pulled]
            groups.append(_SiteGroup(alpha, inverse_norm, mask, repelled_mask, np.array(pulled, int)[:, None]))
        return groups

    def _update_statistics(self, index: int, alphas: list[Array], masks: list[Array], has_sequences: bool) -> None:
        """Record `alphas`, each [site, example, token], of the examples labelled with concept `index`."""
        statistics = self.statistics[index]
        statistics.labelled_count += len(masks[0])
        site_means = [alpha[:, mask].sum(1) / mask.sum() for alpha, mask in zip(alphas, masks, strict=True)]
        mean_alpha = float(np.concatenate(site_means).max())
        if not math.isfinite(mean_alpha):
            return
        decay = ALIGNMENT_DECAY if statistics.alignment else 0
        statistics.alignment = decay * statistics.alignment + (1 - decay) * mean_alpha
        if statistics.initial_alignment is None and self.step >= FIT_FRACTION * self.steps and statistics.alignment:
            statistics.initial_alignment = statistics.alignment
        if self.options.direction_init == "axis" or self.options.target:
            control = SEQUENCE_CONTROL if has_sequences else EXAMPLE_CONTROL
            self.balancer.update_gain(index, mean_alpha, control._replace(target=self.options.target or control.target))

    def _get_cap(self, index: int) -> float | None:
        if self.options.direction_init == "axis":
            return self.options.cap
        initial_alignment = max(self.statistics[index].initial_alignment or 0, 0)
        return self.options.cap or self.options.target or initial_alignment + CAP_MARGIN

    def _get_pull_weight(self, index: int, labelled_count: int, labelled_counts: list[float] | None) -> float:
        """Return the weight of each example's pull, if this call has `labelled_count` examples of concept `index`."""
        statistics = self.statistics[index]
        if self.options.direction_init == "mean_difference" and statistics.initial_alignment is None:
            return 0
        # A mean over this call's examples alone would be weaker by the fraction of micro-batches without a label.
        mean_count: float = labelled_count
        if labelled_counts:
            mean_count = labelled_counts[index] or labelled_count
        elif self.options.balance and torch.is_grad_enabled():
            mean_count = statistics.labelled_count / statistics.call_count
        gain = self.balancer.unit * self.balancer.gains[index] if self.options.balance else 1
        return gain * self._get_value(self.options.pull) / mean_count

    def compute_loss(
        self,
        features: list[Tensor],
        batch: Batch,
        repelled: Tensor | None,
        has_sequences: bool,
        labelled_counts: list[float] | None,
    ) -> Tensor:
        """Return the loss of each site's `features`. The repulsion covers `repelled` [example, token]."""
        options = self.options
        is_training = torch.is_grad_enabled()
        if is_training and options.balance:
            self.balancer.update_unit()
            self.balancer.check_measured()
        features = [unpack_rows(site_features, batch.layout) for site_features in features]
        groups = self._group_sites(features, batch, repelled)
        repel_weight = (self.balancer.unit if options.balance else 1) * self._get_value(options.repel) / len(features)
        repulsions = [compute_repulsion(group.alpha, group.repelled_mask, repel_weight) for group in groups]
        total = sum(value for value, _ in repulsions)
        gradients = [gradient for _, gradient in repulsions]  # by group, [site, example, token, concept]

        labels = batch.labels.numpy(force=True)
        has_token_labels = labels.ndim == 3
        # An example's label lets the model choose the tokens; with token labels, each labelled token is pulled.
        position_tau = math.inf if has_token_labels else self._get_value(options.position_tau)
        for index, statistics in enumerate(self.statistics):
            (rows,) = (labels[..., index].any(1) if has_token_labels else labels[:, index]).nonzero()
            if is_training and (len(rows) or statistics.call_count):
                statistics.call_count += 1
            if not len(rows):
                continue
            pulled = [group.alpha[group.pulled, rows, :, index] for group in groups]  # each [site, example, token]
            masks = [labels[rows, :, index] if has_token_labels else group.mask[rows] for group in groups]
            if is_training:
                self._update_statistics(index, pulled, masks, has_sequences)
            site_tau = self._get_value(options.site_tau)
            pull, pull_gradients = compute_pull(pulled, masks, self._get_cap(index), position_tau, site_tau)
            weight = self._get_pull_weight(index, len(rows), labelled_counts)
            total += weight * pull
            for group, gradient, pull_gradient in zip(groups, gradients, pull_gradients, strict=True):
                gradient[group.pulled, rows, :, index] += weight * pull_gradient

        site_gradients: list[Array] = []
        for group, gradient in zip(groups, gradients, strict=True):
            site_gradients.extend(compute_feature_gradient(gradient, group.alpha, group.inverse_norm))
        loss: Tensor = PrecomputedLoss.apply(total, site_gradients, *features)
        if not is_training:
            return loss
        self.step += 1
        return self.balancer.attach(loss) if options.balance else loss

    def state_dict(self) -> dict[str, Any]:
        """Return the values that change in training."""
        self.balancer.update_unit()
        state = {"step": self.step, "steps": self.steps, "unit": self.balancer.unit, "gains": list(self.balancer.gains)}
        return state | {"statistics": [asdict(statistics) for statistics in self.statistics]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, as `state_dict` returned it."""
        self.balancer.update_unit()  # discards a pending measurement
        self.step = state["step"]
        self.steps = state["steps"]
        self.balancer.unit = state["unit"]
        self.balancer.gains = list(state["gains"])
        self.statistics = [ConceptStatistics(**values) for values in state["statistics"]]
