"""The edits of `sca.method`, applied to the colour model at selected slices and tokens, and then renormalised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sca.method import edits as method
from sca.tasks.colour.model.ngpt import Intervention, TokenPositions
from sca.tasks.colour.model.roles import get_role_mask
from sca.tasks.colour.settings.applied_edit import AppliedEdit


def _apply_edit(edit: AppliedEdit, h: Tensor, positions: TokenPositions) -> Tensor:
    """Return the float32 states `h` [..., T, D] after `edit` at its roles, not yet renormalised."""
    dose = edit.dose * get_role_mask(edit.roles, positions)[..., None]  # [..., T, 1]
    if edit.directions:
        vectors = method.unit(h.new_tensor(edit.directions))
    else:
        vectors = torch.eye(h.shape[-1], device=h.device)[list(edit.axes)]
    if edit.reads:
        return method.remove(h, vectors[0], dose, h.new_tensor(edit.reads), edit.level)
    return method.edit(edit.kind, h, vectors, dose)


def compose_edits(edits: Sequence[AppliedEdit]) -> Intervention | None:
    """Return one intervention that applies `edits` in order at each slice, or None if `edits` is empty."""
    edits = tuple(edits)

    def apply_edits(slice_index: int, h: Tensor, positions: TokenPositions) -> Tensor:
        for edit in edits:
            if slice_index in edit.slices:
                h = method.unit(_apply_edit(edit, h.float(), positions)).to(h.dtype)
        return h

    return apply_edits if edits else None
