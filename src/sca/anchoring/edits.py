"""The edits of `sca.method`, on states of any norm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sca import method
from sca.anchoring.batch import parse_booleans
from sca.settings.edits import BaseEdit
from sca.settings.errors import ScaError, validate_settings

EditFunction = Callable[[Tensor], Tensor]  # of states [batch, token, D]


def _get_unit_vectors(directions: Tensor, h: Tensor) -> Tensor:
    """Return `directions` [vector, D] with norm 1, and with the dtype and device of `h`."""
    expected, actual = h.shape[-1], directions.shape[1]
    if actual != expected:
        raise ScaError(f"direction: expected {expected} numbers, the width of the states, got {actual}.")
    return method.unit(directions.to(h))


def _get_axis_vectors(axes: Sequence[int], h: Tensor) -> Tensor:
    """Return the unit vectors [vector, D] of `axes`, with the width, dtype and device of `h`."""
    width = h.shape[-1]
    if max(axes) >= width:
        raise ScaError(f"axis: states of width {width} have axes 0 to {width - 1}, got {max(axes)}.")
    one_hot = torch.tensor(axes, device=h.device)[:, None] == torch.arange(width, device=h.device)
    return one_hot.to(h.dtype)


class _PromptMask:
    """A token mask. If later passes extend its sequences, as in `generate`, it is false on the new tokens."""

    def __init__(self, mask: Any) -> None:
        self.mask = parse_booleans(mask, "mask")
        self.token_count = 0  # of the last pass

    def expand_to(self, row_count: int, token_count: int) -> Tensor:
        """Return the mask [row, token] for a pass of that shape."""
        mask = self.mask
        is_continuation = self.token_count and token_count in (1, self.token_count, self.token_count + 1)
        if mask.ndim != 2 or row_count % len(mask) or not (token_count == mask.shape[1] or is_continuation):
            raise ScaError(f"mask: expected [batch, token] = {[row_count, token_count]}, got {list(mask.shape)}.")
        self.token_count = token_count
        mask = mask.repeat_interleave(row_count // len(mask), 0)  # a beam search repeats each row
        if token_count < mask.shape[1]:  # the prompt is in the cache
            return mask.new_zeros(row_count, token_count)
        return F.pad(mask, (0, token_count - mask.shape[1]))


def create_edit_function(
    kind: str, axes: Any, direction: Any, dose: float, mask: Any, fitted_directions: Tensor | None = None
) -> EditFunction:
    """Validate the arguments of `Anchor.edit`, and return the edit as a function of states.

    `fitted_directions` [vector, D] replace `axes`.
    """
    settings = {"kind": kind, "axis": axes, "direction": direction, "doses": [dose or 1]}  # `doses` excludes 0
    edit = validate_settings(BaseEdit, settings | {"slices": "all", "roles": "all"})
    prompt_mask = None if mask is None else _PromptMask(mask)
    directions = torch.tensor(edit.direction) if edit.direction else fitted_directions

    def apply_edit(states: Tensor) -> Tensor:
        h = states.float()
        vectors = _get_axis_vectors(edit.axis or (), h) if directions is None else _get_unit_vectors(directions, h)
        doses: Tensor | float = dose
        if prompt_mask is not None:
            doses = dose * prompt_mask.expand_to(*h.shape[:2]).to(h.device)[..., None]
        if edit.kind == "add":
            doses = doses * torch.linalg.vector_norm(h, dim=-1, keepdim=True)
        return method.edit(edit.kind, h, vectors, doses).to(states.dtype)

    return apply_edit
