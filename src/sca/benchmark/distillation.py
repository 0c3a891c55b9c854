"""Distillation after a removal (UNDO; Lee et al., 2025, arXiv 2506.06278), without the pseudo-positive lines."""

from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sca.benchmark.adapter import Adapter, FeatureKind, Indices, Model
from sca.method.pseudo_labels import assign_pseudo_labels
from sca.settings.benchmark import DistillationConfig
from sca.settings.errors import ScaError
from sca.settings.recipe import LabelShares

MAX_PROBE_LINE_COUNT = 10_000  # of each label


def _score_lines(adapter: Adapter, model: Model, kind: FeatureKind, forget: Indices, retain: Indices) -> torch.Tensor:
    """Return a score [training line] that is higher on the concept's lines: the mean α, or a linear probe's logit."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=2000))
    if kind == "probe":
        labelled = np.concatenate([forget[:MAX_PROBE_LINE_COUNT], retain[:MAX_PROBE_LINE_COUNT]])
        indices, features = map(np.concatenate, zip(*adapter.iter_line_features(model, kind, labelled), strict=True))
        probe.fit(features, np.isin(indices, forget))
    chunks = [
        (indices, probe.decision_function(features) if kind == "probe" else features[:, 0])
        for indices, features in adapter.iter_line_features(model, kind)
    ]
    indices, scores = map(np.concatenate, zip(*chunks, strict=True))
    return torch.from_numpy(scores[indices.argsort()])


def find_pseudo_positive_lines(
    adapter: Adapter, model: Model, labels: LabelShares, kind: FeatureKind, threshold: float
) -> Indices:
    """Return the training lines that `model` takes for the concept's, by the rule of edit-aware training."""
    forget, retain = adapter.draw_labels(labels)
    if not (len(forget) and len(retain)):
        raise ScaError(
            f"labels: a student's pseudo-labels need forget and retain lines, got {len(forget)} and {len(retain)}; "
            "raise this share, or set removal.distill.pseudo_labels to null."
        )
    scores = _score_lines(adapter, model, kind, forget, retain)
    is_labelled = torch.from_numpy(np.isin(np.arange(len(scores)), forget))
    labelled_sums = scores.new_tensor([scores[is_labelled].sum(), len(forget)])
    is_positive = assign_pseudo_labels(scores, is_labelled, torch.ones_like(is_labelled), labelled_sums, threshold)
    if is_positive.all():
        raise ScaError("removal.distill.pseudo_labels: every line is pseudo-positive, which leaves none to train on.")
    return np.flatnonzero(is_positive)


def distill_model(
    adapter: Adapter, teacher: Model, labels: LabelShares, config: DistillationConfig, training: Any
) -> Model:
    """Return the student of `teacher`. Pseudo-labels come from the run's own model, before any removal."""
    excluded = np.empty(0, int)
    if config.pseudo_labels:
        model = adapter.load_model()
        excluded = find_pseudo_positive_lines(
            adapter, model, labels, config.pseudo_labels, config.pseudo_label_threshold
        )
    return adapter.distill(teacher, config.scale_training(training), config.noise, excluded)
