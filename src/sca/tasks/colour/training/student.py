"""Training a student on a teacher's predictions."""

import numpy as np
import torch
from torch import Tensor

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.contexts import CLAUSE_LENGTH
from sca.tasks.colour.data.datasets import Corpus
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.ngpt import NGPT, TokenPositions
from sca.tasks.colour.model.reference import normalise_vectors
from sca.tasks.colour.model.weights import create_initial_gains, create_initial_weights
from sca.tasks.colour.settings.recipe import Recipe, Run, TrainingConfig
from sca.tasks.colour.training.batches import Batch
from sca.tasks.colour.training.launch import select_training_backend
from sca.tasks.colour.training.stack import BatchedTrainer, ForkState

MAX_HOLD = 0.3  # skill rises as the rate decays; `fast` holds its peak for longer only for the controls' sake
SEED_OFFSET = 2**32  # past every run's seed, so that the student shares no initial weights with its teacher


class StudentTrainer(BatchedTrainer):
    """A stack of one run, whose targets are the predictions of `teacher`, with its edits."""

    def __init__(self, run: Run, corpus: Corpus, teacher: Checkpoint, device: torch.device) -> None:
        task = run.recipe.task
        super().__init__([run], {task: corpus}, select_training_backend([run], device), device)
        weights, gains = teacher.to_tensors(str(device))
        edit = compose_edits(teacher.run.edits)
        self.teacher = NGPT(self.model.sublayers, task.levels, weights[None], gains[None], edit)

    def compute_task_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            h, _ = self.teacher.compute_state_and_alpha(
                batch.tokens, None, TokenPositions(batch.position, batch.length)
            )
            table = self.teacher.readout(h.float()).softmax(-1).flatten(1, 2)  # [1, B × T, V]
        _, row_count, V = table.shape
        target = V + torch.arange(row_count, device=self.device).view_as(batch.tokens)
        return super().compute_task_loss(batch._replace(target=target, table=table))


def replace_lines(corpus: Corpus, excluded: Array, training_count: int) -> Corpus:
    """Return `corpus` with its first `training_count` lines replaced by repeats of those not in `excluded`."""
    lines = np.arange(len(corpus.op))
    lines[:training_count] = np.resize(np.setdiff1d(lines[:training_count], excluded), training_count)
    clause_counts = corpus.examples.astype(int) + 1
    # Each clause keeps its distance from the end of its line.
    shifts = clause_counts.cumsum()[lines] - clause_counts[lines].cumsum()
    clauses = np.arange(clause_counts[lines].sum()) + shifts.repeat(clause_counts[lines])
    tokens = corpus.tokens.reshape(-1, CLAUSE_LENGTH)[clauses].ravel()
    return Corpus(tokens, corpus.examples[lines], corpus.op[lines], corpus.sources[clauses])


def create_noised_state(teacher: Checkpoint, noise: float) -> ForkState:
    """Return the weights and gains of `teacher`, interpolated by `noise` towards those of an untrained model."""
    recipe = teacher.run.recipe
    weights, gains = teacher.to_tensors()
    random_weights = create_initial_weights(recipe.model, recipe.task.levels, teacher.run.seed + SEED_OFFSET)
    noised_weights = normalise_vectors(weights.lerp(random_weights, noise))
    return ForkState(noised_weights[None], gains.lerp(create_initial_gains(recipe.model), noise)[None], None)


def train_student(
    teacher: Checkpoint, corpus: Corpus, training: TrainingConfig, noise: float, device: torch.device
) -> Checkpoint:
    """Return the student of `teacher`, which has no edits."""
    parent = teacher.run
    # Sampled targets cost least to draw, and the teacher's replace them.
    training = training.model_copy(update={"targets": "sampled", "hold": min(training.hold, MAX_HOLD)})
    recipe = Recipe(task=parent.recipe.task, model=parent.recipe.model, training=training, anchor=None)
    trainer = StudentTrainer(parent.create_fork(recipe, parent.seed), corpus, teacher, device)
    trainer.load_fork_state(create_noised_state(teacher, noise))
    trainer.train_until(training.total_steps)
    return teacher.copy_with_changes(run=parent.model_copy(update={"edits": ()}), arrays=trainer.copy_arrays(0))
