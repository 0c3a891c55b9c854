"""Edits along directions that are fitted to a trained model's states."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from sca.method.erasure import Eraser, FitFunction, fit_mean_difference, fit_sequentially
from sca.method.moments import RunningMoments
from sca.tasks.colour.data.datasets import Holdout
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT, Intervention, TokenPositions
from sca.tasks.colour.model.roles import get_role_mask
from sca.tasks.colour.settings.applied_edit import AppliedEdit


def convert_to_edits(erasers: Mapping[int, Eraser], roles: Collection[str | int], dose: float) -> list[AppliedEdit]:
    """Return a `remove` edit for the eraser of each slice, omitting slices at which the class means are equal."""
    edits = []
    for slice_index, (reads, writes, centre) in erasers.items():
        reads = reads * writes.norm()  # since an edit writes along a unit vector
        if reads.any():
            edits.append(
                AppliedEdit.model_construct(
                    kind="remove",
                    axes=(),
                    directions=(tuple(writes.tolist()),),
                    slices=(slice_index,),
                    roles=tuple(roles),
                    dose=dose,
                    reads=tuple(reads.tolist()),
                    level=float(centre @ reads),
                )
            )
    return edits


def create_projection(erasers: Mapping[int, Eraser], roles: Collection[str | int], dose: float) -> Intervention | None:
    """Return the result of `convert_to_edits` as one intervention."""
    return compose_edits(convert_to_edits(erasers, roles, dose))


def _compute_moments(
    model: NGPT,
    contexts: Holdout,
    op_indices: Sequence[int],
    roles: Collection[str | int],
    slice_index: int,
    erasers: Mapping[int, Eraser],
) -> RunningMoments:
    """Return the moments of the states at `slice_index` and `roles`, under `erasers`. Class 1 is `op_indices`."""
    width = model.shape.width
    moments = RunningMoments(width)
    for chunk in contexts.iter_chunks():
        output = run_inference(model, chunk.contexts, create_projection(erasers, roles, 1), width)
        states = output.states[:, slice_index]  # [context, token, D]
        token_count = states.shape[1]
        role_mask = get_role_mask(roles, TokenPositions(torch.arange(token_count), torch.tensor(token_count))).numpy()
        is_concept = np.repeat(np.isin(chunk.op, op_indices), role_mask.sum())
        moments.update(torch.from_numpy(states[:, role_mask]).flatten(0, 1), torch.from_numpy(is_concept))
    return moments


def fit_erasers(
    model: NGPT,
    contexts: Holdout,
    op_indices: Sequence[int],
    fit: FitFunction,
    slices: Sequence[int],
    roles: Collection[str | int],
) -> dict[int, Eraser]:
    """Return an eraser of the ops `op_indices` for each of `slices`, fitted in sequence to the states at `roles`."""
    return fit_sequentially(fit, slices, partial(_compute_moments, model, contexts, op_indices, roles))


def _fit_reflection(moments: RunningMoments) -> Eraser:
    """Return the projection that, at dose 2, exchanges the means of two classes of equal size."""
    return fit_mean_difference(moments)._replace(centre=moments.mean)


def create_fitted_edit(
    model: NGPT, contexts: Holdout, op_indices: Sequence[int], edit: AppliedEdit
) -> Callable[[float], Intervention | None]:
    """Return `edit` as a function of the dose, with a difference of means in place of the axis at each slice.

    The difference is between `op_indices` and all other ops, or for a swap, between the two `op_indices`.
    """
    if edit.kind == "remove":
        erasers = fit_erasers(model, contexts, op_indices, fit_mean_difference, edit.slices, edit.roles)
        return partial(create_projection, erasers, edit.roles)
    if edit.kind == "swap":
        contexts = contexts.select(np.isin(contexts.op, op_indices))
    reflections: dict[int, Eraser] = {}
    for slice_index in edit.slices:  # each on the unedited states, which still separate the ops
        reflections |= fit_erasers(model, contexts, op_indices[:1], _fit_reflection, [slice_index], edit.roles)
    if edit.kind == "swap":
        return lambda dose: create_projection(reflections, edit.roles, 2 * dose)

    def create_addition(dose: float) -> Intervention | None:
        removals = convert_to_edits(reflections, edit.roles, dose)
        additions = [removal.model_copy(update={"kind": "add", "reads": (), "level": 0}) for removal in removals]
        return compose_edits(additions)

    return create_addition
