"""Loading a checkpoint for inference, and scoring it per context."""

from pathlib import Path

import pandas as pd
import torch

from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.model.backends.dispatch import get_inference_backend
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT, Intervention


def load_inference_model(checkpoint: Checkpoint, device: torch.device) -> NGPT:
    """Return the model of `checkpoint` with its built-in edits, on the inference backend for `device`."""
    recipe = checkpoint.run.recipe
    weights, gains = checkpoint.to_tensors(str(device))
    if checkpoint.about["diverged"]:  # so that its scores are NaN
        weights.fill_(torch.nan)
    backend = get_inference_backend(recipe.model, device)
    return NGPT(backend, recipe.task.levels, weights, gains, compose_edits(checkpoint.run.edits))


def score_contexts(
    model: NGPT,
    reference: IdealReference,
    edit: Intervention | None = None,
    with_breakdown: bool = False,
    with_matches: bool = False,
) -> pd.DataFrame:
    """Return a row per context, under `edit`. `with_matches` adds `match_<op>` for each excluded op of `reference`."""
    frames = []
    for chunk in reference.iter_chunks():
        p = run_inference(model, chunk.holdout.contexts, edit).probabilities
        frame = chunk.tabulate_answers(p, with_breakdown)
        if with_matches:
            frame = frame.assign(**{f"match_{op}": chunk.compute_match(op, p) for op in reference.excluded_ops})
        frames.append(frame)
    return pd.concat(frames)


def read_scores(path: Path, reference: IdealReference) -> pd.DataFrame:
    """Return the rows of the scores.parquet at `path` that are of the holdout of `reference`."""
    return pd.read_parquet(path, filters=[("examples", "==", reference.holdout.contexts.shape[1] - 1)])
