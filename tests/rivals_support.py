"""Trainers and steps for the tests of the rival methods."""

import torch
from support import CPU, create_smoke_run

from sca.tasks.colour.benchmark import ColourAdapter
from sca.tasks.colour.data.datasets import make_corpus, make_holdout
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.training import launch
from sca.tasks.colour.training.fork import create_fork_state
from sca.tasks.colour.training.objective import FORGET, RETAIN, ColourStep, ObjectiveTrainer


def create_objective_trainer(objective, fused=False, parent=None, **overrides):
    run = create_smoke_run(anchor=None, labels=0.6, objective=objective, **overrides)
    corpora = {run.recipe.task: make_corpus(run.recipe.task)}
    if fused:
        trainer = launch.build_trainer([run], corpora, CPU)
    else:
        sublayers = Sublayers(run.recipe.model)
        trainer = ObjectiveTrainer([run], corpora, sublayers, CPU, sublayers)
    if parent:
        trainer.load_fork_state(create_fork_state([parent.to_checkpoint()], [run]))
    return trainer


def create_adapter(model, corpus_path=None):
    holdout = IdealReference(model.task, make_holdout(model.task.grammar, 3, 20))
    return ColourAdapter(model.to_checkpoint(), holdout, CPU, corpus_path)


def draw_batch(trainer):
    batches, _ = trainer.draw_batches(1)
    return batches.select_step(0)


def create_step(trainer):
    return ColourStep(trainer, draw_batch(trainer), torch.tensor(0.0))


def compute_objective(trainer):
    """Return the value of the objective on the current step's batch."""
    return trainer.compute_losses(draw_batch(trainer), trainer.schedule[0])[0, 0]


def compute_task_loss(trainer):
    return trainer.compute_task_loss(draw_batch(trainer))[0][0]


def compute_gradients(trainer, loss=None):
    """Return the gradients of `loss`, by default the objective, for the weights [row, D] and for the gains."""
    matrices, gains = trainer.model.matrices, trainer.model.gains
    loss = compute_objective(trainer) if loss is None else loss
    gradients = torch.autograd.grad(loss, [*matrices, *gains], materialize_grads=True)
    return torch.cat(gradients[: len(matrices)], 1)[0], torch.cat(gradients[len(matrices) :])


def label_every_line(trainer, forget=False, retain=False):
    trainer.label_masks[FORGET] = forget
    trainer.label_masks[RETAIN] = retain
