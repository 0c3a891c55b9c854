"""The unedited model on each holdout: its scores, and the alignment of its states with the concepts' axes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sca.settings.components import measurement
from sca.tasks.colour.data.bounds import sum_per_op
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.contexts import ANSWER_OFFSET, CLAUSE_LENGTH
from sca.tasks.colour.data.ideal import compute_answer_posteriors
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.model.inference import InferenceOutput, run_inference
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.probe import compute_op_margins


def _tabulate_alignment(alpha: Array, task: TaskConfig) -> pd.DataFrame:
    """Return a row for each entry of `alpha` [op, slice, role, concept], with its concept's op margin at that slice."""
    _, slice_count, role_count, _ = alpha.shape
    levels = [task.ops, range(slice_count), range(role_count), task.concepts]
    index = pd.MultiIndex.from_product(levels, names=["op", "slice", "role", "concept"])
    margins = np.broadcast_to(compute_op_margins(alpha, task).T[:, None], alpha.shape)
    return pd.DataFrame({"alpha": alpha.ravel(), "margin": margins.ravel()}, index).reset_index()


def _tabulate_evidence(output: InferenceOutput, reference: IdealReference, concept: str) -> pd.DataFrame:
    """Return a row for each answer in the contexts of `concept`: the posterior on it so far, and α by slice."""
    task, holdout = reference.task, reference.holdout
    op = task.ops.index(concept)
    (contexts,) = np.nonzero(holdout.op == op)
    posterior = compute_answer_posteriors(task.grammar, holdout.contexts[contexts])[..., op]  # [context, answer]
    axis = task.concepts.index(concept)
    alpha = output.states[contexts][:, :, ANSWER_OFFSET::CLAUSE_LENGTH, axis]  # [context, slice, answer]
    example_count = posterior.shape[1] - 1
    answers = range(1, example_count + 2)
    index = pd.MultiIndex.from_product([reference.index[contexts], answers], names=["context", "answer"])
    alpha_columns = {f"alpha_{i}": alpha[:, i].ravel() for i in range(alpha.shape[1])}
    table = pd.DataFrame({"posterior": posterior.ravel(), **alpha_columns}, index).reset_index()
    return table.assign(examples=example_count, concept=concept)


@measurement("score", files=["scores.parquet", "alignment.parquet", "evidence.parquet"])
def measure_scores(output_directory: Path, model: NGPT, references: Sequence[IdealReference]) -> None:
    """Write the scores on all `references`. Only the first, the main holdout, gets the breakdown and the alignment."""
    main_reference = references[0]
    task = main_reference.task
    contexts_per_op = len(main_reference.index) / len(task.ops)
    scores = []
    evidence = []
    alpha = np.zeros(())  # broadcasts to [op, slice, role, concept]
    for reference in references:
        for chunk in reference.iter_chunks():
            output = run_inference(model, chunk.holdout.contexts, axis_count=len(task.concepts))
            scores.append(chunk.tabulate_answers(output.probabilities, with_breakdown=reference is main_reference))
            if reference is main_reference:
                alpha = alpha + sum_per_op(output.states, chunk.holdout.op, task) / contexts_per_op
            present_concepts = [concept for concept in task.concepts if task.ops.index(concept) in chunk.holdout.op]
            evidence += [_tabulate_evidence(output, chunk, concept) for concept in present_concepts]
    _tabulate_alignment(alpha, task).to_parquet(output_directory / "alignment.parquet")
    pd.concat(scores, ignore_index=True).to_parquet(output_directory / "scores.parquet")
    pd.concat(evidence, ignore_index=True).to_parquet(output_directory / "evidence.parquet")
