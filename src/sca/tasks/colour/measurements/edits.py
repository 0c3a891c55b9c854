"""The edited model on the main holdout: scores for every edit and dose, and a breakdown for the main edit."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from sca.settings.components import measurement
from sca.settings.edits import MAIN_EDIT
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.measurements.confusion import compute_confusion
from sca.tasks.colour.measurements.evaluation import read_scores, score_contexts
from sca.tasks.colour.measurements.fitting import create_fitted_edit
from sca.tasks.colour.measurements.sets import draw_disjoint_set
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT, Intervention
from sca.tasks.colour.settings.edits import Edit
from sca.tasks.colour.settings.recipe import Recipe

SWEEP_COLUMNS = ["context", "op", "eem", "tv", "kl", "tv_bayes"]  # stored for every edit and dose
DISTANCE_COLUMNS = ["tv", "kl", "tv_bayes", "distance_other", "distance_concept", "distance_none"]
TARGET_COLUMNS = ["edit", "dose", "op", "eem_clean", "null", "tv_clean", "tv", "match_clean", "match"]
EXPLORER_CONCEPT_COUNT = 12  # contexts of the concept in the report's explorer
EXPLORER_OTHER_COUNT = 18  # contexts of all other ops together


def _compute_distances(breakdown: pd.DataFrame, null: pd.DataFrame, reference: IdealReference) -> dict[str, float]:
    """Return the mean distances on the excluded ops' contexts, and `r`, the correlation with `null`'s masses."""
    target_rows = breakdown[breakdown["op"].isin(reference.excluded_ops)]
    mass_columns = [f"on_{op}" for op in reference.task.ops if op not in reference.excluded_ops]
    with np.errstate(invalid="ignore", divide="ignore"):  # r is undefined where either mass is constant
        r = target_rows[mass_columns].corrwith(null.loc[target_rows.index, mass_columns])
    return {**target_rows[DISTANCE_COLUMNS].astype(float).mean(), "r": r.mean()}


def _collect_examples(model: NGPT, recipe: Recipe, reference: IdealReference, edit: Edit | None) -> dict[str, Array]:
    """Return the explorer's arrays for the first contexts of each op, unedited and at each dose of `edit`."""
    task, holdout = reference.task, reference.holdout
    concept = reference.excluded_ops[0]
    counts = {concept: EXPLORER_CONCEPT_COUNT}
    counts |= {op: max(1, EXPLORER_OTHER_COUNT // (len(task.ops) - 1)) for op in task.ops if op != concept}
    indices = [np.flatnonzero(holdout.op == task.ops.index(op))[:count] for op, count in counts.items()]
    examples = holdout.select(np.concatenate(indices))
    ideal = IdealReference(task, examples, reference.excluded_ops)
    interventions = [compose_edits([edit.resolve(recipe, dose)]) for dose in edit.doses] if edit else []
    axis = task.concepts.index(concept) if concept in task.concepts else 0
    outputs = [run_inference(model, examples.contexts, hook, axis + 1) for hook in (None, *interventions)]
    return {
        "contexts": examples.contexts,
        "op": examples.op,
        "truth": ideal.truth,
        "bayes": ideal.bayes,
        "null": ideal.null,
        "p": np.stack([output.probabilities for output in outputs], 1),  # [context, dose, colour]
        "alpha": np.stack([output.states[..., axis] for output in outputs], 1),  # [context, dose, slice, role]
    }


def _summarize_targets(
    kind: str, targets: tuple[str, ...], unedited: pd.DataFrame, edited: pd.DataFrame
) -> Iterator[Any]:
    """Yield, for each op in `targets`, the means from which removal, landing and take-up are computed."""
    for op in targets:
        is_target = unedited["op"] == op
        row = {"op": op, "eem_clean": unedited["eem"][is_target].mean(), "null": unedited["null"][is_target].mean()}
        row |= {"tv_clean": unedited["tv"][is_target].mean(), "tv": edited["tv"][is_target].mean()}
        if kind != "remove":
            is_steered = ~is_target & unedited["op"].isin(targets) if kind == "swap" else ~is_target
            row["match_clean"] = unedited[f"match_{op}"][is_steered].mean()
            row["match"] = edited[f"match_{op}"][is_steered].mean()
        yield row


def _create_dosed_edit(
    model: NGPT, recipe: Recipe, reference: IdealReference, edit: Edit, fitting_size: int
) -> Callable[[float], Intervention | None]:
    """Return `edit` as a function of the dose. A `fitted` edit is first fitted on `fitting_size` contexts per op."""
    if not (edit.fitted and model.W_E.isfinite().all()):  # a diverged run has no states to fit
        return lambda dose: compose_edits([edit.on_axes.resolve(recipe, dose)])
    contexts = draw_disjoint_set(recipe.task, "fit", fitting_size, reference.holdout)
    op_indices = [recipe.task.ops.index(op) for op in reference.excluded_ops]
    return create_fitted_edit(model, contexts, op_indices, edit.on_axes.resolve(recipe, edit.full_dose))


@measurement("edit", files=["edits.parquet", "targets.csv", "confusion.csv", "distance.csv", "examples.npz"])
def measure_edits(
    output_directory: Path,
    model: NGPT,
    recipe: Recipe,
    reference: IdealReference,
    edits: Mapping[str, Edit],
    scores: Path,
    fit_count: int,
) -> None:
    """Write the scores of each of `edits` at each dose. Distances are from each edit's own target null."""
    base_scores = read_scores(scores, reference)
    main_reference = reference
    scores_by_state = {"clean": base_scores}  # of the main edit at its full dose
    target_rows = []
    # An explicit schema gives the file its columns even if `edits` is empty.
    first_row = base_scores[SWEEP_COLUMNS].iloc[:1].assign(edit="", dose=0.0)
    schema = pa.Table.from_pandas(first_row, preserve_index=False).schema
    with ParquetWriter(output_directory / "edits.parquet", schema) as writer:
        for name, edit in edits.items():
            edit_reference = reference.with_excluded_ops(edit.get_targets(recipe.task))
            is_steering = edit.kind != "remove"
            unedited = base_scores
            if is_steering or edit_reference is not reference:
                unedited = score_contexts(model, edit_reference, None, name == MAIN_EDIT, is_steering)
            create_intervention = _create_dosed_edit(model, recipe, edit_reference, edit, fit_count)
            for dose in edit.doses:
                is_main = name == MAIN_EDIT and dose == edit.full_dose
                edited = score_contexts(model, edit_reference, create_intervention(dose), is_main, is_steering)
                rows = edited[SWEEP_COLUMNS].assign(edit=name, dose=dose)
                writer.write_table(pa.Table.from_pandas(rows, schema, preserve_index=False))
                for row in _summarize_targets(edit.kind, edit_reference.excluded_ops, unedited, edited):
                    target_rows.append({"edit": name, "dose": dose, **row})
                if is_main:
                    main_reference = edit_reference
                    scores_by_state = {"clean": unedited, "edited": edited}
    pd.DataFrame(target_rows, columns=TARGET_COLUMNS).to_csv(output_directory / "targets.csv", index=False)

    null = pd.concat(chunk.null_breakdown for chunk in main_reference.iter_chunks())
    distances = {state: _compute_distances(frame, null, main_reference) for state, frame in scores_by_state.items()}
    pd.DataFrame.from_dict(distances, orient="index").to_csv(output_directory / "distance.csv", index_label="state")
    scores_by_state["target-null"] = null
    matrices = [compute_confusion(frame).assign(state=state) for state, frame in scores_by_state.items()]
    pd.concat(matrices).to_csv(output_directory / "confusion.csv", index=False)
    examples = _collect_examples(model, recipe, main_reference, edits.get(MAIN_EDIT))
    np.savez(output_directory / "examples.npz", allow_pickle=False, **examples)
