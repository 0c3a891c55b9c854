"""Training a student on a teacher's predictions."""

import numpy as np
import torch
import torch.nn.functional as F

from sca.tasks.generic.batches import Indices, Sampler
from sca.tasks.generic.model import TaskModel, create_initial_model
from sca.tasks.generic.settings.recipe import TrainingConfig
from sca.tasks.generic.training import compute_rate, create_optimiser, seed_step, update_weights

SEED_OFFSET = 2**32  # past every run's seed, so that the student shares no initial weights with its teacher


@torch.no_grad()
def _set_noised_weights(student: TaskModel, teacher: TaskModel, noise: float) -> None:
    """Interpolate from the weights of `teacher` towards an untrained model's, which may be pretrained."""
    untrained = create_initial_model(student.run.model_copy(update={"seed": student.run.seed + SEED_OFFSET}))
    for weight, start, end in zip(student.parameters(), teacher.parameters(), untrained.parameters(), strict=True):
        weight.copy_(start.lerp(end.to(start.device), noise) if weight.requires_grad else start)


def _draw_included_indices(sampler: Sampler, count: int, is_excluded: np.ndarray, rng: np.random.Generator) -> Indices:
    """Return `sampler.draw_indices`, with each excluded example drawn again."""
    indices = sampler.draw_indices(count, rng)
    while (is_redrawn := is_excluded[indices]).any():
        indices[is_redrawn] = sampler.draw_indices(is_redrawn.sum(), rng)
    return indices


def train_student(
    student: TaskModel, teacher: TaskModel, sampler: Sampler, training: TrainingConfig, noise: float, excluded: Indices
) -> None:
    """Train `student` in place, on the examples of `sampler` that are not in `excluded`."""
    _set_noised_weights(student, teacher, noise)
    student.edits = ()
    is_excluded = np.isin(np.arange(len(sampler.examples)), excluded)
    optimiser = create_optimiser(student.train())
    for step in range(training.steps):
        rng = seed_step(student.run.seed, student.run.generation + 1, step)
        indices = _draw_included_indices(sampler, training.batch_size, is_excluded, rng)
        batch = student.encode(sampler.examples.iloc[indices], rng)
        with torch.no_grad(), teacher.apply_edits():
            targets = teacher.compute_logits(batch.inputs)[batch.mask].softmax(-1)  # [target, class]
        loss = F.cross_entropy(student.compute_logits(batch.inputs)[batch.mask], targets)
        update_weights(optimiser, loss, compute_rate(training, step))
    student.eval()
