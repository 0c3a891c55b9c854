"""Mean scores by op, for comparing many edits or checkpoints on one set of contexts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.ideal import compute_expected_match
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import resume_inference, run_inference
from sca.tasks.colour.model.ngpt import NGPT, Intervention
from sca.tasks.colour.settings.applied_edit import AppliedEdit


def _average_by_op(values: Array, reference: IdealReference) -> pd.Series:
    return pd.Series(values, dtype=float).groupby(reference.context_table["op"], observed=False).mean()


def compute_eem_by_op(model: NGPT, reference: IdealReference, edit: Intervention | None = None) -> pd.Series:
    """Return the mean EEM of `model` under `edit` on each op's contexts."""
    eem = [
        compute_expected_match(run_inference(model, chunk.holdout.contexts, edit).probabilities, chunk.truth)
        for chunk in reference.iter_chunks()
    ]
    return _average_by_op(np.concatenate(eem), reference)


def compute_null_eem(reference: IdealReference) -> float:
    """Return the target null's mean EEM on the contexts of the ops that it excludes."""
    contexts = reference.context_table
    null_eem: float = contexts.loc[contexts["op"].isin(reference.excluded_ops), "null"].mean()
    return null_eem


def compute_eem_by_edit(model: NGPT, reference: IdealReference, edits: Sequence[AppliedEdit]) -> list[pd.Series]:
    """Return `compute_eem_by_op` with no edit, and then under each of `edits`, which share the unedited blocks."""
    chunk_eems = []  # each [1 + edit, context]
    for chunk in reference.iter_chunks():
        unedited = run_inference(model, chunk.holdout.contexts, axis_count=model.shape.width)
        eems = [compute_expected_match(unedited.probabilities, chunk.truth)]
        for edit in edits:
            intervention = compose_edits([edit])
            assert intervention
            probabilities = resume_inference(model, unedited.states, intervention, min(edit.slices))
            eems.append(compute_expected_match(probabilities, chunk.truth))
        chunk_eems.append(eems)
    return [_average_by_op(eem, reference) for eem in np.concatenate(chunk_eems, 1)]
