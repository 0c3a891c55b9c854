"""Selecting tokens by their role in a line. Objectives use it too, so it is in every run's key, unlike the edits."""

from collections.abc import Collection

import torch
from torch import Tensor

from sca.tasks.colour.data.contexts import CLAUSE_LENGTH
from sca.tasks.colour.model.ngpt import TokenPositions
from sca.tasks.colour.settings.applied_edit import ROLES


def get_role_mask(roles: Collection[str | int], positions: TokenPositions) -> Tensor:
    """Return whether each token matches any of `roles`: names in `ROLES`, or indices (negative from the line's end)."""
    position, length = positions
    in_query = position >= length - CLAUSE_LENGTH
    mask = torch.zeros_like(in_query)
    for role in roles:
        if isinstance(role, int):
            mask |= position == (role if role >= 0 else length + role)
            continue
        offsets, clause_kind = ROLES[role]
        at_offset = torch.isin(position % CLAUSE_LENGTH, torch.tensor(offsets, device=position.device))
        mask |= at_offset if clause_kind is None else at_offset & (in_query == (clause_kind == "query"))
    return mask
