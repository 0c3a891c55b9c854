"""The removal and spill of the main edit, by slice and by token role."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sca.benchmark.tuning import compare_scores, select_candidate
from sca.settings.benchmark import ErasureConfig
from sca.settings.components import measurement
from sca.tasks.colour.data.colours import Array, get_hex_codes
from sca.tasks.colour.data.contexts import EXAMPLE_ANSWERS, SYNTAX_TOKENS
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.measurements.evaluation import read_scores
from sca.tasks.colour.measurements.sets import draw_disjoint_set
from sca.tasks.colour.measurements.tuning import compute_eem_by_edit, compute_eem_by_op, compute_null_eem
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.settings.applied_edit import CLAUSE_OFFSETS, AppliedEdit
from sca.tasks.colour.settings.edits import Edit
from sca.tasks.colour.settings.recipe import Recipe

PLOTTED_CONTEXTS_PER_OP = 40
COLUMNS_BY_FILE = {
    "sites.csv": ["contexts", "slices", "roles", "removal_raw", "worst_raw"],
    "tokens.csv": ["token", "alpha"],
    "states.csv": ["slice", "state", "op", "x", "y"],
}


def _list_site_edits(edit: AppliedEdit, block_count: int) -> dict[tuple[str, str], AppliedEdit]:
    """Return `edit` at each site, by the names of its slices and of its role."""
    all_slices = tuple(range(block_count + 1))
    slice_sets = {str(index): (index,) for index in all_slices} | {"no-emb": all_slices[1:], "all": all_slices}
    sites = product(slice_sets, (*CLAUSE_OFFSETS, "all"))
    return {
        (name, role): edit.model_copy(update={"slices": slice_sets[name], "roles": (role,)}) for name, role in sites
    }


def _score_sites(
    model: NGPT, reference: IdealReference, site_edits: dict[tuple[str, str], AppliedEdit]
) -> list[dict[str, Any]]:
    """Return a row for each of `site_edits`, with its raw removal and spill on the tuning set `reference`."""
    unedited_eem, *edited_eems = compute_eem_by_edit(model, reference, list(site_edits.values()))
    rows = []
    for (slices, roles), edited_eem in zip(site_edits, edited_eems, strict=True):
        effect = compare_scores(unedited_eem, edited_eem, reference.excluded_ops, compute_null_eem(reference))
        rows.append({"contexts": "tuning", "slices": slices, "roles": roles, **effect})
    return rows


def _score_on_holdout(model: NGPT, reference: IdealReference, edit: AppliedEdit, scores: Path) -> dict[str, float]:
    """Return the raw removal and spill of `edit`. `scores` is the unedited model's scores.parquet."""
    unedited_eem = read_scores(scores, reference).groupby("op", observed=False)["eem"].mean()
    edited_eem = compute_eem_by_op(model, reference, compose_edits([edit]))
    return compare_scores(unedited_eem, edited_eem, reference.excluded_ops, compute_null_eem(reference))


def _get_unit_vector(edit: AppliedEdit, width: int) -> Array:
    """Return the first unit vector [`width`] that `edit` acts along."""
    vector = np.array(edit.directions[0]) if edit.directions else np.eye(width)[edit.axes[0]]
    return np.divide(vector, np.linalg.norm(vector))


def _project_states(model: NGPT, reference: IdealReference, edit: AppliedEdit) -> pd.DataFrame:
    """Return each context's mean state at its example answers, in the principal plane of the ops' unedited means.

    The slice is the one at which the excluded ops' α exceeds the mean most. The last row is the axis of `edit`.
    """
    task, holdout, width = reference.task, reference.holdout, model.shape.width
    indices = [np.flatnonzero(holdout.op == op)[:PLOTTED_CONTEXTS_PER_OP] for op in range(len(task.ops))]
    plotted = holdout.select(np.concatenate(indices))
    ops = np.array(task.ops)[plotted.op]
    states = {}  # each [context, slice, D]
    for state, intervention in (("clean", None), ("edited", compose_edits([edit]))):
        output = run_inference(model, plotted.contexts, intervention, width)
        states[state] = output.states[:, :, EXAMPLE_ANSWERS].mean(2)
    axis = _get_unit_vector(edit, width)
    alpha = states["clean"] @ axis  # [context, slice]
    slice_index = int((alpha[np.isin(ops, reference.excluded_ops)].mean(0) - alpha.mean(0)).argmax())
    op_means = np.stack([states["clean"][ops == op, slice_index].mean(0) for op in task.ops])
    centre = op_means.mean(0)
    plane = np.linalg.svd(op_means - centre).Vh[:2].T  # [D, 2]
    frames = [
        pd.DataFrame((points[:, slice_index] - centre) @ plane, columns=["x", "y"]).assign(state=state, op=ops)
        for state, points in states.items()
    ]
    frames.append(pd.DataFrame([axis @ plane], columns=["x", "y"]).assign(state="axis", op=""))
    return pd.concat(frames).assign(slice=slice_index).round(4)


@measurement("locate", files=["sites.csv", "tokens.csv", "states.csv"], conditions="anchored", section="spill-map")
def measure_sites(
    output_directory: Path,
    model: NGPT,
    recipe: Recipe,
    reference: IdealReference,
    scores: Path,
    main_edit: Edit,
    erasure: ErasureConfig,
    spill_gate: float,
    removal_gate: float,
) -> None:
    """Write raw scores and projections at the full dose of `main_edit`. A diverged run has no rows."""
    task = recipe.task
    tables: dict[str, Any] = dict.fromkeys(COLUMNS_BY_FILE, [])
    if model.W_E.isfinite().all():
        edit = main_edit.resolve(recipe, main_edit.full_dose)
        edit_reference = reference.with_excluded_ops(main_edit.get_targets(task))
        tuning_set = draw_disjoint_set(task, "tune", erasure.sites, reference.holdout)
        if len(set(tuning_set.op)) == len(task.ops):  # a tiny task may have no contexts outside the holdout
            site_edits = _list_site_edits(edit, model.shape.blocks)
            rows = _score_sites(model, IdealReference(task, tuning_set, edit_reference.excluded_ops), site_edits)
            if best := select_candidate(rows, removal_gate, spill_gate):
                effect = _score_on_holdout(model, edit_reference, site_edits[best["slices"], best["roles"]], scores)
                rows.append(best | {"contexts": "holdout", **effect})
            tables["sites.csv"] = rows
        tokens = [*get_hex_codes(task.levels), *SYNTAX_TOKENS]
        alpha = model.W_E.numpy(force=True)[: len(tokens)] @ _get_unit_vector(edit, model.shape.width)
        tables["tokens.csv"] = {"token": tokens, "alpha": alpha.round(4)}
        tables["states.csv"] = _project_states(model, edit_reference, edit)
    for name, columns in COLUMNS_BY_FILE.items():
        pd.DataFrame(tables[name], columns=columns).to_csv(output_directory / name, index=False)
