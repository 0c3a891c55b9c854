"""These tasks' implementation of `sca.benchmark.adapter.Adapter`."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sca.benchmark.adapter import Adapter, FeatureKind, Indices, Labelled, ReservedUnits
from sca.method.erasure import Eraser, FitFunction, fit_sequentially
from sca.method.moments import RunningMoments
from sca.settings.errors import ScaError
from sca.settings.fields import Roles, Slices
from sca.settings.recipe import LabelShares
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.generic.batches import Sampler
from sca.tasks.generic.data import select_split
from sca.tasks.generic.model import Batch, TaskModel, create_model
from sca.tasks.generic.scoring import compute_group_losses, compute_slices, compute_states, iter_batches
from sca.tasks.generic.student import train_student
from sca.tasks.generic.training import create_optimiser, seed_step, update_weights
from sca.tasks.protocol import get_task

MAX_LABELLED_COUNT = 2000  # forget examples that a removal is given, and as many retain examples


def _copy_with_erasers(model: TaskModel, erasers: Mapping[int, Eraser], dose: float) -> TaskModel:
    edits = []
    for slice_index, eraser in erasers.items():
        vectors = {name: vector.tolist() for name, vector in eraser._asdict().items()}
        edits.append({"slice": slice_index, "dose": dose, **vectors})
    return model.copy_with_edits(*edits)


def _average_over_tokens(model: TaskModel, batch: Batch, values: Tensor) -> Tensor:
    """Return the mean [..., B, feature] of `values` [..., B, T, feature] over the tokens that are anchored."""
    mask = model.get_state_mask(batch)[..., None]  # [B, T, 1]
    return (values * mask).sum(-2) / mask.sum(-2).clamp(min=1)


class GenericAdapter:
    """A dataset is a table of examples, and labelled lines are a `Batch`. The protocol documents each method."""

    probe_names: tuple[str, ...] = ("mean",)

    def __init__(self, checkpoint: BaseCheckpoint, withheld: BaseCheckpoint | None, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.withheld = withheld
        self.device = device
        self.recipe = checkpoint.run.recipe
        self.task = get_task(self.recipe.task.name)
        self.concept = self.recipe.task.concept
        self.has_diverged = checkpoint.has_diverged
        self.holdout = select_split(self.recipe.task, "holdout")
        self.null_scores: dict[tuple[Any, ...], float] = {}  # by the row labels of the concept's examples

    def load_model(self) -> TaskModel:
        return create_model(self.checkpoint).to(self.device)

    def save_model(self, model: TaskModel, path: Path) -> None:
        """Save the frozen weights too, where a removal has changed them."""
        arrays = dict(self.checkpoint.arrays)
        original_weights = self.load_model().network.state_dict()
        for name, weight in model.network.state_dict().items():
            if not weight.equal(original_weights[name]):
                arrays[name] = weight.numpy(force=True).copy()
        changed = self.checkpoint.copy_with_changes(arrays=arrays)
        about = changed.about | {"anchor": self.checkpoint.about["anchor"], "edits": model.edits}
        replace(changed, about=about).save(path)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.recipe.task, self.checkpoint.run.seed, None)

    def draw_labels(self, shares: LabelShares) -> tuple[Indices, Indices]:
        sampler = Sampler(self.recipe.task, self.checkpoint.run.seed, shares)
        return sampler.forget, sampler.retain

    def select_lines(self, indices: Indices) -> Batch | tuple[()]:
        if not len(indices):  # the concept is withheld
            return ()
        return self.load_model().encode(self._sampler.examples.iloc[indices[:MAX_LABELLED_COUNT]])

    def iter_line_features(
        self, model: TaskModel, kind: FeatureKind, indices: Indices | None = None
    ) -> Iterator[tuple[Indices, np.ndarray]]:
        examples = self._sampler.examples
        indices = np.arange(len(examples)) if indices is None else indices
        for chunk in map(np.array, batched(indices, self.recipe.training.batch_size, strict=False)):
            batch = model.encode(examples.iloc[chunk])
            values = torch.cat(list(compute_slices(model, batch).values()), -1)  # [B, T, slice × D]
            if kind == "alignment" and model.anchor:
                values = model.anchor.alignment().mean(0)  # [B, T, 1]
            yield chunk, _average_over_tokens(model, batch, values).numpy(force=True)

    def draw_fitting_and_tuning_sets(self, fitting_size: int, tuning_size: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        task = self.recipe.task
        return select_split(task, "training", fitting_size), select_split(task, "tuning", tuning_size)

    def truncate_holdout(self, size: int) -> pd.DataFrame:
        return select_split(self.recipe.task, "holdout", size)

    def score_groups(self, model: TaskModel, dataset: pd.DataFrame) -> pd.DataFrame:
        """Only the concept has a null score, and the distance from the null is undefined."""
        scores = compute_group_losses(model, dataset).to_frame("loss").assign(tv=math.nan, null=math.nan)
        scores.loc[self.concept, "null"] = self.compute_null_score(dataset)
        return scores

    def compute_null_score(self, dataset: pd.DataFrame) -> float:
        """Return the loss of the withheld run, or NaN if there is none."""
        if not self.withheld or self.withheld.has_diverged:
            return math.nan
        examples = dataset[dataset["group"] == self.concept]
        row_labels = tuple(examples.index)
        if row_labels not in self.null_scores:
            model = create_model(self.withheld).to(self.device)
            self.null_scores[row_labels] = compute_group_losses(model, examples).item()
        return self.null_scores[row_labels]

    def compute_probe_inputs(self, model: TaskModel, dataset: pd.DataFrame) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each example's mean state at the last slice."""
        means = []
        for batch in iter_batches(model, dataset):
            means.append(_average_over_tokens(model, batch, compute_states(model, batch, len(model.sites) - 1)))
        return [torch.cat(means).numpy(force=True)], (dataset["group"] == self.concept).to_numpy()

    def list_edit_sites(self) -> list[tuple[Slices, Roles]]:
        """Return every slice together, and each after the first alone."""
        slice_sets: list[Slices] = ["all", *((index,) for index in range(1, len(self.load_model().sites)))]
        return [(slices, ("all",)) for slices in slice_sets]

    def apply_edit(self, model: TaskModel, edit: Any) -> TaskModel:
        return model.copy_with_anchor_edit(edit, edit.full_dose)

    def fit_erasure(
        self, model: TaskModel, labelled: Labelled, fit: FitFunction, slices: Slices, roles: Roles
    ) -> Callable[[float], TaskModel]:
        batch_size = self.recipe.training.batch_size

        def compute_moments(slice_index: int, erasers: dict[int, Eraser]) -> RunningMoments:
            erased_model = _copy_with_erasers(model, erasers, 1)
            moments = None
            for is_concept, examples in ((True, labelled.forget), (False, labelled.retain)):
                for start in range(0, len(examples), batch_size):
                    batch = examples[start : start + batch_size]
                    states = compute_states(erased_model, batch, slice_index)[model.get_state_mask(batch)]  # [n, D]
                    moments = moments or RunningMoments(states.shape[-1])
                    moments.update(states.cpu(), torch.full((len(states),), is_concept))
            assert moments
            return moments

        erasers = fit_sequentially(fit, model.resolve_slices(slices), compute_moments)
        return lambda dose: _copy_with_erasers(model, erasers, dose)

    def ablate_units(self, model: TaskModel, units: ReservedUnits, steps: int, rate: float) -> TaskModel:
        raise ScaError("removal: it needs the heads and MLP units of the colour task's nGPT.")

    def distill(self, teacher: TaskModel, training: Any, noise: float, excluded: Indices) -> TaskModel:
        student = self.load_model()
        train_student(student, teacher, self._sampler, training, noise, excluded)
        return student

    def fine_tune(
        self, training: Any, record_steps: Sequence[int], dataset: pd.DataFrame, *, withhold_concept: bool
    ) -> Iterator[pd.Series]:
        run = self.checkpoint.run
        task = self.recipe.task.model_copy(update={"withhold": (self.concept,) if withhold_concept else ()})
        sampler = Sampler(task, run.seed, None)
        gc.collect()  # an earlier fine-tune's model is in a reference cycle with its anchor's hooks
        model = self.load_model()
        optimiser = create_optimiser(model)
        for first_step, record_step in pairwise([0, *record_steps]):
            for step in range(first_step, record_step):
                rng = seed_step(run.seed, run.generation + 1, step)
                examples = sampler.examples.iloc[sampler.draw_batch(training.batch_size, rng)]
                update_weights(optimiser, model.train().compute_loss(model.encode(examples, rng)), training.rate)
            yield compute_group_losses(model.eval(), dataset)


def create_adapter(inputs: Mapping[str, Any]) -> Adapter:
    """Return the adapter for what `load_measurement_inputs` has returned."""
    return GenericAdapter(inputs["checkpoint"], inputs["withheld"], inputs["device"])
