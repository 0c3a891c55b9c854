"""Building the trainer and the loop of a stack of runs."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from sca.tasks.colour.data.datasets import Corpus, make_corpus
from sca.tasks.colour.model.backends.dispatch import get_cpu_backend, get_inference_backend
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.gpu_dispatch import NO_GRAPH_WARNING, build_graph_trainer, get_gpu_backend
from sca.tasks.colour.training.loop import Loop
from sca.tasks.colour.training.objective import ObjectiveTrainer
from sca.tasks.colour.training.stack import BatchedTrainer, ForkState

log = logging.getLogger("sca")


def select_training_backend(runs: Sequence[Run], device: torch.device) -> Sublayers:
    """Return the fastest backend that is correct for `runs` on `device`."""
    recipe = runs[0].recipe
    if device.type == "cpu":
        return get_cpu_backend(recipe.model, recipe.training.window, is_training=True)
    return get_gpu_backend(runs, device)


def build_trainer(runs: Sequence[Run], corpora: Mapping[TaskConfig, Corpus], device: torch.device) -> BatchedTrainer:
    """Return a trainer for `runs` on `device`, in a CUDA graph where that is possible."""
    recipe = runs[0].recipe
    sublayers = select_training_backend(runs, device)
    if sublayers.name == "triton":
        if recipe.terms or recipe.objective or runs[0].edits:
            log.warning(NO_GRAPH_WARNING, "a term, an objective or a kept edit cannot go in one")
        elif graph_trainer := build_graph_trainer(runs, corpora, device):
            return graph_trainer
    if recipe.objective:
        return ObjectiveTrainer(runs, corpora, sublayers, device, get_inference_backend(recipe.model, device))
    return BatchedTrainer(runs, corpora, sublayers, device)


def build_loop(
    runs: Sequence[Run],
    device: torch.device,
    corpus_paths: Mapping[TaskConfig, Path] | None = None,
    step: int = 0,
    fork_state: ForkState | None = None,
) -> Loop:
    """Return the loop that trains `runs` as one stack, from `step` on.

    A corpus that is not in `corpus_paths`, such as that of a coarse phase, is generated in memory.
    """

    def load_corpus(task: TaskConfig) -> Corpus:
        return Corpus.load(corpus_paths[task]) if corpus_paths and task in corpus_paths else make_corpus(task)

    def build_phase_trainer(phase_runs: Sequence[Run]) -> BatchedTrainer:
        tasks = dict.fromkeys(run.recipe.task for run in phase_runs)
        trainer = build_trainer(phase_runs, {task: load_corpus(task) for task in tasks}, device)
        if fork_state:
            trainer.load_fork_state(fork_state)
        return trainer

    return Loop(runs, build_phase_trainer, get_inference_backend(runs[0].recipe.model, device), step)
