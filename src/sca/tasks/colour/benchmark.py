"""The colour task's implementation of `sca.benchmark.adapter.Adapter`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sca.benchmark.adapter import Adapter, FeatureKind, Indices, Labelled, ReservedUnits
from sca.benchmark.methods import retain_only  # noqa: F401  `ablate_units` names it, so it must be in the key
from sca.method.erasure import FitFunction
from sca.settings.errors import ScaError, validate_settings
from sca.settings.fields import Roles, Slices
from sca.settings.recipe import LabelShares
from sca.tasks.colour.api.contexts import Contexts
from sca.tasks.colour.api.model import Model
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.contexts import ANSWER_OFFSET, CLAUSE_LENGTH, EXAMPLE_ANSWERS, QUERY_EQUALS
from sca.tasks.colour.data.datasets import CHUNK_SIZE, Corpus, Holdout, make_corpus
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.measurements.evaluation import load_inference_model, score_contexts
from sca.tasks.colour.measurements.fitting import convert_to_edits, fit_erasers
from sca.tasks.colour.measurements.sets import draw_disjoint_set
from sca.tasks.colour.measurements.tuning import compute_eem_by_op, compute_null_eem
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.parts import get_row_mask
from sca.tasks.colour.settings.edits import Edit
from sca.tasks.colour.settings.recipe import Recipe, TrainingConfig
from sca.tasks.colour.training.fork import create_fork_state
from sca.tasks.colour.training.labels import draw_fixed_labels
from sca.tasks.colour.training.launch import build_trainer
from sca.tasks.colour.training.stack import BatchedTrainer
from sca.tasks.colour.training.student import replace_lines, train_student
from sca.tasks.protocol import get_task

ANSWERS = slice(ANSWER_OFFSET, None, CLAUSE_LENGTH)
DEFAULT_ROLES = ("example-answers",)  # the first tokens at which the op can be inferred

# With the concept and without it. They are drawn here, since the experiment need not have both.
_get_corpus = lru_cache(maxsize=2)(make_corpus)


class ColourAdapter:
    """A dataset is an `IdealReference`, and labelled lines are `Contexts`. The protocol documents each method."""

    task = get_task("colour")
    probe_names: tuple[str, ...] = ("answers", "query")

    def __init__(
        self, checkpoint: Checkpoint, holdout: IdealReference, device: torch.device, corpus_path: Path | None
    ) -> None:
        self.checkpoint = checkpoint
        self.holdout = holdout
        self.device = device
        self.corpus_path = corpus_path
        self.recipe = checkpoint.run.recipe
        self.concept = self.recipe.task.concepts[0]
        self.has_diverged = checkpoint.has_diverged

    def load_model(self) -> Model:
        return Model(self.checkpoint)

    def save_model(self, model: Model, path: Path) -> None:
        model.to_checkpoint().save(path)

    @cached_property
    def _corpus(self) -> Corpus:
        assert self.corpus_path
        return Corpus.load(self.corpus_path)

    def draw_labels(self, shares: LabelShares) -> tuple[Indices, Indices]:
        task = self.recipe.task
        forget, retain, _ = draw_fixed_labels(task, self._corpus, self.checkpoint.run.seed, shares)
        return np.flatnonzero(forget[: task.training_contexts]), np.flatnonzero(retain[: task.training_contexts])

    def select_lines(self, indices: Indices) -> Contexts:
        """Return only the lines with the task's usual number of examples."""
        task = self.recipe.task
        line_indices, _, contexts = self._corpus.select_by_example_count(task.usual_examples)
        return Contexts(task, contexts[np.isin(line_indices, indices)])

    def iter_line_features(
        self, model: Model, kind: FeatureKind, indices: Indices | None = None
    ) -> Iterator[tuple[Indices, Array]]:
        """A probe's features are means over a line's answers."""
        task = self.recipe.task
        inference_model = load_inference_model(model.to_checkpoint(), self.device)
        axis_count = 1 if kind == "alignment" else model.shape.width
        for example_count in task.examples:
            lines, _, contexts = self._corpus.select_by_example_count(example_count)
            selected = np.flatnonzero(lines < task.training_contexts if indices is None else np.isin(lines, indices))
            for start in range(0, len(selected), CHUNK_SIZE):
                chunk = selected[start : start + CHUNK_SIZE]
                states = run_inference(inference_model, contexts[chunk], None, axis_count).states
                features = states.mean((1, 2)) if kind == "alignment" else states[:, :, ANSWERS].mean(2)
                yield lines[chunk], features.reshape(len(chunk), -1)

    def draw_fitting_and_tuning_sets(
        self, fitting_size: int, tuning_size: int
    ) -> tuple[IdealReference, IdealReference]:
        task = self.holdout.task
        fitting_set = draw_disjoint_set(task, "fit", fitting_size, self.holdout.holdout)
        tuning_set = draw_disjoint_set(task, "tune", tuning_size, self.holdout.holdout, fitting_set)
        if any(len(set(contexts.op)) < len(task.ops) for contexts in (fitting_set, tuning_set)):
            raise ScaError(
                f"task.holdout: {task.holdout} contexts per op leave none in this task to fit and tune on; lower it."
            )
        return IdealReference(task, fitting_set), IdealReference(task, tuning_set)

    def truncate_holdout(self, size: int) -> IdealReference:
        task, contexts = self.holdout.task, self.holdout.holdout
        index_within_op = np.arange(len(contexts.op)) % task.holdout
        return IdealReference(task, contexts.select(index_within_op < size))

    def score_groups(self, model: Model, dataset: IdealReference) -> pd.DataFrame:
        rows = score_contexts(load_inference_model(model.to_checkpoint(), self.device), dataset)
        return rows.groupby("op", observed=False)[["eem", "tv", "null"]].mean().astype(float)

    def compute_null_score(self, dataset: IdealReference) -> float:
        return compute_null_eem(dataset)

    def compute_probe_inputs(self, model: Model, dataset: IdealReference) -> tuple[list[Array], Array]:
        """Return, at the last slice, the mean state of the example answers and the state at the query's `=`."""
        inference_model = load_inference_model(model.to_checkpoint(), self.device)
        answer_states = []
        query_states = []
        for chunk in dataset.holdout.iter_chunks():
            states = run_inference(inference_model, chunk.contexts, None, model.shape.width).states[:, -1]
            answer_states.append(states[:, EXAMPLE_ANSWERS].mean(1))
            query_states.append(states[:, QUERY_EQUALS].copy())  # a view would keep every state in memory
        is_concept = dataset.holdout.op == dataset.task.ops.index(self.concept)
        return [np.concatenate(answer_states), np.concatenate(query_states)], is_concept

    def list_edit_sites(self) -> list[tuple[Slices, Roles]]:
        """Return every token at every slice, and the example answers at one slice or at all that an answer reads."""
        slice_sets: list[Slices] = [(index,) for index in range(self.recipe.model.blocks)]
        slice_sets.append("no-last")
        return [("all", ("all",)), *((slices, DEFAULT_ROLES) for slices in slice_sets)]

    def apply_edit(self, model: Model, edit: Edit) -> Model:
        return model.copy_with_edits([edit.resolve(model.recipe, edit.full_dose)])

    def fit_erasure(
        self, model: Model, labelled: Labelled, fit: FitFunction, slices: Slices, roles: Roles
    ) -> Callable[[float], Model]:
        edit = validate_settings(Edit, {"slices": slices, "roles": roles or DEFAULT_ROLES, "doses": 1}, "removal")
        try:
            site = edit.resolve(model.recipe, 1)
        except ValueError as error:
            raise ScaError(f"removal.{error}") from None
        colours = np.concatenate([labelled.forget.colours, labelled.retain.colours])
        is_forget = np.repeat([1, 0], [len(labelled.forget), len(labelled.retain)])
        contexts = Holdout(colours, is_forget, np.empty((len(colours), 0)))
        inference_model = load_inference_model(model.to_checkpoint(), model.device)
        erasers = fit_erasers(inference_model, contexts, [1], fit, site.slices, site.roles)
        return lambda dose: model.copy_with_edits(convert_to_edits(erasers, site.roles, dose))

    def _start_fine_tune(self, start: Checkpoint, training: TrainingConfig, **settings: Any) -> BatchedTrainer:
        """Return a trainer of `start` at a constant rate. `settings` override those of a recipe without an anchor."""
        training = training.model_copy(update={"length": 1, "warmup": 0, "rate_floor": 1, "coarse": None})
        settings = {"task": self.recipe.task, "model": self.recipe.model, "anchor": None} | settings
        run = start.run.create_fork(Recipe(training=training, **settings), start.run.seed)
        trainer = build_trainer([run], {run.recipe.task: _get_corpus(run.recipe.task)}, self.device)
        trainer.load_fork_state(create_fork_state([start], [run]))
        return trainer

    def ablate_units(self, model: Model, units: ReservedUnits, steps: int, rate: float) -> Model:
        row_mask = get_row_mask(model.shape, model.levels, *units).numpy()
        checkpoint = model.to_checkpoint()
        weights = checkpoint.arrays["weights"] * ~row_mask[:, None]
        checkpoint = checkpoint.copy_with_changes(arrays=checkpoint.arrays | {"weights": weights})
        if not steps:
            return Model(checkpoint)
        recipe = self.recipe
        training = recipe.training.model_copy(update={"steps": steps, "rate": rate * recipe.training.rate})
        labels = {"labels": recipe.labels, "retain_labels": recipe.retain_labels}
        trainer = self._start_fine_tune(checkpoint, training, objective="retain-only", **labels)
        trainer.train_until(steps)
        return Model(checkpoint.copy_with_changes(arrays=trainer.copy_arrays(0)))

    def distill(self, teacher: Model, training: TrainingConfig, noise: float, excluded: Indices) -> Model:
        corpus = replace_lines(self._corpus, excluded, self.recipe.task.training_contexts)
        return Model(train_student(teacher.to_checkpoint(), corpus, training, noise, self.device))

    def fine_tune(
        self, training: TrainingConfig, record_steps: Sequence[int], dataset: IdealReference, *, withhold_concept: bool
    ) -> Iterator[pd.Series]:
        task = self.recipe.task.model_copy(update={"withhold": self.recipe.task.concepts if withhold_concept else ()})
        training = training.model_copy(update={"steps": record_steps[-1]})
        trainer = self._start_fine_tune(self.checkpoint, training, task=task)
        sublayers = load_inference_model(self.checkpoint, self.device).sublayers
        for step in record_steps:
            trainer.train_until(step)
            model = NGPT(sublayers, task.levels, trainer.weights[0], trainer.gains[0], trainer.model.edit)
            yield compute_eem_by_op(model, dataset)


def create_adapter(inputs: Mapping[str, Any]) -> Adapter:
    """Return the adapter for a measurement's `inputs`, which have a `corpus` if its rule does."""
    return ColourAdapter(inputs["checkpoint"], inputs["reference"], inputs["model"].device, inputs.get("corpus"))
